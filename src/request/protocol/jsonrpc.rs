//! JSON-RPC 1.0 and 2.0.

use std::sync::LazyLock;

use bytes::Bytes;
use http::HeaderMap;
use serde::{Deserialize, Deserializer};
use serde_json::{json, value::RawValue};

use super::{
    batch,
    message::{
        Answer, Asked, Dialect, Envelope, Envelopes, Message, Protocol, Shaped, Stored, Unwrapped,
        Worded,
    },
};
use crate::{
    base::{
        body::input::ReadError,
        digest::Hasher,
        text::{span_in, splice, without_bom},
    },
    policy::{Document, FieldPath, FieldPattern, Followed},
    request::{body::read::Reader, head::Head},
};

pub const JSON: &str = "application/json";

pub static ID: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("id"));
pub static METHOD: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("method"));
pub static VERSION: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("jsonrpc"));

pub struct JsonRpc;

impl Protocol for JsonRpc {
    fn per_try(&self) -> Vec<FieldPattern> {
        vec![ID.pattern().clone()]
    }

    fn fields(&self) -> Vec<&'static FieldPath> {
        vec![&ID, &METHOD, &VERSION]
    }

    fn read(&self, _: Head<'_>, reader: Reader<'_>) -> Result<Message, ReadError> {
        read_call(reader)
    }

    fn unwrap(&self, _: Head<'_>, reader: Reader<'_>, whole: &Message) -> Unwrapped {
        read_batch(reader, whole)
    }

    fn hash_operation(&self, request: &Asked<'_>, hasher: &mut Hasher) {
        hasher.field(request.message.identity_of(&METHOD));
    }

    fn open(&self, answer: Answer<'_>) -> Option<Vec<Bytes>> {
        batch::open(answer)
    }

    fn to_store(&self, Answer { body, to, .. }: Answer<'_>) -> Option<Bytes> {
        to.is_batch().then(|| batch::with_positions(body, to.each()))?
    }

    fn to_replay(&self, stored: Stored<'_>, call: &Envelope) -> Option<(&'static str, String)> {
        let body = match stored {
            _ if call.is_notification => String::new(),
            Stored::Omitted => return None,
            Stored::Sent([]) => {
                let error = json!({ "code": -32000, "message": "It has run as a notification, which has no result." });
                reply(call, "error", &error.to_string())
            }
            Stored::Found(json) if !is_reply(json) => {
                reply(call, "result", str::from_utf8(json).ok()?)
            }
            Stored::Sent(json) | Stored::Found(json) => {
                // `response.echo` finds no value in such an id.
                let id = call.id.as_deref().filter(|&id| id == "null" || id == r#""""#)?;
                let first = span_in(json, batch::id_of(without_bom(json))?.get().as_bytes());
                String::from_utf8(splice(json, [(first, id)])).ok()?
            }
        };
        Some((JSON, body))
    }

    fn dialect(&self, _: &HeaderMap, message: Option<&Message>) -> Dialect {
        let calls = message.map(|message| match &message.envelopes {
            // A route may have this error format without this protocol.
            Envelopes::One(it) if it.id.is_none() => {
                Envelopes::One(Envelope { id: id(message), ..it.clone() })
            }
            calls => calls.clone(),
        });
        Dialect { calls: calls.unwrap_or_default(), ..Dialect::default() }
    }

    /// Under status 200, since many clients read no body under another.
    fn refuse(&self, worded: &Worded<'_>, dialect: &Dialect) -> Shaped {
        let body = batch::refuse(worded, &dialect.calls, error);
        (if body.is_empty() { worded.status } else { 200 }, JSON, body)
    }
}

pub fn read_call(reader: Reader<'_>) -> Result<Message, ReadError> {
    let mut message = Message::from(reader.read()?);
    let is_call = message.body.field(&METHOD).is_some();
    let is_version_1 = is_call && message.body.text(&VERSION).is_none_or(|it| it.starts_with('1'));
    let id = match id(&message) {
        None if is_call => reader.json(id_as_written)?,
        id => id,
    };
    let is_notification = is_call && id.as_deref().is_none_or(|id| is_version_1 && id == "null");
    let is_tool_call = is_tool_call(&message);
    message.envelopes =
        Envelopes::One(Envelope { id, is_notification, is_version_1, is_tool_call });
    Ok(message)
}

pub fn read_batch(reader: Reader<'_>, whole: &Message) -> Unwrapped {
    if !whole.body.shape.is_array {
        return Ok(None);
    }
    let read =
        |json: &[u8]| batch::read(json, |call| reader.with_json(call, read_call)).transpose();
    reader.json(read)?.transpose()
}

/// Which of two methods a server goes by is not known.
fn is_tool_call(Message { body, .. }: &Message) -> bool {
    body.text(&METHOD) == Some("tools/call") || body.fields.has_rivals(&METHOD)
}

fn id(message: &Message) -> Option<Box<str>> {
    message.body.field(&ID)?.to_json().map(Into::into)
}

/// For an id that is no field's value: `null`, the empty text, or one too long to keep.
fn id_as_written(call: &[u8]) -> Option<Box<str>> {
    #[derive(Deserialize)]
    struct Call<'a> {
        #[serde(borrow, deserialize_with = "even_if_null")]
        id: &'a RawValue,
    }
    fn even_if_null<'a, D: Deserializer<'a>>(value: D) -> Result<&'a RawValue, D::Error> {
        Deserialize::deserialize(value)
    }
    let Call { id } = serde_json::from_slice(call).ok()?;
    Some(if id.get() == r#""""# { id.get() } else { "null" }.into())
}

pub fn is_reply(json: &[u8]) -> bool {
    let Ok(reply) = serde_json::from_slice(without_bom(json)).map(Document::Json) else {
        return false;
    };
    let has = |name| matches!(reply.follow(Some(&FieldPath::known(name))), Followed::Value(_));
    has("result") || (has("error") && has("id"))
}

/// `member` is `result` or `error`. Version 1.0 has both, and one of them is `null`.
pub fn reply(call: &Envelope, member: &str, json: &str) -> String {
    let id = call.id.as_deref().unwrap_or("null");
    let first = match member {
        _ if !call.is_version_1 => r#""jsonrpc":"2.0""#,
        "error" => r#""result":null"#,
        _ => r#""error":null"#,
    };
    format!(r#"{{{first},"id":{id},"{member}":{json}}}"#)
}

/// What makes the error for a call.
pub fn error(
    Worded { refusal, status, message }: &Worded<'_>,
) -> impl Fn(&Envelope) -> String + use<> {
    let data = refusal.details(json!({ "code": refusal.code, "status": status }));
    let error = format!(r#"{{"code":-32000,"message":{},"data":{data}}}"#, json!(message));
    move |call| reply(call, "error", &error)
}
