//! The settings of `[defaults]` and of each `[[route]]`.
//!
//! The comments on settings become the JSON Schema and the configuration reference.

use std::{collections::BTreeMap, num::NonZeroUsize};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Header, OneOrMany, Period, Size, Statuses};
use crate::{
    field::{FieldPath, FieldPattern, Placeholder, Template},
    outcome::Code,
    route::Pattern,
};

section! {
    /// How writes are guarded.
    pub struct Policy {
        /// The writes that a route covers, as `"POST /deals/{id}"` or a list of such; `{*rest}`
        /// matches a tail. Required in a route, and not allowed in `[defaults]`.
        #[serde(rename = "match")]
        patterns: Option<OneOrMany<Pattern>> = None,
        /// `enforce`; `observe` to forward everything and report what enforcing would catch; `off`.
        mode: Mode = Mode::Enforce,
        /// How long a record lasts from when it became `done` or `unknown`.
        ttl: Period = Period::seconds(86_400),
        /// The largest guarded body, as sent and as decoded. At most 1GiB.
        max_body: Size = Size(32 << 20),
        /// How long a duplicate waits for the first call's answer.
        wait: Period = Period::seconds(0),
        /// `reject`, or `forward` to send a write unprotected when the store fails.
        on_store_error: OnStoreError = OnStoreError::Reject,
        /// What stands in for a missing key: `"request"`, or a list of field paths, in which an
        /// inner list means its first field that has a value.
        dedupe_by: Option<DedupeBy> = None,
        key: KeyPolicy = KeyPolicy::default(),
        caller: CallerPolicy = CallerPolicy::default(),
        compare: Compare = Compare::default(),
        response: ResponsePolicy = ResponsePolicy::default(),
        quota: Quota = Quota::default(),
        /// Keeps one business record from being sent twice under different keys.
        unique: Option<Unique> = None,
        recovery: Recovery = Recovery::default(),
        /// Another status or body for one of the proxy's own answers, by its code.
        errors: BTreeMap<Code, ErrorFormat> = BTreeMap::new(),
    }

    pub struct KeyPolicy {
        /// The headers that may carry the key.
        headers: Vec<Header> = headers(&["Idempotency-Key", "X-Idempotency-Key"]),
        /// A body field that holds the key when no header does.
        field: Option<FieldPath> = None,
        /// Whether a write without a key is refused.
        required: bool = false,
        /// The longest key, in characters.
        max_length: NonZeroUsize = const { NonZeroUsize::new(255).unwrap() },
    }

    pub struct CallerPolicy {
        /// Every header that carries a credential.
        headers: Vec<Header> = headers(&["Authorization", "X-API-Key", "API-Key", "X-Auth-Token"]),
        /// Every cookie that carries a credential.
        cookies: Vec<String> = Vec::new(),
        /// Names the caller by asking the upstream whom the credentials belong to.
        lookup: Option<CallerLookup> = None,
        /// Names the caller by a claim of its verified bearer token.
        jwt: Option<Jwt> = None,
    }

    pub struct Compare {
        /// `canonical` compares bodies by meaning, `exact` by their bytes.
        body: BodyComparison = BodyComparison::Canonical,
        /// Whether JSON member names and form field names ignore letter case.
        ignore_name_case: bool = false,
        /// Paths below which names keep their case all the same.
        keep_name_case: Vec<FieldPattern> = Vec::new(),
        /// Paths whose text ignores letter case.
        ignore_value_case: Vec<FieldPattern> = Vec::new(),
        /// Paths that are not compared.
        ignore: Vec<FieldPattern> = Vec::new(),
        /// Query parameters that are not compared, or `["*"]` for all.
        ignore_query: Vec<String> = Vec::new(),
        /// Request headers that must match too.
        headers: Vec<Header> = Vec::new(),
    }

    pub struct ResponsePolicy {
        /// Statuses that leave the record `unknown`. Wins over `release`.
        unknown: Vec<Statuses> = statuses(&[502, 504]).collect(),
        /// Statuses that are not stored, so that the key can run again.
        release: Vec<Statuses> = [Statuses(500..=599)]
            .into_iter()
            .chain(statuses(&[301, 307, 308, 401, 403, 405, 408, 412, 413, 415, 425, 429]))
            .collect(),
        /// Releases by what a JSON answer says, whatever its status.
        release_if: Option<ReleaseIf> = None,
        /// The largest body that is stored. At most 64MiB.
        max_size: Size = Size(256 << 10),
        /// Whether `Set-Cookie` is stored and replayed.
        replay_cookies: bool = false,
    }

    pub struct Quota {
        /// New keys per caller and UTC day.
        keys_per_day: Option<u64> = None,
        /// Stored response bodies per caller and UTC day.
        bytes_per_day: Option<Size> = None,
    }

    pub struct Recovery {
        /// When an `unknown` write is sent again: `hold` (only from a checkpoint),
        /// `resend_if_absent` or `resend`.
        on_unknown: OnUnknown = OnUnknown::Hold,
        /// The longest that the upstream can go on working once the proxy has lost sight of it.
        resend_after: Period = Period::seconds(60),
        /// Whether the backend may save a paid call's result with the proxy.
        checkpoints: bool = false,
        /// Asks the upstream whether an `unknown` write took effect.
        lookup: Option<RecoveryLookup> = None,
    }

    pub struct ErrorFormat {
        /// Replaces the status.
        status: Option<u16> = None,
        /// Replaces the body. Its strings may use `{id}`, `{record}` and `{retry_after}`.
        body: Option<serde_json::Value> = None,
    }
}

