//! A guarded write, as its record knows it: everything but the bytes to send.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;

use super::{
    address::{AddressSpace, Addresser, KeyDigest},
    caller::{Caller, is_credential, lookup_headers, with_trace},
    fingerprint::{Fingerprint, RawRequest, Scheme, Scope, Site, WhoMaySee},
    former::Origin,
    headers::Found,
    meaning::{Meaning, ignored_query},
    outline::Outline,
    question::LookupInput,
};
use crate::{
    base::digest::{CallId, CallerId, Digest, Hasher, LoggedId, RecordId, ShortDigest},
    policy::{
        self, DedupeBy, FieldPath, NamedBy, OnStoreError, Placeholder, Policy, RecoveryLookup,
        ValueName,
    },
    request::{
        body::read::ParsedBody,
        classify::Guarded,
        gaps::reads_fields,
        head::Head,
        key::Key,
        protocol::{
            self,
            echo::Echo,
            mcp,
            message::{Envelopes, Protocol},
        },
        routing::{route::Route, router::Matched, values::Values, when},
    },
};

/// A record keeps this much of its method and path, which only operators read.
const MAX_REQUEST_LINE: usize = 1024;
/// In characters, of each value.
const MAX_NOTED: usize = 256;

/// Values of a request by their names, for an operator to recognise it by.
pub type Note = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Write {
    pub origin: Origin,
    pub route: Arc<Route>,
    pub call: CallId,
    pub id: RecordId,
    pub caller: CallerId,
    /// The digest of the key, or of what stands in for it.
    pub key: Digest,
    /// The method and the path, in their one spelling.
    pub request_line: Bytes,
    pub fingerprint: Fingerprint,
    /// Only a keyed write has these two.
    pub(super) raw: Option<RawRequest>,
    pub(super) outline: Option<Outline>,
    pub reference: Option<ReferenceLink>,
    /// Where earlier releases may have stored its reference.
    pub former_references: Vec<RecordId>,
    /// Who may see the id that its reference keeps.
    pub who_may_see: WhoMaySee,
    pub lookup: LookupInput,
    pub note: Note,
    pub echo: Echo,
    /// Whether it is a duplicate only while the first is running: nothing but its address tells its
    /// sender from the next visitor.
    pub only_while_running: bool,
}

/// A keyed write whose body has not been parsed. Only a record of the very same bytes matches it,
/// so it is good for a replay and for nothing else.
pub struct UnreadWrite(Write);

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

impl UnreadWrite {
    /// Whether a replay under these routes needs nothing of the body's content.
    pub fn is_possible(matched: &Matched) -> bool {
        let policy = &matched.first.route.policy;
        let is_addressed_by_body = policy.protocol.is_some() || policy.when_needs_body();
        let answers_from_body = !policy.response.echo.is_empty() || policy.error_format.needs_id();
        // A body without the fields is counted as a gap, on a retry too.
        let counts_gaps = reads_fields(policy, true);
        // Where the bytes then differ, these would ask the upstream or a failing store again.
        let is_costly_to_repeat = matches!(policy.caller.named_by, NamedBy::Lookup(_))
            || policy.on_store_error == OnStoreError::Forward;
        !(is_addressed_by_body || answers_from_body || counts_gaps || is_costly_to_repeat)
    }

    /// `bytes` is the digest of the body as it was sent.
    pub fn new(
        space: &AddressSpace,
        matched: &Matched,
        (head, bytes): (Head<'_>, Digest),
        caller: Caller,
        call: CallId,
    ) -> Option<Self> {
        let (chosen, message) = (matched.first.clone(), ParsedBody::unread().into());
        let key = Some(chosen.key.clone().ok()??);
        let request =
            Guarded { matched: matched.clone(), chosen, message, key, bytes: Some(bytes) };
        Some(Self(Write::addressed(space, request, head, caller, call).0))
    }

    pub fn for_replay(&self) -> &Write {
        &self.0
    }
}

impl Write {
    pub fn new(
        space: &AddressSpace,
        request: Guarded,
        head: Head<'_>,
        caller: Caller,
        call: CallId,
    ) -> Self {
        let sender =
            caller.with_message(&request).in_session(&request.chosen.route.policy, head.headers);
        let (mut write, who) = Self::addressed(space, request, head, sender, call);
        let message = &write.origin.request.message;
        write.origin.outer_caller = message.is_unwrapped.then(|| caller.into());
        write.add_outline(head);
        write.add_reference(head, who);
        write.add_values(head);
        write.origin.request.message.batch = Vec::new();
        write
    }

