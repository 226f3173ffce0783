//! What a record keeps of its request, to tell whether a later one is the same.

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_ENCODING, CONTENT_TYPE, COOKIE},
    request::Parts,
    uri::PathAndQuery,
};

use super::ParsedBody;
use crate::{
    base::digest::{Digest, Hasher, ShortDigest},
    policy::ComparePolicy,
};

/// The rules of comparison, numbered. A release that reads requests differently adds a scheme, and
/// goes on comparing each record by the one that wrote it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheme(pub u8);

impl Scheme {
    pub const FIRST: Self = Self(1);
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fingerprint {
    pub scheme: Scheme,
    /// Of the request's meaning, under `scheme` and the route's `compare` settings.
    pub digest: Digest,
    /// Of its bytes, which no scheme or setting changes. Only a keyed write has one.
    pub raw: Option<ShortDigest>,
    /// What `raw` covers besides the target and the body.
    pub scope: Scope,
}

impl Fingerprint {
    /// All that format 1 keeps.
    pub fn of_format_1(digest: Digest) -> Self {
        Self { scheme: Scheme::FIRST, digest, raw: None, scope: Scope::default() }
    }
}

/// The headers of a request that are compared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    pub headers: Vec<HeaderName>,
}

impl Scope {
    /// Nothing but its cookies tells one anonymous caller from the next.
    pub fn new(compare: &ComparePolicy, is_anonymous: bool) -> Self {
        let listed = compare.headers.iter().map(|name| name.0.clone());
        Self { headers: listed.chain(is_anonymous.then_some(COOKIE)).collect() }
    }

    pub fn hash(&self, request: &HeaderMap, hasher: &mut Hasher) {
        for name in &self.headers {
            for value in request.get_all(name) {
                hasher.field(name).field(value);
            }
        }
        // No header has an empty name, so this ends them.
        hasher.field("");
    }
}

/// The digest of a request's target and body as they were sent.
#[derive(Clone, Copy)]
pub struct RawRequest(Digest);

impl RawRequest {
    pub fn new(head: &Parts, body: &ParsedBody) -> Self {
        let mut hasher = Hasher::new("raw");
        hasher.field(head.uri.path_and_query().map_or("", PathAndQuery::as_str));
        // The same bytes mean something else under another label.
        for name in [CONTENT_TYPE, CONTENT_ENCODING] {
            hasher.field(head.headers.get(name).map_or(&[][..], HeaderValue::as_bytes));
        }
        Self(hasher.stream(&body.raw.0).finish())
    }

    pub fn within(self, scope: &Scope, request: &HeaderMap) -> ShortDigest {
        let mut hasher = Hasher::new("scoped");
        scope.hash(request, hasher.stream(&self.0.0));
        ShortDigest(hasher.finish().short())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    Same,
    Different,
    /// The record is from a later release, and the bytes differ.
    UnknownScheme,
}
