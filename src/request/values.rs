//! Finds the parts of a request that settings name.

use std::borrow::Cow;

use http::{
    HeaderMap, HeaderValue,
    header::{COOKIE, HOST},
    request::Parts,
};

use super::{Key, ParsedBody, Route, form};
use crate::{base::text::fold_if, policy::ValueName};

const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// A request, with all that has been read of it.
pub struct Values<'a> {
    pub route: &'a Route,
    pub head: &'a Parts,
    pub body: &'a ParsedBody,
    pub key: Option<&'a Key>,
}

impl Values<'_> {
    /// `None` if it is absent or empty, or is repeated with different values.
    pub fn get(&self, name: &ValueName) -> Option<Vec<u8>> {
        let Self { route, head, body, key } = self;
        let value = match name {
            ValueName::Body(path) => body.text(path)?.into(),
            ValueName::Query(name) => {
                let pairs = form::pairs(head.uri.query()?.as_bytes());
                only(pairs.filter(|(it, _)| *it == name.as_bytes()).map(|(_, value)| value))?.into()
            }
            ValueName::Header(name) => only(head.headers.get_all(&name.0))?.as_bytes().into(),
            ValueName::Cookie(name) => {
                let named = cookies(&head.headers).filter(|(it, _)| *it == name.as_bytes());
                only(named.map(|(_, value)| value))?.into()
            }
            ValueName::Path(name) => route.parameter(name, head.uri.path())?,
            ValueName::Host => host(&head.headers).into(),
            ValueName::Key => (*key)?.as_bytes().into(),
        };
        Some(value).filter(|value: &Vec<u8>| !value.is_empty())
    }
}

fn only<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = values.into_iter();
    values.next().filter(|first| values.all(|other| other == *first))
}

/// `Host` in small letters, without its port or a final dot.
pub fn host(request: &HeaderMap) -> Cow<'_, [u8]> {
    let host = request.get(HOST).map_or(&[][..], HeaderValue::as_bytes);
    let end = match host {
        [b'[', ..] => memchr::memchr(b']', host).map(|at| at + 1),
        _ => memchr::memchr(b':', host),
    };
    let host = &host[..end.unwrap_or(host.len())];
    fold_if(true, host.strip_suffix(b".").unwrap_or(host))
}

/// The site that a request is for. All IP addresses are one, since each replica has its own.
pub fn site(request: &HeaderMap) -> Cow<'_, [u8]> {
    let host = host(request);
    let is_address =
        host.starts_with(b"[") || host.iter().all(|&it| it == b'.' || it.is_ascii_digit());
    if is_address { Cow::default() } else { host }
}

/// The headers with which a request asks to be taken for another method.
pub fn overrides(request: &HeaderMap) -> impl Iterator<Item = (&'static str, &HeaderValue)> {
    let values = |name| request.get_all(name).into_iter().map(move |value| (name, value));
    OVERRIDES.into_iter().flat_map(values).filter(|(_, value)| !value.is_empty())
}

/// Each name and value. A cookie with no `=` is a value with no name, as browsers have it.
pub fn cookies(request: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let lines = request.get_all(COOKIE).into_iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty()).map(|pair| {
        match memchr::memchr(b'=', pair) {
            Some(at) => (pair[..at].trim_ascii(), pair[at + 1..].trim_ascii()),
            None => (&[][..], pair),
        }
    })
}
