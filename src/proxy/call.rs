//! The client's end of a guarded write: turns the guard's reply into a response, a log line and
//! a count.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Response, StatusCode, header::ACCEPT_ENCODING};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Dialect, Proxy, cors::LookupReply, intake::Rejection, read_on, recent::Hint, replay,
    spans::Span,
};
use crate::{
    base::{
        body,
        body::{Body, bare},
        digest::{CallId, CallerId, Digest, RecordId},
        outcome::{Code, Outcome},
    },
    guard::{Client, Reply, Ticket},
    ledger::{Environment, System},
    policy::Policy,
    request::Matched,
    telemetry::CallLine,
};

pub struct Call {
    pub proxy: Arc<Proxy>,
    pub matched: Matched,
    pub id: CallId,
    pub started: Instant,
    pub identity: Option<(RecordId, CallerId, Digest)>,
    pub hint: Option<Hint>,
    pub dialect: Dialect,
    pub ticket: Option<Ticket>,
    accept_encoding: Vec<HeaderValue>,
    /// `traceparent` and `X-Request-Id`.
    trace: [Option<HeaderValue>; 2],
    sender: Option<oneshot::Sender<Response<Body>>>,
}

impl Call {
    /// Boxed, since every future that it passes through keeps room for two copies.
    pub fn new(
        proxy: Arc<Proxy>,
        matched: Matched,
        request: &HeaderMap,
        started: Instant,
    ) -> (Box<Self>, oneshot::Receiver<Response<Body>>) {
        let (sender, answer) = oneshot::channel();
        let Policy { key, caller, .. } = &matched.route.policy;
        let logged = |name: &str| {
            let mut secrets = key.headers.iter().chain(&caller.headers);
            let value = (proxy.options.call_log.is_some() || proxy.spans.is_some())
                .then(|| request.get(name))??;
            secrets.all(|secret| secret.0 != name).then(|| value.clone())
        };
        let call = Box::new(Self {
            id: CallId(System.random()),
            started,
            identity: None,
            hint: None,
            ticket: None,
            dialect: Dialect::of(&matched.route.policy, request, None),
            accept_encoding: request.get_all(ACCEPT_ENCODING).iter().cloned().collect(),
            trace: ["traceparent", "x-request-id"].map(logged),
            sender: Some(sender),
            proxy,
            matched,
        });
        (call, answer)
    }

    pub fn reject(mut self: Box<Self>, rejection: Rejection) {
        match rejection {
            Rejection::Refused(refusal) => self.reply(Reply::Refused(refusal)),
            Rejection::Denied(mut response) => {
                response.extensions_mut().insert(LookupReply);
                let outcome = Outcome::Error(Code::CallerInvalid);
                self.reply(Reply::Forwarded(outcome, response.map(body::full)));
            }
            Rejection::Broken => self.send(bare(StatusCode::BAD_REQUEST)),
        }
    }

    /// A client that has hung up is no error.
    pub fn send(&mut self, response: Response<Body>) {
        if let Some(sender) = self.sender.take() {
            _ = sender.send(response);
        }
    }
}

impl Client for Box<Call> {
    fn reply(&mut self, mut reply: Reply) {
        if let Reply::Forwarded(_, response) = &mut reply {
            read_on::wrap(response, &self.proxy.in_flight);
        }
        if self.sender.is_none() {
            return;
        }
        let mut differs = None;
        let (outcome, original, response) = match reply {
            Reply::Forwarded(outcome, response) => (outcome, None, response),
            Reply::Replay(outcome, replay) => (
                outcome,
                Some(replay.original),
                replay::respond(replay, &self.accept_encoding, &self.matched.route),
            ),
            Reply::Refused(it) => {
                differs.clone_from(&it.differs);
                if it.code == Code::OutcomeUnknown && it.record.is_some() {
                    self.proxy.metrics.held.inc();
                }
                (
                    Outcome::Error(it.code),
                    None,
                    it.to_response(&self.matched.route.policy, &self.dialect),
                )
            }
        };
        let Proxy { metrics, options, recent, .. } = &*self.proxy;
        if let (Some(hint), Outcome::Stored | Outcome::Replayed) = (self.hint, outcome) {
            recent.note(hint);
        }
        let duration = self.started.elapsed();
        metrics.request(&self.matched.route.counters, outcome, response.status());
        metrics.guarded_latency.observe(duration.as_secs_f64());
        if let Some(format) = options.call_log {
            let line = CallLine {
                outcome,
                route: &self.matched.route.label,
                status: response.status(),
                identity: self.identity,
                call: self.id,
                original,
                differs: differs.as_deref(),
                duration,
                traceparent: self.trace[0].as_ref(),
                request_id: self.trace[1].as_ref(),
            };
            line.log(format);
        }
        if let Some(spans) = &self.proxy.spans {
            let (route, record) =
                (&self.matched.route.label, self.identity.map(|(record, ..)| record));
            spans.add(Span {
                route,
                traceparent: self.trace[0].as_ref(),
                call: self.id,
                record,
                outcome,
                status: response.status(),
                duration,
            });
        }
        self.send(response);
    }
}
