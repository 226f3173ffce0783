//! The kinds of value that settings take. Each is checked as it is read.

use std::{
    borrow::Cow, fmt, marker::PhantomData, net::SocketAddr, ops::RangeInclusive, str::FromStr,
    time::Duration,
};

use http::{HeaderName, StatusCode};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, IntoDeserializer, Visitor, value::SeqAccessDeserializer},
};

use crate::{
    field::{FieldPath, FieldPattern, Template},
    record::SealingKey,
    route::Pattern,
    upstream::Origin,
};

/// Far above any use, and far below where arithmetic on times could overflow.
const MAX_PERIOD: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A type that the file spells as a string, read by `FromStr` and shown by `Display`.
macro_rules! spelled_as_text {
    ($($name:ty: $expected:literal,)*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(Text($expected, PhantomData))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": "string", "description": $expected })
            }
        }
    )*};
}

spelled_as_text! {
    Period: "a duration in quotes, like \"500ms\" or \"24h\"",
    Size: "a size in quotes, like \"256KiB\" or \"8MB\"",
    Listen: "an address like \"127.0.0.1:8080\"",
    Header: "a header name",
    Secret: "a string",
    WebOrigin: "an origin like \"https://app.example.com\", or \"*\"",
    Origin: "a URL like \"http://127.0.0.1:3000\"",
    SealingKey: "32 bytes in base64",
    Pattern: "a method and a path, like \"POST /orders/{id}\"",
    FieldPath: "a field path like \"order.id\"",
    FieldPattern: "a field path like \"items.*.trace_id\"",
    Template: "a path on the upstream, like \"/orders?ref={body.ref}\"",
}

struct Text<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    /// Does not repeat the number, which may be a password that lacks its quotes.
    fn visit_i64<E: de::Error>(self, _: i64) -> Result<T, E> {
        Err(E::invalid_type(de::Unexpected::Other("a number"), &self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period(pub Duration);

impl Period {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut units = text.split(|c: char| !c.is_alphabetic());
        if units.any(|unit| unit == "M") {
            return Err(format!(
                "{text:?} could mean minutes or months; write `m` for minutes, or use days"
            ));
        }
        match humantime::parse_duration(text.trim().to_lowercase().as_str()) {
            Ok(period) if period <= MAX_PERIOD => Ok(Self(period)),
            Ok(_) => Err(format!("{text:?} is over 100 years")),
            Err(error) => {
                Err(format!("{text:?} is not a duration like \"500ms\" or \"24h\": {error}"))
            }
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            seconds @ 1.. if self.0 == Duration::from_secs(seconds / 3600 * 3600) => {
                write!(f, "{}h", seconds / 3600)
            }
            _ => humantime::format_duration(self.0).fmt(f),
        }
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.trim().parse::<bytesize::ByteSize>();
        let not_a_size = |_| format!("{text:?} is not a size like \"256KiB\" or \"8MB\"");
        size.map(|size| Self(size.0)).map_err(not_a_size)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
        let exact = (units.into_iter()).find(|&(_, unit)| self.0.is_multiple_of(unit));
        let (name, unit) = exact.unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / unit)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.trim().to_lowercase().replace("localhost", "127.0.0.1");
        address.parse().map(Self).map_err(|_| {
            format!("{text:?} is not an IP address and port, like \"127.0.0.1:8080\" or \"0.0.0.0:8080\"")
        })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A header name, and the file's spelling of it for messages.
#[derive(Clone, Debug, PartialEq)]
pub struct Header(pub HeaderName, String);

impl FromStr for Header {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let name = (text.parse()).map_err(|_| format!("{text:?} is not a header name"))?;
        Ok(Self(name, text.to_owned()))
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

/// Text that is or may contain a credential. It is never shown.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A secret that was made with `echo` ends in a line break that nobody meant.
        Ok(Self(text.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// A page's origin as browsers send it, or `*`.
#[derive(Clone, Debug, PartialEq)]
pub struct WebOrigin(pub String);

impl FromStr for WebOrigin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let origin = text.trim().trim_end_matches('/').to_lowercase();
        let default_port = match origin.split_once("://") {
            None if origin == "*" => "",
            Some((_, host)) if host.is_empty() || host.contains(['/', '*', ' ']) => {
                return Err(format!("{text:?} must be a scheme and one host, with no path"));
            }
            Some(("http", _)) => ":80",
            Some(("https", _)) => ":443",
            Some(_) => "",
            None => return Err(format!("{text:?} needs a scheme, such as https://")),
        };
        Ok(Self(origin.strip_suffix(default_port).unwrap_or(&origin).into()))
    }
}

impl fmt::Display for WebOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One status such as `429`, or a class such as `"5xx"`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "Spelling", into = "Spelling")]
pub struct Statuses(pub RangeInclusive<u16>);

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a status like 429, or a class like \"5xx\"")]
#[schemars(inline)]
enum Spelling {
    Number(u16),
    Text(String),
}

impl Statuses {
    pub fn contain(list: &[Self], status: StatusCode) -> bool {
        list.iter().any(|known| known.0.contains(&status.as_u16()))
    }
}

impl TryFrom<Spelling> for Statuses {
    type Error = String;

    fn try_from(spelling: Spelling) -> Result<Self, String> {
        let text = match spelling {
            Spelling::Number(number) => number.to_string(),
            Spelling::Text(text) => text.trim().to_lowercase(),
        };
        let bound = |digits| text.replace("xx", digits).parse::<u16>();
        match (bound("00"), bound("99")) {
            (Ok(first @ 200..), Ok(last @ ..600)) => Ok(Self(first..=last)),
            _ => Err(format!(
                "{text:?} is neither a status from 200 to 599 nor a class like \"5xx\""
            )),
        }
    }
}

impl From<Statuses> for Spelling {
    fn from(Statuses(range): Statuses) -> Self {
        match range.into_inner() {
            (first, last) if first == last => Self::Number(first),
            (first, _) => Self::Text(format!("{}xx", first / 100)),
        }
    }
}

/// A string, or a list.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

// A derived implementation would replace the cause of an error with "no variant matched".
impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = OneOrMany<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or a list")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                T::deserialize(text.into_deserializer()).map(OneOrMany::One)
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(OneOrMany::Many)
            }
        }

        deserializer.deserialize_any(Either(PhantomData))
    }
}
