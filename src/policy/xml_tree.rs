//! An answer's XML in the shape of JSON: attributes are members with `@`, repeated elements are
//! arrays, and text beside either is `#text`.

use std::{borrow::Cow, ops::ControlFlow};

use serde::{Serialize, Serializer};
use serde_json::value::to_raw_value;

use super::select::{Followed, MAX_ITEMS};
use crate::base::xml::{self, Element, Item};

const TEXT: &str = "#text";
/// Elements and attributes, each of which takes many times the four bytes that it can be spelled in.
const MAX_MEMBERS: usize = 50_000;

/// Not a `serde_json::Value`, whose smallest object takes 700 bytes.
struct Member {
    name: Box<str>,
    value: Value,
}

enum Value {
    Nil,
    Text(Box<str>),
    /// Sorted by name, with the repeats of each in their order.
    Members(Box<[Member]>),
}

/// The members that share a name. Several are an array.
#[derive(Clone, Copy)]
struct Repeats<'a>(&'a [Member]);

#[derive(Default)]
struct Open {
    name: Box<str>,
    members: Vec<Member>,
    text: String,
    is_nil: bool,
    /// Whether a child has been left out, so that it must not look empty.
    has_more: bool,
}

/// Builds only the elements that lie along `names`, and all that is below the last.
fn parse(text: &str, names: &[&str]) -> Result<Member, Followed<'static>> {
    let (mut open, mut skipped, mut built) = (vec![Open::default()], 0, 0);
    xml::walk(text, |item| {
        match item {
            Item::Open(_) if skipped > 0 => skipped += 1,
            Item::Close(_) if skipped > 0 => skipped -= 1,
            _ if skipped > 0 => {}
            Item::Open(it) if names.get(open.len() - 1).is_some_and(|&name| name != it.name) => {
                open.last_mut().into_iter().for_each(|parent| parent.has_more = true);
                skipped = 1;
            }
            Item::Open(element) => {
                built += 1 + element.attributes.len();
                open.push(Open::new(&element));
            }
            Item::Text(text) => open.last_mut().into_iter().for_each(|it| it.text += text),
            Item::Instruction(_) => {}
            Item::Close(_) => {
                if let (Some(closed), Some(parent)) = (open.pop(), open.last_mut()) {
                    parent.members.push(closed.close());
                }
            }
        }
        if built > MAX_MEMBERS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
    .ok_or(Followed::Unreadable)?;
    open.pop().filter(|_| built <= MAX_MEMBERS).map(Open::close).ok_or(Followed::TooMany)
}

impl Open {
    fn new(element: &Element<'_>) -> Self {
        let own = Vec::from_iter(element.attributes.iter().filter(|it| !it.is_of_schema()));
        // Of those whose names differ only in their namespace, the last counts.
        let members = (own.chunk_by(|a, b| a.name == b.name).flat_map(<[_]>::last))
            .map(|it| Member::text(&format!("@{}", it.name), &it.value))
            .collect();
        Self { name: element.name.into(), members, is_nil: element.is_nil(), ..Self::default() }
    }

    fn close(mut self) -> Member {
        let value = match self.text.trim() {
            _ if self.is_nil => Value::Nil,
            text if self.members.is_empty() && !self.has_more => Value::Text(text.into()),
            text => {
                self.members.extend((!text.is_empty()).then(|| Member::text(TEXT, text)));
                self.members.sort_by(|a, b| a.name.cmp(&b.name));
                Value::Members(self.members.into())
            }
        };
        Member { name: self.name, value }
    }
}

impl Member {
    fn text(name: &str, text: &str) -> Self {
        Self { name: name.into(), value: Value::Text(text.into()) }
    }
}

impl<'a> Repeats<'a> {
    fn by_name(members: &'a [Member]) -> impl Iterator<Item = (&'a str, Self)> {
        members.chunk_by(|a, b| a.name == b.name).map(|run| (&*run[0].name, Self(run)))
    }

    fn child(self, step: &str) -> Result<Self, Followed<'static>> {
        let child = match (self.0, step.parse::<usize>()) {
            // Nothing in XML says whether one element could have been several.
            (all, Ok(index)) => all.get(index..=index).map(Self),
            ([Member { value, .. }], _) => match value {
                // An element with attributes is not empty: they may report an error.
                Value::Members(members) => {
                    Self::by_name(members).find_map(|(name, it)| (name == step).then_some(it))
                }
                Value::Text(text) if !text.is_empty() || step.starts_with('@') => None,
                Value::Text(_) | Value::Nil => return Err(Followed::Empty),
            },
            _ => None,
        };
        child.ok_or(Followed::Missing)
    }
}

impl Serialize for Repeats<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            [Member { value: Value::Nil, .. }] => out.serialize_unit(),
            [Member { value: Value::Text(text), .. }] => out.serialize_str(text),
            [Member { value: Value::Members(it), .. }] => out.collect_map(Self::by_name(it)),
            all => out.collect_seq(all.chunks(1).map(Repeats)),
        }
    }
}

/// With `each_repeat`, an element that has no number in the path stands for each of its repeats.
pub fn follow(text: &str, steps: &[&str], each_repeat: bool) -> Vec<Followed<'static>> {
    let is_name = |step: &&str| !step.starts_with(['@', '#']) && step.parse::<usize>().is_err();
    let names: Vec<_> = steps.iter().copied().filter(is_name).collect();
    let root = match parse(text, &names) {
        Ok(root) => root,
        Err(end) => return vec![end],
    };
    let (mut ends, mut open) = (Vec::new(), vec![(Repeats(std::slice::from_ref(&root)), steps)]);
    while let Some((value, steps)) = open.pop() {
        match (value.0, steps) {
            (all @ [_, _, ..], _)
                if each_repeat && steps.first().is_none_or(|it| it.parse::<usize>().is_err()) =>
            {
                open.extend(all.chunks(1).map(|repeat| (Repeats(repeat), steps)));
            }
            (_, [step, rest @ ..]) => match value.child(step) {
                Ok(child) => open.push((child, rest)),
                Err(end) => ends.push(end),
            },
            (_, []) => ends.push(
                to_raw_value(&value.child(TEXT).unwrap_or(value))
                    .map_or(Followed::Unreadable, |it| Followed::Value(Cow::Owned(it))),
            ),
        }
    }
    if ends.len() > MAX_ITEMS { vec![Followed::TooMany] } else { ends }
}
