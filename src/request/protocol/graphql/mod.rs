//! GraphQL: alone, in a batch, with files, or by its hash.

mod document;
mod persisted;
mod upload;

use std::sync::LazyLock;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::json;

use self::document::{Parse, parse, parse_described};
use super::{
    batch,
    message::{
        Answer, Asked, Dialect, Envelope, Message, Operation, Protocol, Shaped, Unwrapped, Worded,
    },
};
use crate::{
    base::{body::input::ReadError, digest::Hasher, headers::split_parameters, text::without_bom},
    policy::FieldPath,
    request::{
        body::{
            form,
            media_type::Syntax,
            mime::{LineEnds, PartReader},
            multipart,
            read::{ParsedBody, Reader},
        },
        head::Head,
    },
};

/// What stands for the document of an automatic persisted query.
static HASH: LazyLock<FieldPath> =
    LazyLock::new(|| FieldPath::known("extensions.persistedQuery.sha256Hash"));
static OPERATION_NAME: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("operationName"));

pub struct GraphQl;

impl Protocol for GraphQl {
    fn fields(&self) -> Vec<&'static FieldPath> {
        vec![&HASH, &OPERATION_NAME]
    }

    fn read(&self, head: Head<'_>, reader: Reader<'_>) -> Result<Message, ReadError> {
        let body = reader.read()?;
        Ok(message(operation(head, reader, &body, parse)?, body))
    }

    fn unwrap(&self, head: Head<'_>, reader: Reader<'_>, whole: &Message) -> Unwrapped {
        let read_json = |json: &[u8]| read_json(reader, json).transpose();
        match &reader.format.syntax {
            _ if is_in_target(head, whole.body.text(&OPERATION_NAME)) => Ok(None),
            Syntax::Upload { boundary } => read_upload(reader, boundary, whole),
            Syntax::Json if whole.body.shape.is_array || whole.is_persisted => {
                reader.json(read_json)?.transpose()
            }
            _ if whole.operation != Operation::Unread => Ok(None),
            _ => {
                let described = operation(head, reader, &whole.body, parse_described)?;
                Ok(described.map(|operation| Message { operation, ..whole.clone() }))
            }
        }
    }

    fn hash_operation(&self, Asked { message, has_key, .. }: &Asked<'_>, hasher: &mut Hasher) {
        match message.is_persisted && *has_key {
            true => _ = hasher.field(message.identity_of(&HASH)),
            false => message.operation.names().iter().for_each(|name| _ = hasher.field(name)),
        }
    }

    /// A query passes. So does what may be one, unless it has a key or must have one.
    fn lets_pass(&self, message: &Message, needs_key: bool) -> bool {
        match message.operation {
            Operation::Query => true,
            Operation::Unread => !needs_key,
            Operation::Named(_) => false,
        }
    }

    fn must_read(&self) -> bool {
        true
    }

    fn open(&self, answer: Answer<'_>) -> Option<Vec<Bytes>> {
        batch::open(answer)
    }

    fn refuse(&self, worded: &Worded<'_>, dialect: &Dialect) -> Shaped {
        let each = |Worded { refusal, message, .. }: &Worded<'_>| {
            let (message, extensions) =
                (json!(message), refusal.details(json!({ "code": refusal.code })));
            let reply =
                format!(r#"{{"errors":[{{"message":{message},"extensions":{extensions}}}]}}"#);
            move |_: &Envelope| reply.clone()
        };
        (worded.status, "application/json", batch::refuse(worded, &dialect.calls, each))
    }
}

fn message(operation: Option<Operation>, body: ParsedBody) -> Message {
    let is_persisted = body.field(&HASH).is_some();
    Message { operation: operation.unwrap_or_default(), is_persisted, ..body.into() }
}

