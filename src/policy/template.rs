//! The target of a lookup, such as `/shipments?reference={body.reference}`.

use std::{borrow::Cow, fmt, str::FromStr};

use http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::FieldPath;

/// Everything but RFC 3986's unreserved characters, so that a value is never more than a value.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    text: String,
    /// Each placeholder, after the text that comes before it.
    parts: Vec<(String, Placeholder)>,
    tail: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Placeholder {
    Body(FieldPath),
    Path(String),
    Key,
    Checkpoint(FieldPath),
    Id,
}

impl Template {
    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.parts.iter().map(|(_, placeholder)| placeholder)
    }

    /// For logs: the query may hold a secret from the environment.
    pub fn path(&self) -> &str {
        self.text.split('?').next().unwrap_or_default()
    }

    /// The target, if every placeholder has a value.
    pub fn fill<'v>(
        &self,
        mut value: impl FnMut(&Placeholder) -> Option<Cow<'v, [u8]>>,
    ) -> Option<PathAndQuery> {
        let mut target = String::new();
        for (before, placeholder) in &self.parts {
            // Even when escaped, dots would lead some servers to another resource.
            let value = value(placeholder).filter(|v| !matches!(&**v, b"" | b"." | b".."))?;
            target.push_str(before);
            target.extend(percent_encode(&value, ESCAPED));
        }
        (target + &self.tail).parse().ok()
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if !text.starts_with('/') {
            return Err(format!("{text:?} must be a path on the upstream, starting with /"));
        }
        let (mut parts, mut rest) = (Vec::new(), text);
        while let Some((before, after)) = rest.split_once('{') {
            let unclosed = || format!("{text:?} has a {{ that is never closed");
            let (name, after) = after.split_once('}').ok_or_else(unclosed)?;
            parts.push((before.to_owned(), name.trim().parse()?));
            rest = after;
        }
        let template = Self { text: text.to_owned(), parts, tail: rest.to_owned() };
        let is_target = |target: &str| target.is_ascii() && !target.contains(['}', '"']);
        match template.fill(|_| Some(b"x".into())) {
            Some(target) if is_target(target.as_str()) && !text.contains('#') => Ok(template),
            _ => Err(format!(
                "{text:?} has a stray }} or a character that a URL must percent-encode"
            )),
        }
    }
}

impl FromStr for Placeholder {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.split_once('.') {
            None if name == "key" => Ok(Self::Key),
            None if name == "id" => Ok(Self::Id),
            Some(("body", path)) => path.parse().map(Self::Body),
            Some(("checkpoint", path)) => path.parse().map(Self::Checkpoint),
            Some(("path", name)) => Ok(Self::Path(name.to_owned())),
            _ => Err(format!(
                "{{{name}}} is not a placeholder; there are {{body.PATH}}, {{path.NAME}}, {{key}}, \
                 {{checkpoint.PATH}} and, in `unique.exists`, {{id}}"
            )),
        }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_a_value() {
        let template: Template = "/a/{key}?b={ body.c }".parse().unwrap();
        let fill = |value: &'static str| template.fill(|_| Some(value.as_bytes().into()));
        assert_eq!(
            fill("x/../é &#").unwrap(),
            "/a/x%2F..%2F%C3%A9%20%26%23?b=x%2F..%2F%C3%A9%20%26%23"
        );
        assert_eq!([fill(""), fill("."), fill("..")], [None, None, None]);
    }

    #[test]
    fn malformed_templates_are_refused() {
        for text in [
            "me",
            "http://a/b",
            "/{key",
            "/key}",
            "/{}",
            "/{bdy.a}",
            "/{body.}",
            "/{body.*}",
            "/a b",
            "/a#b",
        ] {
            assert!(text.parse::<Template>().is_err(), "{text}");
        }
    }
}
