//! What the reply to a recovery lookup proves, and when the next one is due.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};

use super::{Finding, Record, Sealer};
use crate::{
    base::digest::RecordId,
    policy::{Document, Placeholder, RecoveryPolicy, Selected, scalar_text, select},
    request::{LookupInput, Question},
};

pub enum LookupResult {
    /// The route has no lookup, or one of its placeholders has no value.
    Skipped,
    Found(Bytes),
    /// A 2xx reply says so.
    Absent,
    NotFound,
    /// With the reason why it proves nothing.
    Unclear(String),
}

impl LookupResult {
    pub fn of(question: &Question, reply: Result<Response<Bytes>, impl Display>) -> Self {
        let reply = reply.map_err(|error| error.to_string());
        reply.and_then(|reply| Self::proved_by(question, &reply)).unwrap_or_else(Self::Unclear)
    }

    fn proved_by(question: &Question, reply: &Response<Bytes>) -> Result<Self, String> {
        let (status, path) = (reply.status(), question.select.as_ref());
        // With a `select`, the target is a search, and a 404 says that it is the wrong one.
        if status == StatusCode::NOT_FOUND && path.is_none() {
            return Ok(Self::NotFound);
        } else if !status.is_success() {
            return Err(format!("it answered {status}"));
        }
        let found = match (select(reply.body(), path), path) {
            (Selected::Found(value), _) => value,
            (Selected::Absent, _) => return Ok(Self::Absent),
            (Selected::Unclear, None) => return Err("its reply is neither JSON nor XML".into()),
            (Selected::Unclear, Some(path)) => {
                return Err(format!("its reply is not JSON or XML with `select` = \"{path}\""));
            }
        };
        // An empty list has a root element too, and so has a maintenance page.
        let is_unchecked = path.is_none() && question.expected.is_empty();
        if is_unchecked && matches!(Document::parse(reply.body()), Document::Xml(_)) {
            return Err("its reply is XML, which needs `select` or `verify`".into());
        }
        let found = found.get().as_bytes();
        for (field, expected) in &question.expected {
            let value = select(found, Some(field)).found();
            // A boolean has no other spelling than its JSON.
            let text = value.map(|it| scalar_text(&it).unwrap_or_else(|| it.get().into()));
            if text.is_none_or(|text| text.as_bytes() != expected) {
                return Err(format!(
                    "what it found fails `verify` at \"{field}\"; check the filter in `get`"
                ));
            }
        }
        Ok(Self::Found(Bytes::copy_from_slice(found)))
    }
}

impl Record {
    /// The question that the route's lookup asks about this record.
    pub fn question(
        &self,
        id: RecordId,
        input: &LookupInput,
        policy: &RecoveryPolicy,
        sealer: &Sealer,
    ) -> Result<Question, NoQuestion> {
        let lookup = policy.lookup.as_ref().ok_or(NoQuestion::NotNeeded)?;
        let checkpoint = self
            .checkpoint()
            .map(|it| sealer.open(id, it))
            .transpose()
            .map_err(|_| NoQuestion::Unreadable)?;
        if checkpoint.is_none()
            && lookup.placeholders().any(|it| matches!(it, Placeholder::Checkpoint(_)))
        {
            return Err(NoQuestion::NotNeeded);
        }
        input.question(lookup, checkpoint.as_deref()).map_err(NoQuestion::NoValue)
    }

    /// How long until the background lookup is due. `timeout` is the longest that one can take.
    pub fn next_lookup_in(&self, policy: &RecoveryPolicy, timeout: Duration) -> Option<Duration> {
        let (age, details) = (self.held_for()?, self.details().filter(|it| it.has_kept_lookup())?);
        let Some(last) = details.last_lookup else { return Some(Duration::ZERO) };
        let longest = (last.age / 8).clamp(BACKOFF[1], BACKOFF[2]);
        let backoff = BACKOFF[0]
            .saturating_mul(2_u32.saturating_pow(last.tries.saturating_sub(1).into()))
            .min(longest);
        let due = match last.finding {
            Finding::Running => last.age + timeout + BACKOFF[0],
            // Only a lookup that begins once the write is quiet can free it.
            _ if last.age < policy.resend_after => (last.age + backoff).min(policy.resend_after),
            _ => last.age + backoff,
        };
        Some(due.saturating_sub(age))
    }
}

/// The pause between background lookups doubles from the first of these to the second, and then
/// grows with the write's age to the third.
const BACKOFF: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(15), Duration::from_secs(3600)];

pub enum NoQuestion {
    /// The route has no lookup, or it is about a checkpoint that was never saved.
    NotNeeded,
    NoValue(String),
    Unreadable,
}
