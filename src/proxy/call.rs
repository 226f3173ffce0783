//! The client's end of a guarded write: turns the guard's reply into a response, a log line and
//! a count.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::ACCEPT_ENCODING};
use tokio::{sync::oneshot, time::Instant};

use super::{
    context::Proxy, cors::LookupReply, read_on, recent::Hint, refusal, replay, seats::Seat,
    spans::Span,
};
use crate::{
    base::{
        body::{self, Body, bare},
        digest::{CallId, RecordId},
        memory::Allowance,
        outcome::{Code, Outcome, Refusal},
    },
    guard::{Client, Reply, Ticket},
    ledger::{Environment, System},
    policy::Policy,
    request::{Dialect, Matched, Route, Write, protocol},
    telemetry::{CallLine, Identity, warn_throttled},
};

pub struct Call {
    pub proxy: Arc<Proxy>,
    /// The first that may take the request, until its body has chosen.
    pub route: Arc<Route>,
    pub id: CallId,
    pub started: Instant,
    pub hint: Option<Hint>,
    pub dialect: Dialect,
    pub ticket: Option<Ticket>,
    /// Of an HTTP/2 stream, whose write goes on when its client has left.
    pub seat: Option<Seat>,
    /// For what it keeps of its message, if that is much.
    pub room: Option<[Allowance; 2]>,
    record: Option<RecordId>,
    logged: Identity,
    accept_encoding: Option<HeaderValue>,
    /// `traceparent` and `X-Request-Id`.
    trace: [Option<HeaderValue>; 2],
    sender: Option<oneshot::Sender<Response<Body>>>,
}

/// Why a request never got as far as the guard.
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

impl Call {
    /// Boxed, since every future that it passes through keeps room for two copies.
    pub fn new(
        proxy: Arc<Proxy>,
        matched: &Matched,
        request: &HeaderMap,
        started: Instant,
    ) -> (Box<Self>, oneshot::Receiver<Response<Body>>) {
        let ((sender, answer), route) = (oneshot::channel(), matched.first.route.clone());
        let Policy { key, caller, error_format, .. } = &route.policy;
        let logged = |name: &str| {
            let mut secrets = key.headers.iter().chain(&caller.headers);
            let value = (proxy.options.call_log.is_some() || proxy.spans.is_some())
                .then(|| request.get(name))??;
            secrets.all(|secret| secret.0 != name).then(|| value.clone())
        };
        let call = Box::new(Self {
            id: CallId(System.random()),
            started,
            record: None,
            logged: Identity::default(),
            hint: None,
            ticket: None,
            seat: None,
            room: None,
            dialect: Dialect {
                has_key: matched.first.key != Ok(None),
                ..protocol::dialect(*error_format, request, None)
            },
            accept_encoding: request.get(ACCEPT_ENCODING).cloned(),
            trace: ["traceparent", "x-request-id"].map(logged),
            sender: Some(sender),
            proxy,
            route,
        });
        (call, answer)
    }

    pub fn is_for(&mut self, write: &Write) {
        let record = write.logged().0;
        let key = (record.is_some() || write.has_key()).then_some(write.key);
        (self.record, self.logged) =
            (Some(write.id), Identity { record, caller: record.map(|_| write.caller), key });
    }

    pub fn reject(&mut self, rejection: Rejection) {
        match rejection {
            Rejection::Refused(refusal) => self.refuse(&refusal),
            Rejection::Denied(mut response) => {
                response.extensions_mut().insert(LookupReply);
                // A client that does not read it must not keep the room for lookups' replies.
                let response = response
                    .map(|it| body::full(self.proxy.spool.try_keep(&it).unwrap_or_default()));
                self.forward(Outcome::Error(Code::CallerInvalid), response);
            }
            Rejection::Broken => self.send(bare(StatusCode::BAD_REQUEST)),
        }
    }

