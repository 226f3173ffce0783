//! Judges a route's `when`, and whether its protocol lets a request pass.

use http::{HeaderMap, Uri};

use super::{Key, Operation, ParsedBody, Route, values::Values};
use crate::{
    policy::{Policy, Protocol, ValueName, Wanted},
    telemetry::Gap,
};

impl Route {
    /// Whether all of its `when` holds that needs no body.
    pub(super) fn fits_head(&self, uri: &Uri, headers: &HeaderMap) -> bool {
        self.policy.when.0.is_empty() || self.fits(uri, headers, None)
    }

    /// With no body, what is in the body is passed over.
    pub fn fits(&self, uri: &Uri, headers: &HeaderMap, body: Option<&ParsedBody>) -> bool {
        let in_body = || Key::from_body(body?, &self.policy).ok()?;
        let key = Key::from_headers(headers, &self.policy.key).ok().flatten().or_else(in_body);
        let values = Values { route: self, uri, headers, body, key: key.as_ref() };
        self.policy.when.0.iter().all(|(name, wanted)| match (name, wanted) {
            _ if body.is_none() && self.policy.is_in_body(name) => true,
            (ValueName::Body(path), Wanted::Any) => body
                .is_some_and(|it| it.field(path).is_some() && !it.current.fields.is_doubtful(path)),
            (_, Wanted::Any) => !values.each(name).is_empty(),
            // Which of several the upstream goes by is not known, so any is enough.
            (_, Wanted::OneOf(wanted)) => values.each(name).iter().any(|value| {
                wanted.iter().map(String::as_bytes).any(|it| {
                    it == value || (*name == ValueName::Host && it.eq_ignore_ascii_case(value))
                })
            }),
        })
    }

    /// Why it cannot be told whether a request is one that this route is meant for.
    pub fn blind_spot(&self, uri: &Uri, headers: &HeaderMap, body: &ParsedBody) -> Option<Gap> {
        let Policy { when, protocol, .. } = &self.policy;
        let reads = |wanted: fn(&ValueName) -> bool| when.0.iter().any(|(name, _)| wanted(name));
        let reads_fields = reads(|name| matches!(name, ValueName::Body(_)));
        let is_graphql =
            *protocol == Some(Protocol::Graphql) || reads(|name| *name == ValueName::Mutation);
        let values = Values { route: self, uri, headers, body: Some(body), key: None };
        let is_behind_pointer = when.0.iter().any(|(name, wanted)| match (name, wanted) {
            (ValueName::Body(path), Wanted::Any) => body.current.fields.is_doubtful(path),
            (ValueName::Body(path), Wanted::OneOf(_)) => body.current.fields.is_elsewhere(path),
            _ => false,
        });
        if (is_graphql && *values.graphql() == Operation::Unread)
            || (body.is_batch && (reads_fields || protocol.is_some()))
        {
            Some(Gap::UnreadOperation)
        } else {
            let lacks_fields = (reads_fields || protocol.is_some()) && !body.current.has_fields;
            (is_behind_pointer || (!is_graphql && lacks_fields)).then_some(Gap::UnparsedBody)
        }
    }

    /// A GraphQL query passes. So does what may be one, unless it has a key.
    pub fn lets_pass(
        &self,
        uri: &Uri,
        headers: &HeaderMap,
        body: &ParsedBody,
        has_key: bool,
    ) -> bool {
        let values = Values { route: self, uri, headers, body: Some(body), key: None };
        self.policy.protocol == Some(Protocol::Graphql)
            && match values.graphql() {
                Operation::Query => true,
                Operation::Unread => !has_key && !self.policy.key.required,
                Operation::Named(_) => false,
            }
    }
}
