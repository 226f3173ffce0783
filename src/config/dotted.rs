//! A table whose names have dots in them. Without quotes, TOML reads those as tables within tables.

use std::{borrow::Cow, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, PartialEq)]
pub struct Dotted<K, V>(pub Vec<(K, V)>);

/// What such a table holds.
pub trait Leaf: Sized {
    fn read(value: toml::Value) -> Result<Self, String>;
    fn show(&self) -> toml::Value;
}

macro_rules! text_leaves {
    ($($name:ty),*) => {$(
        impl Leaf for $name {
            fn read(value: toml::Value) -> Result<Self, String> {
                value.as_str().ok_or("must be text in quotes")?.parse()
            }

            fn show(&self) -> toml::Value {
                self.to_string().into()
            }
        }
    )*};
}

text_leaves!(crate::policy::FieldPath, crate::policy::TextTemplate);

impl<K, V> Default for Dotted<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: FromStr<Err = String>, V: Leaf> Dotted<K, V> {
    fn add(&mut self, prefix: &str, table: toml::Table) -> Result<(), String> {
        for (name, value) in table {
            let name = format!("{prefix}{name}");
            match value {
                toml::Value::Table(inner) => self.add(&format!("{name}."), inner)?,
                value => self.0.push((
                    name.parse()?,
                    V::read(value).map_err(|cause| format!("{name}: {cause}"))?,
                )),
            }
        }
        Ok(())
    }
}

impl<'de, K: FromStr<Err = String>, V: Leaf> Deserialize<'de> for Dotted<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut all = Self::default();
        all.add("", toml::Table::deserialize(deserializer)?)
            .map(|()| all)
            .map_err(serde::de::Error::custom)
    }
}

impl<K: Serialize, V: Leaf> Serialize for Dotted<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value.show())))
    }
}

impl<K, V> JsonSchema for Dotted<K, V> {
    fn schema_name() -> Cow<'static, str> {
        "Dotted".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "object" })
    }
}
