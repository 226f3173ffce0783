//! `response.echo`: puts a retry's own values into its replay, and changes no other byte.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use encoding_rs::Encoding;
use http::HeaderMap;

use super::{
    batch,
    jsonrpc::ID,
    message::{Envelopes, FIELD_SIZE, Message},
};
use crate::{
    base::{
        text::{span_in, splice, without_bom},
        xml::{self, Item},
    },
    policy::{Document, FieldPath, Followed, Policy},
    request::body::{fields::Value, media_type::Format, related::Related},
};

/// Fields of the answer to one call, each with what the retry has for it.
type Echoed = Box<[(FieldPath, Value)]>;

/// For each call. `None` if none has anything to echo.
#[derive(Clone, Default)]
pub struct Echo(Option<Arc<[Echoed]>>);

impl Echo {
    pub fn new(policy: &Policy, message: &Message) -> Self {
        let is_batch = message.envelopes.is_batch();
        if policy.response.echo.is_empty() && !is_batch {
            return Self::default();
        }
        let of_call = |call: &Message| {
            let value = |(field, source): &(FieldPath, _)| {
                Some((field.clone(), call.body.field(source)?.clone()))
            };
            // A stored batch has positions for ids, whatever its route echoes.
            let id =
                call.envelopes.each().first().and_then(|it| it.id.as_deref()).filter(|_| is_batch);
            let id = id.map(|id| (ID.clone(), Value::composite(b"").spelled(id.as_bytes())));
            let listed = policy.response.echo.iter().filter(|it| id.is_none() || it.0 != *ID);
            Vec::from_iter(listed.filter_map(value)).into_iter().chain(id).collect()
        };
        let all: Arc<[Echoed]> = message.calls().iter().map(of_call).collect();
        Self(all.iter().any(|it| !it.is_empty()).then_some(all))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let values = self.0.iter().flat_map(|all| all.iter().flatten());
        values.map(|(_, value)| FIELD_SIZE + value.size_of_texts()).sum()
    }

    /// `None` if the decoded body has none of the fields.
    pub fn apply(&self, headers: &HeaderMap, body: &[u8], calls: &Envelopes) -> Option<Vec<u8>> {
        if calls.is_batch() {
            return self.in_batch(body);
        }
        let Some(Related { root, encoding, .. }) = Related::of_answer(headers, body) else {
            return in_message(self.of_call(0)?, body, Format::of(headers, None).encoding());
        };
        let start = memchr::memmem::find(body, &root)?;
        Some(splice(
            body,
            [(start..start + root.len(), in_message(self.of_call(0)?, &root, encoding)?)],
        ))
    }

    fn of_call(&self, position: usize) -> Option<&Echoed> {
        self.0.as_ref()?.get(position)
    }

    /// Replies that have no ids are in the order of their calls.
    fn in_batch(&self, body: &[u8]) -> Option<Vec<u8>> {
        let edits = batch::replies(body)?.into_iter().enumerate().filter_map(|(index, reply)| {
            let json = reply.get().as_bytes();
            let position =
                batch::position_of(reply).or(batch::id_of(json).is_none().then_some(index))?;
            Some((span_in(body, json), in_message(self.of_call(position)?, json, None)?))
        });
        Some(splice(body, edits))
    }
}

fn in_message(echoed: &Echoed, body: &[u8], charset: Option<&'static Encoding>) -> Option<Vec<u8>> {
    echoed.iter().fold(None, |changed: Option<Vec<u8>>, (field, value)| {
        let body = changed.as_deref().unwrap_or(body);
        in_json(body, field, value).or_else(|| in_xml(body, charset, field, value)).or(changed)
    })
}

fn in_json(body: &[u8], field: &FieldPath, value: &Value) -> Option<Vec<u8>> {
    let json = serde_json::from_slice(without_bom(body)).ok()?;
    let Followed::Value(found) = Document::Json(json).follow(Some(field)) else { return None };
    Some(splice(body, [(span_in(body, found.get().as_bytes()), value.to_json()?)]))
}

fn in_xml(
    body: &[u8],
    charset: Option<&'static Encoding>,
    field: &FieldPath,
    value: &Value,
) -> Option<Vec<u8>> {
    let (text, encoding) = xml::decode(body, charset)?;
    let encode = |text: &str| -> Vec<u8> {
        match encoding.name() {
            "UTF-16LE" => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "UTF-16BE" => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => encoding.encode(text).0.into(),
        }
    };
    let span = find(&text, field)?;
    let mark = Encoding::for_bom(body).map_or(0, |(_, length)| length);
    let changed =
        [&text[..span.start], &xml::escape(value.text.as_ref()?), &text[span.end..]].concat();
    Some([&body[..mark], &encode(&changed)].concat())
}

/// Where the content of the first element or attribute at this path lies.
fn find(text: &str, field: &FieldPath) -> Option<Range<usize>> {
    // Each name, with how many of its repeats are still to be passed over.
    let mut steps: Vec<(&str, usize)> = Vec::new();
    for step in field.pattern().steps() {
        match (step.parse(), steps.last_mut()) {
            (Ok(index), Some(last)) => last.1 = index,
            _ => steps.push((step, 0)),
        }
    }
    let attribute = steps.pop_if(|(name, _)| name.starts_with('@')).map(|(name, _)| &name[1..]);
    let (mut depth, mut matched, mut found) = (0, 0, None);
    xml::walk(text, |item| {
        match item {
            Item::Open(element) => {
                if let Some((_, skip)) = steps
                    .get_mut(depth)
                    .filter(|(name, _)| depth == matched && *name == element.name)
                {
                    matched += usize::from(*skip == 0);
                    *skip = skip.saturating_sub(1);
                }
                depth += 1;
                if let Some(name) = attribute.filter(|_| matched == steps.len()) {
                    found = element
                        .attributes
                        .iter()
                        .find(|it| it.name == name)
                        .map(|it| it.span.clone());
                    return ControlFlow::Break(());
                }
            }
            Item::Close(content) if depth == matched => {
                found = content.filter(|_| matched == steps.len());
                return ControlFlow::Break(());
            }
            Item::Close(_) => depth -= 1,
            Item::Text(_) | Item::Instruction(_) => {}
        }
        ControlFlow::Continue(())
    })?;
    found
}
