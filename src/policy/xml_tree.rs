//! An answer's XML in the shape of JSON: attributes are members with `@`, repeated elements are
//! arrays, and text beside either is `#text`.

use std::{borrow::Cow, ops::ControlFlow};

use serde_json::{Map, Value, value::to_raw_value};

use super::select::Followed;
use crate::base::xml::{self, Item};

const TEXT: &str = "#text";

#[derive(Default)]
struct Open {
    name: String,
    members: Map<String, Value>,
    text: String,
    is_nil: bool,
}

/// Builds only the elements that lie along `names`, and all that is below the last.
fn parse(text: &str, names: &[&str]) -> Option<Value> {
    let (mut open, mut skipped) = (vec![Open::default()], 0);
    xml::walk(text, |item| {
        match item {
            Item::Open(_) if skipped > 0 => skipped += 1,
            Item::Close(_) if skipped > 0 => skipped -= 1,
            _ if skipped > 0 => {}
            Item::Open(it) if names.get(open.len() - 1).is_some_and(|&name| name != it.name) => {
                // Its parent must not look empty.
                open.last_mut().map(|parent| parent.members.insert(String::new(), Value::Null));
                skipped = 1;
            }
            Item::Open(element) => {
                let attributes = element.attributes.iter().filter(|it| !it.is_of_schema());
                let members =
                    attributes.map(|it| (format!("@{}", it.name), (&*it.value).into())).collect();
                open.push(Open {
                    name: element.name.into(),
                    members,
                    text: String::new(),
                    is_nil: element.is_nil(),
                });
            }
            Item::Text(text) => open.last_mut().into_iter().for_each(|it| it.text += text),
            Item::Instruction(_) => {}
            Item::Close(_) => {
                if let (Some(closed), Some(parent)) = (open.pop(), open.last_mut()) {
                    closed.add_to(&mut parent.members);
                }
            }
        }
        ControlFlow::Continue(())
    })?;
    Some(open.pop()?.members.into())
}

impl Open {
    fn add_to(mut self, siblings: &mut Map<String, Value>) {
        let value = match self.text.trim() {
            _ if self.is_nil => Value::Null,
            text if self.members.is_empty() => text.into(),
            text => {
                self.members.extend((!text.is_empty()).then(|| (TEXT.into(), text.into())));
                self.members.into()
            }
        };
        match siblings.get_mut(&self.name) {
            Some(Value::Array(repeats)) => repeats.push(value),
            Some(first) => *first = vec![first.take(), value].into(),
            None => _ = siblings.insert(self.name, value),
        }
    }
}

/// With `each_repeat`, an element that has no number in the path stands for each of its repeats.
pub fn follow(text: &str, steps: &[&str], each_repeat: bool) -> Vec<Followed<'static>> {
    let is_name = |step: &&str| !step.starts_with(['@', '#']) && step.parse::<usize>().is_err();
    let names: Vec<_> = steps.iter().copied().filter(is_name).collect();
    let Some(root) = parse(text, &names) else { return vec![Followed::Unreadable] };
    let (mut ends, mut open) = (Vec::new(), vec![(&root, steps)]);
    while let Some((value, steps)) = open.pop() {
        match (value, steps) {
            (Value::Array(repeats), _)
                if each_repeat && steps.first().is_none_or(|it| it.parse::<usize>().is_err()) =>
            {
                open.extend(repeats.iter().map(|repeat| (repeat, steps)));
            }
            (_, [step, rest @ ..]) => match child(value, step) {
                Ok(child) => open.push((child, rest)),
                Err(end) => ends.push(end),
            },
            (_, []) => ends.push(
                to_raw_value(value.get(TEXT).unwrap_or(value))
                    .map_or(Followed::Unreadable, |it| Followed::Value(Cow::Owned(it))),
            ),
        }
    }
    ends
}

fn child<'v>(parent: &'v Value, step: &str) -> Result<&'v Value, Followed<'static>> {
    let child = match (parent, step.parse::<usize>()) {
        (Value::Array(repeats), Ok(index)) => repeats.get(index),
        // Nothing in XML says whether one element could have been several.
        (_, Ok(index)) => (index == 0).then_some(parent),
        // An element with attributes is not empty: they may report an error.
        (Value::Object(members), _) => members.get(step),
        (Value::Null, _) => return Err(Followed::Empty),
        (Value::String(text), _) if text.is_empty() && !step.starts_with('@') => {
            return Err(Followed::Empty);
        }
        _ => None,
    };
    child.ok_or(Followed::Missing)
}
