//! What is compared outside a request's body.

use http::request::Parts;

use super::{ParsedBody, Route, Scope, form};
use crate::{
    base::digest::{Digest, Hasher},
    policy::DedupeBy,
};

/// The digests of what is compared outside a request's body.
pub struct HeadDigest(Hasher);

impl HeadDigest {
    pub fn new(route: &Route, head: &Parts, scope: &Scope) -> Self {
        let compare = &route.policy.compare;
        let mut hasher = Hasher::new("request");
        let query = (head.uri.query()).and_then(|query| form::query(query, &compare.ignore_query));
        hasher.field(query.as_ref().map_or(&[][..], |digest| &digest.0));
        scope.hash(&head.headers, &mut hasher);
        Self(hasher)
    }

    /// The fingerprint of the whole request.
    pub fn with_body(mut self, body: &ParsedBody) -> Digest {
        self.0.field("body").field(body.digest.0).finish()
    }

    /// What stands in for the key, and for the fingerprint, of a write that has no key.
    pub fn with_fields(mut self, dedupe_by: &DedupeBy, body: &ParsedBody) -> Digest {
        let mut found = Vec::new();
        for choices in &dedupe_by.0 {
            let mut choices = choices.iter();
            found.extend(
                choices.find_map(|path| Some((path.as_str(), body.fields.with_count(path)?))),
            );
        }
        if found.is_empty() || body.is_ambiguous {
            return self.with_body(body);
        }
        found.sort_unstable_by_key(|&(path, _)| path);
        self.0.field("fields");
        for (path, (value, count)) in found {
            self.0.field(path).field(value.identity.0).count(count);
        }
        self.0.finish()
    }
}
