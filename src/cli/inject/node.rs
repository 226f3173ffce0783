//! A YAML tree that keeps the order of keys and the spelling of scalars.
//!
//! Kubernetes reads YAML 1.1, where `yes` is true and `0644` is octal. A scalar that is never
//! interpreted here cannot change its meaning on the way through.

use serde_json::Value;

#[derive(Clone, Debug)]
pub enum Node {
    /// Written without quotes, so its type is for the reader to decide.
    Plain(String),
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

pub static NULL: Node = Node::Plain(String::new());

impl Node {
    /// The node at a dotted path, or null.
    pub fn at(&self, path: &str) -> &Node {
        path.split('.').fold(self, Node::get)
    }

    pub fn get(&self, key: &str) -> &Node {
        self.entries().find(|(name, _)| *name == key).map_or(&NULL, |(_, value)| value)
    }

    pub fn at_mut(&mut self, path: &str) -> Option<&mut Node> {
        path.split('.').try_fold(self, |node, key| match node {
            Node::Map(entries) => entries.iter_mut().find(|it| it.0.is(key)).map(|it| &mut it.1),
            _ => None,
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        let entries = if let Node::Map(entries) = self { &entries[..] } else { &[] };
        entries.iter().map(|(key, value)| (key.text(), value))
    }

    pub fn items(&self) -> &[Node] {
        if let Node::List(items) = self { items } else { &[] }
    }

    pub fn items_mut(&mut self, path: &str) -> &mut [Node] {
        if let Some(Node::List(items)) = self.at_mut(path) { items } else { &mut [] }
    }

    /// Empty for anything but a scalar.
    pub fn text(&self) -> &str {
        match self {
            Node::Plain(text) | Node::Text(text) if !self.is_null() => text,
            _ => "",
        }
    }

    pub fn is(&self, text: &str) -> bool {
        self.text() == text
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Node::Plain(text) if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }

    pub fn number(&self) -> Option<u64> {
        let Node::Plain(text) = self else { return None };
        let digits = text.replace('_', "");
        let prefixes = [("0x", 16), ("0o", 8), ("0", 8), ("", 10)];
        (prefixes.into_iter())
            .find_map(|(prefix, base)| u64::from_str_radix(digits.strip_prefix(prefix)?, base).ok())
    }

    /// Sets a value, and makes the maps on the way to it.
    pub fn set(&mut self, path: &[&str], value: impl Into<Node>) {
        let Some((key, rest)) = path.split_first() else { return *self = value.into() };
        let Node::Map(entries) = self else {
            *self = Node::Map(Vec::new());
            return self.set(path, value);
        };
        match entries.iter_mut().find(|(name, _)| name.is(key)) {
            Some((_, node)) => node.set(rest, value),
            None => {
                let mut node = NULL.clone();
                node.set(rest, value);
                entries.push(((*key).into(), node));
            }
        }
    }

    /// Removes a value, and the maps that this leaves empty.
    pub fn unset(&mut self, path: &[&str]) {
        let (Node::Map(entries), Some((key, rest))) = (self, path.split_first()) else { return };
        entries.retain_mut(|(name, node)| {
            if !name.is(key) {
                return true;
            }
            node.unset(rest);
            !rest.is_empty() && node.entries().next().is_some()
        });
    }

    pub fn push(&mut self, key: &str, item: impl Into<Node>) {
        match self.at_mut(key) {
            Some(Node::List(items)) => items.push(item.into()),
            _ => self.set(&[key], Node::List(vec![item.into()])),
        }
    }

    /// Removes items from the list under `key`, and the list too if they were its last.
    pub fn remove_items(&mut self, key: &str, is_unwanted: impl Fn(&Node) -> bool) {
        if let Some(Node::List(items)) = self.at_mut(key)
            && items.extract_if(.., |item| is_unwanted(item)).count() > 0
            && items.is_empty()
        {
            self.unset(&[key]);
        }
    }
}

/// The order of a map's keys means nothing.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Node::Plain(a), Node::Plain(b)) | (Node::Text(a), Node::Text(b)) => a == b,
            (Node::List(a), Node::List(b)) => a == b,
            (Node::Map(a), Node::Map(b)) => a.len() == b.len() && a.iter().all(|it| b.contains(it)),
            _ => false,
        }
    }
}

impl From<&str> for Node {
    /// Without quotes only where no reader could take it for anything but a string.
    fn from(text: &str) -> Self {
        const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
        let is_word = text.starts_with(|it: char| it.is_ascii_alphabetic() || it == '/')
            && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it))
            && !WORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
        if is_word { Node::Plain(text.into()) } else { Node::Text(text.into()) }
    }
}

impl From<u64> for Node {
    fn from(number: u64) -> Self {
        Node::Plain(number.to_string())
    }
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => text.as_str().into(),
            Value::Array(items) => Node::List(items.into_iter().map(Node::from).collect()),
            Value::Object(members) => {
                let mut members = Vec::from_iter(members);
                members.sort_by_key(|(key, _)| key != "name");
                let entry = |(key, value): (String, Value)| (key.as_str().into(), value.into());
                Node::Map(members.into_iter().map(entry).collect())
            }
            other => Node::Plain(other.to_string()),
        }
    }
}
