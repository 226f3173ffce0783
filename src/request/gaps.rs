//! Notices a write that is protected less than its route suggests.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use http::Uri;

use super::{ParsedBody, form};
use crate::policy::{
    BodyComparison, DedupeBy, FieldPath, KNOWN, Placeholder, Policy, Protocol, RecoveryLookup,
    ValueName,
};

/// After this many keyless writes, a `dedupe_by` field that none has had is probably misspelt.
const WRITES_TO_JUDGE: u64 = 100;

/// Where OAuth 1 and SigV4 put a signature in the query.
const SIGNATURES: [&[u8]; 2] = [b"oauth_signature", b"X-Amz-Signature"];

/// Which of a route's `dedupe_by` fields have never had a value.
pub struct UnseenFields {
    writes: AtomicU64,
    was_seen: Vec<AtomicBool>,
}

impl UnseenFields {
    pub fn new(policy: &Policy) -> Self {
        let fields = policy.dedupe_by.iter().flat_map(|fields| &fields.0);
        Self { writes: AtomicU64::new(0), was_seen: fields.map(|_| false.into()).collect() }
    }

    /// Notes a keyless write. Returns a field that is still unseen, once enough have gone by.
    pub fn note<'p>(&self, dedupe_by: &'p DedupeBy, body: &ParsedBody) -> Option<&'p FieldPath> {
        let mut unseen = None;
        for (choices, was_seen) in dedupe_by.0.iter().zip(&self.was_seen) {
            if was_seen.load(Relaxed) {
                continue;
            }
            match choices.iter().any(|path| body.field(path).is_some()) {
                true => was_seen.store(true, Relaxed),
                false => unseen = choices.first(),
            }
        }
        unseen.filter(|_| self.writes.fetch_add(1, Relaxed) + 1 >= WRITES_TO_JUDGE)
    }
}

/// Whether a setting needs fields that this body does not give it.
pub fn lacks_fields(policy: &Policy, body: &ParsedBody, has_header_key: bool) -> bool {
    let is_deduped = !has_header_key && dedupes_by_fields(policy);
    let reading =
        if is_deduped && policy.is_first_edition() { body.first() } else { &body.current };
    let is_hidden = (is_deduped && reading.is_ambiguous)
        || policy.unique.as_ref().is_some_and(|it| reading.fields.has_rivals(&it.field))
        || policy.fields_counted().any(|path| reading.fields.is_elsewhere(path));
    (!reading.has_fields || body.is_mislabelled || is_hidden)
        && reads_fields(policy, has_header_key)
}

/// Whether credentials outside the headers are likely to give a retry another address.
pub fn is_signed_anew(policy: &Policy, uri: &Uri, body: &ParsedBody, has_key: bool) -> bool {
    let is_signature = |name: &[u8]| {
        SIGNATURES.contains(&name) && !form::is_ignored(name, &policy.compare.ignore_query)
    };
    let mut query = form::pairs(uri.query().unwrap_or_default().as_bytes());
    (!has_key && query.any(|(name, _)| is_signature(&name)))
        || (policy.protocol == Some(Protocol::Soap)
            && KNOWN.one_time_tokens.iter().any(|path| body.field(path).is_some()))
}

pub(super) fn reads_fields(policy: &Policy, has_header_key: bool) -> bool {
    let compare = &policy.compare;
    let mut placeholders = policy.recovery.lookup.iter().flat_map(RecoveryLookup::placeholders);
    (!has_header_key && (dedupes_by_fields(policy) || policy.key.field.is_some()))
        || policy.unique.is_some()
        || placeholders.any(|it| matches!(it, Placeholder::Request(ValueName::Body(_))))
        || (compare.body == BodyComparison::Canonical
            && (!compare.ignore.is_empty() || !compare.ignore_value_case.is_empty()))
}

fn dedupes_by_fields(policy: &Policy) -> bool {
    policy.dedupe_by.as_ref().is_some_and(|it| !it.0.is_empty())
}
