//! What a request's headers say its body is.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};

use crate::{
    base::{body::coding::Coding, headers::split_parameters},
    policy::{BodyType, Policy},
};

#[derive(Clone, Debug)]
pub struct Format {
    labelled: Syntax,
    /// Whether it is `application/graphql`.
    pub(super) is_graphql: bool,
    pub(super) encoding: Option<&'static encoding_rs::Encoding>,
    /// Only if it is not UTF-8.
    pub(super) charset: Option<Charset>,
    pub(super) coding: Coding,
}

#[derive(Clone, Debug)]
pub enum Syntax {
    Json,
    Xml,
    Form,
    /// `multipart/form-data`.
    Upload {
        boundary: Vec<u8>,
    },
    /// `multipart/mixed` or `multipart/related`. `start` names the root of a related one.
    Parts {
        boundary: Vec<u8>,
        start: Vec<u8>,
    },
    Opaque,
}

/// `None` for a name that is not known here.
#[derive(Clone, Copy, Debug)]
pub struct Charset(Option<&'static encoding_rs::Encoding>);

impl Format {
    pub fn of(headers: &HeaderMap) -> Self {
        let value = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        let charset = pick(split_parameters(value).1, [b"charset"]).and_then(|[name]| name);
        let charset = charset.map(|name| Charset(encoding_rs::Encoding::for_label(&name)));
        Self {
            labelled: Syntax::of(value),
            is_graphql: split_parameters(value).0.eq_ignore_ascii_case(b"application/graphql"),
            encoding: charset.and_then(|it| it.0),
            charset: charset.filter(|it| it.0 != Some(encoding_rs::UTF_8)),
            coding: Coding::of(headers),
        }
    }

    /// Whether the body may grow when it is read.
    pub fn is_compressed(&self) -> bool {
        matches!(self.coding, Coding::Gzip | Coding::Deflate)
    }

    pub(super) fn syntax(&self, policy: &Policy) -> &Syntax {
        match policy.body_type {
            Some(BodyType::Json) => &Syntax::Json,
            Some(BodyType::Form) => &Syntax::Form,
            Some(BodyType::Xml) => &Syntax::Xml,
            Some(BodyType::JsonOrForm)
                if !matches!(self.labelled, Syntax::Form | Syntax::Upload { .. }) =>
            {
                &Syntax::Json
            }
            Some(BodyType::JsonOrForm) | None => &self.labelled,
        }
    }
}

/// An answer's decoded body in UTF-8, so that the text of a condition can be found in it.
pub fn as_utf8(headers: &HeaderMap, body: Bytes) -> Bytes {
    match Format::of(headers).charset.and_then(|charset| charset.decode(&body)) {
        // The mark overrules any declaration of XML's, which is now wrong.
        Some(Cow::Owned(text)) => ["\u{feff}".as_bytes(), &text].concat().into(),
        _ => body,
    }
}

impl Syntax {
    /// Takes the value of a `Content-Type`.
    pub fn of(media_type: &[u8]) -> Self {
        let (name, parameters) = split_parameters(media_type);
        let is = |expected: &str| name.eq_ignore_ascii_case(expected.as_bytes());
        let boundary = || {
            let [boundary] = pick(parameters, [b"boundary"])?;
            boundary.filter(|it| !it.is_empty() && !it.contains(&b'\r') && !it.contains(&b'\n'))
        };
        if is("application/json")
            || name.last_chunk::<5>().is_some_and(|it| it.eq_ignore_ascii_case(b"+json"))
        {
            Self::Json
        } else if is("application/xml")
            || is("text/xml")
            || name.last_chunk::<4>().is_some_and(|it| it.eq_ignore_ascii_case(b"+xml"))
        {
            Self::Xml
        } else if is("application/x-www-form-urlencoded") {
            Self::Form
        } else if is("multipart/form-data")
            && let Some(boundary) = boundary()
        {
            Self::Upload { boundary }
        } else if (is("multipart/mixed") || is("multipart/related"))
            && let Some((boundary, [start])) = boundary().zip(pick(parameters, [b"start"]))
        {
            Self::Parts { boundary, start: start.unwrap_or_default() }
        } else {
            Self::Opaque
        }
    }
}

impl Charset {
    /// The text in UTF-8, unless some of it is not text in this charset. Nothing is ever replaced.
    pub fn decode(self, text: &[u8]) -> Option<Cow<'_, [u8]>> {
        let Some(named) = self.0 else {
            return text.is_ascii().then_some(text.into());
        };
        // A byte order mark overrules the label, as in browsers.
        let (encoding, mark) = encoding_rs::Encoding::for_bom(text).unwrap_or((named, 0));
        Some(match encoding.decode_without_bom_handling_and_without_replacement(&text[mark..])? {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        })
    }
}

/// The values of `names` in `; a=1; b="2"`. `None` if that is malformed or repeats one of them.
pub fn pick<const N: usize>(mut text: &[u8], names: [&[u8]; N]) -> Option<[Option<Vec<u8>>; N]> {
    let mut values = [const { None }; N];
    while !text.is_empty() {
        text = text.strip_prefix(b";")?.trim_ascii_start();
        if text.is_empty() || text.starts_with(b";") {
            continue;
        }
        let (name, rest) = text.split_at(memchr::memchr(b'=', text)?);
        let (value, rest) = match rest[1..].trim_ascii_start() {
            [b'"', quoted @ ..] => unquote(quoted)?,
            bare => {
                let (value, rest) = split_parameters(bare);
                (value.to_vec(), rest)
            }
        };
        text = rest.trim_ascii_start();
        let is_name = |wanted: &&[u8]| wanted.eq_ignore_ascii_case(name.trim_ascii());
        if let Some(index) = names.iter().position(is_name)
            && values[index].replace(value).is_some()
        {
            return None;
        }
    }
    Some(values)
}

/// Reads up to the closing quote. Browsers leave the backslashes of a Windows path bare, so
/// one escapes only a quote or another backslash.
fn unquote(mut text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let mut value = Vec::new();
    loop {
        text = match text {
            [] => return None,
            [b'"', rest @ ..] => return Some((value, rest)),
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => {
                value.push(*byte);
                rest
            }
        };
    }
}
