//! Reads `multipart/form-data` (RFC 7578) as it streams by.
//!
//! Whatever two parsers could read differently counts as malformed, and so is compared as bytes.

use std::io::{BufRead, Read};

use memchr::memmem::Finder;
use percent_encoding::percent_decode;

use super::{
    fields::{Fields, Value},
    form::Entries,
    reading::Canonical,
    rules::Position,
};
use crate::base::{digest::Hasher, headers::split_parameters, text::fold_if};

const MAX_PART_HEAD: u64 = 16 << 10;

/// `None` if the body is malformed or cannot be read.
pub fn parse(input: &mut dyn BufRead, boundary: &[u8], root: Position<'_>) -> Option<Canonical> {
    let (entries, fields) = entries(input, boundary, root)?;
    let digest = Some(entries.digest("multipart"));
    Some(Canonical { digest, fields })
}

/// The digest of each part, under its name.
pub fn entries(
    input: &mut dyn BufRead,
    boundary: &[u8],
    root: Position<'_>,
) -> Option<(Entries, Fields)> {
    let delimiter = [b"\r\n--", boundary].concat();
    let mut reader = Reader { input, delimiter: Finder::new(&delimiter), line: Vec::new() };
    let (mut entries, mut fields) = (Entries::default(), Fields::default());
    // The first delimiter needs no line break before it.
    reader.until_delimiter(2, |_| {})?;
    while reader.has_part()? {
        let head = reader.head()?;
        let (position, name) = root.form_field(&head.name);
        let mut hasher = Hasher::new("part");
        hasher.count(head.file_name.iter().count());
        hasher.field(head.file_name.unwrap_or_default());
        hasher.field(head.media_type).field(head.encoding);
        if position.is_read() || position.fold_values {
            let mut content = Vec::new();
            reader.until_delimiter(0, |bytes| content.extend_from_slice(bytes))?;
            position.read(&mut fields, || Value::scalar(&content, position.fold_values));
            hasher.stream(&fold_if(position.fold_values, &content));
        } else {
            reader.until_delimiter(0, |bytes| _ = hasher.stream(bytes))?;
        }
        if !position.is_ignored() {
            entries.push(&name, &hasher.finish().0);
        }
    }
    let has_parts_after_the_end = reader.until_delimiter(2, |_| {}).is_some();
    (!has_parts_after_the_end).then_some((entries, fields))
}

/// The `boundary` among the parameters of a `Content-Type`.
pub fn boundary(parameters: &[u8]) -> Option<Vec<u8>> {
    let [boundary] = pick(parameters, [b"boundary"])?;
    boundary.filter(|boundary| !boundary.is_empty() && !boundary.contains(&b'\r'))
}

struct Reader<'a> {
    input: &'a mut dyn BufRead,
    delimiter: Finder<'a>,
    line: Vec<u8>,
}

struct Head {
    name: Vec<u8>,
    file_name: Option<Vec<u8>>,
    media_type: Vec<u8>,
    /// Empty unless a `Content-Transfer-Encoding` changes what the content means.
    encoding: Vec<u8>,
}

