//! What is compared outside a request's body.

use std::borrow::Cow;

use http::{Uri, request::Parts};

use super::{
    ParsedBody, Reading, Route,
    fingerprint::{ByScheme, Scope},
    form,
    values::overrides,
};
use crate::{
    base::digest::{Digest, Hasher},
    policy::{BodyComparison, ComparePolicy, DedupeBy},
};

/// Servlet containers put it in the path of a client that takes no cookies.
const SESSION_PARAMETER: &[u8] = b"jsessionid";

pub struct HeadDigest {
    first: Hasher,
    /// `None` where the schemes agree, as they do on most requests.
    current: Option<Hasher>,
}

impl HeadDigest {
    pub fn new(route: &Route, head: &Parts, scope: &Scope) -> Self {
        let ignored = &route.policy.compare.ignore_query;
        let query = (head.uri.query()).and_then(|query| form::query(query, ignored));
        let start = |query: Option<Digest>| {
            let mut hasher = Hasher::new("request");
            hasher.field(query.as_ref().map_or(&[][..], |digest| &digest.0));
            scope.hash(&head.headers, &mut hasher);
            hasher
        };
        let more = parameters_and_overrides(head, ignored);
        let schemes_differ = more.is_some() || query.is_some_and(|it| it.first != it.current);
        let current = schemes_differ.then(|| {
            let mut hasher = start(query.map(|it| it.current));
            more.iter().for_each(|more| _ = hasher.field("more").field(more.0));
            hasher
        });
        Self { first: start(query.map(|it| it.first)), current }
    }

    /// The fingerprint of a request with a key.
    pub fn keyed(self, compare: BodyComparison, body: &ParsedBody) -> ByScheme<Digest> {
        self.finish(body, |hasher, reading| match compare {
            BodyComparison::Ignore => hasher.field("any body").finish(),
            BodyComparison::Canonical | BodyComparison::Exact => with_body(hasher, reading),
        })
    }

    /// What stands in for the key, and for the fingerprint, of a write that has no key.
    pub fn keyless(self, dedupe_by: &DedupeBy, body: &ParsedBody) -> ByScheme<Digest> {
        self.finish(body, |hasher, reading| with_fields(hasher, dedupe_by, reading))
    }

    fn finish(
        mut self,
        body: &ParsedBody,
        end: impl Fn(&mut Hasher, &Reading) -> Digest,
    ) -> ByScheme<Digest> {
        if self.current.is_none() && body.first.is_none() {
            return ByScheme::both(end(&mut self.first, &body.current));
        }
        let current = end(&mut self.current.unwrap_or_else(|| self.first.clone()), &body.current);
        ByScheme { first: end(&mut self.first, body.first()), current }
    }
}

fn with_body(hasher: &mut Hasher, body: &Reading) -> Digest {
    hasher.field("body").field(body.digest.0).finish()
}

fn with_fields(hasher: &mut Hasher, dedupe_by: &DedupeBy, body: &Reading) -> Digest {
    let mut found = Vec::new();
    for choices in &dedupe_by.0 {
        let mut choices = choices.iter();
        found.extend(choices.find_map(|path| Some((path.as_str(), body.fields.with_count(path)?))));
    }
    if found.is_empty() || body.is_ambiguous {
        return with_body(hasher, body);
    }
    found.sort_unstable_by_key(|&(path, _)| path);
    hasher.field("fields");
    for (path, (value, count)) in found {
        hasher.field(path).field(value.identity.0).count(count);
    }
    hasher.finish()
}

/// `None` if the request has neither.
fn parameters_and_overrides(head: &Parts, ignored: &[String]) -> Option<Digest> {
    let mut entries = form::Entries::default();
    for (depth, parameters) in crate::policy::path::parameters(head.uri.path()) {
        for parameter in parameters.split(';').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let [name, value] =
                [name, value].map(percent_encoding::percent_decode_str).map(Cow::from);
            if !name.eq_ignore_ascii_case(SESSION_PARAMETER) && !form::is_ignored(&name, ignored) {
                entries.push(&[format!("{depth};").as_bytes(), &name].concat(), &value);
            }
        }
    }
    for (name, value) in overrides(&head.headers) {
        entries.push(name.as_bytes(), &value.as_bytes().trim_ascii().to_ascii_uppercase());
    }
    (!entries.is_empty()).then(|| entries.digest("parameters").current)
}

/// `None` if no parameter is compared.
pub fn query_digest(uri: &Uri, compare: &ComparePolicy) -> Option<Digest> {
    Some(form::query(uri.query()?, &compare.ignore_query)?.current)
}