    /// With all that it takes to find a record and to compare with it. Also gives a digest of the
    /// headers that say who.
    fn addressed(
        space: &AddressSpace,
        request: Guarded,
        head: Head<'_>,
        caller: Caller,
        call: CallId,
    ) -> (Self, Option<Digest>) {
        let (route, is_unique) =
            (request.chosen.route.clone(), request.key.as_ref().is_some_and(Key::is_random));
        let mut found = Found::in_request(&route.policy, head.headers, &caller, is_unique);
        if route.policy.protocol == Some(policy::Protocol::Mcp) {
            found.add_field(&mcp::STATE, &request.message.body);
        }
        let scope = Scope::new(&route.policy.compare, caller.is_anonymous);
        let only_while_running = route.policy.compare.visitor
            && request.key.is_none()
            && (caller.is_anonymous || route.policy.caller.has_one_caller())
            && !scope.has_cookie(head.headers);
        let (key, meaning) = digests(&request, head, &scope, &found);
        let raw = request
            .bytes
            .map(|it| RawRequest::new(head, &request.matched.overrides, it, space.key));
        let addresser = Addresser::new(space, &request, head, &caller);
        let mut request_line = addresser.request_line();
        let (id, caller_id) = (addresser.record(&request_line, key), addresser.caller);
        request_line.truncate(request_line.floor_char_boundary(MAX_REQUEST_LINE));
        let origin = Origin {
            space: space.clone(),
            says_what: found.what().is_some(),
            request,
            caller,
            outer_caller: None,
        };
        let write = Self {
            fingerprint: Fingerprint {
                digest: Digest::padded(space.key.apply(meaning).short()),
                raw: raw.map(|raw| raw.within(&scope, head.headers)),
                scope,
                ..sender_of(&origin, head, &found, is_unique)
            },
            route,
            call,
            id,
            caller: caller_id,
            key: key.under(space.key),
            request_line: request_line.into(),
            raw,
            outline: None,
            reference: None,
            former_references: Vec::new(),
            who_may_see: WhoMaySee::default(),
            lookup: LookupInput::default(),
            note: Note::new(),
            echo: Echo::default(),
            only_while_running,
            origin,
        };
        (write, found.who())
    }

    fn add_outline(&mut self, head: Head<'_>) {
        let Origin { space, request: Guarded { key: Some(key), message, .. }, caller, .. } =
            &mut self.origin
        else {
            return;
        };
        let mut secret = Hasher::new("outline");
        secret.stream(&self.id.0).stream(&caller.secret).field(key.as_bytes());
        self.fingerprint.scope.hash(head.headers, &mut secret);
        let secret = space.key.apply(secret.finish());
        let outline = Outline::new(secret, &self.route.policy.compare, head, &mut message.body);
        self.fingerprint.parts = self.outline.insert(outline).masked();
    }

    fn add_reference(&mut self, head: Head<'_>, who: Option<Digest>) {
        let Origin { space, request, caller, .. } = &self.origin;
        let Some(unique) = &self.route.policy.unique else { return };
        let address = Addresser::new(space, request, head, caller).reference(&request.message.body);
        self.reference = address.map(|address| ReferenceLink {
            address,
            id_field: unique.id.clone(),
            ttl: unique.ttl,
            success: unique.success.clone(),
        });
        self.who_may_see =
            WhoMaySee::new(&self.fingerprint, head.headers, who, self.has_key(), space.key);
    }