    pub fn refuse(&mut self, refusal: &Refusal) {
        if refusal.code == Code::OutcomeUnknown && refusal.record.is_some() {
            self.proxy.metrics.held.inc();
        }
        let is_in_head = |name: &&String| {
            *name == "host" || name.starts_with("header") || name.starts_with("cookie.")
        };
        if let Some(differs) = refusal.differs.iter().flatten().find(is_in_head) {
            warn_throttled!(route = self.route.label, differs, "{}", advice_on(differs));
        }
        let response =
            refusal::respond(refusal, &self.route.policy, &self.dialect, &self.proxy.spool);
        self.report(
            Outcome::Error(refusal.code),
            response.status(),
            None,
            refusal.differs.as_deref(),
        );
        self.send(response);
    }

    pub fn forward(&mut self, outcome: Outcome, response: Response<Body>) {
        self.report(outcome, response.status(), None, None);
        self.send(response);
    }

    /// A client that has hung up is no error.
    pub fn send(&mut self, response: Response<Body>) {
        if let Some(sender) = self.sender.take() {
            _ = sender.send(response);
        }
    }

    pub async fn hung_up(&mut self) {
        match &mut self.sender {
            Some(sender) => sender.closed().await,
            None => std::future::pending().await,
        }
    }

    /// Counts, logs and traces the call.
    fn report(
        &self,
        outcome: Outcome,
        status: StatusCode,
        original: Option<CallId>,
        differs: Option<&[String]>,
    ) {
        let Proxy { metrics, options, recent, spans, .. } = &*self.proxy;
        if let (Some(hint), Outcome::Stored | Outcome::Replayed) = (self.hint, outcome) {
            recent.note(hint);
        }
        let (route, call, duration) = (&*self.route.label, self.id, self.started.elapsed());
        metrics.request(&self.route.counters, outcome, status);
        metrics.guarded_latency.observe(duration.as_secs_f64());
        let (identity, [traceparent, request_id]) =
            (self.logged, self.trace.each_ref().map(Option::as_ref));
        if let Some(format) = options.call_log {
            CallLine {
                outcome,
                route,
                status,
                identity,
                call,
                original,
                differs,
                duration,
                traceparent,
                request_id,
            }
            .log(format);
        }
        if let Some(spans) = spans {
            let record = identity.record;
            spans.add(Span { route, traceparent, call, record, outcome, status, duration });
        }
    }
}

/// Takes a name that `differs` has.
fn advice_on(name: &str) -> &'static str {
    match name.split('.').next() {
        Some("host") => {
            "a write was refused since its first try had another host name; set compare.host to \"separate\" or \"ignore\""
        }
        Some("cookie") => {
            "a write was refused since a cookie differs from its first try's; list it in caller.cookies if it names the caller, or else in compare.ignore_cookies"
        }
        _ => {
            "a write was refused since a header differs from its first try's; list it in caller.headers if it names the caller, or in compare.ignore_headers if it changes between tries"
        }
    }
}

impl Client for Box<Call> {
    async fn reply(&mut self, mut reply: Reply) {
        if let Reply::Forwarded(_, response) = &mut reply {
            read_on::wrap(response, &self.proxy.in_flight);
        }
        let (outcome, replay) = match reply {
            _ if self.sender.is_none() => return,
            Reply::Forwarded(outcome, response) => return self.forward(outcome, response),
            Reply::Refused(refusal) => return self.refuse(&refusal),
            Reply::Replay(outcome, replay) => (outcome, replay),
        };
        let original = Some(replay.original);
        match replay::respond(replay, self.accept_encoding.as_ref(), &self.proxy.spool).await {
            Ok(response) => {
                self.report(outcome, response.status(), original, None);
                self.send(response);
            }
            Err(error) => {
                warn_throttled!(%error, "no room to decode a replay in memory or in server.spool_dir");
                let cause = "This write has run, but there is no room to replay its answer now.";
                let record = self.record;
                self.refuse(&Refusal { record, ..Code::Overloaded.because(cause.into()) });
            }
        }
    }
}
