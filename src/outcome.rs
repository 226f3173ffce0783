//! How a call can end, and the proxy's own answers.

use std::time::Duration;

use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    body::{self, Body},
    config::Policy,
    digest::RecordId,
    headers,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored,
    Released,
    Replayed,
    Recovered,
    Passed,
    WouldReplay,
    WouldKeyReused,
    WouldKeyRequired,
    Error(Code),
}

/// The code of one of the proxy's own answers.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    KeyRequired,
    KeyInvalid,
    CallerInvalid,
    BodyTimeout,
    BodyTooLarge,
    KeyReused,
    InProgress,
    DuplicateReference,
    QuotaExceeded,
    UpstreamUnreachable,
    OutcomeUnknown,
    UpstreamTimeout,
    StoreUnavailable,
    Overloaded,
}

/// One of the proxy's own answers.
#[derive(Debug)]
pub struct Refusal {
    pub code: Code,
    pub record: Option<RecordId>,
    pub retry_after: Option<Duration>,
    /// The id of the business record that a reference belongs to, as JSON.
    pub id: Option<String>,
    /// Goes before the code's advice in the default body.
    pub cause: Option<String>,
}

struct Description {
    name: &'static str,
    status: u16,
    /// Whether the same request is worth sending again in a second.
    transient: bool,
    title: &'static str,
    advice: &'static str,
}

impl Outcome {
    pub const COUNT: usize = 8 + Code::Overloaded as usize + 1;

    pub fn as_str(self) -> &'static str {
        self.index_and_name().1
    }

    /// A number below [`Self::COUNT`] that no other outcome has.
    pub fn index(self) -> usize {
        self.index_and_name().0
    }

    fn index_and_name(self) -> (usize, &'static str) {
        match self {
            Self::Stored => (0, "stored"),
            Self::Released => (1, "released"),
            Self::Replayed => (2, "replayed"),
            Self::Recovered => (3, "recovered"),
            Self::Passed => (4, "passed"),
            Self::WouldReplay => (5, "would_replay"),
            Self::WouldKeyReused => (6, "would_key_reused"),
            Self::WouldKeyRequired => (7, "would_key_required"),
            Self::Error(code) => (8 + code as usize, code.as_str()),
        }
    }
}

impl Code {
    pub fn as_str(self) -> &'static str {
        self.describe().name
    }

    #[rustfmt::skip]
    fn describe(self) -> Description {
        let (name, status, transient, title, advice) = match self {
            Self::KeyRequired => ("key_required", 400, false, "An idempotency key is required",
                "Give each operation its own key, and send the same key when you retry."),
            Self::KeyInvalid => ("key_invalid", 400, false, "The idempotency key is invalid",
                "Send one short key, such as a UUID."),
            Self::CallerInvalid => ("caller_invalid", 401, false, "The bearer token is not valid",
                "Get a new token and retry with the same key."),
            Self::BodyTimeout => ("body_timeout", 408, false, "The request body stopped arriving",
                "Nothing was sent. Retry with the same key."),
            Self::BodyTooLarge => ("body_too_large", 413, false, "The request body is too large",
                "Nothing was sent. Send a smaller body."),
            Self::KeyReused => ("key_reused", 422, false, "The key belongs to a different request",
                "Repeat the first request unchanged, or use a new key for a new operation."),
            Self::InProgress => ("in_progress", 409, true, "The first request is still running",
                "Retry with the same key to get its answer."),
            Self::DuplicateReference => ("duplicate_reference", 409, false, "The reference is already used",
                "Use the existing record, or send another reference."),
            Self::QuotaExceeded => ("quota_exceeded", 429, false, "The daily quota of keys is used up",
                "Nothing was sent. Retry with the same key after midnight UTC."),
            Self::UpstreamUnreachable => ("upstream_unreachable", 502, true, "The service cannot be reached",
                "Nothing was sent. Retry with the same key."),
            Self::OutcomeUnknown => ("outcome_unknown", 502, false, "The request may or may not have run",
                "Do not switch to a new key. Retry with the same one later, or ask the service's operator."),
            Self::UpstreamTimeout => ("upstream_timeout", 504, true, "The service has not answered yet",
                "The request may still be running. Retry with the same key."),
            Self::StoreUnavailable => ("store_unavailable", 503, true, "Duplicates cannot be checked for now",
                "Nothing was sent. Retry with the same key."),
            Self::Overloaded => ("overloaded", 503, true, "Too many writes are in flight",
                "Nothing was sent. Retry with the same key."),
        };
        Description { name, status, transient, title, advice }
    }

    /// The refusal, with the record or reference that is its cause.
    pub fn about(self, record: RecordId) -> Refusal {
        let record = Some(record);
        Refusal { record, ..self.into() }
    }

    pub fn because(self, cause: String) -> Refusal {
        let cause = Some(cause);
        Refusal { cause, ..self.into() }
    }
}

