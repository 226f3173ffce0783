//! Takes in a write that may be guarded: its key, its body and its caller.

use std::{fmt, io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, Request, Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING},
    request::Parts,
};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::{Dialect, Proxy, call::Call, forwarding::CHUNKED, recent::Hint};
use crate::{
    base::{
        body,
        body::{
            Body, Source,
            spool::{Buffered, ReceiveError},
        },
        outcome::{Code, Refusal},
    },
    caller::CallerError,
    policy::{ErrorFormat, KeyPolicy, Policy, Protocol},
    request::{
        Caller, Format, InvalidKey, Key, ParsedBody, ReadError, Route, Trial, Write,
        is_signed_anew, lacks_fields, read_body,
    },
    telemetry::{Gap, warn_throttled},
    upstream::PrivateConnection,
};

/// Parsing takes about this many times a body's size.
const PARSING_COPIES: u64 = 2;
/// What a compressed body is first assumed to decode to.
const LIKELY_DECODED: u64 = 1 << 20;
/// Up to this size, a body is parsed on the thread that serves it, in well under a millisecond.
const SMALL_BODY: u64 = 64 << 10;
const PURGE_ABOVE: u64 = 4 << 20;
/// Closing a connection with an upload unread resets it, and the client may never see its refusal.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

/// A request of whose body some, all or none has been read. None of it is lost, so it can still
/// be passed through.
pub struct Intake {
    head: Parts,
    buffered: Buffered,
    unread: Option<Body>,
    /// By the route that has been chosen.
    parsed: Option<Box<ParsedBody>>,
}

pub enum Rejection {
    Refused(Refusal),
    /// The upstream's own answer to the caller lookup.
    Denied(Box<Response<Bytes>>),
    /// The client hung up or sent a malformed body.
    Broken,
}

impl<R: Into<Refusal>> From<R> for Rejection {
    fn from(refusal: R) -> Self {
        Self::Refused(refusal.into())
    }
}

