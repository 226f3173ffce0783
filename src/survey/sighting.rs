//! Reads an observed write for the report.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderName, Method, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, USER_AGENT},
    request::Parts,
};
use tokio::time::Instant;

use super::{Endpoint, endpoint::add_to, paths};
use crate::{
    base::{
        digest::{CallerId, Digest, Hasher, ShortDigest},
        headers, method,
    },
    policy::{BodyComparison, KNOWN, Statuses},
    request::{
        Caller, Format, Key, Operation, Outline, ParsedBody, Route, Routes, Scope, client_address,
        cookies, query_digest, read_body, site,
    },
};

const MAX_OPERATION: usize = 100;
/// The endings of fields that may name a write.
const REFERENCES: [&str; 4] = ["reference", "ref", "externalid", "idempotencykey"];
/// Words in the names of tokens that say nothing of who is calling.
const PER_TRY: [&str; 5] = ["csrf", "xsrf", "idempot", "recaptcha", "hcaptcha"];
/// Headers that only senders of webhooks set.
const WEBHOOK_HEADERS: [&str; 9] = [
    "stripe-signature",
    "x-hub-signature",
    "x-hub-signature-256",
    "x-shopify-hmac-sha256",
    "x-gitlab-event",
    "x-twilio-signature",
    "svix-id",
    "webhook-id",
    "paypal-transmission-id",
];

/// A write that has been passed on.
pub struct Observed {
    pub route: Arc<Route>,
    pub head: Parts,
    pub content: Content,
    pub size: u64,
    pub started: Instant,
    pub ended: Instant,
    /// `None` if its client left first.
    pub status: Option<StatusCode>,
}

pub enum Content {
    Whole(Bytes),
    /// It was too large to keep.
    Digest(Digest),
    /// The upstream answered, or the client left, before all of it had come.
    Partial,
}

pub(super) struct Sighting {
    /// The counts of this one write.
    pub endpoint: Endpoint,
    /// Equal for a write and its repeats.
    pub identity: Option<ShortDigest>,
    pub is_keyed: bool,
    /// Whether its route would guard it, if it enforced.
    pub is_guarded: bool,
    pub caller: CallerId,
    /// The browser and the address of an anonymous caller, which may be all that tells two apart.
    pub visitor: Option<ShortDigest>,
    pub digest: Digest,
    pub outline: Option<Outline>,
}

