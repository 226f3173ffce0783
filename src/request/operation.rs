//! What a request to an API behind one URL asks for, and who a SOAP message says it is from.

use std::ops::ControlFlow;

use http::{HeaderMap, header::CONTENT_TYPE};

use super::{Caller, ParsedBody, form, media_type::pick, values::Values};
use crate::{
    base::{
        digest::{CallerId, Hasher, ShortDigest},
        headers::split_parameters,
        xml::{self, Item},
    },
    policy::{FieldPath, KNOWN, Policy, Protocol, ValueName, Wanted},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Operation {
    /// A batch, a persisted query or a body that does not parse; or no setting asks.
    #[default]
    Unread,
    /// A GraphQL operation that is no mutation.
    Query,
    /// A mutation's root fields, or the namespace and name of the first child of a SOAP Body.
    Named(Vec<String>),
}

impl Operation {
    pub(super) fn of_soap(text: &str) -> Option<Self> {
        let (mut depth, mut is_in_body, mut found) = (0, false, None);
        xml::walk(text, |item| {
            match item {
                Item::Open(element) if is_in_body && depth == 2 => {
                    found = Some(Self::Named(vec![element.namespace.into(), element.name.into()]));
                    return ControlFlow::Break(());
                }
                Item::Open(element) => {
                    (is_in_body, depth) = (depth == 1 && element.name == "Body", depth + 1)
                }
                Item::Close(_) => depth -= 1,
                Item::Text(_) | Item::Instruction(_) => {}
            }
            ControlFlow::Continue(())
        })?;
        found
    }

    /// Whether `path` leads to the element of this SOAP operation, which may be empty.
    pub(super) fn is_at(&self, path: &FieldPath) -> bool {
        let name = path.as_str().strip_prefix("Envelope.Body.");
        matches!(self, Self::Named(names) if names.last().map(String::as_str) == name)
    }
}

impl Values<'_> {
    /// Servers differ in whether the target or the body wins, so the target may only repeat the
    /// body's `operationName`.
    pub fn graphql(&self) -> &Operation {
        let mut pairs = form::pairs(self.uri.query().unwrap_or_default().as_bytes());
        let in_body = self.body.and_then(|body| body.text(&KNOWN.operation_name));
        let is_in_target = pairs.any(|(name, value)| match &*name {
            b"operationName" => in_body.is_none_or(|it| *value != *it.as_bytes()),
            name => name == b"query",
        });
        self.body.filter(|_| !is_in_target).map_or(&Operation::Unread, |body| &body.operation)
    }

    /// Adds to an address what `when` has matched, and the protocol's operation.
    pub(super) fn hash_operation(&self, hasher: &mut Hasher) {
        let Policy { when, protocol, .. } = &self.route.policy;
        // Such a client sends the document only when asked, so a retry may have the hash alone.
        let is_persisted = *protocol == Some(Protocol::Graphql)
            && self.key.is_some()
            && self.body.is_some_and(|body| body.field(&KNOWN.query_hash).is_some());
        for (name, wanted) in &when.0 {
            if *wanted == Wanted::Any || (is_persisted && *name == ValueName::Mutation) {
                continue;
            }
            let values = self.each(name);
            hasher.field(name.to_string().to_lowercase()).count(values.len());
            values.iter().for_each(|value| _ = hasher.field(value));
        }
        let (Some(protocol), Some(body)) = (protocol, self.body) else { return };
        let field = |path| body.field(path).map_or([0; 32], |value| value.identity.0);
        let operation = match protocol {
            Protocol::Soap => {
                hasher.field(soap_action(self.headers)).field(field(&KNOWN.action));
                &body.operation
            }
            Protocol::Graphql if is_persisted => {
                hasher.field(field(&KNOWN.query_hash));
                &Operation::Unread
            }
            Protocol::Graphql => self.graphql(),
            Protocol::Jsonrpc => {
                hasher.field(field(&KNOWN.method));
                &Operation::Unread
            }
        };
        if let Operation::Named(names) = operation {
            names.iter().for_each(|name| _ = hasher.field(name));
        }
    }
}

/// SOAP 1.1 has a header for it, and SOAP 1.2 a parameter of the media type, which MTOM may quote
/// in `start-info`.
pub fn soap_action(request: &HeaderMap) -> Vec<u8> {
    let of = |media_type: &[u8], name: &[u8]| {
        pick(split_parameters(media_type).1, [name]).and_then(|[it]| it)
    };
    let parameter = || {
        let media_type = request.get(CONTENT_TYPE)?.as_bytes();
        of(media_type, b"action").or_else(|| of(&of(media_type, b"start-info")?, b"action"))
    };
    let header = request
        .get("soapaction")
        .map(|it| unquoted(it.as_bytes()).to_vec())
        .filter(|it| !it.is_empty());
    header.or_else(parameter).unwrap_or_default()
}

pub fn unquoted(value: &[u8]) -> &[u8] {
    if let [b'"', inner @ .., b'"'] = value.trim_ascii() { inner } else { value.trim_ascii() }
}

impl Caller {
    /// Adds a WS-Security header. A digest password or a signature cannot be checked here, and so
    /// leaves the caller unverified.
    pub fn with_security(mut self, body: &ParsedBody) -> Self {
        let Some(security) = body.field(&KNOWN.security) else { return self };
        let is_digest =
            body.text(&KNOWN.password_type).is_some_and(|it| it.trim().ends_with("PasswordDigest"));
        let [password, signature] =
            [&KNOWN.password, &KNOWN.signature].map(|path| body.field(path).map(|it| it.identity));
        let (secret, proof) = if is_digest {
            (None, password)
        } else {
            (password, signature.filter(|_| password.is_none()))
        };
        let mut hasher = Hasher::new("ws-security");
        hasher.field(self.id.0).field(security.identity.0).field(secret.map_or([0; 32], |it| it.0));
        // Or leaving out the proof would make the same caller, and one that is shown every answer.
        hasher.count(proof.iter().len());
        self.id = CallerId(hasher.finish().short());
        self.is_anonymous &= KNOWN.tokens.iter().all(|token| body.field(token).is_none());
        if let Some(proof) = proof {
            let both = Hasher::new("signature")
                .field(proof.0)
                .field(self.signature.map_or([0; 16], |it| it.0))
                .finish();
            self.signature = Some(ShortDigest(both.short()));
        }
        self
    }
}
