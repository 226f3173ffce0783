//! A guarded write, as its record knows it: everything but the bytes to send.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, COOKIE},
    request::Parts,
};

use super::{
    Audience, Caller, Comparison, Fingerprint, Key, LookupInput, Matched, Outline, ParsedBody,
    Route, Scheme, Site,
    caller::{hash_credentials, with_trace},
    echo::Echo,
    fingerprint::{RawRequest, Scope},
    head::HeadDigest,
    lookup_headers,
    values::{Values, site},
};
use crate::{
    base::digest::{CallId, CallerId, Digest, DigestKey, Hasher, RecordId, ShortDigest},
    policy::{FieldPath, HostComparison, Placeholder, Policy, Protocol, RecoveryLookup, ValueName},
};

/// A record keeps this much of its method and path, which only operators read.
const MAX_REQUEST_LINE: usize = 1024;

/// In characters, of each value.
const MAX_NOTED: usize = 256;

/// Values of a request by their names, for an operator to recognise it by.
pub type Note = BTreeMap<String, String>;

/// What sets one service's addresses apart from another's.
#[derive(Clone)]
pub struct Realm {
    pub namespace: String,
    pub key: DigestKey,
}

pub struct Write {
    digest_key: DigestKey,
    pub route: Arc<Route>,
    pub call: CallId,
    pub id: RecordId,
    pub caller: CallerId,
    /// The digest of the key, or of what stands in for it.
    pub key: Digest,
    pub fingerprint: Fingerprint,
    /// For records that the first scheme wrote.
    first_digest: Digest,
    /// `None` if it has no key.
    raw: Option<RawRequest>,
    /// Whether its fingerprint means nothing, so that only `raw` can match it with a record.
    is_unparsed: bool,
    outline: Option<Outline>,
    /// The method and the path, in their one spelling.
    pub request_line: Bytes,
    /// Whether a 4xx frees the key: the client may correct what is not compared, or is not known
    /// to be who it says.
    pub is_correctable: bool,
    pub reference: Option<ReferenceLink>,
    /// Who may see the id that its reference keeps.
    pub audience: Audience,
    pub lookup: LookupInput,
    pub note: Note,
    pub echo: Echo,
    /// Whether it is a duplicate only while the first is running: nothing but its address tells its
    /// sender from the next visitor.
    pub is_fleeting: bool,
}

/// All that it takes to decide a record's reference, so that an operator needs no route for it.
#[derive(Clone, Debug, PartialEq)]
pub struct ReferenceLink {
    pub address: RecordId,
    pub id_field: Option<FieldPath>,
    pub ttl: Option<Duration>,
    /// Besides 2xx.
    pub success: Vec<u16>,
}

impl ReferenceLink {
    pub fn is_success(&self, status: StatusCode) -> bool {
        status.is_success() || self.success.contains(&status.as_u16())
    }
}

impl Write {
    /// `None` if the write has no key and its route has nothing to stand in for one.
    pub fn new(
        Realm { namespace, key: digest_key }: &Realm,
        matched: &Matched,
        call: CallId,
        head: &Parts,
        body: &ParsedBody,
        mut caller: Caller,
        key: Option<&Key>,
    ) -> Option<Self> {
        let (route, digest_key) = (&matched.route, *digest_key);
        let keyed = |digest: ShortDigest| ShortDigest(digest_key.apply_to(digest.0));
        if route.policy.protocol == Some(Protocol::Soap) {
            caller = caller.with_security(body);
        }
        caller.id.0 = digest_key.apply_to(caller.id.0);
        let (policy, compare) = (&route.policy, &route.policy.compare);
        let scope = Scope::new(compare, caller.is_anonymous);
        let head_digest = HeadDigest::new(route, head, &scope);
        let (kind, key_digest, digests) = match key {
            Some(key) => ("record", key.digest(), head_digest.keyed(compare.body, body)),
            None => {
                let digests = head_digest.keyless(policy.dedupe_by.as_ref()?, body);
                let is_first = policy.is_first_edition();
                ("keyless", if is_first { digests.first } else { digests.current }, digests)
            }
        };
        let [key_digest, first_digest, digest] =
            [key_digest, digests.first, digests.current].map(|it| digest_key.apply(it));
        let values =
            Values { route, uri: &head.uri, headers: &head.headers, body: Some(body), key };
        let address = |kind, name: &str, value: Digest| {
            let mut hasher = Hasher::new(kind);
            hasher.field(namespace).field(caller.id.0).field(name).stream(&value.0);
            if compare.host == Some(HostComparison::Separate) {
                hasher.field(site(&head.headers));
            }
            if kind != "reference" {
                values.hash_operation(&mut hasher);
            }
            RecordId(hasher.finish().short())
        };
        let spelling = matched.overridden.as_ref().unwrap_or(route);
        let mut request_line = spelling.request_line(&matched.method, head.uri.path());
        let id = address(kind, &request_line, key_digest);
        request_line.truncate(request_line.floor_char_boundary(MAX_REQUEST_LINE));

        let is_fleeting = compare.visitor
            && key.is_none()
            && (caller.is_anonymous || policy.caller.has_one_caller())
            && !scope.has_cookie(&head.headers);
        let raw = key.map(|_| RawRequest::new(head, body, digest_key));
        let outline = key.filter(|_| !body.is_unparsed).map(|key| {
            let mut secret = Hasher::new("outline");
            scope.hash(&head.headers, secret.field(key.as_bytes()));
            hash_credentials(&policy.caller, &head.headers, &mut secret);
            Outline::new(digest_key.apply(secret.finish()).short(), compare, &head.uri, body)
        });
        let fingerprint = Fingerprint {
            parts: outline.as_ref().map(Outline::digests).unwrap_or_default(),
            scheme: Scheme::CURRENT,
            digest: Digest::padded(digest.short()),
            raw: raw.map(|raw| raw.within(&scope, &head.headers)),
            scope,
            site: compare
                .host
                .is_none()
                .then(|| Site(digest_key.apply_to(Site::of(&head.headers).0))),
            connection: caller.connection,
            signature: caller.signature.map(keyed),
        };
        let reference = policy.unique.as_ref().and_then(|unique| {
            Some(ReferenceLink {
                address: address("reference", &unique.name, body.field(&unique.field)?.identity),
                id_field: unique.id.clone(),
                ttl: unique.ttl,
                success: unique.success.clone(),
            })
        });
        let lookup = policy.recovery.lookup.as_ref();
        let placeholders = lookup.into_iter().flat_map(RecoveryLookup::placeholders);
        let lookup_values = placeholders.filter_map(|placeholder| match placeholder {
            Placeholder::Request(name) => Some((name.to_string(), values.get(name)?)),
            Placeholder::Checkpoint(_) | Placeholder::Id => None,
        });
        let headers = match lookup.is_some() || reference.is_some() {
            true => with_trace(lookup_headers(policy, &head.headers), &head.headers),
            false => HeaderMap::new(),
        };
        Some(Self {
            route: route.clone(),
            call,
            id,
            caller: caller.id,
            key: key_digest,
            first_digest,
            digest_key,
            raw,
            is_unparsed: body.is_unparsed,
            outline,
            request_line: request_line.into(),
            is_correctable: key.is_none()
                || !body.current.well_formed
                || caller.signature.is_some(),
            audience: match reference {
                Some(_) => {
                    let audience = Audience::new(&fingerprint, &head.headers, key.is_some());
                    Audience { digest: audience.digest.map(keyed), ..audience }
                }
                None => Audience::default(),
            },
            fingerprint,
            reference,
            lookup: LookupInput { values: lookup_values.collect(), headers },
            note: noted(&values, &policy.note),
            echo: Echo::new(policy, body),
            is_fleeting,
        })
    }

