//! The pieces that stored values are made of.

use std::{str::FromStr, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue};

/// A reader that does not know a field with this bit in its tag must not use the value.
const REQUIRED: u8 = 0x80;
/// A field with this bit in its tag is dropped when its record is done.
const WHILE_OPEN: u8 = 0x40;
const END_OF_FIELDS: u8 = 0;

/// A stored value that is damaged, or was written by a later version or under another key.
/// Whatever it is, it is not absent.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a stored value cannot be read or decrypted")]
pub struct Unreadable;

impl From<bytes::TryGetError> for Unreadable {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

/// Optional fields that this release does not know. It writes them back unchanged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ForeignFields(Vec<(u8, Bytes)>);

impl ForeignFields {
    pub fn once_done(&self) -> Self {
        Self(self.0.iter().filter(|(tag, _)| tag & WHILE_OPEN == 0).cloned().collect())
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        self.0.iter().for_each(|(tag, content)| put_field(out, *tag, content));
    }

    pub fn keep(&mut self, tag: u8, content: Bytes) -> Result<(), Unreadable> {
        (tag & REQUIRED == 0).then(|| self.0.push((tag, content))).ok_or(Unreadable)
    }
}

/// Writes a tag, a length in seven-bit groups from the lowest, and the content.
pub fn put_field(out: &mut Vec<u8>, tag: u8, content: &[u8]) {
    out.push(tag);
    let mut length = content.len();
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
    out.put_slice(content);
}

pub fn put_optional(out: &mut Vec<u8>, tag: u8, content: Option<impl AsRef<[u8]>>) {
    if let Some(content) = content {
        put_field(out, tag, content.as_ref());
    }
}

pub fn end_fields(out: &mut Vec<u8>) {
    out.push(END_OF_FIELDS);
}

/// The next field's tag and content, or `None` after the last.
pub fn field(input: &mut Bytes) -> Result<Option<(u8, Bytes)>, Unreadable> {
    let tag = input.try_get_u8()?;
    if tag == END_OF_FIELDS {
        return Ok(None);
    }
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let byte = input.try_get_u8()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 && length <= input.len() {
            return Ok(Some((tag, input.split_to(length))));
        } else if byte < 0x80 {
            break;
        }
    }
    Err(Unreadable)
}

pub fn flags<const N: usize>(flags: [bool; N]) -> u8 {
    (0..N).map(|bit| u8::from(flags[bit]) << bit).sum()
}

/// A flag that is not known here could change the meaning of everything after it.
pub fn read_flags<const N: usize>(input: &mut Bytes) -> Result<[bool; N], Unreadable> {
    let byte = input.try_get_u8()?;
    let flags = std::array::from_fn(|bit| byte >> bit & 1 == 1);
    (byte >> N == 0).then_some(flags).ok_or(Unreadable)
}

pub fn put_duration(out: &mut Vec<u8>, duration: Duration) {
    out.put_slice(&duration_bytes(duration));
}

pub fn duration_bytes(duration: Duration) -> [u8; 6] {
    let [_, _, millis @ ..] = (duration.as_millis() as u64).to_be_bytes();
    millis
}

pub fn duration(input: &mut Bytes) -> Result<Duration, Unreadable> {
    Ok(Duration::from_millis(input.try_get_uint(6)?))
}

/// Writes up to 16 MiB after its length. Nothing that is stored this way comes close.
pub fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.put_uint(text.len() as u64, 3);
    out.put_slice(text);
}

pub fn text(input: &mut Bytes) -> Result<Bytes, Unreadable> {
    let length = input.try_get_uint(3)? as usize;
    (length <= input.len()).then(|| input.split_to(length)).ok_or(Unreadable)
}

pub fn array<const N: usize>(input: &mut Bytes) -> Result<[u8; N], Unreadable> {
    let mut array = [0; N];
    input.try_copy_to_slice(&mut array)?;
    Ok(array)
}

/// Writes words that hold no line break, each ended by one.
pub fn put_lines(out: &mut Vec<u8>, tag: u8, lines: &[impl AsRef<str>]) {
    if !lines.is_empty() {
        let lines = lines.iter().flat_map(|line| [line.as_ref(), "\n"]);
        put_field(out, tag, lines.collect::<String>().as_bytes());
    }
}

pub fn lines<T: FromStr>(content: &[u8]) -> Result<Vec<T>, Unreadable> {
    let lines = str::from_utf8(content).map_err(|_| Unreadable)?.split_terminator('\n');
    lines.map(|line| line.parse().map_err(|_| Unreadable)).collect()
}

/// Writes names and values, and an empty name to end them.
pub fn put_pairs(
    out: &mut Vec<u8>,
    pairs: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
) {
    for (name, value) in pairs {
        put_text(out, name.as_ref());
        put_text(out, value.as_ref());
    }
    put_text(out, b"");
}

pub fn pairs(input: &mut Bytes) -> Result<Vec<(Bytes, Bytes)>, Unreadable> {
    let mut pairs = Vec::new();
    while let name = text(input)?
        && !name.is_empty()
    {
        pairs.push((name, text(input)?));
    }
    Ok(pairs)
}

pub fn headers(input: &mut Bytes) -> Result<HeaderMap, Unreadable> {
    let mut headers = HeaderMap::with_capacity(8);
    while let name = text(input)?
        && !name.is_empty()
    {
        let name = HeaderName::from_bytes(&name).map_err(|_| Unreadable)?;
        let value = HeaderValue::from_maybe_shared(text(input)?).map_err(|_| Unreadable)?;
        headers.try_append(name, value).map_err(|_| Unreadable)?;
    }
    Ok(headers)
}
