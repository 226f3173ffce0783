//! JSON of unknown shape, one level at a time. As a `serde_json::Value` it could take a hundred times
//! its size.

use std::fmt;

use serde::{
    Deserializer as _,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Deserializer, value::RawValue};

const MAX_CHILDREN: usize = 10_000;

/// An object's members, or an array's items under their numbers, in their order.
pub type Children<'a> = Vec<(String, &'a RawValue)>;

/// `None` if it is neither, or has too many.
pub fn children(json: &[u8]) -> Option<Children<'_>> {
    let mut reader = Deserializer::from_slice(json);
    reader.deserialize_any(Collect).ok().filter(|_| reader.end().is_ok())
}

struct Collect;

impl<'a> Visitor<'a> for Collect {
    type Value = Children<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        collect(|index| Ok(items.next_element()?.map(|item| (index.to_string(), item))))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        collect(|_| members.next_entry())
    }
}

fn collect<T, E: Error>(mut next: impl FnMut(usize) -> Result<Option<T>, E>) -> Result<Vec<T>, E> {
    let mut all = Vec::new();
    while let Some(child) = next(all.len())? {
        if all.len() == MAX_CHILDREN {
            return Err(E::custom("too many children"));
        }
        all.push(child);
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_ten_thousand_children_come_as_they_are_written() {
        let found = children(br#" {"b\u0041": [1, 2], "a": 1.50} "#).unwrap();
        let found = Vec::from_iter(found.iter().map(|(name, it)| (&**name, it.get())));
        assert_eq!(found, [("bA", "[1, 2]"), ("a", "1.50")]);
        let last = |count| Some(children(format!("{:?}", vec![0; count]).as_bytes())?.pop()?.0);
        assert_eq!([10_000, 10_001].map(last), [Some("9999".into()), None]);
        assert!(["7", "{} x"].iter().all(|it| children(it.as_bytes()).is_none()));
    }
}
