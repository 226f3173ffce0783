//! Reads a request's body as its media type says, for its digest and its fields.

use std::{
    cell::Cell,
    io::{self, BufRead, BufReader, Read},
};

use super::{
    Format, Operation, Route,
    fields::{Fields, Value},
    fingerprint::ByScheme,
    form, graphql, json,
    media_type::Syntax,
    mime::{LineEnds, PartReader},
    multipart,
    outline::Members,
    xml,
};
use crate::{
    base::{
        body::{Source, coding::Coding},
        digest::{Digest, Hasher},
    },
    policy::{BodyComparison, BodyType, FieldPath, Protocol},
};

pub struct ParsedBody {
    /// BLAKE3 of its bytes as they were sent.
    pub(super) raw: [u8; 32],
    /// Whether `raw` is all that is known of it.
    pub(super) is_unparsed: bool,
    pub current: Reading,
    /// `None` where the first scheme reads it as the current one does.
    pub(super) first: Option<Reading>,
    /// Whether the first scheme has taken one part for the value of another.
    pub(super) is_first_misread: bool,
    /// Whether it was read as a form, but is JSON or XML by the look of it.
    pub(super) is_mislabelled: bool,
    /// Whether it is a JSON array.
    pub(super) is_batch: bool,
    pub operation: Operation,
}

/// What one scheme makes of a body.
#[derive(Clone, Debug)]
pub struct Reading {
    pub digest: Digest,
    pub fields: Fields,
    pub members: Members,
    /// Whether it is empty, or well-formed JSON, multipart or form data.
    pub well_formed: bool,
    /// The same, with XML, and without the kinds of multipart body whose parts have no names.
    pub has_fields: bool,
    /// Whether it repeats a member name or nests too deeply.
    pub is_ambiguous: bool,
}

impl ParsedBody {
    /// Enough to recognise a retry that has the first request's very bytes. Its digest is no
    /// body's, so a write that is made of it must never claim a key.
    pub fn unparsed(body: &[u8]) -> Self {
        let current = Reading {
            digest: Digest([0; 32]),
            fields: Fields::default(),
            members: Members::default(),
            well_formed: false,
            has_fields: false,
            is_ambiguous: false,
        };
        Self {
            raw: blake3::hash(body).into(),
            is_unparsed: true,
            current,
            first: None,
            is_first_misread: false,
            is_mislabelled: false,
            is_batch: false,
            operation: Operation::Unread,
        }
    }

    pub fn first(&self) -> &Reading {
        self.first.as_ref().unwrap_or(&self.current)
    }

    /// A field's value. Where the first scheme finds one it stands, since addresses are made of it.
    pub fn field(&self, path: &FieldPath) -> Option<&Value> {
        self.readings().find_map(|it| it.fields.get(path))
    }

    pub fn text(&self, path: &FieldPath) -> Option<&str> {
        self.readings().find_map(|it| it.fields.get(path)?.text.as_deref())
    }

