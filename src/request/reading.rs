//! Reads a request's body as its media type says, for its digest and its fields.

use std::io::{
    BufRead, BufReader, Read, {self},
};

use http::{HeaderMap, header::CONTENT_TYPE};

use super::{Route, fields::Fields, form, json, multipart};
use crate::{
    base::{
        body::{Source, coding::Coding},
        digest::{Digest, Hasher},
        headers::split_parameters,
    },
    policy::BodyComparison,
};

/// What a request's headers say its body is.
#[derive(Clone, Debug)]
pub struct Format {
    pub(super) syntax: Syntax,
    coding: Coding,
}

#[derive(Clone, Debug)]
pub(super) enum Syntax {
    Json,
    Form,
    Multipart { boundary: Vec<u8> },
    Opaque,
}

/// What was learned from a body.
#[derive(Debug)]
pub struct ParsedBody {
    pub digest: Digest,
    /// Of its bytes as they were sent.
    pub raw: Digest,
    pub fields: Fields,
    /// Whether it is empty, or well-formed JSON, multipart or form data.
    pub well_formed: bool,
    /// Whether it repeats a member name or nests too deeply.
    pub is_ambiguous: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the body is larger than `max_body`")]
    TooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A well-formed body.
pub(super) struct Canonical {
    /// `None` if its meaning is ambiguous.
    pub digest: Option<Digest>,
    pub fields: Fields,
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
) -> Result<ParsedBody, ReadError> {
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
    let domain = if format.coding == Coding::Identity { "bytes" } else { "encoded bytes" };
    let raw = digest_bytes(domain, &mut source.open())?;
    let by_meaning = route.policy.compare.body == BodyComparison::Canonical;
    let digest = match parsed.as_ref().and_then(|parsed| parsed.digest) {
        Some(digest) if by_meaning => digest,
        _ if format.coding == Coding::Identity => raw,
        _ => input.stream(|body| digest_bytes("bytes", body).ok())?.unwrap_or(raw),
    };
    Ok(ParsedBody {
        digest,
        raw,
        well_formed: parsed.is_some() || source.size() == 0,
        is_ambiguous: parsed.as_ref().is_some_and(|parsed| parsed.digest.is_none()),
        fields: parsed.map(|parsed| parsed.fields).unwrap_or_default(),
    })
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
