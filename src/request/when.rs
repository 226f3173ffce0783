//! Judges a route's `when`, and whether its protocol lets a request pass.

use std::sync::Arc;

use http::{HeaderMap, Uri};

use super::{Key, Operation, ParsedBody, Route, values::Values};
use crate::{
    policy::{Mode, Policy, Protocol, ValueName, Wanted},
    telemetry::Gap,
};

/// Tries routes on one body, and remembers the first that it may have been meant for but missed.
#[derive(Default)]
pub struct Trial {
    /// It could not read the body. A later route that fits shows that the body was its own.
    unread: Option<(Arc<Route>, Gap)>,
    /// It read the body, but a field could have gone either way.
    unclear: Option<(Arc<Route>, Gap)>,
}

impl Trial {
    pub fn fits(
        &mut self,
        route: &Arc<Route>,
        uri: &Uri,
        headers: &HeaderMap,
        body: &ParsedBody,
    ) -> bool {
        let fits = route.fits(uri, headers, Some(body));
        if fits {
            self.unread = None;
        } else if route.policy.mode != Mode::Off
            && let Some(gap) = route.blind_spot(uri, headers, body)
        {
            let first =
                if route.has_unclear_field(body) { &mut self.unclear } else { &mut self.unread };
            first.get_or_insert((route.clone(), gap));
        }
        fits
    }

    pub fn gap(self) -> Option<(Arc<Route>, Gap)> {
        self.unclear.or(self.unread)
    }
}

impl Route {
    /// Whether all of its `when` holds that needs no body.
    pub(super) fn fits_head(&self, uri: &Uri, headers: &HeaderMap) -> bool {
        self.policy.when.0.is_empty() || self.fits(uri, headers, None)
    }

    /// With no body, what is in the body is passed over.
    fn fits(&self, uri: &Uri, headers: &HeaderMap, body: Option<&ParsedBody>) -> bool {
        let in_body = || Key::from_body(body?, &self.policy).ok()?;
        let key = Key::from_headers(headers, &self.policy.key).ok().flatten().or_else(in_body);
        let values = Values { route: self, uri, headers, body, key: key.as_ref() };
        self.policy.when.0.iter().all(|(name, wanted)| match (name, wanted) {
            _ if body.is_none() && self.policy.is_in_body(name) => true,
            (ValueName::Body(path), Wanted::Any) => body.is_some_and(|it| {
                (it.field(path).is_some() && !it.current.fields.is_doubtful(path))
                    || (self.policy.protocol == Some(Protocol::Soap) && it.operation.is_at(path))
            }),
            (_, Wanted::Any) => !values.each(name).is_empty(),
            (_, Wanted::OneOf(wanted)) => {
                let is_wanted = |value: &Vec<u8>| {
                    wanted.iter().map(String::as_bytes).any(|it| {
                        it == value || (*name == ValueName::Host && it.eq_ignore_ascii_case(value))
                    })
                };
                // Which of several the upstream goes by is not known. So any is enough to be
                // guarded, and it takes all to be let off.
                let sent = values.each(name);
                sent.iter().any(is_wanted)
                    && (self.policy.mode == Mode::Enforce || sent.iter().all(is_wanted))
            }
        })
    }

    /// Why it cannot be told whether a request is one that this route is meant for.
    pub fn blind_spot(&self, uri: &Uri, headers: &HeaderMap, body: &ParsedBody) -> Option<Gap> {
        let Policy { when, protocol, key, .. } = &self.policy;
        let reads = |wanted: fn(&ValueName) -> bool| when.0.iter().any(|(name, _)| wanted(name));
        let reads_fields = reads(|name| matches!(name, ValueName::Body(_)))
            || (reads(|name| *name == ValueName::Key)
                && key.field.is_some()
                && !Key::is_in(headers, key));
        let is_graphql =
            *protocol == Some(Protocol::Graphql) || reads(|name| *name == ValueName::Mutation);
        let values = Values { route: self, uri, headers, body: Some(body), key: None };
        if (is_graphql && *values.graphql() == Operation::Unread)
            || (body.is_batch && (reads_fields || protocol.is_some()))
        {
            Some(Gap::UnreadOperation)
        } else {
            let has_fields = body.current.has_fields && !body.is_mislabelled;
            let lacks_fields = (reads_fields || protocol.is_some()) && !has_fields && !is_graphql;
            (lacks_fields || self.has_unclear_field(body)).then_some(Gap::UnparsedBody)
        }
    }

    fn has_unclear_field(&self, body: &ParsedBody) -> bool {
        let fields = &body.current.fields;
        self.policy.when.0.iter().any(|(name, wanted)| match (name, wanted) {
            (ValueName::Body(path), Wanted::Any) => fields.is_doubtful(path),
            (ValueName::Body(path), Wanted::OneOf(_)) => {
                fields.is_elsewhere(path) || fields.has_rivals(path)
            }
            _ => false,
        })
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
