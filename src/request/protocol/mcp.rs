//! The Model Context Protocol over HTTP: JSON-RPC whose only writes are tool calls, and whose
//! result may come at the end of an event stream.

use std::sync::LazyLock;

use bytes::Bytes;
use http::HeaderName;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{json, value::RawValue};

use super::{
    batch,
    jsonrpc::{self, ID, JSON, JsonRpc, METHOD, VERSION},
    message::{
        Answer, Asked, Dialect, Envelope, Message, Protocol, Shaped, Stored, Unwrapped, Worded,
    },
};
use crate::{
    base::{
        body::input::ReadError, digest::Hasher, headers::is_event_stream, outcome::Code,
        text::without_bom,
    },
    policy::{FieldPath, FieldPattern},
    request::{body::read::Reader, head::Head},
};

pub const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");

pub static TOOL: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("params.name"));

/// A server makes it anew each time that it asks for input, and may keep earlier input in it. So a
/// call that differs in nothing else may be a retry, or another write.
pub static STATE: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("params.requestState"));

const NO_DETOUR: &str =
    "Do not try again another way: not with other arguments, and not with another tool.";

pub struct Mcp;

impl Protocol for Mcp {
    fn per_try(&self) -> Vec<FieldPattern> {
        ["id", "params._meta", "params.requestState"].into_iter().flat_map(str::parse).collect()
    }

    fn fields(&self) -> Vec<&'static FieldPath> {
        vec![&ID, &METHOD, &VERSION, &TOOL, &STATE]
    }

    fn read(&self, _: Head<'_>, reader: Reader<'_>) -> Result<Message, ReadError> {
        jsonrpc::read_call(reader)
    }

    fn unwrap(&self, _: Head<'_>, reader: Reader<'_>, whole: &Message) -> Unwrapped {
        jsonrpc::read_batch(reader, whole)
    }

    fn hash_operation(&self, request: &Asked<'_>, hasher: &mut Hasher) {
        hasher.field(request.message.identity_of(&TOOL));
    }

    fn lets_pass(&self, message: &Message, _: bool) -> bool {
        !message.envelopes.each().iter().any(|it| it.is_tool_call)
    }

    fn must_read(&self) -> bool {
        true
    }

    fn open(&self, answer: Answer<'_>) -> Option<Vec<Bytes>> {
        if is_event_stream(answer.headers) {
            Some(replies_in(answer.body))
        } else {
            batch::open(answer)
        }
    }

    /// Progress and the server's own questions belong to the first try, so a replay is no stream.
    fn to_store(&self, answer: Answer<'_>) -> Option<Bytes> {
        if !is_event_stream(answer.headers) {
            return JsonRpc.to_store(answer).or_else(|| Some(answer.body.clone()));
        }
        let mut replies = replies_in(answer.body);
        match answer.to.is_batch() {
            true => batch::with_positions(
                &[b"[", &*replies.join(&b','), b"]"].concat(),
                answer.to.each(),
            ),
            false => replies.pop(),
        }
    }

    fn to_replay(&self, stored: Stored<'_>, call: &Envelope) -> Option<(&'static str, String)> {
        let result = match stored {
            Stored::Sent(json) | Stored::Found(json) if jsonrpc::is_reply(json) => {
                return JsonRpc.to_replay(stored, call);
            }
            Stored::Sent(text @ [_, ..]) | Stored::Found(text) => {
                let text = String::from_utf8_lossy(text);
                let value = match serde_json::from_str::<&RawValue>(&text).map(RawValue::get) {
                    Ok(object) if object.starts_with('{') => object.into(),
                    Ok(other) => format!(r#"{{"result":{other}}}"#),
                    Err(_) => json!({ "result": text }).to_string(),
                };
                let mut result = tool_result(&text, false);
                result.pop();
                format!(r#"{result},"structuredContent":{value}}}"#)
            }
            // A client would refuse any other result that does not fit the tool's schema.
            Stored::Sent(_) | Stored::Omitted => tool_result(
                &format!(
                    "This tool call has already been carried out, but its result cannot be shown again. {NO_DETOUR}"
                ),
                true,
            ),
        };
        Some((JSON, jsonrpc::reply(call, "result", &result)))
    }

    /// A client hands a tool's result to its model, but may well send a call again after an error.
    fn refuse(&self, worded: &Worded<'_>, dialect: &Dialect) -> Shaped {
        let each = |worded: &Worded<'_>| {
            let (result, error) = (tool_result(&for_a_model(worded), true), jsonrpc::error(worded));
            move |call: &Envelope| match call.is_tool_call {
                true => jsonrpc::reply(call, "result", &result),
                false => error(call),
            }
        };
        // A client gets a new token only after a 401.
        let is_reply = dialect.calls.each().iter().any(|it| it.id.is_some())
            && worded.refusal.code != Code::CallerInvalid;
        (
            if is_reply { 200 } else { worded.status },
            JSON,
            batch::refuse(worded, &dialect.calls, each),
        )
    }
}