    pub fn policy(&self) -> &Policy {
        &self.route.policy
    }

    /// Compares this write, whose request has these headers, with the one that made a record.
    pub fn compare(&self, first: &Fingerprint, request: &HeaderMap) -> Comparison {
        // A key says that a write under another host name is a retry. Without one, it may as well
        // be another site's write.
        let is_other_site = self.raw.is_none() && self.is_for_another_site(first);
        let is_other_user =
            first.scheme != Scheme::FIRST && first.connection != self.fingerprint.connection;
        let has_same_bytes = || {
            (self.raw.zip(first.raw))
                .is_some_and(|(raw, it)| raw.within(&first.scope, request) == it)
        };
        let digest = self.digest_under(first.scheme);
        if is_other_site || is_other_user {
            Comparison::Different
        } else if (digest == Some(first.digest) && !self.is_unparsed) || has_same_bytes() {
            Comparison::Same
        } else if digest.is_some() {
            Comparison::Different
        } else {
            Comparison::UnknownScheme
        }
    }

    /// The parts in which it differs from the first request, if it could have seen that one's answer.
    pub fn differences(&self, first: &Fingerprint) -> Option<Vec<String>> {
        let is_same_user =
            self.may_see_answer(first) && first.connection == self.fingerprint.connection;
        let names = match self.outline.as_ref().filter(|_| is_same_user)? {
            _ if first.parts.is_empty() && self.fingerprint.scope.headers.is_empty() => Vec::new(),
            outline => outline.differences(&first.parts)?,
        };
        Some(if names.is_empty() { vec!["body".into()] } else { names })
    }

    pub fn digest_under(&self, scheme: Scheme) -> Option<Digest> {
        match scheme {
            Scheme::FIRST => Some(self.first_digest),
            Scheme::CURRENT => Some(self.fingerprint.digest),
            _ => None,
        }
    }

    pub fn is_for_another_site(&self, first: &Fingerprint) -> bool {
        Site::differ(first.site, self.fingerprint.site)
    }

    /// Whether it may be shown more than the status of the first request's answer. Anyone can put
    /// another caller's name into a signed header.
    pub fn may_see_answer(&self, first: &Fingerprint) -> bool {
        self.fingerprint.signature.is_none_or(|own| first.signature == Some(own))
    }

    /// A digest of what the recovery lookup would ask about, if the route has one.
    pub fn lookup_digest(&self) -> Option<ShortDigest> {
        self.policy().recovery.lookup.as_ref()?;
        let mut hasher = Hasher::new("subject");
        for (_, value) in &self.lookup.values {
            hasher.field(value);
        }
        Some(ShortDigest(self.digest_key.apply(hasher.finish()).short()))
    }

    /// What a background lookup needs. `None` if that is off, or would keep credentials in the clear.
    pub fn lookup_to_keep(&self, is_encrypted: bool) -> Option<LookupInput> {
        let Policy { recovery, caller, .. } = self.policy();
        let kept = recovery.background.then(|| self.lookup.clone())?;
        let mut credentials =
            caller.headers.iter().map(|it| it.0.clone()).chain([AUTHORIZATION, COOKIE]);
        let has_credentials = credentials.any(|name| kept.headers.contains_key(name))
            || kept.values.iter().any(|(name, _)| {
                name.starts_with("cookie.") || name.eq_ignore_ascii_case("header.authorization")
            });
        (is_encrypted || !has_credentials).then_some(kept)
    }
}

fn noted(values: &Values<'_>, names: &[ValueName]) -> Note {
    let text = |value: Vec<u8>| String::from_utf8_lossy(&value).chars().take(MAX_NOTED).collect();
    names
        .iter()
        .filter_map(|name| values.get(name).map(|value| (name.to_string(), text(value))))
        .collect()
}
