//! Reads and writes a stream of YAML documents.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::node::{NULL, Node};

const MAX_DEPTH: usize = 200;
/// The bytes that aliases may add to a document, since a few lines of them can stand for terabytes.
const MAX_COPIED: usize = 16 << 20;

pub struct Document<'a> {
    text: &'a str,
    original: Node,
    /// The document is left out once this is set to null.
    pub root: Node,
}

/// A document that names none of `kinds` is not parsed, and so cannot be refused.
pub fn read<'a>(stream: &'a str, kinds: &[&str]) -> Result<Vec<Document<'a>>, String> {
    let (mut documents, mut first_line) = (Vec::new(), 1);
    for text in split(stream) {
        let root = match kinds.iter().any(|kind| text.contains(kind)) {
            true => parse(text).map_err(|it| format!("the document at line {first_line}: {it}"))?,
            false => NULL.clone(),
        };
        documents.push(Document { text, original: root.clone(), root });
        first_line += text.lines().count();
    }
    Ok(documents)
}

/// Not even a quoted scalar may hold a line that starts with the marker.
fn split(stream: &str) -> Vec<&str> {
    let is_marker = |at: usize| {
        let (before, after) = (&stream[..at], &stream[at + 3..]);
        before.ends_with('\n') && after.chars().next().is_none_or(|it| it.is_ascii_whitespace())
    };
    let markers = stream.match_indices("---").map(|(at, _)| at).filter(|&at| is_marker(at));
    let mut start = 0;
    markers
        .chain([stream.len()])
        .map(|end| &stream[std::mem::replace(&mut start, end)..end])
        .collect()
}

impl Document<'_> {
    pub fn new(root: Node) -> Self {
        Self { text: "", original: NULL.clone(), root }
    }

    pub fn write(&self, newline: &str, out: &mut String) {
        let is_changed = self.root != self.original;
        if is_changed && self.root.is_null() {
            return;
        }
        if !out.is_empty() && !out.ends_with('\n') {
            *out += newline;
        }
        if !is_changed {
            if !out.is_empty() && !self.text.starts_with("---") {
                out.extend(["---", newline]);
            }
            return out.push_str(self.text);
        }
        let mut text = String::from("---");
        // Such as Helm's `# Source:`.
        let lines = self.text.lines().skip_while(|line| line.trim_end() == "---");
        lines.take_while(|line| line.starts_with('#')).for_each(|it| text.extend(["\n", it]));
        emit(&self.root, 0, false, &mut text);
        text.push('\n');
        *out += &text.replace('\n', newline);
    }
}

/// A node, with what a copy of it costs.
#[derive(Clone)]
struct Measured {
    node: Node,
    bytes: usize,
    depth: usize,
}

/// A list or a map whose end has not come yet.
struct Open {
    anchor: usize,
    children: Vec<Measured>,
}

