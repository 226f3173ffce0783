//! All that the guard knows about a write, apart from the bytes to send.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, request::Parts, uri::PathAndQuery};

use crate::{
    caller::Caller,
    config::Policy,
    digest::{CallId, CallerId, Digest, Hasher, RecordId, Token},
    field::{Placeholder, Template, scalar_text, select},
    fingerprint::{Envelope, Key, Reading},
    record::{Attempt, Facts, Phase, Record, ReferenceLink, State},
    route::{Route, write_method},
    upstream::lookup_headers,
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
    pub(super) fingerprint: Digest,
    request_line: Bytes,
    /// Whether a 4xx frees the key, so that the client can correct what is not compared.
    pub(super) is_correctable: bool,
    pub(super) reference: Option<ReferenceLink>,
    pub(super) lookup_headers: HeaderMap,
    /// What the request has for each placeholder of the recovery lookup, in order.
    lookup_values: Vec<Option<Vec<u8>>>,
}

impl Write {
    /// `None` if the write has no key and its route has nothing to stand in for one.
    pub fn new(
        namespace: &str,
        route: &Arc<Route>,
        call: CallId,
        head: &Parts,
        body: &Reading,
        caller: Caller,
        key: Option<&Key>,
    ) -> Option<Self> {
        let policy = &route.policy;
        let envelope = Envelope::new(route, head, caller.is_anonymous);
        let (kind, key_digest, fingerprint) = match key {
            Some(key) => ("record", key.digest(), envelope.with_body(body)),
            None => {
                let stand_in = envelope.with_fields(policy.dedupe_by.as_ref()?, body);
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
                ttl: unique.ttl.map(|ttl| ttl.0),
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
        Some(Self {
            route: route.clone(),
            call,
            id,
            caller: caller.id,
            key: key_digest,
            fingerprint,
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

    pub(super) fn policy(&self) -> &Policy {
        &self.route.policy
    }

    /// The record that claims this write's key.
    pub(super) fn first_record(&self, token: Token, created: u64) -> Record {
        Record {
            facts: Facts {
                fingerprint: self.fingerprint,
                key: self.key,
                caller: self.caller,
                claim: self.call,
                created,
                ttl: self.policy().ttl.0,
                request: self.request_line.clone(),
            },
            call: self.call,
            state: State::Open(Attempt {
                phase: Phase::Running,
                token,
                resent: false,
                subject: self.subject(),
                reference: self.reference.clone(),
                checkpoint: None,
            }),
        }
    }

    /// Whether this retry would look up and reserve what the first request sent. It may not if
    /// those fields are not compared, and "absent" would then be said of some other thing.
    pub(super) fn is_about_the_same(&self, attempt: &Attempt) -> bool {
        let address = |link: &Option<ReferenceLink>| link.as_ref().map(|link| link.address);
        let subjects = attempt.subject.zip(self.subject());
        subjects.is_none_or(|(first, this)| first == this)
            && (attempt.reference.is_none()
                || address(&attempt.reference) == address(&self.reference))
    }

    pub(super) fn subject(&self) -> Option<[u8; 16]> {
        self.policy().recovery.lookup.as_ref()?;
        let mut hasher = Hasher::new("subject");
        for value in self.lookup_values.iter().flatten() {
            hasher.field(value);
        }
        Some(hasher.finish().short())
    }

    /// The recovery lookup's target, if each of its placeholders has a value.
    pub(super) fn lookup_target(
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

#[cfg(test)]
impl Write {
    /// The caller, address, fingerprint, reference and tally that this write is stored under.
    pub fn digests(&self) -> String {
        let reference = self.reference.as_ref().map(|link| link.address);
        let tally =
            super::quota::tally("keys", &self.first_record(Token([0; 16]), 0).facts, 20_000);
        format!("{} {} {} {reference:?} {}", self.caller, self.id, self.fingerprint, tally.1)
    }
}