impl Intake {
    pub fn new(request: Request<Body>) -> Self {
        let (head, body) = request.into_parts();
        Self { head, buffered: Buffered::default(), unread: Some(body), parsed: None }
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// Tries each `when` on the body. `false` if no policy covers the request.
    pub async fn choose_route(&mut self, call: &mut Call) -> Result<bool, Rejection> {
        let (mut trial, mut is_covered) = (Trial::default(), true);
        while is_covered && call.matched.route.policy.when_needs_body() {
            let route = call.matched.route.clone();
            self.receive(&call.proxy, &route.policy).await?;
            let body = self.read(&call.proxy, &route).await?;
            let Parts { uri, headers, .. } = &self.head;
            if trial.fits(&route, uri, headers, &body) {
                self.parsed = Some(body.into());
                break;
            }
            is_covered = call.matched.fall_back();
        }
        if let Some((route, gap)) = trial.gap() {
            call.proxy.metrics.gap(&route.counters, gap, call.id);
        }
        call.dialect =
            Dialect::of(&call.matched.route.policy, &self.head.headers, self.parsed.as_deref());
        Ok(is_covered)
    }

    /// The write with its body unparsed, if it is probably the retry of one that has its answer.
    /// Most retries have the first request's very bytes, and so need no parsing.
    pub async fn glance(&mut self, call: &mut Call) -> Result<Option<Box<Write>>, Rejection> {
        let (proxy, route) = (&call.proxy, &call.matched.route);
        // A compressed body must be decoded to be held to `max_body`.
        if !route.replays_unparsed || self.head.headers.contains_key(CONTENT_ENCODING) {
            return Ok(None);
        }
        let Ok(Some(key)) = Key::from_headers(&self.head.headers, &route.policy.key) else {
            return Ok(None);
        };
        let hint = *call.hint.insert(Hint::new(&key, &self.head, &route.policy.caller));
        if !proxy.recent.has(hint) {
            return Ok(None);
        }
        call.ticket = proxy.in_flight.enter();
        self.receive(proxy, &route.policy).await?;
        let Some(body) = self.small_body().map(ParsedBody::unparsed) else { return Ok(None) };
        let caller = self.identify(call).await?;
        Ok((!caller.is_unstable).then(|| self.write(call, &body, caller, Some(&key))).flatten())
    }

    /// `None` if the write needs no guarding after all.
    pub async fn examine(&mut self, call: &mut Call) -> Result<Option<Box<Write>>, Rejection> {
        let (proxy, matched) = (&call.proxy, &call.matched);
        let (route, policy) = (&matched.route, &matched.route.policy);
        let is_key_required = policy.key.required && matched.covers_keyless;
        let invalid = |fault| invalid_key(fault, &policy.key);
        let key = Key::from_headers(&self.head.headers, &policy.key);
        // A query needs no key, and an error of JSON-RPC needs its request's `id`.
        let must_read = policy.protocol == Some(Protocol::Graphql)
            || policy.error_format == ErrorFormat::Jsonrpc;
        if !must_read
            && key.clone().map_err(invalid)?.is_none()
            && is_key_required
            && policy.key.field.is_none()
        {
            return Err(missing_key(&policy.key).into());
        }
        call.ticket = call.ticket.take().or_else(|| proxy.in_flight.enter());
        self.receive(proxy, policy).await?;
        let body = match self.parsed.take() {
            Some(parsed) => *parsed,
            None => self.read(proxy, route).await?,
        };
        call.dialect = Dialect::of(policy, &self.head.headers, Some(&body));
        let mut key = key.map_err(invalid)?;
        let report = |gap, about: &dyn fmt::Display| proxy.metrics.gap(&route.counters, gap, about);
        let Parts { uri, headers, .. } = &self.head;
        let blind_spot = policy.protocol.and_then(|_| route.blind_spot(uri, headers, &body));
        if let Some(gap) =
            blind_spot.or(lacks_fields(policy, &body, key.is_some()).then_some(Gap::UnparsedBody))
        {
            report(gap, &call.id);
        }
        if key.is_none() {
            key = Key::from_body(&body, policy).map_err(invalid)?;
        }
        if route.lets_pass(uri, headers, &body, key.is_some()) {
            return Ok(None);
        }
        match (&key, policy.dedupe_by.as_ref().filter(|_| matched.covers_keyless)) {
            (Some(_), _) => {}
            (None, _) if is_key_required => return Err(missing_key(&policy.key).into()),
            (None, None) => return Ok(None),
            (None, Some(dedupe_by)) => {
                if let Some(field) = route.unseen_fields.note(dedupe_by, &body) {
                    report(Gap::MissingField, field);
                }
            }
        }
        let caller = self.identify(call).await?;
        if caller.is_unstable || is_signed_anew(policy, &self.head.uri, &body, key.is_some()) {
            report(Gap::SignedCaller, &call.id);
        }
        Ok(self.write(call, &body, caller, key.as_ref()))
    }

    // `&mut`, because a body that is still arriving cannot be shared between threads.
    async fn identify(&mut self, call: &Call) -> Result<Caller, Rejection> {
        let caller =
            call.proxy.callers.identify(&call.matched.route.policy, &self.head.headers).await;
        let signed_in = self.head.extensions.get::<Arc<PrivateConnection>>().map(|it| it.id);
        Ok(caller.map_err(unidentified)?.on_connection(signed_in))
    }

    fn write(
        &self,
        call: &mut Call,
        body: &ParsedBody,
        caller: Caller,
        key: Option<&Key>,
    ) -> Option<Box<Write>> {
        let write = Write::new(
            &call.proxy.options.realm,
            &call.matched,
            call.id,
            &self.head,
            body,
            caller,
            key,
        );
        call.identity = write.as_ref().map(|it| (it.id, it.caller, it.key));
        write.map(Box::new)
    }

    fn small_body(&self) -> Option<&[u8]> {
        self.buffered.in_memory().filter(|it| it.len() as u64 <= SMALL_BODY)
    }

    async fn receive(&mut self, proxy: &Proxy, policy: &Policy) -> Result<(), Rejection> {
        let (limit, silence) = (policy.max_body.0, proxy.options.body_timeout);
        let Some(body) = &mut self.unread else {
            return (self.buffered.size() <= limit).then_some(()).ok_or_else(|| too_large(policy));
        };
        let mut receiver = proxy.spool.for_upload();
        let received = receiver.receive(body, limit, silence).await;
        self.buffered = receiver.finish();
        received.map_err(|error| match error {
            ReceiveError::TooLarge => too_large(policy),
            ReceiveError::Silent => Code::BodyTimeout.into(),
            ReceiveError::Broken => Rejection::Broken,
            ReceiveError::NoRoom(error) => no_room(&error),
        })?;
        self.unread = None;

        // The length is known now, and many older backends cannot read a chunked request.
        let fields = &mut self.head.headers;
        if self.buffered.has_trailers() {
            fields.remove(CONTENT_LENGTH);
            fields.entry(TRANSFER_ENCODING).or_insert(CHUNKED);
        } else if fields.get(TRANSFER_ENCODING) == Some(&CHUNKED) {
            fields.remove(TRANSFER_ENCODING);
            fields.insert(CONTENT_LENGTH, self.buffered.size().into());
        }
        Ok(())
    }

    async fn read(&mut self, proxy: &Proxy, route: &Arc<Route>) -> Result<ParsedBody, Rejection> {
        let (format, limit) = (Format::of(&self.head.headers), route.policy.max_body.0);
        let quick = self
            .small_body()
            .map(|_| read_body(route, &format, &self.buffered, limit.min(SMALL_BODY)));
        let reading = match quick {
            Some(Ok(reading)) => Ok(reading),
            _ => Box::pin(self.read_large(proxy, route, format)).await,
        };
        reading.map_err(|error| match error {
            ReadError::TooLarge => too_large(&route.policy),
            ReadError::Io(error) => no_room(&error),
        })
    }

    async fn read_large(
        &mut self,
        proxy: &Proxy,
        route: &Arc<Route>,
        format: Format,
    ) -> Result<ParsedBody, ReadError> {
        let (format, limit) = (Arc::new(format), route.policy.max_body.0);
        if !format.is_compressed() {
            return self.read_within(proxy, route.clone(), format, self.buffered.size()).await;
        }
        match self
            .read_within(proxy, route.clone(), format.clone(), limit.min(LIKELY_DECODED))
            .await
        {
            Err(ReadError::TooLarge) if limit > LIKELY_DECODED => {
                self.read_within(proxy, route.clone(), format, limit).await
            }
            read => read,
        }
    }

    /// Parses on another thread, once there is memory for `size` decoded bytes.
    async fn read_within(
        &mut self,
        proxy: &Proxy,
        route: Arc<Route>,
        format: Arc<Format>,
        size: u64,
    ) -> Result<ParsedBody, ReadError> {
        let reservation =
            proxy.spool.memory.for_work(size, PARSING_COPIES).await.map_err(io::Error::other)?;
        let body = self.buffered.clone();
        let reading = tokio::task::spawn_blocking(move || {
            let reading = read_body(&route, &format, &body, size);
            // The allocator would keep this body's pages for a while, on top of the next one's.
            if size > PURGE_ABOVE {
                mimalloc::collect(true);
            }
            drop(reservation);
            reading
        });
        reading.await.map_err(io::Error::from)?
    }

    pub fn into_buffered(self) -> Request<Buffered> {
        Request::from_parts(self.head, self.buffered)
    }

    pub fn into_streaming(self) -> Request<Body> {
        let body = match (self.buffered.size(), self.unread) {
            (0, Some(unread)) => unread,
            (_, Some(unread)) => body::chain(self.buffered.into_body(), unread),
            (_, None) => self.buffered.into_body(),
        };
        Request::from_parts(self.head, body)
    }

    /// Reads and drops what the client is still sending, for a short while.
    pub fn discard(self) {
        let awaits_consent = self.head.headers.contains_key(EXPECT) && self.buffered.size() == 0;
        if let Some(mut body) = self.unread.filter(|body| !body.is_end_stream() && !awaits_consent)
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, discard));
        }
    }
}