inline_table! {
    pub struct CallerLookup {
        /// The path to ask.
        pub get: Template,
        /// The field of the reply that names the caller; the whole reply if left out.
        pub select: Option<FieldPath>,
        /// How long a reply is remembered for one credential.
        #[serde(default = "half_a_minute")]
        pub cache: Period,
    }

    pub struct Jwt {
        /// The URL or file of the issuer's public keys.
        pub jwks: String,
        /// What a token's `iss` must be.
        pub issuer: String,
        /// What a token's `aud` must include.
        pub audience: String,
        /// The claim that names the caller: its name, or a field path.
        pub claim: FieldPath,
    }

    pub struct ReleaseIf {
        /// Releases if this field has a value other than `false`, `[]` or `{}`.
        pub field: FieldPath,
    }

    pub struct Unique {
        /// Routes that give the same name share their references.
        pub name: String,
        /// The request's field that holds the reference.
        pub field: FieldPath,
        /// The answer's field that is kept, and shown to duplicates.
        pub id: Option<FieldPath>,
        /// A path with `{id}`. If it answers 404, the reference is free again.
        pub exists: Option<Template>,
        /// How long a reference is kept; for ever if left out.
        pub ttl: Option<Period>,
    }

    pub struct RecoveryLookup {
        /// The path to ask, with `{body.PATH}`, `{path.NAME}`, `{key}` or `{checkpoint.PATH}`.
        pub get: Template,
        /// The part of the reply that becomes the answer; the whole reply if left out.
        pub select: Option<FieldPath>,
        /// The status of that answer.
        #[serde(default = "ok")]
        pub status: u16,
    }
}

choice! {
    pub enum Mode { Enforce, Observe, Off }
    pub enum OnStoreError { Reject, Forward }
    pub enum BodyComparison { Canonical, Exact }
    pub enum OnUnknown { Hold, ResendIfAbsent, Resend }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct DedupeBy(pub(super) OneOrMany<OneOrMany<FieldPath>>);

impl DedupeBy {
    /// Each field with its fallbacks. There are none for `"request"`.
    pub fn fields(&self) -> impl Iterator<Item = &[FieldPath]> {
        let fields = match &self.0 {
            OneOrMany::One(_) => &[][..],
            OneOrMany::Many(fields) => fields,
        };
        fields.iter().map(OneOrMany::as_slice)
    }
}

impl Policy {
    /// Every field of a request's body whose value is needed.
    pub fn fields_read(&self) -> impl Iterator<Item = &FieldPath> {
        let placeholders = (self.recovery.lookup.iter()).flat_map(|l| l.get.placeholders());
        let in_lookup = placeholders.filter_map(|placeholder| match placeholder {
            Placeholder::Body(path) => Some(path),
            _ => None,
        });
        (self.key.field.iter())
            .chain(self.dedupe_by.iter().flat_map(DedupeBy::fields).flatten())
            .chain(self.unique.iter().map(|unique| &unique.field))
            .chain(in_lookup)
    }

    /// The settings that a request's address or fingerprint depends on, in a form to compare.
    pub fn addressing(&self) -> serde_json::Value {
        let CallerPolicy { headers, cookies, lookup, jwt } = &self.caller;
        let lookup = lookup.as_ref().map(|lookup| (&lookup.get, &lookup.select));
        let jwt = jwt.as_ref().map(|jwt| (&jwt.issuer, &jwt.claim));
        let unique = (self.unique.as_ref()).map(|unique| (&unique.name, &unique.field));
        let key = (&self.key.headers, &self.key.field, &self.dedupe_by);
        serde_json::json!([headers, cookies, lookup, jwt, key, self.compare, unique])
    }
}

fn headers(names: &[&str]) -> Vec<Header> {
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

fn statuses(codes: &[u16]) -> impl Iterator<Item = Statuses> {
    codes.iter().map(|&code| Statuses(code..=code))
}

fn half_a_minute() -> Period {
    Period::seconds(30)
}

fn ok() -> u16 {
    200
}
