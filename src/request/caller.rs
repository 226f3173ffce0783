//! Who a request comes from, and the credentials that say so.

use http::{
    HeaderMap,
    header::{AUTHORIZATION, COOKIE, HOST},
};

use crate::{
    base::{
        digest::{CallerId, Hasher},
        headers,
    },
    policy::{CallerPolicy, NamedBy, Policy},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caller {
    pub id: CallerId,
    /// Whether the request had none of the credentials that its route knows.
    pub is_anonymous: bool,
}

impl Caller {
    /// The caller that `issuer`, or without one the upstream, knows as `name`.
    pub fn named(issuer: &str, name: &str) -> Self {
        let digest = Hasher::new("named").field(issuer).field(name).finish();
        Self { id: CallerId(digest.short()), is_anonymous: false }
    }

    /// Only credentials that are present count, so listing a new one changes no other caller.
    pub fn by_credentials(policy: &CallerPolicy, request: &HeaderMap) -> Self {
        let (mut hasher, mut has_any) = (Hasher::new("caller"), false);
        let mut add = |kind: &str, name: &str, value: &[u8]| {
            if !value.is_empty() {
                hasher.field(kind).field(name).field(value);
                has_any = true;
            }
        };
        for header in &policy.headers {
            for value in request.get_all(&header.0) {
                add("header", header.0.as_str(), value.as_bytes());
            }
        }
        for wanted in &policy.cookies {
            for (_, value) in cookies(request).filter(|(name, _)| *name == wanted.as_bytes()) {
                add("cookie", wanted, value);
            }
        }
        let has_one_caller = policy.headers.is_empty() && policy.cookies.is_empty();
        Self { id: CallerId(hasher.finish().short()), is_anonymous: !has_any && !has_one_caller }
    }
}

fn cookies(request: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let lines = request.get_all(COOKIE).into_iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.filter_map(|pair| {
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair)?);
        Some((name.trim_ascii(), value[1..].trim_ascii()))
    })
}

/// The headers of a request that a lookup on its behalf carries.
pub fn lookup_headers(policy: &Policy, request: &HeaderMap) -> HeaderMap {
    // Without the forwarding headers, many backends would redirect to https.
    let always = [HOST, COOKIE, headers::FORWARDED_PROTO, headers::FORWARDED_HOST];
    let bearer = matches!(policy.caller.named_by, NamedBy::Jwt(_)).then_some(AUTHORIZATION);
    let listed = policy.caller.headers.iter().chain(&policy.compare.headers);
    let mut kept = HeaderMap::new();
    for name in (always.iter().chain(&bearer)).chain(listed.map(|header| &header.0)) {
        // `extend` replaces, so a name that is listed twice is not sent twice.
        let values = request.get_all(name).iter().cloned();
        kept.extend(values.map(|v| (name.clone(), v)).collect::<HeaderMap>());
    }
    kept
}