    /// Those that its route notes, echoes or looks up by.
    fn add_values(&mut self, head: Head<'_>) {
        let (Guarded { message, key, .. }, policy) = (&self.origin.request, &self.route.policy);
        let values = Values { route: &self.route, head, message: Some(message), key: key.as_ref() };
        let text =
            |value: Vec<u8>| String::from_utf8_lossy(&value).chars().take(MAX_NOTED).collect();
        let noted = |name: &ValueName| {
            let of_call = |call| Values { message: Some(call), ..values }.get(name);
            let mut all =
                Vec::from_iter(message.calls().iter().filter_map(of_call).take(MAX_NOTED));
            all.dedup();
            (!all.is_empty()).then(|| (name.to_string(), text(all.join(&b", "[..]))))
        };
        self.note.extend(policy.note.iter().filter_map(noted));
        self.echo = Echo::new(policy, message);
        for placeholder in policy.recovery.lookup.iter().flat_map(RecoveryLookup::placeholders) {
            // What became of one call says nothing of the others in its batch, and an operation that
            // is not known may not be the one that the lookup is for.
            if let Placeholder::Request(name) = placeholder
                && !(message.envelopes.is_batch() && policy.is_in_body(name))
                && when::is_certain(&self.route, message)
            {
                self.lookup.values.extend(values.get(name).map(|value| (name.to_string(), value)));
            }
        }
        if policy.recovery.lookup.is_some() || self.reference.is_some() {
            self.lookup.headers = with_trace(lookup_headers(policy, head.headers), head.headers);
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.route.policy
    }

    /// About how much memory it keeps of its message.
    pub fn size(&self) -> usize {
        self.origin.request.message.size() + self.echo.size()
    }

    pub fn has_key(&self) -> bool {
        self.origin.request.key.is_some()
    }

    pub fn body(&self) -> &ParsedBody {
        &self.origin.request.message.body
    }

    /// The protocol that its answer is in, and the calls that this is for.
    pub fn protocol(&self) -> Option<(&'static dyn Protocol, &Envelopes)> {
        Some((protocol::named(self.route.read_as?), &self.origin.request.message.envelopes))
    }

    pub fn logged(&self) -> LoggedId {
        LoggedId::new(self.id, self.fingerprint.is_guessable)
    }

    /// A digest of what the recovery lookup would ask about, if the route has one.
    pub fn lookup_digest(&self) -> Option<ShortDigest> {
        self.policy().recovery.lookup.as_ref()?;
        let mut hasher = Hasher::new("subject");
        for (_, value) in &self.lookup.values {
            hasher.field(value);
        }
        Some(ShortDigest(self.origin.space.key.apply(hasher.finish()).short()))
    }

    /// What a background lookup needs. `None` if that is off, or would keep credentials in the clear.
    pub fn lookup_to_keep(&self, is_encrypted: bool) -> Option<&LookupInput> {
        let Policy { recovery, caller, .. } = self.policy();
        let kept = recovery.background.then_some(&self.lookup)?;
        let is_secret = |name: &str| match name.parse() {
            Ok(ValueName::Header(header)) => is_credential(caller, &header.0),
            name => matches!(name, Ok(ValueName::Cookie(_))),
        };
        let has_credentials = kept.headers.keys().any(|name| is_credential(caller, name))
            || kept.values.iter().any(|(name, _)| is_secret(name));
        (is_encrypted || !has_credentials).then_some(kept)
    }
}

/// The digests of a write's key and of its meaning. With no key, the second stands in for the first.
fn digests(request: &Guarded, head: Head<'_>, scope: &Scope, found: &Found) -> (KeyDigest, Digest) {
    let (policy, body) = (&request.chosen.route.policy, &request.message.body);
    let meaning =
        Meaning::of(head, &request.matched.overrides, &ignored_query(&policy.compare, head), scope);
    let meaning = match policy.dedupe_by.as_ref().filter(|_| request.key.is_none()) {
        Some(dedupe_by) => stand_in(meaning.with("what", found.what()), dedupe_by, request, head),
        None => meaning.keyed(policy.compare.body, body),
    };
    let key = request.key.as_ref().map(|key| KeyDigest::Sent(key.digest()));
    (key.unwrap_or(KeyDigest::StandIn(meaning)), meaning)
}

/// A batch's other calls count whole: `dedupe_by` was not written for them.
fn stand_in(meaning: Meaning, dedupe_by: &DedupeBy, request: &Guarded, head: Head<'_>) -> Digest {
    let Guarded { chosen, message, .. } = request;
    if !message.envelopes.is_batch() {
        return meaning.keyless(dedupe_by, &message.body);
    }
    let mut all = Hasher::new("calls");
    for call in message.calls() {
        all.field(match when::fits(&chosen.route, head, Some(call)) {
            true => meaning.clone().keyless(dedupe_by, &call.body).0,
            false => call.body.digest.0,
        });
    }
    meaning.with_body(all.finish())
}

/// A fingerprint with all but its content.
fn sender_of(origin: &Origin, head: Head<'_>, found: &Found, is_unique: bool) -> Fingerprint {
    let (Origin { space, request, caller, .. }, policy) =
        (origin, &origin.request.chosen.route.policy);
    let compares_host =
        policy.compare.host.is_none() && !is_unique && !policy.caller.has_one_caller();
    let keyed = |digest: ShortDigest| ShortDigest(space.key.apply_to(digest.0));
    let in_others = found.unverified(is_unique).map(|others| {
        let own = caller.credential.map_or([0; 16], |it| it.0);
        ShortDigest(Hasher::new("credentials").field(own).field(others.0).finish().short())
    });
    Fingerprint {
        scheme: Scheme::CURRENT,
        site: compares_host.then(|| Site::of(head.headers, space.key)),
        connection: caller.connection,
        signature: caller.signature.map(keyed),
        credential: in_others.or(caller.credential).map(keyed),
        headers: found.to_store(caller, request.key.as_ref(), space.key),
        is_guessable: caller.has_password && !space.key.is_set(),
        ..Fingerprint::of_format_1(Digest([0; 32]))
    }
}
