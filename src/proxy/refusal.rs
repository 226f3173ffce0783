//! Writes the proxy's own answers, in the default format or the route's.

use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
};
use serde_json::{Value, json};

use super::Dialect;
use crate::{
    base::{
        body,
        body::Body,
        headers,
        outcome::{Code, Refusal},
        xml,
    },
    policy::Policy,
};

impl Refusal {
    /// The answer, in the route's own error format if it has one.
    pub fn to_response(&self, policy: &Policy, dialect: &Dialect) -> Response<Body> {
        let (description, custom) = (self.code.describe(), policy.errors.get(&self.code));
        let (usual, json) =
            (custom.and_then(|it| it.status), HeaderValue::from_static("application/json"));
        let (status, media_type, text) = match custom.map(|it| (&it.body, &it.content_type)) {
            Some((Some(Value::String(text)), Some(media_type))) => {
                let has = |name: &str| {
                    media_type.to_str().is_ok_and(|it| it.to_lowercase().contains(name))
                };
                let escape = |id: &str| match id {
                    _ if has("xml") || has("html") => xml::escape(id),
                    _ if has("json") => json!(id)
                        .to_string()
                        .strip_prefix('"')
                        .and_then(|it| it.strip_suffix('"'))
                        .unwrap_or_default()
                        .into(),
                    _ => id.into(),
                };
                (description.status, media_type.clone(), self.fill_text(text, escape))
            }
            Some((Some(body), _)) => (description.status, json, self.fill(body)),
            _ => {
                let (status, media_type, text) = self.in_format(
                    policy.error_format,
                    dialect,
                    usual.unwrap_or(description.status),
                );
                (status, HeaderValue::from_static(media_type), text)
            }
        };
        let status = usual.unwrap_or(status);
        let mut response = Response::new(body::full(text));
        *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        let fields = response.headers_mut();
        fields.insert(CONTENT_TYPE, media_type);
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
    pub(super) fn retry_seconds(&self) -> Option<u64> {
        (self.retry_after).map(|wait| (wait.as_secs_f64().ceil() as u64).max(1))
    }

    pub(super) fn id_text(&self) -> String {
        let id = self.id.as_deref().filter(|&id| id != "null").unwrap_or("");
        serde_json::from_str(id).unwrap_or_else(|_| id.to_owned())
    }

    /// Writes JSON by hand so that an id is passed on digit for digit.
    fn fill(&self, template: &Value) -> String {
        match template {
            Value::String(text) if text == "{id}" => self.id.as_deref().unwrap_or("null").into(),
            Value::String(text) => Value::from(self.fill_text(text, str::to_owned)).to_string(),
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

    fn fill_text(&self, text: &str, escape: impl Fn(&str) -> String) -> String {
        let record = self.record.map(|record| record.to_string());
        let retry_after = self.retry_seconds().map(|seconds| seconds.to_string());
        // The id comes from outside, so it goes in last, where nothing reads it as a template.
        text.replace("{record}", &record.unwrap_or_default())
            .replace("{retry_after}", &retry_after.unwrap_or_default())
            .replace("{id}", &escape(&self.id_text()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::base::digest::RecordId;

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