fn parse(text: &str) -> Result<Node, String> {
    let (mut open, mut anchors) = (Vec::<Open>::new(), HashMap::<usize, Measured>::new());
    let (mut root, mut copied) = (None, 0);
    for event in Parser::new_from_str(text) {
        let (event, _) = event.map_err(|error| error.to_string())?;
        let (anchor, done) = match event {
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                open.push(Open { anchor: anchor_id, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Open { anchor, children } = open.pop().ok_or("it ends too early")?;
                let bytes = children.iter().map(|it| it.bytes).sum::<usize>() + size_of::<Node>();
                let depth = children.iter().map(|it| it.depth).max().unwrap_or(0) + 1;
                let children = children.into_iter().map(|it| it.node).collect();
                let is_map = matches!(event, Event::MappingEnd { .. });
                let node = if is_map { map(children)? } else { Node::List(children) };
                (anchor, Measured { node, bytes, depth })
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let bytes = value.len() + size_of::<Node>();
                let node = match tag {
                    Some(tag) if tag.is_yaml_core_schema_tag("str") => Node::Text(value.into()),
                    Some(tag) => Node::Plain(format!("{} {}", tag.original(), quoted(&value))),
                    None if matches!(style, ScalarStyle::Plain { .. }) && !value.contains('\n') => {
                        Node::Plain(value.into())
                    }
                    None => Node::Text(value.into()),
                };
                (anchor_id, Measured { node, bytes, depth: 0 })
            }
            Event::Alias { anchor_id, .. } => {
                let target = anchors.get(&anchor_id).ok_or("an alias refers to itself")?;
                copied += target.bytes;
                (0, target.clone())
            }
            _ => continue,
        };
        if anchor != 0 {
            copied += done.bytes;
            anchors.insert(anchor, done.clone());
        }
        if done.depth > MAX_DEPTH || copied > MAX_COPIED {
            return Err("it is nested too deeply, or its aliases make it too large".into());
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(done),
            None if root.is_some() => return Err("another follows it with no `---`".into()),
            None => root = Some(done.node),
        }
    }
    Ok(root.unwrap_or_else(|| NULL.clone()))
}

/// Pairs up keys and values. As in kubectl, a later one replaces an earlier, and `<<` merges.
fn map(children: Vec<Node>) -> Result<Node, &'static str> {
    let mut entries = hashlink::LinkedHashMap::new();
    let mut put = |key: Node, value| _ = entries.replace(key.text().to_owned(), (key, value));
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        match key {
            Node::List(_) | Node::Map(_) => return Err("a key is a list or a map"),
            Node::Plain(key) if key == "<<" => {
                let bases = if let Node::List(bases) = value { bases } else { vec![value] };
                for base in bases.into_iter().rev() {
                    let Node::Map(base) = base else { return Err("`<<` needs a map") };
                    base.into_iter().for_each(|(key, value)| put(key, value));
                }
            }
            key => put(key, value),
        }
    }
    Ok(Node::Map(entries.into_iter().map(|(_, entry)| entry).collect()))
}

/// Writes what follows a `key:` or a `-`.
fn emit(node: &Node, indent: usize, follows_dash: bool, out: &mut String) {
    let margin = " ".repeat(indent);
    let start = |index| if index == 0 && follows_dash { [" ", ""] } else { ["\n", &*margin] };
    match node {
        Node::Plain(text) if text.is_empty() => {}
        Node::Plain(text) => out.extend([" ", text]),
        Node::Text(text) if fits_a_block(text) => {
            *out += if text.ends_with('\n') { " |" } else { " |-" };
            for line in text.lines() {
                out.extend(["\n", if line.is_empty() { "" } else { &margin }, line]);
            }
        }
        Node::Text(text) => out.extend([" ", &quoted(text)]),
        Node::List(items) if items.is_empty() => *out += " []",
        Node::Map(entries) if entries.is_empty() => *out += " {}",
        Node::List(items) => {
            for (index, item) in items.iter().enumerate() {
                out.extend(start(index));
                out.push('-');
                emit(item, indent + 2, true, out);
            }
        }
        Node::Map(entries) => {
            for (index, (key, value)) in entries.iter().enumerate() {
                out.extend(start(index));
                match key {
                    Node::Plain(key) => *out += key,
                    key => *out += &quoted(key.text()),
                }
                out.push(':');
                emit(value, indent + 2, false, out);
            }
        }
    }
}

fn fits_a_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with(char::is_whitespace)
        && !text.ends_with("\n\n")
        && text.chars().all(|it| it == '\n' || it == '\t' || !needs_escape(it))
}

fn needs_escape(it: char) -> bool {
    it.is_control() || matches!(it, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn quoted(text: &str) -> String {
    let mut out = String::from('"');
    for it in text.chars() {
        match it {
            '"' | '\\' => out.extend(['\\', it]),
            '\n' => out += "\\n",
            _ if needs_escape(it) => out += &format!("\\u{:04x}", u32::from(it)),
            _ => out.push(it),
        }
    }
    out + "\""
}
