//! Named entries whose order matters only among those of one name: queries, forms and uploads.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::{
    fields::{Fields, Value},
    fingerprint::ByScheme,
    media_type::Charset,
    outline::Members,
    reading::Canonical,
    rules::Position,
};
use crate::base::{
    digest::{Digest, Hasher},
    text::fold_if,
};

/// Names and values as they are compared, in one buffer, since there may be millions.
#[derive(Default)]
pub struct Entries {
    bytes: Vec<u8>,
    /// The start of the name, the start of the value, and the end.
    spans: Vec<[u32; 3]>,
}

impl Entries {
    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(value);
        let span = [start, start + name.len(), self.bytes.len()];
        self.spans.push(span.map(|offset| offset as u32));
    }

    /// By name, with the repeats of a name in the order in which they came.
    pub fn sorted(&mut self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let cut = |from: u32, to: u32| &self.bytes[from as usize..to as usize];
        (self.spans).sort_unstable_by_key(|&[start, value, end]| (cut(start, value), start, end));
        (self.spans.iter()).map(move |&[start, value, end]| (cut(start, value), cut(value, end)))
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn into_canonical(mut self, domain: &str, fields: Fields) -> Canonical {
        Canonical {
            digest: Some(self.digest(domain)),
            fields,
            members: Members::of_form(&mut self),
        }
    }

    pub fn digest(&mut self, domain: &str) -> ByScheme<Digest> {
        // In `rows[][sku]=a&rows[][wrap]=yes&rows[][sku]=b`, the order says which row is wrapped.
        let (mut order, lists) = (None, memchr::memmem::Finder::new("[]"));
        for &[start, value, _] in &self.spans {
            let name = &self.bytes[start as usize..value as usize];
            if lists.find(name).is_some() {
                order.get_or_insert_with(|| Hasher::new("order")).field(name);
            }
        }
        let mut hasher = Hasher::new(domain);
        for (name, value) in self.sorted() {
            hasher.field(name).field(value);
        }
        let first = hasher.finish();
        let current = order.map_or(first, |mut order| order.field(first.0).finish());
        ByScheme { first, current }
    }
}

/// `None` if a name or a value is not text in `charset`.
pub fn parse(body: &[u8], root: Position<'_>, charset: Option<Charset>) -> Option<Canonical> {
    let (entries, fields) = entries(body, root, charset)?;
    Some(entries.into_canonical("form", fields))
}

pub fn entries(
    body: &[u8],
    root: Position<'_>,
    charset: Option<Charset>,
) -> Option<(Entries, Fields)> {
    let (mut entries, mut fields) = (Entries::default(), Fields::default());
    for (mut name, mut value) in pairs(body) {
        if let Some(charset) = charset {
            name = charset.decode(&name)?.into_owned().into();
            value = charset.decode(&value)?.into_owned().into();
        }
        let (position, name) = root.form_field(&name);
        position.read(&mut fields, || Value::scalar(&value, position.fold_values));
        if !position.is_ignored() {
            entries.push(&name, &fold_if(position.fold_values, &value));
        }
    }
    Some((entries, fields))
}

/// `None` if no parameter is compared.
pub fn query(query: &str, ignored: &[String]) -> Option<ByScheme<Digest>> {
    let mut entries = Entries::default();
    for (name, value) in pairs(query.as_bytes()).filter(|(name, _)| !is_ignored(name, ignored)) {
        entries.push(&name, &value);
    }
    (!entries.is_empty()).then(|| entries.digest("query"))
}

/// Whether `compare.ignore_query` covers a parameter.
pub fn is_ignored(name: &[u8], ignored: &[String]) -> bool {
    ignored.iter().any(|ignored| ignored == "*" || ignored.as_bytes() == name)
}

/// Decodes to bytes. Decoding to text would make `%FE` and `%FF` one replacement character.
pub fn pairs(text: &[u8]) -> impl Iterator<Item = (Cow<'_, [u8]>, Cow<'_, [u8]>)> {
    let pairs = text.split(|&byte| byte == b'&');
    pairs.filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
        (decode(name), decode(value.get(1..).unwrap_or_default()))
    })
}

fn decode(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let space = |&byte: &u8| if byte == b'+' { b' ' } else { byte };
    percent_decode(&text.iter().map(space).collect::<Vec<_>>()).collect()
}
