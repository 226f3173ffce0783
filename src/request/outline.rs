//! Short digests of a request's parts, to tell a client which of them its retry has changed.
//!
//! Each part has two bytes for its name and two for its value. They are keyed by what the store
//! never holds, so they allow no guessing, and only a request that may see the answer can read them.

use std::{collections::BTreeSet, hash::Hasher as _};

use bytes::Bytes;
use http::Uri;
use siphasher::sip::SipHasher13;

use super::{
    ParsedBody,
    form::{self, Entries},
};
use crate::policy::{BodyComparison, ComparePolicy};

/// Of a body, and of a query. With more, only "body" or "query" can be named.
pub const MAX_PARTS: usize = 32;
const MAX_NAME: usize = 100;
/// In the first byte of a name's digest.
const IS_QUERY: u8 = 0x80;

/// A body's top-level members, each with a checksum of its value as it is compared.
#[derive(Clone, Debug, Default)]
pub struct Members {
    names: Vec<u8>,
    /// Where each name ends.
    parts: Vec<(usize, u32)>,
    /// Any text parses as a form or a query, so their names may be values.
    is_form: bool,
}

/// A request's parts, and the secret for their digests.
pub struct Outline {
    secret: [u8; 16],
    body: Members,
    query: Members,
}

impl Members {
    /// Empty if there are too many.
    pub(super) fn of<'a>(members: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let (names, parts) = (Vec::with_capacity(128), Vec::with_capacity(16));
        let (mut all, mut last) = (Self { names, parts, is_form: false }, None);
        for (name, value) in members {
            match all.parts.last_mut().filter(|_| last == Some(name)) {
                Some((_, checksum)) => *checksum = checksum.rotate_left(7) ^ crc32fast::hash(value),
                None => all.push(name, value),
            }
            if all.parts.len() > MAX_PARTS {
                return Self::default();
            }
            last = Some(name);
        }
        all
    }

    pub(super) fn of_form(entries: &mut Entries) -> Self {
        Self { is_form: true, ..Self::of(entries.sorted()) }
    }

    /// `None` for what may be a value: JSON that was sent as a form, or a bare token in a query.
    fn shown<'n>(&self, name: &'n [u8], checksum: u32) -> Option<&'n str> {
        let text = str::from_utf8(name).ok().filter(|it| (1..MAX_NAME).contains(&it.len()))?;
        let is_word = text.chars().all(|it| it.is_alphanumeric() || "_-.[]$:".contains(it));
        let is_bare_token = checksum == crc32fast::hash(b"") && text.contains(char::is_numeric);
        (!self.is_form || (is_word && !is_bare_token)).then_some(text)
    }

    fn push(&mut self, name: &[u8], value: &[u8]) {
        self.names.extend_from_slice(&name[..name.len().min(MAX_NAME)]);
        self.parts.push((self.names.len(), crc32fast::hash(value)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], u32)> {
        let starts = [0].into_iter().chain(self.parts.iter().map(|&(end, _)| end));
        starts.zip(&self.parts).map(|(start, &(end, checksum))| (&self.names[start..end], checksum))
    }
}

impl Outline {
    pub fn new(secret: [u8; 16], compare: &ComparePolicy, uri: &Uri, parsed: &ParsedBody) -> Self {
        let mut body = Members::default();
        match compare.body {
            BodyComparison::Canonical if !parsed.current.members.parts.is_empty() => {
                body = parsed.current.members.clone()
            }
            BodyComparison::Canonical | BodyComparison::Exact => {
                body.push(b"", &parsed.current.digest.0)
            }
            BodyComparison::Ignore => {}
        }
        let mut query = Members::default();
        if let Some(text) = uri.query() {
            let mut entries = Entries::default();
            let compared = form::pairs(text.as_bytes())
                .filter(|(name, _)| !form::is_ignored(name, &compare.ignore_query));
            compared.for_each(|(name, value)| entries.push(&name, &value));
            query = Members::of_form(&mut entries);
            if query.parts.is_empty() && !entries.is_empty() {
                query.push(b"", &entries.digest("query").current.0);
            }
        }
        Self { secret, body, query }
    }

    /// Two bytes that stand for the secret, and four for each part.
    pub fn digests(&self) -> Bytes {
        let mut out = Vec::with_capacity(2 + 4 * (self.body.parts.len() + self.query.parts.len()));
        out.extend(self.check());
        self.parts().for_each(|(.., digest)| out.extend(digest));
        out.into()
    }

    /// What differs from the request that left these digests. `None` if its secret was another.
    pub fn differences(&self, first: &[u8]) -> Option<Vec<String>> {
        let (first, _) = first.strip_prefix(&self.check())?.as_chunks::<4>();
        let area = |is_query| if is_query { "query" } else { "body" };
        let mut names = BTreeSet::new();
        for (is_query, name, checksum, digest) in self.parts() {
            // Of a first request that was not taken apart, no part is known to have changed.
            let whole = self.digest(is_query, b"", 0);
            let is_listed = first.iter().all(|it| it[..2] != whole[..2]);
            let members = if is_query { &self.query } else { &self.body };
            let name = members.shown(name, checksum).filter(|_| is_listed);
            let area = area(is_query);
            if !first.contains(&digest) {
                names.insert(name.map_or(area.into(), |name| format!("{area}.{name}")));
            }
        }
        // A part that only the first request had cannot be named.
        let own: Vec<_> = self.parts().map(|(.., digest)| digest).collect();
        let is_gone = |digest: &&[u8; 4]| own.iter().all(|own| own[..2] != digest[..2]);
        names.extend(
            first.iter().filter(is_gone).map(|digest| area(digest[0] & IS_QUERY != 0).to_owned()),
        );
        Some(names.into_iter().collect())
    }

    fn parts(&self) -> impl Iterator<Item = (bool, &[u8], u32, [u8; 4])> {
        let [body, query] = [(false, &self.body), (true, &self.query)]
            .map(|(is_query, it)| it.iter().map(move |part| (is_query, part)));
        body.chain(query).map(|(is_query, (name, checksum))| {
            (is_query, name, checksum, self.digest(is_query, name, checksum))
        })
    }

    fn digest(&self, is_query: bool, name: &[u8], checksum: u32) -> [u8; 4] {
        let mut hasher = SipHasher13::new_with_key(&self.secret);
        hasher.write(name);
        let [a, b, ..] = hasher.finish().to_le_bytes();
        hasher.write(&checksum.to_le_bytes());
        let [_, _, c, d, ..] = hasher.finish().to_le_bytes();
        [if is_query { a | IS_QUERY } else { a & !IS_QUERY }, b, c, d]
    }

    fn check(&self) -> [u8; 2] {
        let [.., a, b] = SipHasher13::new_with_key(&self.secret).finish().to_le_bytes();
        [a, b]
    }
}
