//! The fields of a body by which a person would recognise its write.

use std::{collections::BTreeMap, ops::ControlFlow};

use serde_json::value::RawValue;

use super::effect::words;
use crate::base::{
    json::children,
    text::without_bom,
    xml::{self, Item},
    xmlrpc,
};

const MAX_FOUND: usize = 6;
const MAX_SEEN: usize = 2000;
const MAX_PATH: usize = 128;
const MAX_DEPTH: usize = 6;
/// Of an array: enough for a call's positional parameters.
const MAX_ITEMS: usize = 6;

/// The last words of such fields, the most telling first.
const ENDINGS: [&str; 9] =
    ["reference", "ref", "number", "sku", "slug", "title", "subject", "id", "name"];
/// Notes are logged, so they have no secrets and nothing that is plainly about a person.
const PRIVATE: &str = "card account iban routing phone mobile ssn social tax passport licence license password secret \
    token auth session key pin otp security user first last full middle holder patient meta trace";

#[derive(Default)]
struct Found {
    /// The most telling paths, each with its rank.
    best: Vec<(usize, String)>,
    /// How many fields have been looked at.
    seen: usize,
}

/// Lower is more telling. `None` for a field that is no reference.
pub fn rank(path: &str) -> Option<usize> {
    let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"-_.".contains(&it);
    (path.len() <= MAX_PATH && path.bytes().all(is_plain)).then_some(())?;
    let name = words(path.rsplit('.').next()?);
    let rank = ENDINGS.iter().position(|it| {
        name.last().is_some_and(|last| last == it) && (*it != "name" || name.len() == 1)
    })?;
    let is_private = |word: &String| PRIVATE.split_whitespace().any(|it| it == word);
    (!words(path).iter().any(is_private)).then_some(rank)
}

/// The paths of those in JSON or XML.
pub fn find(body: &[u8]) -> Vec<String> {
    let (mut found, text) = (Found::default(), xml::decode(body, None).map(|(text, _)| text));
    let twin = text.as_deref().and_then(xmlrpc::to_json);
    match serde_json::from_slice(twin.as_ref().map_or(without_bom(body), String::as_bytes)) {
        Ok(json) => in_json(json, &mut Vec::new(), &mut found),
        Err(_) => _ = text.and_then(|it| in_xml(&it, &mut found)),
    }
    found.best.into_iter().map(|(_, path)| path).collect()
}

fn in_json(value: &RawValue, path: &mut Vec<String>, found: &mut Found) {
    let json = value.get().as_bytes();
    let most = match json {
        br#""""# | b"null" | b"true" | b"false" => return,
        [b'{' | b'[', ..] if path.len() == MAX_DEPTH || found.is_full() => return,
        [b'{', ..] => usize::MAX,
        [b'[', ..] => MAX_ITEMS,
        _ => return found.add(path),
    };
    // Of fields that tell as much, a retry in another order must name the same.
    for (step, child) in BTreeMap::from_iter(children(json).into_iter().flatten().take(most)) {
        path.push(step);
        in_json(child, path, found);
        path.pop();
    }
}

fn in_xml(text: &str, found: &mut Found) -> Option<()> {
    let mut path = Vec::new();
    xml::walk(text, |item| {
        match item {
            Item::Open(element) => path.push(element.name.to_owned()),
            Item::Close(_) => _ = path.pop(),
            Item::Text(text)
                if !xml::is_space(text)
                    && path.len() <= MAX_DEPTH
                    && path.get(1).is_none_or(|it| it != "Header") =>
            {
                found.add(&path)
            }
            Item::Text(_) | Item::Instruction(_) => {}
        }
        ControlFlow::Continue(())
    })
}

impl Found {
    fn is_full(&self) -> bool {
        self.seen >= MAX_SEEN
    }

    fn add(&mut self, steps: &[String]) {
        let is_step = |it: &String| (1..=MAX_PATH).contains(&it.len()) && !it.contains('.');
        if self.is_full() || !steps.iter().all(is_step) {
            return;
        }
        self.seen += 1;
        let path = steps.join(".");
        if let Some(rank) = rank(&path).filter(|_| self.best.iter().all(|(_, it)| *it != path)) {
            self.best.push((rank, path));
            self.best.sort_by_key(|(rank, path)| (*rank, path.len()));
            self.best.truncate(MAX_FOUND);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_found_and_secrets_are_not() {
        let json = r#"{"params": [[{"name": "a", "orderRef": 1, "href": "x"}], {"card": {"number": 4}, "first_name": "b", "session_id": "c", "title": ""}]}"#;
        assert_eq!(find(json.as_bytes()), ["params.0.0.orderRef", "params.0.0.name"]);
        let soap = "<Envelope><Header><MessageID>1</MessageID></Header><Body><Ship><sku>a</sku></Ship></Body></Envelope>";
        assert_eq!(find(soap.as_bytes()), ["Envelope.Body.Ship.sku"]);
    }

    #[test]
    fn only_the_first_two_thousand_fields_with_short_paths_are_looked_at() {
        let xml = |name: &str, count| {
            format!("<r><{name}>{}</{name}><id>1</id></r>", "x<b/>".repeat(count))
        };
        let is_found = |name, count| find(xml(name, count).as_bytes()) == ["r.id"];
        assert_eq!([1999, 2000].map(|count| is_found("a", count)), [true, false]);
        assert!(is_found(&"a-".repeat(32_000), 25_000));
    }
}
