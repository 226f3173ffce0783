//! Automatic persisted queries, whose client sends a document's hash, and its text only when asked.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, Mutex},
};

use hashlink::LruCache;
use serde_json::value::to_raw_value;

use crate::{
    base::{
        digest::{Digest, Hasher},
        json::children,
        sync::lock,
    },
    request::protocol::message::Operation,
};

const MAX_REMEMBERED: usize = 10_000;
/// In bytes, of the names of one operation that is remembered.
const MAX_NAMES: usize = 256;

/// The operations of the documents that have come with their hash. A hash names one text wherever
/// it is sent, so all routes and callers share them.
static SEEN: LazyLock<Mutex<LruCache<Digest, Operation>>> =
    LazyLock::new(|| LruCache::new(MAX_REMEMBERED).into());

pub fn is_hash_of(hash: &str, document: &str) -> bool {
    hash.eq_ignore_ascii_case(&hex::encode(Digest::of(document.as_bytes()).0))
}

/// Remembers what `parsed` says of a document or, with `None`, recalls that.
pub fn operation(hash: &str, name: Option<&str>, parsed: Option<Operation>) -> Operation {
    let key = Hasher::new("persisted")
        .field(hash.to_ascii_lowercase())
        .field(name.unwrap_or_default())
        .finish();
    let Some(parsed) = parsed else { return lock(&SEEN).get(&key).cloned().unwrap_or_default() };
    if parsed.names().iter().map(|it| it.len() + 1).sum::<usize>() <= MAX_NAMES {
        lock(&SEEN).insert(key, parsed.clone());
    }
    parsed
}

/// The request with its hash for its `query`, which is the same with the text and without.
pub fn by_hash(request: &[u8], hash: &str) -> Option<Vec<u8>> {
    let (mut members, hash) = (BTreeMap::from_iter(children(request)?), to_raw_value(hash).ok()?);
    members.insert("query".into(), &hash);
    serde_json::to_vec(&members).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_ten_thousand_are_remembered() {
        let note = |number: usize| operation(&number.to_string(), None, Some(Operation::Query));
        (0..=10_000).for_each(|number| _ = note(number));
        assert_eq!(lock(&SEEN).len(), 10_000);
        let recalled = ["0", "10000"].map(|hash| operation(hash, None, None));
        assert_eq!(recalled, [Operation::Unread, Operation::Query]);
    }
}
