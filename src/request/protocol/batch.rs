//! Several calls in one JSON array, as JSON-RPC and GraphQL have them.
//!
//! A retry may number its calls anew, and a server may answer them in any order. So a stored answer
//! has each call's position in place of its id.

use std::collections::HashMap;

use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::message::{Answer, Envelope, Envelopes, Message, Operation, Unwrapped, Worded};
use crate::{
    base::{
        body::input::{MAX_CALLS, MAX_KEPT, ReadError},
        digest::Hasher,
        text::{span_in, splice, without_bom},
    },
    policy::{FieldPath, scalar_text, select},
    request::body::read::{ParsedBody, Shape},
};

const POSITION: &str = "idemproxy:";
/// In the refusal of a larger batch, each call gets the code alone.
const MAX_EXPLAINED: usize = 100;

/// `None` unless `json` is an array with something in it.
pub fn read(json: &[u8], read_call: impl Fn(&[u8]) -> Result<Message, ReadError>) -> Unwrapped {
    let Some(calls) = split(json)? else { return Ok(None) };
    let (mut batch, mut kept) = (Vec::with_capacity(calls.len()), 0);
    for call in calls {
        let mut call = read_call(call.get().as_bytes())?;
        call.body.members = Default::default();
        kept += call.size_of_texts();
        if kept > MAX_KEPT {
            return Err(ReadError::BatchTooLarge);
        }
        batch.push(call);
    }
    let envelopes = batch.iter().flat_map(|it| it.envelopes.each()).cloned().collect();
    Ok(Some(Message {
        body: joined(&batch),
        operation: operation(&batch),
        is_persisted: batch.iter().any(|it| it.is_persisted),
        envelopes: Envelopes::Batch(envelopes),
        batch,
        is_unwrapped: false,
    }))
}

/// They are counted first, which takes no memory.
fn split(json: &[u8]) -> Result<Option<Vec<&RawValue>>, ReadError> {
    match serde_json::from_slice::<Vec<IgnoredAny>>(without_bom(json)).map(|it| it.len()) {
        Ok(0) | Err(_) => Ok(None),
        Ok(..=MAX_CALLS) => Ok(serde_json::from_slice(without_bom(json)).ok()),
        Ok(_) => Err(ReadError::BatchTooLarge),
    }
}

/// The replies in the answer to a batch.
pub fn replies(json: &[u8]) -> Option<Vec<&RawValue>> {
    split(json).ok()?
}

fn joined(batch: &[Message]) -> ParsedBody {
    let (mut body, mut hasher) = (ParsedBody::unread(), Hasher::new("batch"));
    for call in batch {
        hasher.field(call.body.digest.0);
        body.fields.add_all(&call.body.fields);
    }
    let shape = Shape { is_well_formed: true, has_fields: true, ..Shape::default() };
    ParsedBody { digest: hasher.finish(), shape, ..body }
}

fn operation(batch: &[Message]) -> Operation {
    let mut each = batch.iter().map(|it| &it.operation);
    match each.clone().any(|it| matches!(it, Operation::Named(_))) {
        true => Operation::Named(each.flat_map(Operation::names).cloned().collect()),
        false if each.all(|it| *it == Operation::Query) => Operation::Query,
        false => Operation::Unread,
    }
}

pub fn open(Answer { body, to, .. }: Answer<'_>) -> Option<Vec<Bytes>> {
    let replies = replies(body).filter(|_| to.is_batch())?;
    Some(replies.iter().map(|it| body.slice_ref(it.get().as_bytes())).collect())
}

/// Whether a reply shows that its call has run, whatever status the whole batch has.
pub fn has_run(reply: &[u8]) -> bool {
    ["result", "data"]
        .into_iter()
        .any(|name| select(reply, Some(&FieldPath::known(name))).found().is_some())
}

/// The answer with positions in place of ids. Calls that share an id are taken in order.
pub fn with_positions(json: &[u8], calls: &[Envelope]) -> Option<Bytes> {
    let mut positions = HashMap::<_, Vec<usize>>::new();
    for (position, call) in calls.iter().enumerate().rev() {
        let id = call.id.as_deref().and_then(|id| serde_json::from_str(id).ok());
        id.into_iter().for_each(|id| positions.entry(compared(id)).or_default().push(position));
    }
    let edits = replies(json)?.into_iter().filter_map(|reply| {
        let id = id_of(reply.get().as_bytes())?;
        let position = positions.get_mut(&compared(id))?.pop()?;
        Some((span_in(json, id.get().as_bytes()), format!("\"{POSITION}{position}\"")))
    });
    Some(splice(json, edits).into())
}

/// Of the call that a stored reply belongs to.
pub fn position_of(reply: &RawValue) -> Option<usize> {
    scalar_text(id_of(reply.get().as_bytes())?)?.strip_prefix(POSITION)?.parse().ok()
}

/// `None` if there is none, or it is `null`.
pub fn id_of(reply: &[u8]) -> Option<&RawValue> {
    #[derive(Deserialize)]
    struct Reply<'a> {
        #[serde(borrow)]
        id: Option<&'a RawValue>,
    }
    serde_json::from_slice::<Reply<'_>>(reply).ok()?.id
}

/// A server may spell an id anew, but `1` is not `"1"`.
fn compared(id: &RawValue) -> (bool, Option<String>) {
    (id.get().starts_with('"'), scalar_text(id))
}

/// A reply to every call that expects one. Empty if none does. `each` gives what makes them, so that
/// what they share is put together once.
pub fn refuse<F: Fn(&Envelope) -> String>(
    worded: &Worded<'_>,
    calls: &Envelopes,
    each: impl FnOnce(&Worded<'_>) -> F,
) -> String {
    let is_brief = calls.each().len() > MAX_EXPLAINED;
    let message = if is_brief { worded.refusal.code.as_str() } else { worded.message };
    let expecting = calls.each().iter().filter(|it| !it.is_notification);
    let replies = Vec::from_iter(expecting.map(each(&Worded { message, ..*worded }))).join(",");
    if calls.is_batch() && !replies.is_empty() { format!("[{replies}]") } else { replies }
}