impl Reader<'_> {
    /// Hands over what comes before the next delimiter, `matched` bytes of which have been seen.
    fn until_delimiter(&mut self, mut matched: usize, mut sink: impl FnMut(&[u8])) -> Option<()> {
        let delimiter = self.delimiter.needle();
        while matched < delimiter.len() {
            let chunk = self.input.fill_buf().ok().filter(|c| !c.is_empty())?;
            let expected = &delimiter[matched..];
            let mut used = expected.len().min(chunk.len());
            if matched > 0 && chunk[..used] == expected[..used] {
                matched += used;
            } else {
                // Only a delimiter's first byte is a CR, so none can start within a failed match.
                sink(&delimiter[..matched]);
                let start = self.delimiter.find(chunk).unwrap_or_else(|| {
                    let tail = chunk.len().saturating_sub(delimiter.len());
                    let last_cr = memchr::memrchr(b'\r', &chunk[tail..]).map(|at| tail + at);
                    let partial = last_cr.filter(|&at| delimiter.starts_with(&chunk[at..]));
                    partial.unwrap_or(chunk.len())
                });
                sink(&chunk[..start]);
                matched = delimiter.len().min(chunk.len() - start);
                used = start + matched;
            }
            self.input.consume(used);
        }
        Some(())
    }

    /// Reads the rest of a delimiter's line, which says whether a part follows.
    fn has_part(&mut self) -> Option<bool> {
        let line = self.read_line(MAX_PART_HEAD)?;
        match line.trim_ascii_end() {
            b"--" => Some(false),
            b"" if line.ends_with(b"\r\n") => Some(true),
            _ => None,
        }
    }

    fn head(&mut self) -> Option<Head> {
        let (mut disposition, mut media_type, mut encoding) = (None, None, None);
        let mut room = MAX_PART_HEAD;
        loop {
            let line = self.read_line(room)?;
            room -= line.len() as u64;
            let line = line.strip_suffix(b"\r\n")?;
            if line.is_empty() {
                break;
            }
            let (name, value) = line.split_at(memchr::memchr(b':', line)?);
            let (value, parameters) = split_parameters(&value[1..]);
            let is_clear = if name.eq_ignore_ascii_case(b"content-disposition") {
                let picked = pick(parameters, [b"name", b"filename", b"filename*"])?;
                value.eq_ignore_ascii_case(b"form-data") && disposition.replace(picked).is_none()
            } else if name.eq_ignore_ascii_case(b"content-type") {
                media_type.replace(value.to_ascii_lowercase()).is_none()
            } else if name.eq_ignore_ascii_case(b"content-transfer-encoding") {
                encoding.replace(value.to_ascii_lowercase()).is_none()
            } else {
                // A line that starts with a space continues the one before, for some parsers.
                name.iter().all(u8::is_ascii_graphic)
            };
            is_clear.then_some(())?;
        }
        let [name, file_name, extended] = disposition?;
        Some(Head {
            name: unescape(name?),
            file_name: match extended {
                Some(extended) => Some(decode_extended(&extended)?),
                None => file_name.map(unescape),
            },
            media_type: (media_type.filter(|name| !name.is_empty()))
                .unwrap_or_else(|| b"text/plain".to_vec()),
            encoding: (encoding.filter(|name| !matches!(&name[..], b"7bit" | b"8bit" | b"binary")))
                .unwrap_or_default(),
        })
    }

    fn read_line(&mut self, limit: u64) -> Option<&[u8]> {
        self.line.clear();
        let mut input = self.input.take(limit);
        input.read_until(b'\n', &mut self.line).ok()?;
        (input.limit() > 0).then_some(&self.line)
    }
}

/// The values of `names` in `; a=1; b="2"`. `None` if that is malformed or repeats one of them.
fn pick<const N: usize>(mut text: &[u8], names: [&[u8]; N]) -> Option<[Option<Vec<u8>>; N]> {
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

/// Browsers and curl write a quote or a line break in a name as a percent-escape.
fn unescape(name: Vec<u8>) -> Vec<u8> {
    let (mut plain, mut rest) = (Vec::with_capacity(name.len()), &name[..]);
    while let Some(&first) = rest.first() {
        let (byte, length) = match rest.get(..3) {
            Some(b"%22") => (b'"', 3),
            Some(b"%0D") => (b'\r', 3),
            Some(b"%0A") => (b'\n', 3),
            _ => (first, 1),
        };
        plain.push(byte);
        rest = &rest[length..];
    }
    plain
}

/// Reads RFC 8187's `charset'language'value`.
fn decode_extended(text: &[u8]) -> Option<Vec<u8>> {
    let mut pieces = text.splitn(3, |&byte| byte == b'\'');
    let (charset, value) = (pieces.next()?, percent_decode(pieces.nth(1)?));
    match &*charset.to_ascii_lowercase() {
        b"utf-8" => Some(value.collect()),
        b"iso-8859-1" => Some(value.map(char::from).collect::<String>().into_bytes()),
        _ => None,
    }
}
