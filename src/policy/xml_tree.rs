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

pub fn parse(body: &[u8]) -> Option<Value> {
    let mut open = vec![Open::default()];
    xml::walk(&xml::decode(body, None)?.0, |item| {
        match item {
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

pub fn follow<'s>(mut value: &Value, steps: impl Iterator<Item = &'s str>) -> Followed<'static> {
    let has_only_attributes =
        |members: &Map<_, _>| members.keys().all(|name: &String| name.starts_with('@'));
    for step in steps {
        let child = match (value, step.parse::<usize>()) {
            (Value::Array(repeats), Ok(index)) => repeats.get(index),
            // Nothing in XML says whether one element could have been several.
            (_, Ok(index)) => (index == 0).then_some(value),
            (Value::Object(members), _)
                if step.starts_with('@') || !has_only_attributes(members) =>
            {
                members.get(step)
            }
            // A path that lacks its `@` must not read as "nothing there", which allows a resend.
            (Value::Object(members), _) if members.contains_key(&format!("@{step}")) => None,
            (Value::Object(_) | Value::Null, _) => return Followed::Empty,
            (Value::String(text), _) if text.is_empty() && !step.starts_with('@') => {
                return Followed::Empty;
            }
            _ => None,
        };
        let Some(child) = child else { return Followed::Missing };
        value = child;
    }
    to_raw_value(value.get(TEXT).unwrap_or(value))
        .map_or(Followed::Unreadable, |it| Followed::Value(Cow::Owned(it)))
}