impl From<Code> for Refusal {
    fn from(code: Code) -> Self {
        Self {
            code,
            record: None,
            retry_after: (code.describe().transient).then_some(Duration::from_secs(1)),
            id: None,
            cause: None,
        }
    }
}

impl Refusal {
    /// The answer, in the route's own error format if it has one.
    pub fn to_response(&self, policy: &Policy) -> Response<Body> {
        let (description, format) = (self.code.describe(), policy.errors.get(&self.code));
        let status = format.and_then(|f| f.status).unwrap_or(description.status);
        let (media_type, text) = match format.and_then(|format| format.body.as_ref()) {
            Some(body) => ("application/json", self.fill(body)),
            None => ("application/problem+json", self.problem(status)),
        };
        let mut response = Response::new(body::full(text));
        *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        let fields = response.headers_mut();
        fields.insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
        fields.insert(headers::ERROR, HeaderValue::from_static(description.name));
        let record = self.record.and_then(|id| id.to_string().parse().ok());
        fields.extend(record.map(|id| (headers::RECORD, id)));
        fields.extend((self.retry_seconds()).map(|seconds| (RETRY_AFTER, seconds.into())));
        if self.code == Code::CallerInvalid {
            let challenge = HeaderValue::from_static("Bearer error=\"invalid_token\"");
            fields.insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }

    /// Rounded up, so that a client that obeys is never early.
    fn retry_seconds(&self) -> Option<u64> {
        (self.retry_after).map(|wait| (wait.as_secs_f64().ceil() as u64).max(1))
    }

    /// RFC 9457 problem details.
    fn problem(&self, status: u16) -> String {
        let Description { title, advice, .. } = self.code.describe();
        let detail = (self.cause.as_ref()).map_or(advice.into(), |c| format!("{c} {advice}"));
        let mut problem =
            json!({ "status": status, "title": title, "detail": detail, "code": self.code });
        if self.code == Code::DuplicateReference {
            problem["id"] = "{id}".into();
        }
        self.fill(&problem)
    }

    /// Writes JSON by hand so that an id is passed on digit for digit.
    fn fill(&self, template: &Value) -> String {
        match template {
            Value::String(text) if text == "{id}" => self.id.as_deref().unwrap_or("null").into(),
            Value::String(text) => Value::from(self.fill_text(text)).to_string(),
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.fill(item)).collect();
                format!("[{}]", items.join(","))
            }
            Value::Object(members) => {
                let member = |(name, value)| format!("{}:{}", json!(name), self.fill(value));
                let members: Vec<_> = members.iter().map(member).collect();
                format!("{{{}}}", members.join(","))
            }
            other => other.to_string(),
        }
    }

    fn fill_text(&self, text: &str) -> String {
        let id = self.id.as_deref().filter(|&id| id != "null").unwrap_or("");
        let id = serde_json::from_str(id).unwrap_or_else(|_| id.to_owned());
        let record = self.record.map(|record| record.to_string());
        let retry_after = self.retry_seconds().map(|seconds| seconds.to_string());
        // The id comes from outside, so it goes in last, where nothing reads it as a template.
        text.replace("{record}", &record.unwrap_or_default())
            .replace("{retry_after}", &retry_after.unwrap_or_default())
            .replace("{id}", &id)
    }
}

/// Finds what looks like a placeholder but is none.
pub fn check_error_body(template: &Value) -> Result<(), String> {
    let is_wrong = |after_brace: &&str| {
        let known = ["id}", "record}", "retry_after}"];
        after_brace.starts_with(char::is_alphabetic)
            && !known.iter().any(|name| after_brace.starts_with(name))
    };
    match template {
        Value::String(text) if text.split('{').skip(1).any(|after| is_wrong(&after)) => Err(
            format!("{text:?} has a placeholder other than {{id}}, {{record}} and {{retry_after}}"),
        ),
        Value::Array(items) => items.iter().try_for_each(check_error_body),
        Value::Object(members) => members.values().try_for_each(check_error_body),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(id: &str, template: Value) -> String {
        let mut refusal = Code::DuplicateReference.about(RecordId([0xab; 16]));
        refusal.id = Some(id.into());
        refusal.retry_after = Some(Duration::from_millis(1001));
        refusal.fill(&template)
    }

    #[test]
    fn a_lone_id_keeps_its_type_and_its_digits() {
        let id = "123456789012345678901234567890";
        assert_eq!(
            filled(id, json!({"a": ["{id}", "#{id} in {retry_after}s", 1]})),
            format!(r##"{{"a":[{id},"#{id} in 2s",1]}}"##)
        );
    }

    #[test]
    fn an_id_stays_text() {
        assert_eq!(
            filled(r#""\"{record}""#, json!("{id} {record}")),
            format!(r#""\"{{record}} {}""#, "ab".repeat(16))
        );
    }
}
