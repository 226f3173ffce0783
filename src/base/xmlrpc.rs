//! XML-RPC's values, to JSON and back.
//!
//! A call's twin is `{"methodName": "a", "params": [..]}`, and a response's `{"params": [..]}` or
//! `{"fault": {..}}`. Dates and base64 become strings.

use std::{fmt, ops::ControlFlow};

use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use super::{
    number::Number,
    xml::{self, Item, escape},
};

/// Of one that is made from JSON, which may have a fourteenth of its size.
const MAX_VALUE: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Tag {
    Root,
    MethodName,
    Params,
    Param,
    Fault,
    Value,
    Struct,
    Member,
    Name,
    Array,
    Data,
    Number,
    Boolean,
    String,
    /// A date or base64, in which spaces mean nothing.
    Encoded,
    Nil,
}

#[derive(Default)]
struct Writer {
    json: Vec<u8>,
    /// Each with how many children it has had.
    open: Vec<(Tag, usize)>,
    /// Since the last tag.
    text: String,
}

/// `None` unless it is a well-formed call or response.
pub fn to_json(text: &str) -> Option<String> {
    let (mut writer, mut is_valid) = (Writer::default(), true);
    // Room that is never touched costs nothing, and growing would hold it twice.
    (writer.json, writer.text) =
        (Vec::with_capacity(2 * text.len()), String::with_capacity(text.len()));
    xml::walk(text, |item| {
        is_valid = match item {
            Item::Open(element) => writer.open(element.name).is_some(),
            Item::Close(_) => writer.close().is_some(),
            Item::Text(text) => {
                writer.text += text;
                true
            }
            Item::Instruction(_) => true,
        };
        if is_valid { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    is_valid.then(|| String::from_utf8(writer.json).ok())?
}

impl Writer {
    fn open(&mut self, name: &str) -> Option<()> {
        xml::is_space(&self.text).then(|| self.text.clear())?;
        let parent = self.open.last().copied();
        let (tag, start) = match (parent, name) {
            (None, "methodCall" | "methodResponse") => (Tag::Root, "{"),
            (Some((Tag::Root, _)), "methodName") => (Tag::MethodName, "\"methodName\":"),
            (Some((Tag::Root, _)), "params") => (Tag::Params, "\"params\":["),
            (Some((Tag::Root, _)), "fault") => (Tag::Fault, "\"fault\":"),
            (Some((Tag::Params, _)), "param") => (Tag::Param, ""),
            (Some((Tag::Param | Tag::Fault, 0) | (Tag::Member, 1) | (Tag::Data, _)), "value") => {
                (Tag::Value, "")
            }
            (Some((Tag::Struct, _)), "member") => (Tag::Member, ""),
            (Some((Tag::Member, 0)), "name") => (Tag::Name, ""),
            (Some((Tag::Array, 0)), "data") => (Tag::Data, ""),
            (Some((Tag::Value, 0)), kind) => match kind {
                "struct" => (Tag::Struct, "{"),
                "array" => (Tag::Array, "["),
                "int" | "i1" | "i2" | "i4" | "i8" | "biginteger" | "double" | "float"
                | "bigdecimal" => (Tag::Number, ""),
                "boolean" => (Tag::Boolean, ""),
                "string" => (Tag::String, ""),
                "dateTime.iso8601" | "dateTime" | "base64" => (Tag::Encoded, ""),
                "nil" => (Tag::Nil, "null"),
                _ => return None,
            },
            _ => return None,
        };
        self.json.extend(match parent {
            Some((Tag::Member, 1)) => Some(b':'),
            Some((_, 1..)) => Some(b','),
            _ => None,
        });
        self.json.extend(start.bytes());
        self.open.last_mut().into_iter().for_each(|(_, children)| *children += 1);
        self.open.push((tag, 0));
        Some(())
    }

    fn close(&mut self) -> Option<()> {
        let (closed, json, text) = (self.open.pop()?, &mut self.json, &mut self.text);
        if closed.0 == Tag::Encoded {
            text.retain(|it| !it.is_ascii_whitespace());
        }
        let number = text.trim().strip_prefix('+').unwrap_or(text.trim());
        match closed {
            (Tag::String | Tag::Name | Tag::Encoded, _) | (Tag::Value, 0) => {
                serde_json::to_writer(json, text).ok()?
            }
            (Tag::Number, _)
                if Number::parse(number.as_bytes()).is_some_and(|it| it.1 == number.len()) =>
            {
                json.extend(number.bytes())
            }
            // A number that JSON cannot spell, such as `007`, stays text.
            (Tag::MethodName | Tag::Number, _) => serde_json::to_writer(json, text.trim()).ok()?,
            (Tag::Boolean, _) => {
                json.extend(["false", "true"].get(number.parse::<usize>().ok()?)?.bytes())
            }
            _ if !xml::is_space(text) => return None,
            (Tag::Param | Tag::Fault, 0) | (Tag::Member, ..2) => return None,
            (Tag::Root | Tag::Struct, _) => json.push(b'}'),
            (Tag::Params | Tag::Array, _) => json.push(b']'),
            _ => {}
        }
        self.text.clear();
        Some(())
    }
}

/// A `<value>` element. `None` unless `json` is JSON, and the element is within the limit.
pub fn value(json: &[u8]) -> Option<String> {
    let mut xml = String::new();
    Value(&mut xml).deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()?;
    Some(xml)
}

/// Writes a value as it is read.
struct Value<'a>(&'a mut String);

impl Value<'_> {
    fn scalar<E>(self, kind: &str, content: impl fmt::Display) -> Result<(), E> {
        *self.0 += &format!("<{kind}>{content}</{kind}>");
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        *self.0 += "<value>";
        json.deserialize_any(Value(self.0))?;
        *self.0 += "</value>";
        if self.0.len() > MAX_VALUE { Err(D::Error::custom("it is too large")) } else { Ok(()) }
    }
}

impl<'de> Visitor<'de> for Value<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        *self.0 += "<nil/>";
        Ok(())
    }

    fn visit_bool<E>(self, it: bool) -> Result<(), E> {
        self.scalar("boolean", u8::from(it))
    }

    fn visit_i64<E>(self, it: i64) -> Result<(), E> {
        self.scalar(if i32::try_from(it).is_ok() { "int" } else { "i8" }, it)
    }

    fn visit_u64<E>(self, it: u64) -> Result<(), E> {
        self.scalar(if i32::try_from(it).is_ok() { "int" } else { "i8" }, it)
    }

    fn visit_f64<E>(self, it: f64) -> Result<(), E> {
        self.scalar("double", serde_json::Value::from(it))
    }

    fn visit_str<E>(self, it: &str) -> Result<(), E> {
        self.scalar("string", escape(it))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        *self.0 += "<array><data>";
        while items.next_element_seed(Value(self.0))?.is_some() {}
        *self.0 += "</data></array>";
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        *self.0 += "<struct>";
        while let Some(name) = members.next_key::<String>()? {
            *self.0 += &format!("<member><name>{}</name>", escape(&name));
            members.next_value_seed(Value(self.0))?;
            *self.0 += "</member>";
        }
        *self.0 += "</struct>";
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_has_8_mib() {
        let markup = "<value><string></string></value>".len();
        let size =
            |size| value(format!("{:?}", "x".repeat(size - markup)).as_bytes()).map(|it| it.len());
        assert_eq!([8 << 20, (8 << 20) + 1].map(size), [Some(8 << 20), None]);
    }
}
