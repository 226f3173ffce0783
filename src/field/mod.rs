//! Field paths, and the values found at them in requests and in answers.

mod number;
mod select;
mod template;

use std::{borrow::Cow, fmt, str::FromStr, sync::Arc};

pub use self::{
    number::Number,
    select::{Selected, is_set, scalar_text, select},
    template::{Placeholder, Template},
};
use crate::digest::{Digest, Hasher};

/// Records hold the path of a reference's id, and are listed from their first few kilobytes.
const MAX_PATH: usize = 512;
/// A longer value is only digested, since a write keeps its fields' text while it is in flight.
const MAX_TEXT: usize = 4096;

/// A dotted path such as `items.0.sku`, in which `*` may stand for any one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPattern(Arc<str>);

/// A dotted path to exactly one field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPath(FieldPattern);

impl FieldPattern {
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }
}

impl FieldPath {
    pub fn pattern(&self) -> &FieldPattern {
        &self.0
    }

    pub fn as_str(&self) -> &str {
        &self.0.0
    }
}

impl FromStr for FieldPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = Self(text.trim().into());
        let fault = if text.len() > MAX_PATH {
            "it is longer than 512 bytes"
        } else if path.steps().any(|step| step.is_empty()) {
            "it has an empty step"
        } else if path.steps().any(|step| step != step.trim()) {
            "it has a space beside a dot"
        } else if path.steps().any(|step| step != "*" && step.contains('*')) {
            "`*` must be a whole step"
        } else if text.starts_with("$.") {
            "it starts with `$.`"
        } else {
            return Ok(path);
        };
        Err(format!("{text:?} is not a field path, because {fault}; write it like \"items.0.sku\""))
    }
}

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern: FieldPattern = text.parse()?;
        if pattern.steps().any(|step| step == "*") {
            return Err(format!("{text:?} must name one field; `*` works only under `compare`"));
        }
        Ok(Self(pattern))
    }
}

impl fmt::Display for FieldPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a request holds at a field path. Absent, `null` and `""` have no `Value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// Equal for values that count as one, such as `123` and `"123"`.
    pub identity: Digest,
    /// `None` for an object, an array, long text, other bytes, and a repeat that differs.
    pub text: Option<String>,
}

impl Value {
    pub fn scalar(bytes: &[u8], ignore_case: bool) -> Option<Self> {
        (!bytes.is_empty()).then(|| Self {
            identity: Hasher::new("scalar").stream(&fold_if(ignore_case, bytes)).finish(),
            text: str::from_utf8(bytes).ok().filter(|it| it.len() <= MAX_TEXT).map(String::from),
        })
    }

    pub fn composite(canonical: &[u8]) -> Self {
        Self { identity: Hasher::new("composite").stream(canonical).finish(), text: None }
    }
}

/// The values of those fields of a request that its route reads.
#[derive(Clone, Debug, Default)]
pub struct Fields(Vec<(FieldPath, Value, usize)>);

impl Fields {
    pub fn get(&self, path: &FieldPath) -> Option<&Value> {
        self.with_count(path).map(|(value, _)| value)
    }

    /// The value, and how many times the field has one.
    pub fn with_count(&self, path: &FieldPath) -> Option<(&Value, usize)> {
        let found = self.0.iter().find(|(known, ..)| known == path);
        found.map(|(_, value, count)| (value, *count))
    }

    pub fn add(&mut self, path: &FieldPath, value: Value) {
        let Some((_, known, count)) = self.0.iter_mut().find(|(known, ..)| known == path) else {
            return self.0.push((path.clone(), value, 1));
        };
        // Which repeat the upstream goes by is not known, so those that differ count together.
        if known.identity != value.identity {
            let before = Hasher::new("repeats").field(known.identity.0).count(*count).finish();
            *known = Value::composite(&[before.0, value.identity.0].concat());
        }
        *count += 1;
    }
}

/// `text` in one letter case, if `wanted`. Bytes that are not UTF-8 stay as they are.
pub fn fold_if(wanted: bool, text: &[u8]) -> Cow<'_, [u8]> {
    if !wanted || (text.is_ascii() && !text.iter().any(u8::is_ascii_uppercase)) {
        return Cow::Borrowed(text);
    }
    if text.is_ascii() {
        return Cow::Owned(text.to_ascii_lowercase());
    }
    let mut folded = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        // Greek has two small sigmas for one capital.
        folded.extend(chunk.valid().to_lowercase().replace('ς', "σ").bytes());
        folded.extend(chunk.invalid());
    }
    Cow::Owned(folded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_paths_are_refused() {
        for text in ["", "a..b", ".a", "a.", "a. b", "a*", "$.a"] {
            assert!(text.parse::<FieldPattern>().is_err(), "{text}");
        }
        assert!("a.*.b".parse::<FieldPattern>().is_ok());
        assert!("a.*.b".parse::<FieldPath>().is_err());
    }

    #[test]
    fn case_is_folded_beyond_ascii_and_other_bytes_are_kept() {
        let fold = |text: &str| fold_if(true, text.as_bytes()).into_owned();
        assert_eq!(fold("ÄÖ ΟΔΟΣ"), fold("äö οδος"));
        assert_eq!(*fold_if(true, b"A\xffB"), *b"a\xffb");
    }
}
