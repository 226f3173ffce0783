//! The one way in which settings, errors and logs name a part of a request.

use std::{fmt, str::FromStr};

use super::{FieldPath, Header};

#[derive(Clone, Debug, PartialEq)]
pub enum ValueName {
    Body(FieldPath),
    Query(String),
    Header(Header),
    Cookie(String),
    /// A parameter of the route's `match`.
    Path(String),
    Host,
    Key,
    /// The root fields of a GraphQL mutation.
    Mutation,
}

impl FromStr for ValueName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (kind, name) = text.split_once('.').map_or((text, None), |(a, b)| (a, Some(b)));
        match (&*kind.to_ascii_lowercase(), name.filter(|name| !name.is_empty())) {
            ("body", Some(path)) => path.parse().map(Self::Body),
            ("query", Some(name)) => Ok(Self::Query(name.into())),
            ("header", Some(name)) => name.parse().map(Self::Header),
            ("cookie", Some(name)) => Ok(Self::Cookie(name.into())),
            ("path", Some(name)) => Ok(Self::Path(name.into())),
            ("graphql", Some("mutation")) => Ok(Self::Mutation),
            ("host", None) if name.is_none() => Ok(Self::Host),
            ("key", None) if name.is_none() => Ok(Self::Key),
            _ => Err(format!(
                "{text:?} names no part of a request; write body.PATH, query.NAME, header.NAME, \
                 cookie.NAME, path.NAME, graphql.mutation, host or key"
            )),
        }
    }
}

impl fmt::Display for ValueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Body(path) => write!(f, "body.{path}"),
            Self::Query(name) => write!(f, "query.{name}"),
            Self::Header(name) => write!(f, "header.{name}"),
            Self::Cookie(name) => write!(f, "cookie.{name}"),
            Self::Path(name) => write!(f, "path.{name}"),
            Self::Mutation => f.write_str("graphql.mutation"),
            Self::Host => f.write_str("host"),
            Self::Key => f.write_str("key"),
        }
    }
}
