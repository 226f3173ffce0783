//! Paths to the fields of a body.

use std::{fmt, str::FromStr, sync::Arc};

/// Records hold the path of a reference's id, and are listed from their first few kilobytes.
const MAX_PATH: usize = 512;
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

    pub fn has_wildcard(&self) -> bool {
        self.steps().any(|step| step == "*")
    }

    /// The path to each item of the list in which this one ends, if it ends in a position.
    pub fn with_siblings(&self) -> Option<Self> {
        let list = self.0.trim_end_matches(|it: char| it.is_ascii_digit());
        (list.len() < self.0.len() && (list.is_empty() || list.ends_with('.')))
            .then(|| Self(format!("{list}*").into()))
    }
}

impl FieldPath {
    /// For a path in the source, which needs no checking.
    pub fn known(path: &str) -> Self {
        Self(FieldPattern(path.into()))
    }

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
        if pattern.has_wildcard() {
            return Err(format!("{text:?} must name one field; `*` does not work here"));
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
        assert_eq!([512, 513].map(|it| "a".repeat(it).parse::<FieldPath>().is_ok()), [true, false]);
    }
}