/// Those of a stream's events that are replies, and neither requests nor notifications.
fn replies_in(stream: &[u8]) -> Vec<Bytes> {
    #[derive(Deserialize)]
    struct Event {
        method: Option<IgnoredAny>,
    }
    let is_reply = |json: &[u8]| {
        serde_json::from_slice::<Event>(json).is_ok_and(|it| it.method.is_none())
            && jsonrpc::is_reply(json)
    };
    let (mut replies, mut data) = (Vec::new(), Vec::new());
    for line in lines(without_bom(stream)).chain([&b""[..]]) {
        if let Some(more) = line.strip_prefix(b"data:") {
            data.extend(more.iter().chain(b"\n"));
        } else if line.is_empty() {
            let event = Bytes::copy_from_slice(data.trim_ascii());
            let in_batch = batch::replies(&event).map(|all| {
                Vec::from_iter(all.iter().map(|it| event.slice_ref(it.get().as_bytes())))
            });
            replies.extend(
                in_batch.unwrap_or(vec![event.clone()]).into_iter().filter(|it| is_reply(it)),
            );
            data.clear();
        }
    }
    replies
}

/// They end in CRLF, LF or CR.
fn lines(stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = stream.split(|&byte| byte == b'\n').map(|it| it.strip_suffix(b"\r").unwrap_or(it));
    lines.flat_map(|it| it.split(|&byte| byte == b'\r'))
}

fn tool_result(text: &str, is_error: bool) -> String {
    json!({ "resultType": "complete", "content": [{ "type": "text", "text": text }], "isError": is_error })
        .to_string()
}

fn for_a_model(Worded { refusal, .. }: &Worded<'_>) -> String {
    const STOP: &str = "Stop, and ask the user to check whether it did.";
    let (finding, advice) = match refusal.code {
        Code::InProgress => (
            "This same tool call is still running.",
            "Wait, and then repeat exactly this call to get its result.",
        ),
        Code::KeyReused | Code::DuplicateReference => (
            "A tool call like this one has been made before, so this one was not run.",
            "Stop, and ask the user what to do.",
        ),
        Code::OutcomeUnknown | Code::UpstreamTimeout => {
            ("This tool call may already have taken effect.", STOP)
        }
        _ if refusal.record.is_some() => {
            ("An earlier try of this tool call may have taken effect.", STOP)
        }
        _ if refusal.should_retry() => {
            ("This tool call was not run.", "Repeat exactly this call later, or tell the user.")
        }
        _ => ("This tool call was not run.", "Stop, and tell the user."),
    };
    let record = refusal.record.map(|id| format!(", record {id}")).unwrap_or_default();
    let (code, title) = (refusal.code.as_str(), refusal.title(false));
    format!("{finding} {NO_DETOUR} {advice} ({code}: {title}{record})")
}
