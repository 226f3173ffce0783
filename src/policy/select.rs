//! Follows a field path into JSON that the upstream wrote, keeping the text that it finds.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::FieldPath;
use crate::base::number::Number;

#[derive(Debug)]
pub enum Selected<'a> {
    Found(&'a RawValue),
    /// The document says that there is nothing: `null` or `[]`, at the path or on the way to it.
    Absent,
    /// The document is not JSON, or not of the shape that the path expects.
    Unclear,
}

impl<'a> Selected<'a> {
    pub fn found(self) -> Option<&'a RawValue> {
        match self {
            Self::Found(value) => Some(value),
            Self::Absent | Self::Unclear => None,
        }
    }
}

/// The value at `path`, or the whole document without one.
pub fn select<'a>(json: &'a [u8], path: Option<&FieldPath>) -> Selected<'a> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let mut steps = path.into_iter().flat_map(|path| path.pattern().steps());
    let mut next: Option<&RawValue> = serde_json::from_slice(json).ok();
    while let Some(value) = next {
        let text = value.get();
        if text == "null" || is_empty(text, '[') {
            return Selected::Absent;
        }
        next = match steps.next() {
            None if text == r#""""# => None,
            None => return Selected::Found(value),
            Some(step) => child(text, step),
        };
    }
    Selected::Unclear
}

fn child<'a>(parent: &'a str, step: &str) -> Option<&'a RawValue> {
    if parent.starts_with('[') {
        let elements: Vec<&RawValue> = serde_json::from_str(parent).ok()?;
        elements.get(step.parse::<usize>().ok()?).copied()
    } else {
        let members: HashMap<String, &RawValue> = serde_json::from_str(parent).ok()?;
        members.get(step).copied()
    }
}

fn is_empty(text: &str, bracket: char) -> bool {
    let inside = text.strip_prefix(bracket);
    inside.is_some_and(|inside| inside.trim_start().len() == 1)
}

/// Whether a found value is something other than `false` or `{}`.
pub fn is_set(value: &RawValue) -> bool {
    value.get() != "false" && !is_empty(value.get(), '{')
}

/// A string or a number as text, spelled as the same value in a request would be.
pub fn scalar_text(value: &RawValue) -> Option<String> {
    match Number::parse(value.get().as_bytes()) {
        Some((number, _)) => String::from_utf8(number.to_text()).ok(),
        None => serde_json::from_str(value.get()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_null_and_an_empty_array_mean_absent() {
        let path = "items.0".parse().unwrap();
        for (json, expected) in [
            (r#"{"items": [{"id": 1.50}]}"#, r#"{"id": 1.50}"#),
            ("\u{feff} {\"items\": {\"0\": 7}}\r\n", "7"),
            (r#"{"items": [ ]}"#, "Absent"),
            (r#"{"items": null}"#, "Absent"),
            (r#"{"items": [null]}"#, "Absent"),
            ("[]", "Absent"),
            (r#"{"results": []}"#, "Unclear"),
            (r#"{"items": {}}"#, "Unclear"),
            (r#"{"items": [""]}"#, "Unclear"),
            (r#"{"items": "none"}"#, "Unclear"),
            ("<html>", "Unclear"),
            ("", "Unclear"),
        ] {
            let found = match select(json.as_bytes(), Some(&path)) {
                Selected::Found(value) => value.get().to_owned(),
                other => format!("{other:?}"),
            };
            assert_eq!(found, expected, "{json}");
        }
    }
}
