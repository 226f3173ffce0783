//! A route's `match`, such as `POST /deals/{id}/documents`.

use std::{fmt, str::FromStr};

use http::Method;

use super::path;

#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    text: String,
    pub method: Method,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Literal(Vec<u8>),
    Parameter(String),
    /// Matches the rest of a path, which may be nothing.
    Tail(String),
}

impl Pattern {
    /// The position of the parameter or tail of this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        (self.segments.iter()).position(|segment| segment.name() == Some(name))
    }
}

impl Segment {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Literal(_) => None,
            Self::Parameter(name) | Self::Tail(name) => Some(name),
        }
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let name = |name: &[u8]| {
            let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
            let valid = !name.is_empty() && name.iter().all(is_word);
            valid.then(|| name.escape_ascii().to_string())
        };
        match text {
            [b'{', b'*', rest @ .., b'}'] => name(rest.trim_ascii()).map(Self::Tail),
            [b'{', rest @ .., b'}'] => name(rest.trim_ascii()).map(Self::Parameter),
            // Other routers' wildcards. As literals they would quietly match nothing.
            [b':' | b'<', ..] => None,
            _ if text.iter().any(|byte| b"{}*".contains(byte)) => None,
            _ => Some(Self::Literal(text.to_vec())),
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fault = |cause: &str| format!("{text:?} {cause}");
        let (method, path) = (text.trim().split_once(char::is_whitespace))
            .map(|(method, path)| (method, path.trim_start()))
            .filter(|(_, path)| path.starts_with('/'))
            .ok_or_else(|| fault("must be a method and a path, like \"POST /orders/{id}\""))?;
        let method = write_method(method)
            .ok_or_else(|| fault("is not a write; only POST, PUT, PATCH and DELETE are guarded"))?;
        if path.contains(['?', '#']) {
            return Err(fault("has a query; routes are matched by path alone"));
        }
        let is_parameter = |segment: &str| segment.starts_with('{') && segment.ends_with('}');
        if path.split('/').any(|it| it.contains(char::is_whitespace) && !is_parameter(it)) {
            return Err(fault("has a space in its path; give several writes as a list"));
        }
        let segments = path::segments(path);
        let segments: Option<Vec<_>> = segments.iter().map(|s| Segment::parse(s)).collect();
        let pattern = Self {
            text: format!("{method} {path}"),
            method,
            segments: segments.ok_or_else(|| {
                fault("has a malformed parameter; write a whole segment as {name} or {*name}")
            })?,
        };
        for (index, segment) in pattern.segments.iter().enumerate() {
            if matches!(segment, Segment::Tail(_)) && index + 1 < pattern.segments.len() {
                return Err(fault("goes on after {*...}, which must come last"));
            }
            if (segment.name()).is_some_and(|name| pattern.position(name) != Some(index)) {
                return Err(fault("has two parameters of one name"));
            }
        }
        Ok(pattern)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The method in its usual spelling, if it is a write. Some backends accept `post`.
pub fn write_method(method: &str) -> Option<Method> {
    let writes = [Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
    (writes.into_iter()).find(|write| write.as_str().eq_ignore_ascii_case(method))
}