    fn readings(&self) -> impl Iterator<Item = &Reading> {
        self.first.iter().filter(|_| !self.is_first_misread).chain([&self.current])
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the body is larger than `max_body`")]
    TooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A well-formed body.
#[derive(Clone)]
pub(super) struct Canonical {
    /// `None` if its meaning is ambiguous.
    pub digest: Option<ByScheme<Digest>>,
    pub fields: Fields,
    pub members: Members,
}

/// Reads a body that decodes to at most `limit` bytes.
pub fn read_body(
    route: &Route,
    format: &Format,
    source: &impl Source,
    limit: u64,
) -> Result<ParsedBody, ReadError> {
    let input = Input { source, coding: format.coding, limit };
    let syntax = if source.size() == 0 { &Syntax::Opaque } else { format.syntax(&route.policy) };
    let (root, mut is_mislabelled) = (route.rules.root(), false);
    let has_missed_part = Cell::new(false);
    let upload = |boundary, line_ends| {
        input.stream(|body| {
            let mut reader = PartReader::new(body, boundary, line_ends)?;
            let upload = multipart::upload(&mut reader, root);
            has_missed_part.set(reader.has_missed_delimiter);
            upload
        })
    };
    let (policy, mut is_batch, mut operation) = (&route.policy, false, None);
    let mut xml = || {
        input.whole(|body| {
            let (text, _) = crate::base::xml::decode(body, format.encoding)?;
            operation = (policy.protocol == Some(Protocol::Soap))
                .then(|| Operation::of_soap(&text))
                .flatten();
            xml::parse(&text, root)
        })
    };
    // The first scheme compares XML by its bytes. It never had `body_type`, so nothing moves there.
    let is_said_to_be_xml = policy.body_type == Some(BodyType::Xml);
    let first = match syntax {
        Syntax::Xml if is_said_to_be_xml => xml()?,
        Syntax::Json => input.whole(|body| {
            is_batch = body
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(body)
                .trim_ascii_start()
                .starts_with(b"[");
            json::parse(body, root)
        })?,
        Syntax::Form => input.whole(|body| {
            is_mislabelled =
                matches!(body.trim_ascii(), [b'{', .., b'}'] | [b'[', .., b']'] | [b'<', .., b'>']);
            form::parse(body, root, None)
        })?,
        Syntax::Upload { boundary } => upload(boundary, LineEnds::Crlf)?,
        Syntax::Xml | Syntax::Parts { .. } | Syntax::Opaque => None,
    };
    let (mut is_reread, is_first_misread) = (true, has_missed_part.get());
    let reread = match (syntax, format.charset) {
        (Syntax::Xml, _) if !is_said_to_be_xml => xml()?,
        (Syntax::Json, Some(charset)) => {
            input.whole(|body| json::parse(&charset.decode(body)?, root))?
        }
        (Syntax::Form, Some(charset)) => {
            input.whole(|body| form::parse(body, root, Some(charset)))?
        }
        (Syntax::Upload { boundary }, _) if first.is_none() || is_first_misread => {
            upload(boundary, LineEnds::CrlfOrLf)?
        }
        (Syntax::Parts { boundary, start }, _) => input.stream(|body| {
            let digest = multipart::in_order(
                PartReader::new(body, boundary, LineEnds::CrlfOrLf)?,
                start,
                1,
            )?;
            Some(Canonical {
                digest: Some(ByScheme::both(digest)),
                fields: Fields::default(),
                members: Members::default(),
            })
        })?,
        _ => {
            is_reread = false;
            None
        }
    };

    if route.reads_graphql {
        operation = input.whole(|body| match syntax {
            Syntax::Json => graphql::of_json(body),
            Syntax::Form => graphql::of_form(body),
            _ => {
                graphql::of_document(str::from_utf8(body).ok().filter(|_| format.is_graphql)?, None)
            }
        })?;
    }

    let domain = if format.coding == Coding::Identity { "bytes" } else { "encoded bytes" };
    let as_sent = || digest_bytes(domain, &mut source.open());
    let reading = |parsed: Option<Canonical>, scheme: fn(ByScheme<Digest>) -> Digest| {
        let meaning = parsed.as_ref().and_then(|parsed| parsed.digest);
        let well_formed = parsed.is_some() || source.size() == 0;
        let is_ambiguous = parsed.is_some() && meaning.is_none();
        let (fields, members) = parsed.map(|it| (it.fields, it.members)).unwrap_or_default();
        Ok::<_, ReadError>(Reading {
            digest: match meaning {
                Some(digest) if route.policy.compare.body != BodyComparison::Exact => {
                    scheme(digest)
                }
                _ if format.coding == Coding::Identity => as_sent()?,
                _ => input
                    .stream(|body| digest_bytes("bytes", body).ok())?
                    .map_or_else(as_sent, Ok)?,
            },
            well_formed: well_formed && !matches!(syntax, Syntax::Xml),
            has_fields: well_formed && !matches!(syntax, Syntax::Parts { .. }),
            is_ambiguous,
            fields,
            members: if is_ambiguous { Members::default() } else { members },
        })
    };
    let is_ordered =
        first.as_ref().and_then(|it| it.digest).is_some_and(|it| it.first != it.current);
    let (first, current) = match (is_reread, is_ordered) {
        (true, _) => (Some(reading(first, |it| it.first)?), reread),
        (false, true) => (Some(reading(first.clone(), |it| it.first)?), first),
        (false, false) => (None, first),
    };
    Ok(ParsedBody {
        raw: raw_digest(source)?,
        is_unparsed: false,
        current: reading(current, |it| it.current)?,
        first,
        is_first_misread,
        is_mislabelled,
        is_batch,
        operation: operation.unwrap_or_default(),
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

/// Unlike SHA-256, BLAKE3 is quick on processors that have no instructions for it.
fn raw_digest(source: &impl Source) -> io::Result<[u8; 32]> {
    Ok(match source.in_memory() {
        Some(body) => blake3::hash(body).into(),
        None => blake3::Hasher::new().update_reader(source.open())?.finalize().into(),
    })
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
