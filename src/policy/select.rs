//! Follows a field path into JSON or XML that the upstream wrote, keeping the text that it finds.

use std::{borrow::Cow, fmt};

use serde::{
    Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{FieldPath, FieldPattern, xml_tree};
use crate::base::{number::Number, text::without_bom, xml, xmlrpc};

/// That one path with `*` leads to. With more, the field is not read.
pub(super) const MAX_ITEMS: usize = 10_000;

#[derive(Debug)]
pub enum Selected<'a> {
    Found(Cow<'a, RawValue>),
    /// The document says that there is nothing: `null` or `[]`, at the path or on the way to it.
    Absent,
    /// The document is neither JSON nor XML, or not of the shape that the path expects.
    Unclear,
}

/// A body that the upstream wrote.
pub enum Document<'a> {
    Json(&'a RawValue),
    Xml(Cow<'a, str>),
    Other,
}

/// Where a path ends.
pub enum Followed<'a> {
    /// As JSON, whatever the document is.
    Value(Cow<'a, RawValue>),
    /// On the way there is `null`, an empty array or an empty element.
    Empty,
    Missing,
    Unreadable,
    /// The document is sound, but has more along the path than is read.
    TooMany,
}

impl<'a> Selected<'a> {
    pub fn found(self) -> Option<Cow<'a, RawValue>> {
        match self {
            Self::Found(value) => Some(value),
            Self::Absent | Self::Unclear => None,
        }
    }
}

/// The value at `path`, or the whole document without one.
pub fn select<'a>(body: &'a [u8], path: Option<&FieldPath>) -> Selected<'a> {
    Document::parse(body).follow(path).into()
}

/// What is at `path`, or at each item that its `*` stands for.
pub fn select_each<'a>(body: &'a [u8], path: Option<&FieldPattern>) -> Vec<Selected<'a>> {
    let steps = Vec::from_iter(path.into_iter().flat_map(FieldPattern::steps));
    Document::parse(body).ends(&steps, steps.contains(&"*")).into_iter().map(Into::into).collect()
}

impl<'a> From<Followed<'a>> for Selected<'a> {
    fn from(followed: Followed<'a>) -> Self {
        match followed {
            Followed::Value(value) if value.get() == "null" || is_empty(value.get(), '[') => {
                Selected::Absent
            }
            Followed::Value(value) if value.get() != r#""""# => Selected::Found(value),
            Followed::Empty => Selected::Absent,
            _ => Selected::Unclear,
        }
    }
}

impl<'a> Document<'a> {
    pub fn parse(body: &'a [u8]) -> Self {
        match serde_json::from_slice(without_bom(body)) {
            Ok(json) => Self::Json(json),
            Err(_) => xml::decode(body, None).map_or(Self::Other, |(text, _)| Self::Xml(text)),
        }
    }

    pub fn follow(&self, path: Option<&FieldPath>) -> Followed<'a> {
        let steps = Vec::from_iter(path.into_iter().flat_map(|path| path.pattern().steps()));
        self.ends(&steps, false).pop().unwrap_or(Followed::Missing)
    }

    /// The same for each item at a `*`, and for each repeat of an XML element, which the next answer
    /// may have only once.
    pub fn follow_each(&self, path: &FieldPattern) -> Vec<Followed<'a>> {
        self.ends(&Vec::from_iter(path.steps()), true)
    }

    fn ends(&self, steps: &[&str], each_repeat: bool) -> Vec<Followed<'a>> {
        let text = match self {
            Self::Json(root) => return follow_json(root, steps),
            Self::Xml(text) => text,
            Self::Other => return vec![Followed::Unreadable],
        };
        // An answer in XML-RPC has the paths of its JSON twin too.
        let twin =
            matches!(steps, ["params" | "fault", ..]).then(|| xmlrpc::to_json(text)).flatten();
        if let Some(twin) = twin.and_then(|it| RawValue::from_string(it).ok()) {
            return follow_json(&twin, steps).into_iter().map(Followed::into_owned).collect();
        }
        xml_tree::follow(
            text,
            &Vec::from_iter(steps.iter().copied().filter(|&it| it != "*")),
            each_repeat,
        )
    }
}

impl Followed<'_> {
    fn into_owned(self) -> Followed<'static> {
        match self {
            Self::Value(value) => Followed::Value(Cow::Owned(value.into_owned())),
            Self::Empty => Followed::Empty,
            Self::Missing => Followed::Missing,
            Self::Unreadable => Followed::Unreadable,
            Self::TooMany => Followed::TooMany,
        }
    }
}

