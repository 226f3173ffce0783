//! Finds the parts of a request that settings name.

use std::borrow::Cow;

use http::{
    HeaderMap, HeaderValue, Uri,
    header::{COOKIE, HOST},
};

use super::{
    Key, Operation, ParsedBody, Route, form,
    operation::{soap_action, unquoted},
};
use crate::{base::text::fold_if, policy::ValueName};

const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// A request, with all that has been read of it.
pub struct Values<'a> {
    pub route: &'a Route,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub body: Option<&'a ParsedBody>,
    pub key: Option<&'a Key>,
}

impl Values<'_> {
    /// `None` if it is absent or empty, or is repeated with different values.
    pub fn get(&self, name: &ValueName) -> Option<Vec<u8>> {
        if let ValueName::Path(name) = name {
            return self.route.parameter(name, self.uri.path()).filter(|it| !it.is_empty());
        }
        let mut all = self.each(name);
        match name {
            ValueName::Mutation if !all.is_empty() => Some(all.join(&b',')),
            _ => all.pop().filter(|last| all.iter().all(|other| other == last)),
        }
    }

    /// Every value that it has, and that is not empty.
    pub fn each(&self, name: &ValueName) -> Vec<Vec<u8>> {
        let Self { route, uri, headers, body, key } = self;
        let mut all: Vec<Vec<u8>> = match name {
            ValueName::Body(path) => {
                body.and_then(|it| it.text(path)).into_iter().map(Into::into).collect()
            }
            ValueName::Query(name) => {
                let pairs = form::pairs(uri.query().unwrap_or_default().as_bytes());
                pairs
                    .filter(|(it, _)| *it == name.as_bytes())
                    .map(|(_, value)| value.into())
                    .collect()
            }
            ValueName::Header(name) if name.0 == "soapaction" => vec![soap_action(headers)],
            ValueName::Header(name) => {
                headers.get_all(&name.0).iter().map(|it| unquoted(it.as_bytes()).into()).collect()
            }
            ValueName::Cookie(name) => cookies(headers)
                .filter(|(it, _)| *it == name.as_bytes())
                .map(|(_, value)| value.into())
                .collect(),
            ValueName::Path(name) => {
                route.parameter_as_matched(name, uri.path()).into_iter().collect()
            }
            ValueName::Host => vec![host(headers).into()],
            ValueName::Key => key.iter().map(|key| key.as_bytes().into()).collect(),
            ValueName::Mutation => match self.graphql() {
                Operation::Named(fields) => fields.iter().map(|it| it.as_bytes().into()).collect(),
                Operation::Query | Operation::Unread => Vec::new(),
            },
        };
        all.retain(|value| !value.is_empty());
        all
    }
}

/// What proxies in front have said of the client's address, or else the peer's, which comes last.
pub fn client_address(request: &HeaderMap) -> &[u8] {
    let all =
        request.get(crate::base::headers::FORWARDED_FOR).map_or(&[][..], HeaderValue::as_bytes);
    memchr::memrchr(b',', all).map_or(all, |last| &all[..last])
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
    // Few requests have one, and looking over the names costs less than three lookups.
    let has_any = request.keys().any(|name| OVERRIDES.contains(&name.as_str()));
    OVERRIDES
        .into_iter()
        .filter(move |_| has_any)
        .flat_map(values)
        .filter(|(_, value)| !value.is_empty())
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