fn missing_key(policy: &KeyPolicy) -> Refusal {
    let headers = policy.headers.iter().map(|name| format!("the {name} header"));
    let field = policy.field.iter().map(|path| format!("the {path} field"));
    let places: Vec<_> = headers.chain(field).collect();
    Code::KeyRequired.because(format!("It goes in {}.", places.join(" or ")))
}

fn invalid_key(fault: InvalidKey, policy: &KeyPolicy) -> Refusal {
    Code::KeyInvalid.because(match fault {
        InvalidKey::TooLong => format!("It is longer than {} characters.", policy.max_length),
        InvalidKey::Several => "The request has several, or one that is not a short text.".into(),
    })
}

fn too_large(policy: &Policy) -> Rejection {
    let cause = format!("The limit is {}, as sent and as decoded.", policy.max_body);
    Code::BodyTooLarge.because(cause).into()
}

fn no_room(error: &std::io::Error) -> Rejection {
    warn_throttled!(%error, "no room for a large body in memory or in server.spool_dir");
    let cause = "There is no room for this body now.";
    Code::Overloaded.because(cause.into()).into()
}

fn unidentified(error: CallerError) -> Rejection {
    match error {
        CallerError::Denied(response) => Rejection::Denied(response),
        CallerError::Invalid(cause) => Code::CallerInvalid.because(cause.into()).into(),
        CallerError::Unavailable(cause) => {
            warn_throttled!(cause, "cannot find out who a caller is");
            Code::UpstreamUnreachable.into()
        }
    }
}