fn operation(
    head: Head<'_>,
    reader: Reader<'_>,
    body: &ParsedBody,
    parse: Parse,
) -> Result<Option<Operation>, ReadError> {
    let label = head.headers.get(CONTENT_TYPE).map_or(&[][..], |it| it.as_bytes());
    let is_document = split_parameters(label).0.eq_ignore_ascii_case(b"application/graphql");
    reader.input.whole(|content| match reader.format.syntax {
        _ if is_in_target(head, body.text(&OPERATION_NAME)) => None,
        Syntax::Json => Posted::of(content)?.operation(parse),
        Syntax::Form => Posted::of_form(content)?.operation(parse),
        _ => parse(str::from_utf8(content).ok().filter(|_| is_document)?, None),
    })
}

/// One request, or a batch of them.
fn read_json(reader: Reader<'_>, json: &[u8]) -> Unwrapped {
    match json.trim_ascii_start() {
        [b'[', ..] => batch::read(json, |call| read_call(reader, call)),
        _ => read_call(reader, json).map(Some),
    }
}

fn read_call(reader: Reader<'_>, json: &[u8]) -> Result<Message, ReadError> {
    let read = |json: &[u8]| reader.with_json(json, |it| it.read());
    let body = read(json)?;
    let Some(posted) = Posted::of(json) else { return Ok(body.into()) };
    let parsed = posted.operation(parse_described);
    // A false hash must teach the proxy nothing about the true one's document.
    let is_true =
        |hash: &&str| posted.query.as_ref().is_none_or(|it| persisted::is_hash_of(hash, it));
    let Some(hash) = body.text(&HASH).filter(is_true).filter(|_| !body.shape.is_ambiguous) else {
        return Ok(message(parsed, body));
    };
    let operation = persisted::operation(hash, posted.operation_name.as_deref(), parsed);
    Ok(message(Some(operation), read(persisted::by_hash(json, hash).as_deref().unwrap_or(json))?))
}

fn read_upload(reader: Reader<'_>, boundary: &[u8], whole: &Message) -> Unwrapped {
    let parts = reader.input.stream(|body| {
        multipart::parts(
            &mut PartReader::new(body, boundary, LineEnds::CrlfOrLf)?,
            &upload::MESSAGE_PARTS,
        )
    })?;
    let parts = parts.unwrap_or_default();
    let Some((json, attachments)) = upload::resolve(&parts) else {
        // Some servers take the fields of a form, with files beside them.
        let text = |name| str::from_utf8(upload::content(&parts, name)?).ok();
        let operation = text("query").and_then(|it| parse_described(it, text("operationName")));
        return Ok(operation.map(|operation| Message { operation, ..whole.clone() }));
    };
    let mut message = read_json(reader, &json)?;
    if let Some(Message { body, batch, .. }) = &mut message {
        let bodies = batch.first_mut().map(|it| &mut it.body).into_iter().chain([body]);
        bodies.for_each(|it| it.add_attachments(attachments.clone()));
    }
    Ok(message)
}

/// Servers differ in whether the target or the body wins, so the target may only repeat the body's
/// `operationName`.
fn is_in_target(head: Head<'_>, operation_name: Option<&str>) -> bool {
    form::pairs(head.query()).any(|(name, value)| match &*name {
        b"operationName" => operation_name.is_none_or(|it| *value != *it.as_bytes()),
        name => name == b"query",
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Posted {
    query: Option<String>,
    operation_name: Option<String>,
}

impl Posted {
    fn of(json: &[u8]) -> Option<Self> {
        let json = without_bom(json).trim_ascii_start();
        // serde would also take an array for the two members.
        serde_json::from_slice(json).ok().filter(|_| json.starts_with(b"{"))
    }

    /// `None` if it repeats one of the two.
    fn of_form(body: &[u8]) -> Option<Self> {
        let value = |wanted: &str| {
            let mut named = form::pairs(body).filter(|(name, _)| *name == wanted.as_bytes());
            let first = named.next().map(|(_, value)| String::from_utf8_lossy(&value).into_owned());
            named.next().is_none().then_some(first)
        };
        Some(Self { query: value("query")?, operation_name: value("operationName")? })
    }

    fn operation(&self, parse: Parse) -> Option<Operation> {
        parse(self.query.as_ref()?, self.operation_name.as_deref())
    }
}