impl Sighting {
    pub fn new(observed: &Observed, probes: &Routes, secret: [u8; 16]) -> Self {
        let Observed { route, head, content, .. } = observed;
        let (policy, method) =
            (&route.policy, method::parse(head.method.as_str()).unwrap_or_default());
        let (body, operation) = match content {
            Content::Whole(bytes) => read(route, probes, head, bytes).unzip(),
            Content::Digest(_) | Content::Partial => (None, None),
        };
        let (protocol, operation) = operation.flatten().unzip();
        let pattern = route
            .pattern
            .as_ref()
            .map_or_else(|| paths::pattern(&method, head.uri.path()), ToString::to_string);
        let mut endpoint =
            Endpoint { writes: 1, ..Endpoint::new(pattern, protocol.map(String::from), operation) };

        let in_body = || body.as_ref().map_or(Ok(None), |body| Key::from_body(body, policy));
        let key = Key::from_headers(&head.headers, &policy.key)
            .and_then(|key| key.map_or_else(in_body, |key| Ok(Some(key))));
        let lets_pass = body.as_ref().is_some_and(|body| {
            route.lets_pass(&head.uri, &head.headers, body, matches!(key, Ok(Some(_))))
        });
        let refusal = match &key {
            Err(_) => Some("key_invalid"),
            _ if lets_pass => None,
            Ok(None) if policy.key.required => Some("key_required"),
            Ok(None) if policy.dedupe_by.is_none() && policy.key.field.is_none() => None,
            Ok(_) => (observed.size > policy.max_body.0).then_some("body_too_large"),
        };
        refusal.iter().for_each(|code| add_to(&mut endpoint.would_refuse, code, 1));
        let key = key.ok().flatten();
        let is_guarded =
            refusal.is_none() && !lets_pass && (key.is_some() || policy.dedupe_by.is_some());
        let is_in_doubt = |status| Statuses::contain(&policy.response.unknown, status);
        endpoint.keyed = key.is_some().into();
        endpoint.would_hold = (is_guarded && observed.status.is_some_and(is_in_doubt)).into();
        let caller = Caller::by_credentials(&policy.caller, &head.headers);
        add_traits(&mut endpoint, observed, body.as_ref(), caller);
        let envelope = body.as_ref().filter(|_| protocol == Some("soap"));
        let caller = envelope.map_or(caller, |body| caller.with_security(body));

        let outline =
            body.as_ref().map(|body| Outline::new(secret, &policy.compare, &head.uri, body));
        let mut digest = Hasher::new("sighting");
        let query = query_digest(&head.uri, &policy.compare);
        digest.field(secret).field(query.unwrap_or(Digest([0; 32])).0);
        Scope::new(&policy.compare, caller.is_anonymous).hash(&head.headers, &mut digest);
        match (&body, content) {
            _ if key.is_some() && policy.compare.body == BodyComparison::Ignore => {}
            (Some(body), _) => _ = digest.field(body.current.digest.0),
            (None, Content::Whole(bytes)) => _ = digest.field(bytes),
            (None, Content::Digest(it)) => _ = digest.field(it.0),
            (None, Content::Partial) => {}
        }
        let (digest, mut identity) = (digest.finish(), Hasher::new("identity"));
        identity
            .field(secret)
            .field(route.request_line(&method, head.uri.path()))
            .field(endpoint.operation.as_deref().unwrap_or_default());
        match &key {
            Some(key) => _ = identity.field(key.as_bytes()),
            None => {
                identity.field(caller.id.0).field(digest.0).field(site(&head.headers));
                // Credentials and keys that the route does not list yet still tell writes apart.
                let secrets = endpoint.traits.keys().filter_map(|it| it.strip_prefix("header."));
                for name in secrets.chain(endpoint.key_headers()) {
                    head.headers.get_all(name).iter().for_each(|it| _ = identity.field(it));
                }
            }
        }
        let identity =
            (!matches!(content, Content::Partial)).then(|| ShortDigest(identity.finish().short()));
        endpoint.not_compared = identity.is_none().into();
        let visitor = caller.is_anonymous.then(|| {
            let agent = head.headers.get(USER_AGENT).map_or(&[][..], |it| it.as_bytes());
            let mut hasher = Hasher::new("visitor");
            hasher.field(secret).field(agent).field(client_address(&head.headers));
            ShortDigest(hasher.finish().short())
        });
        let is_keyed = key.is_some();
        Self {
            endpoint,
            identity,
            is_keyed,
            is_guarded,
            caller: caller.id,
            visitor,
            digest,
            outline,
        }
    }
}

