//! What to do about an endpoint. Dropping a write that was meant is worse than missing a repeat, so
//! keyless repeats count as retries only on good evidence.

use serde::{Deserialize, Serialize};

use super::Endpoint;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    #[default]
    NoRepeats,
    /// A GraphQL query, or an operation that is named like a read.
    Read,
    Keyed,
    KeysReused,
    Retries,
    Polling,
    Unclear,
}

impl Endpoint {
    pub(super) fn judged(mut self) -> Self {
        let mut seen = 0;
        self.median_gap_ms = self.gaps.iter().find_map(|(&gap, count)| {
            seen += count;
            (seen * 2 >= self.repeats).then_some(gap)
        });
        self.verdict = self.verdict();
        self.advice = self.advice();
        self
    }

    fn verdict(&self) -> Verdict {
        let name = self
            .operation
            .as_deref()
            .or(self.pattern.rsplit('/').next())
            .unwrap_or_default()
            .to_lowercase();
        let name = name.rsplit(['.', ':']).next().unwrap_or_default();
        let is_read =
            ["query", "search", "get", "find", "lookup"].iter().any(|it| name.starts_with(it));
        let sets_a_value = !self.pattern.starts_with("POST ");
        match self.keyless_repeats {
            0 if !self.differs.is_empty() => Verdict::KeysReused,
            0 if self.keyed > 0 => Verdict::Keyed,
            _ if is_read => Verdict::Read,
            0 => Verdict::NoRepeats,
            _ if self.is("webhook") => Verdict::Retries,
            repeats if self.likely_polling * 3 >= repeats => Verdict::Polling,
            // A few quick repeats can be chance, and one person's series rules out the rest.
            repeats
                if !sets_a_value
                    && self.likely_polling == 0
                    && self.likely_retries * 10 >= repeats * 9
                    && (repeats >= 3 || self.while_running + self.after_failure > 0) =>
            {
                Verdict::Retries
            }
            _ => Verdict::Unclear,
        }
    }

    fn advice(&self) -> String {
        let mut advice = match self.verdict {
            Verdict::NoRepeats => "No repeats so far.".into(),
            Verdict::Read => "This looks like a read. Leave it unguarded.".into(),
            Verdict::Keyed if self.keyed < self.writes => "Enforce. Writes that have no key stay unguarded.".into(),
            Verdict::Keyed => "Enforce.".into(),
            Verdict::KeysReused => format!(
                "Repeats of a key differ in {}. Ignore what changes on each try, or fix the client; else enforcing refuses them.",
                self.differs.keys().cloned().collect::<Vec<_>>().join(", ")
            ),
            Verdict::Retries if self.is("webhook") => "Events are delivered again. Use preset = \"webhook\".".into(),
            Verdict::Retries if self.is("form") => "These look like double clicks. Use preset = \"form\".".into(),
            Verdict::Retries => "These look like retries. Guard them with dedupe_by.".into(),
            Verdict::Polling => "These look like polling or a habit. Leave them unguarded.".into(),
            Verdict::Unclear => "These may be meant. Have the client send keys, or find a field that names the write.".to_owned(),
        };
        if self.is("signed") {
            advice += " Its credentials change with each request: set caller.extract.";
        } else if self.with_new_credentials > 0 {
            advice += " Some retries had new credentials: set caller.jwt or caller.lookup.";
        }
        if self.would_run_twice > self.with_new_credentials {
            advice +=
                " A 5xx frees the key: list it in response.unknown if the backend may have acted.";
        }
        advice
    }
}