fn follow_json<'a>(value: &'a RawValue, steps: &[&str]) -> Vec<Followed<'a>> {
    let Some((step, rest)) = steps.split_first() else {
        return vec![Followed::Value(Cow::Borrowed(value))];
    };
    if value.get() == "null" || is_empty(value.get(), '[') {
        return vec![Followed::Empty];
    }
    match serde_json::Deserializer::from_str(value.get()).deserialize_any(Children(step)) {
        Ok(children) if !children.is_empty() => {
            let ends = Vec::from_iter(
                children.into_iter().flat_map(|it| follow_json(it, rest)).take(MAX_ITEMS + 1),
            );
            if ends.len() > MAX_ITEMS { vec![Followed::TooMany] } else { ends }
        }
        _ => vec![Followed::Missing],
    }
}

/// Picks the children of an array or an object that one step leads to, and keeps nothing of the rest.
struct Children<'s>(&'s str);

impl<'a> Visitor<'a> for Children<'_> {
    type Value = Vec<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut found, wanted, mut index) = (Vec::new(), self.0.parse::<usize>(), 0);
        while let Some(item) = items.next_element()? {
            let is_wanted = wanted == Ok(index) || (self.0 == "*" && index <= MAX_ITEMS);
            found.extend(is_wanted.then_some::<&RawValue>(item));
            index += 1;
        }
        Ok(found)
    }

    /// Of a name that is repeated, the last counts.
    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        while let Some((name, value)) = members.next_entry::<Cow<'_, str>, &RawValue>()? {
            match self.0 {
                "*" if found.len() <= MAX_ITEMS => found.push(value),
                step if step == name => found = vec![value],
                _ => {}
            }
        }
        Ok(found)
    }
}

fn is_empty(text: &str, bracket: char) -> bool {
    let inside = text.strip_prefix(bracket);
    inside.is_some_and(|inside| inside.trim_start().len() == 1)
}

/// Whether it is a value, and one other than `false`, `[]` or `{}`.
pub fn is_set(value: &RawValue) -> bool {
    !["false", "null", r#""""#].contains(&value.get())
        && !is_empty(value.get(), '{')
        && !is_empty(value.get(), '[')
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
    fn xml_is_followed_by_local_names_attributes_and_numbers() {
        let xml = r#"<a:r xmlns:a="urn:a"><i n="1">x</i><i><k>2</k><k>3</k></i><none/><failed error="down"/></a:r>"#;
        let at = |path: &str| match select(xml.as_bytes(), Some(&path.parse().unwrap())) {
            Selected::Found(value) => value.get().to_owned(),
            other => format!("{other:?}"),
        };
        let paths =
            ["r.i.0", "r.0.i.0.@n", "r.i.1", "r.i.1.k.1", "r.none.item.0", "r.other", "r.i.k"];
        assert_eq!(
            paths.map(at),
            [r#""x""#, r#""1""#, r#"{"k":["2","3"]}"#, r#""3""#, "Absent", "Unclear", "Unclear"]
        );
        assert_eq!(["r.failed.error", "r.failed.item", "r.i.1.x"].map(at), ["Unclear"; 3]);
    }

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
            ("<items> 7 </items>", r#""7""#),
            ("<!DOCTYPE items><items>7</items>", "Unclear"),
            ("", "Unclear"),
        ] {
            let found = match select(json.as_bytes(), Some(&path)) {
                Selected::Found(value) => value.get().to_owned(),
                other => format!("{other:?}"),
            };
            assert_eq!(found, expected, "{json}");
        }
    }

    #[test]
    fn a_star_stands_for_up_to_ten_thousand_items() {
        let json = |count| format!(r#"{{"r": {{"i": {:?}}}}}"#, vec![1; count]);
        let xml = |count| format!("<r>{}</r>", "<i>1</i>".repeat(count));
        for body in [json, xml] {
            let each = |count| {
                let body = body(count);
                let all = select_each(body.as_bytes(), Some(&"r.i.*".parse().unwrap()));
                (all.len(), matches!(all[0], Selected::Found(_)))
            };
            assert_eq!([10_000, 10_001].map(each), [(10_000, true), (1, false)]);
        }
    }

    #[test]
    fn only_the_xml_along_a_path_counts_towards_its_50_000_elements_and_attributes() {
        let is_found = |path: &str, count| {
            let xml = format!("<r><id>7</id><all>{}</all></r>", "<i n=''/>".repeat(count));
            select(xml.as_bytes(), Some(&path.parse().unwrap())).found().is_some()
        };
        assert_eq!([24_999, 25_000].map(|count| is_found("r.all", count)), [true, false]);
        assert!(is_found("r.id", 25_000));
    }
}