/// The body, and its protocol and operation if it seems to have any.
fn read(
    route: &Route,
    probes: &Routes,
    head: &Parts,
    bytes: &[u8],
) -> Option<(ParsedBody, Option<(&'static str, String)>)> {
    let format = Format::of(&head.headers);
    let read = |route| read_body(route, &format, &bytes, 1 << 20).ok();
    let has = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    let hints = [("soap", "Envelope"), ("jsonrpc", "\"jsonrpc\""), ("graphql", "\"query\"")];
    let probed = hints.into_iter().filter(|(_, hint)| has(hint)).find_map(|(protocol, _)| {
        let body = read(probes.find(&Method::POST, &format!("/{protocol}")))?;
        let name = match (protocol, &body.operation) {
            ("jsonrpc", _) => body.text(&KNOWN.method)?.into(),
            ("soap", Operation::Named(names)) => names.last()?.clone(),
            (_, Operation::Named(names)) => names.join(","),
            (_, Operation::Query) => "query".into(),
            (_, Operation::Unread) => return None,
        };
        Some((body, (protocol, name.chars().take(MAX_OPERATION).collect())))
    });
    let policy = &route.policy;
    // A probe would not find the route's key, and would compare what the route ignores.
    let has_own_rules = policy.protocol.is_some()
        || policy.key.field.is_some()
        || !policy.compare.ignore.is_empty();
    match probed {
        Some((body, operation)) if !has_own_rules => Some((body, Some(operation))),
        probed => Some((read(route)?, probed.map(|(_, operation)| operation))),
    }
}

/// Whether a header is named like an idempotency key, which `Idempotency-Expiry` is not.
pub fn names_a_key(header: &str) -> bool {
    let name = header.to_ascii_lowercase();
    let endings = ["key", "token", "id", "idempotency", "idempotence"];
    let is_named = name.contains("idempot") && endings.iter().any(|it| name.ends_with(it));
    (is_named && name.len() <= 64) || name == "paypal-request-id"
}

fn add_traits(
    endpoint: &mut Endpoint,
    Observed { head, route, .. }: &Observed,
    body: Option<&ParsedBody>,
    caller: Caller,
) {
    let request = &head.headers;
    let mentions = |name: &HeaderName, text: &str| {
        request.get(name).and_then(|it| it.to_str().ok()).is_some_and(|it| it.contains(text))
    };
    let is_webhook = WEBHOOK_HEADERS.iter().any(|name| request.contains_key(*name));
    let is_form = mentions(&CONTENT_TYPE, "form") && mentions(&ACCEPT, "text/html");
    let kinds = [("webhook", is_webhook), ("form", is_form), ("signed", caller.is_unstable)];
    let kinds = kinds.into_iter().filter(|(_, holds)| *holds).map(|(kind, _)| kind.to_owned());

    let named = |kind: &str, name: &[u8], endings: &[&str]| {
        let name = str::from_utf8(name).ok().filter(|it| {
            it.len() <= 64
                && it.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it))
        })?;
        let folded = name.to_lowercase().replace(['-', '_'], "");
        let is_volatile = PER_TRY.iter().any(|it| folded.contains(it));
        (endings.iter().any(|it| folded.ends_with(it)) && (kind == "field" || !is_volatile))
            .then(|| format!("{kind}.{name}"))
    };
    let members = body.into_iter().flat_map(|body| body.current.members.iter());
    let fields = members.filter_map(|(name, _)| {
        let is_link = name.to_ascii_lowercase().ends_with(b"href");
        named("field", name, &REFERENCES).filter(|_| !is_link && !name.ends_with(b"preference"))
    });
    let is_new = |name: &&HeaderName| {
        route.policy.caller.headers.iter().all(|it| it.0 != *name) && !headers::is_hop_by_hop(name)
    };
    let secrets = request.keys().filter(is_new).filter_map(|name| {
        named("header", name.as_ref(), &["token", "apikey", "accesskey", "subscriptionkey"])
    });
    let is_key = |name: &&HeaderName| {
        names_a_key(name.as_str()) && route.policy.key.headers.iter().all(|it| it.0 != *name)
    };
    let keys = request.keys().filter(is_key).map(|name| format!("key.{name}"));
    let sessions = cookies(request)
        .filter_map(|(name, _)| named("cookie", name, &["sessionid", "session", "sessid", ".sid"]));
    let (secrets, sessions) = (Vec::from_iter(secrets), Vec::from_iter(sessions));
    // Once such a header is listed, the caller is not anonymous, and its cookies are not compared.
    let needs_cookies = caller.is_anonymous
        && !secrets.is_empty()
        && sessions.is_empty()
        && cookies(request).next().is_some();
    let cookies = needs_cookies.then(|| "cookies".into());
    let traits: Vec<_> =
        kinds.chain(keys).chain(fields).chain(secrets).chain(sessions).chain(cookies).collect();
    traits.iter().for_each(|name| add_to(&mut endpoint.traits, name, 1));
}
