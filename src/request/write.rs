//! A guarded write, as its record knows it: everything but the bytes to send.

use std::{borrow::Cow, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, request::Parts, uri::PathAndQuery};

use super::{
    Caller, Comparison, Fingerprint, Key, ParsedBody, Route, Scheme, Scope,
    fingerprint::RawRequest, head::HeadDigest, lookup_headers,
};
use crate::{
    base::digest::{CallId, CallerId, Digest, Hasher, RecordId, ShortDigest},
    policy::{FieldPath, Placeholder, Policy, Template, scalar_text, select, write_method},
};

/// A record keeps this much of its method and path, which only operators read.
const MAX_REQUEST_LINE: usize = 1024;

pub struct Write {
    pub route: Arc<Route>,
    pub call: CallId,
    pub id: RecordId,
    pub caller: CallerId,
    /// The digest of the key, or of what stands in for it.
    pub key: Digest,
    pub fingerprint: Fingerprint,
    raw: Option<RawRequest>,
    /// The method and the path, in their one spelling.
    pub request_line: Bytes,
    /// Whether a 4xx frees the key, so that the client can correct what is not compared.
    pub is_correctable: bool,
    pub reference: Option<ReferenceLink>,
    pub lookup_headers: HeaderMap,
    /// What the request has for each placeholder of the recovery lookup, in order.
    lookup_values: Vec<Option<Vec<u8>>>,
}

/// All that it takes to decide a record's reference, so that an operator needs no route for it.
#[derive(Clone, Debug, PartialEq)]
pub struct ReferenceLink {
    pub address: RecordId,
    pub id_field: Option<FieldPath>,
    pub ttl: Option<Duration>,
}

impl Write {
    /// `None` if the write has no key and its route has nothing to stand in for one.
    pub fn new(
        namespace: &str,
        route: &Arc<Route>,
        call: CallId,
        head: &Parts,
        body: &ParsedBody,
        caller: Caller,
        key: Option<&Key>,
    ) -> Option<Self> {
        let policy = &route.policy;
        let scope = Scope::new(&policy.compare, caller.is_anonymous);
        let head_digest = HeadDigest::new(route, head, &scope);
        let (kind, key_digest, digest) = match key {
            Some(key) => ("record", key.digest(), head_digest.with_body(body)),
            None => {
                let stand_in = head_digest.with_fields(policy.dedupe_by.as_ref()?, body);
                ("keyless", stand_in, stand_in)
            }
        };
        let address = |kind, name: &str, value: Digest| {
            let mut hasher = Hasher::new(kind);
            hasher.field(namespace).field(caller.id.0).field(name);
            RecordId(hasher.stream(&value.0).finish().short())
        };
        let method = write_method(head.method.as_str()).unwrap_or(Method::POST);
        let mut request_line = route.request_line(&method, head.uri.path());
        let id = address(kind, &request_line, key_digest);
        request_line.truncate(request_line.floor_char_boundary(MAX_REQUEST_LINE));

        let reference = policy.unique.as_ref().and_then(|unique| {
            let value = body.fields.get(&unique.field)?;
            Some(ReferenceLink {
                address: address("reference", &unique.name, value.identity),
                id_field: unique.id.clone(),
                ttl: unique.ttl,
            })
        });
        let lookup = policy.recovery.lookup.as_ref();
        let placeholders = lookup.iter().flat_map(|lookup| lookup.get.placeholders());
        let lookup_values = placeholders.map(|placeholder| match placeholder {
            Placeholder::Body(path) => Some(body.fields.get(path)?.text.clone()?.into_bytes()),
            Placeholder::Path(name) => route.parameter(name, head.uri.path()),
            Placeholder::Key => Some(key?.as_bytes().to_vec()),
            Placeholder::Checkpoint(_) | Placeholder::Id => None,
        });
        let raw = key.map(|_| RawRequest::new(head, body));
        Some(Self {
            route: route.clone(),
            call,
            id,
            caller: caller.id,
            key: key_digest,
            fingerprint: Fingerprint {
                scheme: Scheme::FIRST,
                digest,
                raw: raw.map(|raw| raw.within(&scope, &head.headers)),
                scope,
            },
            raw,
            request_line: request_line.into(),
            is_correctable: key.is_none() || !body.well_formed,
            lookup_headers: match lookup.is_some() || reference.is_some() {
                true => lookup_headers(policy, &head.headers),
                false => HeaderMap::new(),
            },
            reference,
            lookup_values: lookup_values.collect(),
        })
    }

    pub fn policy(&self) -> &Policy {
        &self.route.policy
    }

    /// Compares this write, whose request has these headers, with the one that made a record.
    pub fn compare(&self, first: &Fingerprint, request: &HeaderMap) -> Comparison {
        let is_known = first.scheme == self.fingerprint.scheme;
        let has_same_bytes = || {
            (self.raw.zip(first.raw))
                .is_some_and(|(raw, it)| raw.within(&first.scope, request) == it)
        };
        if (is_known && first.digest == self.fingerprint.digest) || has_same_bytes() {
            Comparison::Same
        } else if is_known {
            Comparison::Different
        } else {
            Comparison::UnknownScheme
        }
    }

    /// A digest of what the recovery lookup would ask about, if the route has one.
    pub fn lookup_digest(&self) -> Option<ShortDigest> {
        self.policy().recovery.lookup.as_ref()?;
        let mut hasher = Hasher::new("subject");
        for value in self.lookup_values.iter().flatten() {
            hasher.field(value);
        }
        Some(ShortDigest(hasher.finish().short()))
    }

    /// The recovery lookup's target, if each of its placeholders has a value.
    pub fn lookup_target(
        &self,
        template: &Template,
        checkpoint: Option<&[u8]>,
    ) -> Option<PathAndQuery> {
        let mut values = self.lookup_values.iter();
        template.fill(|placeholder| match (placeholder, values.next()?) {
            (Placeholder::Checkpoint(path), _) => {
                let text = scalar_text(select(checkpoint?, Some(path)).found()?)?;
                Some(text.into_bytes().into())
            }
            (_, value) => value.as_deref().map(Cow::from),
        })
    }
}
