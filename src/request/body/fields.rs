//! The values that a route reads from a request's body.

use crate::{
    base::{
        digest::{Digest, Hasher},
        text::fold_if,
    },
    policy::FieldPath,
};

/// A longer value is only digested, since a write keeps its fields' text while it is in flight.
const MAX_TEXT: usize = 4096;

/// What a request holds at a field path. Absent, `null` and `""` have no `Value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// Equal for values that count as one, such as `123` and `"123"`.
    pub identity: Digest,
    /// `None` for an object, an array, long text, other bytes, and a repeat that differs.
    pub text: Option<String>,
    /// The JSON that it was sent as, if that is short and no string.
    pub literal: Option<String>,
}

impl Value {
    pub fn scalar(bytes: &[u8], ignore_case: bool) -> Option<Self> {
        (!bytes.is_empty()).then(|| Self {
            identity: Hasher::new("scalar").stream(&fold_if(ignore_case, bytes)).finish(),
            text: str::from_utf8(bytes).ok().filter(|it| it.len() <= MAX_TEXT).map(String::from),
            literal: None,
        })
    }

    /// The JSON that says the same, with its type and its digits.
    pub fn to_json(&self) -> Option<String> {
        self.literal
            .clone()
            .or_else(|| Some(serde_json::Value::from(self.text.as_deref()?).to_string()))
    }

    pub fn size_of_texts(&self) -> usize {
        self.text.iter().chain(&self.literal).map(String::len).sum()
    }

    pub fn spelled(self, literal: &[u8]) -> Self {
        Self {
            literal: str::from_utf8(literal)
                .ok()
                .filter(|it| it.len() <= MAX_TEXT)
                .map(String::from),
            ..self
        }
    }

    pub fn composite(canonical: &[u8]) -> Self {
        Self {
            identity: Hasher::new("composite").stream(canonical).finish(),
            text: None,
            literal: None,
        }
    }
}

/// The values of those fields of a request that its route reads.
#[derive(Clone, Debug, Default)]
pub struct Fields {
    found: Vec<(FieldPath, Value, usize)>,
    /// Those whose value lies, whole or in part, behind a pointer to another place in the body.
    elsewhere: Vec<FieldPath>,
    /// Those of them that may not be there at all, since the pointer is on the way to them.
    doubtful: Vec<FieldPath>,
}

impl Fields {
    pub fn count(&self) -> usize {
        self.found.len()
    }

    pub fn size_of_texts(&self) -> usize {
        self.found.iter().map(|(_, value, _)| value.size_of_texts()).sum()
    }

    pub fn get(&self, path: &FieldPath) -> Option<&Value> {
        self.with_count(path).map(|(value, _)| value)
    }

    /// The value, and how many times the field has one.
    pub fn with_count(&self, path: &FieldPath) -> Option<(&Value, usize)> {
        let found = self.found.iter().find(|(known, ..)| known == path);
        found.map(|(_, value, count)| (value, *count))
    }

    pub fn add(&mut self, path: &FieldPath, value: Value) {
        let Some((_, known, count)) = self.found.iter_mut().find(|(known, ..)| known == path)
        else {
            return self.found.push((path.clone(), value, 1));
        };
        // Which repeat the upstream goes by is not known, so those that differ count together.
        if known.identity != value.identity {
            let before = Hasher::new("repeats").field(known.identity.0).count(*count).finish();
            *known = Value::composite(&[before.0, value.identity.0].concat());
        }
        *count += 1;
    }

    pub fn add_all(&mut self, more: &Self) {
        more.found.iter().for_each(|(path, value, _)| self.add(path, value.clone()));
    }

    /// Whether the field is repeated with different values.
    pub fn has_rivals(&self, path: &FieldPath) -> bool {
        self.with_count(path).is_some_and(|(value, count)| count > 1 && value.text.is_none())
    }

    pub fn is_elsewhere(&self, path: &FieldPath) -> bool {
        self.elsewhere.contains(path)
    }

    pub fn is_doubtful(&self, path: &FieldPath) -> bool {
        self.doubtful.contains(path)
    }

    pub fn note_elsewhere(&mut self, path: &FieldPath) {
        if !self.is_elsewhere(path) {
            self.elsewhere.push(path.clone());
        }
    }

    /// Makes the whole body part of each value that is elsewhere. Different writes may well have
    /// the same pointer.
    pub fn stand_in(&mut self, body: Digest) {
        for path in &self.elsewhere {
            let known = self.found.iter().position(|(known, ..)| known == path);
            self.doubtful.extend(known.is_none().then(|| path.clone()));
            let here = known.map_or([0; 32], |index| self.found.remove(index).1.identity.0);
            self.found.push((path.clone(), Value::composite(&[here, body.0].concat()), 1));
        }
    }
}
