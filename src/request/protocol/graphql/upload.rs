//! GraphQL's multipart requests: `operations` is the message, and `map` says where its files go.

use std::{collections::HashMap, ops::Range};

use serde_json::value::RawValue;

use crate::{
    base::{
        body::MAX_JSON,
        digest::{Digest, Hasher},
        json::children,
        text::{span_in, splice, without_bom},
    },
    request::body::multipart::{MAX_PARTS, Part},
};

pub const MESSAGE_PARTS: [&[u8]; 4] = [b"operations", b"map", b"query", b"operationName"];
const MAX_DEPTH: usize = 32;
const MAX_MAP: usize = 1 << 20;

/// The steps that are left of a file's path, and its digest.
type Place<'a> = (&'a [&'a str], Digest);

#[derive(Default)]
struct Placed {
    edits: Vec<(Range<usize>, String)>,
    /// The digests of the files that have found no place.
    loose: Vec<Digest>,
}

/// The content of the one part of this name.
pub fn content<'p>(parts: &'p [Part], name: &str) -> Option<&'p [u8]> {
    let mut named = parts.iter().filter(|it| it.name == name.as_bytes());
    named.next().filter(|_| named.next().is_none()).map(|it| without_bom(&it.content))
}

/// The message with each file's digest in that file's place, and the digests of the other parts.
pub fn resolve(parts: &[Part]) -> Option<(Vec<u8>, Vec<Digest>)> {
    let message = content(parts, "operations").filter(|it| it.len() as u64 <= MAX_JSON)?;
    let map = content(parts, "map").unwrap_or(b"{}");
    let is_small = map.len() <= MAX_MAP;
    let mut map: HashMap<String, Vec<String>> =
        is_small.then(|| serde_json::from_slice(map).ok())??;
    let (mut paths, mut placed) = (Vec::new(), Placed::default());
    for part in parts.iter().filter(|it| !MESSAGE_PARTS[..2].contains(&&*it.name)) {
        match str::from_utf8(&part.name).ok().and_then(|name| map.remove(name)) {
            Some(places) => paths.extend(places.into_iter().map(|path| (path, part.digest))),
            None => placed
                .loose
                .push(Hasher::new("named").field(&part.name).field(part.digest.0).finish()),
        }
    }
    (paths.len() <= MAX_PARTS).then_some(())?;
    let steps =
        Vec::from_iter(paths.iter().map(|(path, _)| Vec::from_iter(path.splitn(MAX_DEPTH, '.'))));
    let mut places = Vec::from_iter(steps.iter().zip(&paths).map(|(steps, it)| (&steps[..], it.1)));
    places.sort_by_key(|place| place.0);
    placed.put(message, serde_json::from_slice(message).ok()?, &places);
    if !placed.loose.is_empty() {
        placed.loose.extend(
            paths.iter().map(|(path, it)| Hasher::new("at").field(path).field(it.0).finish()),
        );
    }
    placed.edits.sort_by_key(|(span, _)| span.start);
    Some((splice(message, placed.edits), placed.loose))
}

impl Placed {
    /// `places` are sorted, so that each object on the way is read once.
    fn put(&mut self, message: &[u8], value: &RawValue, places: &[Place<'_>]) {
        if let ([([], file)], "null") = (places, value.get()) {
            let span = span_in(message, value.get().as_bytes());
            return self.edits.push((span, format!("\"upload:{}\"", hex::encode(file.0))));
        }
        let children: HashMap<_, _> =
            children(value.get().as_bytes()).into_iter().flatten().collect();
        for alike in places.chunk_by(|a, b| a.0.first() == b.0.first()) {
            match alike[0].0.first().and_then(|&step| children.get(step)) {
                Some(child) => self.put(
                    message,
                    child,
                    &Vec::from_iter(alike.iter().map(|(steps, it)| (&steps[1..], *it))),
                ),
                None => self.loose.extend(alike.iter().map(|place| place.1)),
            }
        }
    }
}
