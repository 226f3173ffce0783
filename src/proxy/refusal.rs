//! Writes the proxy's own answers, in the default format or the route's.

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
};
use serde_json::{Value, json};

use super::page::page;
use crate::{
    base::{
        body::{self, Body, spool::Spool},
        headers,
        outcome::{Code, Refusal},
        xml,
    },
    policy::{CustomError, ErrorFormat, Policy},
    request::{
        Dialect,
        protocol::{
            self,
            message::{Shaped, Worded},
        },
    },
};

/// The answer, in the route's own error format if it has one.
pub fn respond(
    refusal: &Refusal,
    policy: &Policy,
    dialect: &Dialect,
    spool: &Spool,
) -> Response<Body> {
    let response = shaped(refusal, policy, dialect);
    // A batch's is many times its size. Where there is no room for it, one error will also do.
    let response = match spool.try_keep(response.body()) {
        Some(kept) => response.map(|_| kept),
        None => shaped(refusal, policy, &Dialect { calls: Default::default(), ..*dialect }),
    };
    response.map(body::full)
}

fn shaped(refusal: &Refusal, policy: &Policy, dialect: &Dialect) -> Response<Bytes> {
    let (description, custom) = (refusal.code.describe(), policy.errors.get(&refusal.code));
    let chosen = custom.and_then(|it| it.status);
    let plain = chosen.unwrap_or(description.status);
    let (status, media_type, text) = match custom.and_then(|it| custom_body(refusal, it)) {
        Some((media_type, text)) => (plain, media_type, text),
        None => {
            let (status, media_type, text) =
                in_format(refusal, policy.error_format, dialect, plain);
            (chosen.unwrap_or(status), HeaderValue::from_static(media_type), text)
        }
    };
    let mut response = bodiless(refusal).map(|_| text.into());
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    response.headers_mut().insert(CONTENT_TYPE, media_type);
    response
}

/// Its status and its headers, which say all that a program needs.
pub fn bodiless(refusal: &Refusal) -> Response<Body> {
    let description = refusal.code.describe();
    let mut response =
        body::bare(StatusCode::from_u16(description.status).unwrap_or(StatusCode::BAD_GATEWAY));
    let fields = response.headers_mut();
    fields.insert(headers::ERROR, HeaderValue::from_static(description.name));
    let should_retry = if refusal.should_retry() { "true" } else { "false" };
    fields.insert(headers::SHOULD_RETRY, HeaderValue::from_static(should_retry));
    let record = refusal.record.and_then(|id| id.to_string().parse().ok());
    fields.extend(record.map(|id| (headers::RECORD, id)));
    fields.extend(refusal.retry_seconds().map(|seconds| (RETRY_AFTER, seconds.into())));
    if refusal.code == Code::CallerInvalid {
        fields.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer error=\"invalid_token\""));
    }
    response
}

/// `status` is the one that plain HTTP would have.
fn in_format(refusal: &Refusal, format: ErrorFormat, dialect: &Dialect, status: u16) -> Shaped {
    let (code, title, advice) =
        (refusal.code.as_str(), refusal.title(dialect.has_key), refusal.advice(dialect.has_key));
    let detail = refusal.cause.as_ref().map_or(advice.to_string(), |it| format!("{it} {advice}"));
    if let Some(protocol) = protocol::of_errors(format) {
        let differs =
            refusal.differs.as_ref().map(|it| format!(" It differs in {}.", it.join(", ")));
        let message = format!("{code}: {title}.{} {detail}", differs.unwrap_or_default());
        return protocol.refuse(&Worded { refusal, status, message: &message }, dialect);
    } else if format == ErrorFormat::Html {
        return (status, "text/html; charset=utf-8", page(refusal));
    }
    let problem = json!({ "status": status, "title": title, "detail": detail, "code": code });
    (status, "application/problem+json", refusal.details(problem))
}

fn custom_body(refusal: &Refusal, custom: &CustomError) -> Option<(HeaderValue, String)> {
    let (Value::String(text), Some(media_type)) = (custom.body.as_ref()?, &custom.content_type)
    else {
        return Some((
            HeaderValue::from_static("application/json"),
            fill(refusal, custom.body.as_ref()?),
        ));
    };
    let has = |name: &str| media_type.to_str().is_ok_and(|it| it.to_lowercase().contains(name));
    let escape = |id: &str| match json!(id).to_string() {
        _ if has("xml") || has("html") => xml::escape(id),
        quoted if has("json") => quoted[1..quoted.len() - 1].into(),
        _ => id.into(),
    };
    Some((media_type.clone(), fill_text(refusal, text, escape)))
}

/// Writes JSON by hand so that an id is passed on digit for digit.
fn fill(refusal: &Refusal, template: &Value) -> String {
    match template {
        Value::String(text) if text == "{id}" => refusal.id.as_deref().unwrap_or("null").into(),
        Value::String(text) => Value::from(fill_text(refusal, text, str::to_owned)).to_string(),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| fill(refusal, item)).collect();
            format!("[{}]", items.join(","))
        }
        Value::Object(members) => {
            let member = |(name, value)| format!("{}:{}", json!(name), fill(refusal, value));
            let members: Vec<_> = members.iter().map(member).collect();
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    }
}

fn fill_text(refusal: &Refusal, text: &str, escape: impl Fn(&str) -> String) -> String {
    let record = refusal.record.map(|record| record.to_string());
    let retry_after = refusal.retry_seconds().map(|seconds| seconds.to_string());
    // The id comes from outside, so it goes in last, where nothing reads it as a template.
    text.replace("{record}", &record.unwrap_or_default())
        .replace("{retry_after}", &retry_after.unwrap_or_default())
        .replace("{id}", &escape(&refusal.id_text()))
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
        fill(&refusal, &template)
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
