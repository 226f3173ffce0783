//! Decides which requests are the same, by reducing each to digests.
//!
//! Stored records hold these digests. A change to any of them breaks retries across an upgrade,
//! which is why the tests pin them.

mod difference;
mod form;
mod json;
mod key;
mod multipart;
mod rules;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead, BufReader, Read};

use http::{
    HeaderMap,
    header::{CONTENT_TYPE, COOKIE},
    request::Parts,
};

pub use self::{
    difference::{differences, share_a_keyless_record},
    key::{InvalidKey, Key},
    rules::Rules,
};
use crate::{
    body::{Source, coding::Coding},
    config::{BodyComparison, DedupeBy},
    digest::{Digest, Hasher},
    field::Fields,
    headers::split_parameters,
    route::Route,
};

/// What a request's headers say its body is.
#[derive(Clone, Debug)]
pub struct Format {
    syntax: Syntax,
    coding: Coding,
}

#[derive(Clone, Debug)]
enum Syntax {
    Json,
    Form,
    Multipart { boundary: Vec<u8> },
    Opaque,
}

/// What was learned from a body.
#[derive(Debug)]
pub struct Reading {
    pub digest: Digest,
    pub fields: Fields,
    /// Whether it is empty, or well-formed JSON, multipart or form data.
    pub well_formed: bool,
    /// Whether it repeats a member name or nests too deeply.
    is_ambiguous: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the body is larger than `max_body`")]
    TooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A well-formed body.
struct Parsed {
    /// `None` if its meaning is ambiguous.
    digest: Option<Digest>,
    fields: Fields,
}

impl Format {
    pub fn of(headers: &HeaderMap) -> Self {
        let value = headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
        let (name, parameters) = split_parameters(value.unwrap_or_default());
        let is = |expected: &[u8]| name.eq_ignore_ascii_case(expected);
        let suffix = name.last_chunk::<5>();
        let syntax = if is(b"application/json")
            || suffix.is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"+json"))
        {
            Syntax::Json
        } else if is(b"application/x-www-form-urlencoded") {
            Syntax::Form
        } else if is(b"multipart/form-data")
            && let Some(boundary) = multipart::boundary(parameters)
        {
            Syntax::Multipart { boundary }
        } else {
            Syntax::Opaque
        };
        let coding = Coding::of(headers);
        Self { syntax, coding }
    }

    /// Whether the body may grow when it is read.
    pub fn is_compressed(&self) -> bool {
        matches!(self.coding, Coding::Gzip | Coding::Deflate)
    }
}

/// Reads a body that decodes to at most `limit` bytes.
pub fn read_body(
    route: &Route,
    format: &Format,
    source: &impl Source,
    limit: u64,
) -> Result<Reading, ReadError> {
    let input = Input { source, coding: format.coding, limit };
    let root = route.rules.root();
    let parsed = match &format.syntax {
        _ if source.size() == 0 => None,
        Syntax::Json => input.whole(|body| json::parse(body, root))?,
        Syntax::Form => input.whole(|body| Some(form::parse(body, root)))?,
        Syntax::Multipart { boundary } => {
            input.stream(|body| multipart::parse(body, boundary, root))?
        }
        Syntax::Opaque => None,
    };
    let by_meaning = route.policy.compare.body == BodyComparison::Canonical;
    let digest = match parsed.as_ref().and_then(|parsed| parsed.digest) {
        Some(digest) if by_meaning => digest,
        _ => match input.stream(|body| digest_bytes("bytes", body).ok())? {
            Some(digest) => digest,
            None => digest_bytes("encoded bytes", &mut source.open())?,
        },
    };
    Ok(Reading {
        digest,
        well_formed: parsed.is_some() || source.size() == 0,
        is_ambiguous: parsed.as_ref().is_some_and(|parsed| parsed.digest.is_none()),
        fields: parsed.map(|parsed| parsed.fields).unwrap_or_default(),
    })
}

/// The digests of what is compared outside a request's body.
pub struct Envelope(Hasher);

impl Envelope {
    /// `with_cookies` is for an anonymous caller, whom nothing else tells from the next.
    pub fn new(route: &Route, head: &Parts, with_cookies: bool) -> Self {
        let compare = &route.policy.compare;
        let mut hasher = Hasher::new("request");
        let query = (head.uri.query()).and_then(|query| form::query(query, &compare.ignore_query));
        hasher.field(query.as_ref().map_or(&[][..], |digest| &digest.0));
        let names = compare.headers.iter().map(|name| &name.0);
        for name in names.chain(with_cookies.then_some(&COOKIE)) {
            for value in head.headers.get_all(name) {
                hasher.field(name).field(value);
            }
        }
        // No header has an empty name, so this ends them.
        hasher.field("");
        Self(hasher)
    }

    /// The fingerprint of the whole request.
    pub fn with_body(mut self, body: &Reading) -> Digest {
        self.0.field("body").field(body.digest.0).finish()
    }

    /// What stands in for the key, and for the fingerprint, of a write that has no key.
    pub fn with_fields(mut self, dedupe_by: &DedupeBy, body: &Reading) -> Digest {
        let mut found = Vec::new();
        for choices in dedupe_by.fields() {
            let mut choices = choices.iter();
            found.extend(
                choices.find_map(|path| Some((path.as_str(), body.fields.with_count(path)?))),
            );
        }
        if found.is_empty() || body.is_ambiguous {
            return self.with_body(body);
        }
        found.sort_unstable_by_key(|&(path, _)| path);
        self.0.field("fields");
        for (path, (value, count)) in found {
            self.0.field(path).field(value.identity.0).count(count);
        }
        self.0.finish()
    }
}

/// A body's decoded bytes. Each reader gives `Ok(None)` if they cannot be decoded.
struct Input<'a, S> {
    source: &'a S,
    coding: Coding,
    limit: u64,
}

impl<S: Source> Input<'_, S> {
    fn whole<T>(&self, parse: impl FnOnce(&[u8]) -> Option<T>) -> Result<Option<T>, ReadError> {
        if let (Coding::Identity, Some(body)) = (self.coding, self.source.in_memory()) {
            return Ok(parse(body));
        }
        let mut body = Vec::with_capacity(self.source.size() as usize);
        let read = self.stream(|input| input.read_to_end(&mut body).ok())?;
        Ok(read.and_then(|_| parse(&body)))
    }

    fn stream<T>(
        &self,
        parse: impl FnOnce(&mut dyn BufRead) -> Option<T>,
    ) -> Result<Option<T>, ReadError> {
        match self.coding {
            Coding::Identity => Ok(parse(&mut self.source.open())),
            Coding::Gzip | Coding::Deflate => {
                let decoder = self.coding.decoder(self.source.open())?;
                let mut decoded = BufReader::new(decoder.take(self.limit + 1));
                let parsed = parse(&mut decoded);
                match decoded.get_ref().limit() {
                    0 => Err(ReadError::TooLarge),
                    _ => Ok(parsed),
                }
            }
            Coding::Brotli | Coding::Zstd | Coding::Other => Ok(None),
        }
    }
}

fn digest_bytes(domain: &str, input: &mut dyn BufRead) -> io::Result<Digest> {
    let mut hasher = Hasher::new(domain);
    loop {
        let chunk = input.fill_buf()?;
        let length = chunk.len();
        if length == 0 {
            return Ok(hasher.finish());
        }
        hasher.stream(chunk);
        input.consume(length);
    }
}
