//! A route's `match`, such as `POST /deals/{id}/documents`.

use std::{fmt, str::FromStr};

use http::Method;

use super::path;
use crate::base::{method, text::fold_if};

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
    /// A parameter with text around it, such as `{id}:cancel`.
    Framed(String, Frame),
    /// Matches the rest of a path, which may be nothing.
    Tail(String),
}

/// The text before and after a parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame(pub Vec<u8>, pub Vec<u8>);

impl Frame {
    /// The parameter's value in a segment that has this text around it, in any letter case.
    pub fn value<'s>(&self, segment: &'s [u8]) -> Option<&'s [u8]> {
        let (before, rest) = segment.split_at_checked(self.0.len())?;
        let (value, after) = rest.split_at_checked(rest.len().checked_sub(self.1.len())?)?;
        let is = |sent: &[u8], expected: &[u8]| fold_if(true, sent) == fold_if(true, expected);
        (!value.is_empty() && is(before, &self.0) && is(after, &self.1)).then_some(value)
    }

    pub fn folded(&self) -> Self {
        Self(fold_if(true, &self.0).into(), fold_if(true, &self.1).into())
    }
}

impl Pattern {
    /// The position of the parameter or tail of this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        (self.segments.iter()).position(|segment| segment.name() == Some(name))
    }

    /// Whether it matches every request that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let mut others = other.segments.iter();
        let each = self.segments.iter().all(|own| match own {
            Segment::Tail(_) => others.by_ref().all(|_| true),
            _ => others.next().is_some_and(|other| own.covers(other)),
        });
        self.method == other.method && each && others.next().is_none()
    }
}

impl Segment {
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Literal(own), Self::Literal(other)) => {
                fold_if(true, own) == fold_if(true, other)
            }
            (Self::Framed(_, frame), Self::Literal(other)) => frame.value(other).is_some(),
            (Self::Framed(_, own), Self::Framed(_, other)) => {
                let (own, other) = (own.folded(), other.folded());
                other.0.starts_with(&own.0) && other.1.ends_with(&own.1)
            }
            (Self::Parameter(_), other) => !matches!(other, Self::Tail(_)),
            _ => false,
        }
    }

    fn name(&self) -> Option<&str> {
        match self {
            Self::Literal(_) => None,
            Self::Parameter(name) | Self::Framed(name, _) | Self::Tail(name) => Some(name),
        }
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let name = |name: &[u8]| {
            let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
            let valid = !name.is_empty() && name.iter().all(is_word);
            valid.then(|| name.escape_ascii().to_string())
        };
        let is_plain = |text: &[u8]| !text.iter().any(|byte| b"{}*".contains(byte));
        match text {
            [b'{', b'*', rest @ .., b'}'] => name(rest.trim_ascii()).map(Self::Tail),
            // Other routers' wildcards. As literals they would quietly match nothing.
            [b':' | b'<', ..] => None,
            _ if is_plain(text) => Some(Self::Literal(text.to_vec())),
            _ => {
                let (before, rest) = text.split_at(memchr::memchr(b'{', text)?);
                let (inside, after) = rest.split_at(memchr::memchr(b'}', rest)?);
                let (name, after) = (name(inside[1..].trim_ascii())?, &after[1..]);
                (is_plain(before) && is_plain(after)).then(|| match (before, after) {
                    ([], []) => Self::Parameter(name),
                    _ => Self::Framed(name, Frame(before.into(), after.into())),
                })
            }
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fault = |cause: &str| format!("{text:?} {cause}");
        // `*`, `ANY` and `POST|PUT` are other routers' wildcards, and here would match nothing.
        let is_method = |method: &Method| {
            let name = method.as_str();
            name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-')
                && !matches!(name, "ANY" | "ALL" | "CONNECT")
        };
        let (method, path) = (text.trim().split_once(char::is_whitespace))
            .map(|(method, path)| (method, path.trim_start()))
            .filter(|(_, path)| path.starts_with('/'))
            .ok_or_else(|| fault("must be a method and a path, like \"POST /orders/{id}\""))?;
        let method = (method::parse(method).filter(is_method))
            .ok_or_else(|| fault("must start with one method, such as POST"))?;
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
                fault("has a malformed parameter; a segment may have one {name}, or be {*name}")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_those_that_match_no_more_than_it_does() {
        let narrowing = [
            "POST /{*rest}",
            "POST /a/{*rest}",
            "POST /A/{id}",
            "POST /a/{id}L",
            "POST /a/{id}:cancel",
            "POST /a/all:Cancel",
        ];
        let patterns = narrowing.map(|it| it.parse::<Pattern>().unwrap());
        for (index, pattern) in patterns.iter().enumerate() {
            for (other_index, other) in patterns.iter().enumerate() {
                assert_eq!(pattern.covers(other), index <= other_index, "{pattern}, {other}");
            }
        }
        for other in ["PUT /a/b", "POST /a", "POST /a/b/c"] {
            assert!(!patterns[2].covers(&other.parse().unwrap()), "{other}");
        }
    }
}
