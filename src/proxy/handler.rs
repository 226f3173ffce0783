//! Sends each request down its path: guarded, observed or passed through.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION,
};
use hyper::body::Incoming;
use tokio::{
    runtime::Handle,
    sync::oneshot::{
        error::TryRecvError,
        {self},
    },
    time::Instant,
};

use super::{
    Dialect, MAX_HEAD, Proxy,
    call::Call,
    cors::Cors,
    forwarding::{self, Peer},
    intake::{Intake, Rejection},
    pass, replay,
    tap::{Routing, Tap},
};
use crate::{
    base::{
        body,
        body::{Body, bare},
        headers, method,
        outcome::{Code, Outcome},
        sync::pinned,
    },
    guard::{Client, Reply},
    policy::{Mode, Policy},
    request::{Key, Matched, Route, Write},
};

const LARGE_HEAD: usize = 16 << 10;

enum Flow {
    HeadTooLarge,
    Through(Arc<Route>, Request<Body>),
    Guarded(Guarded),
}

/// A guarded write. It runs in its client's task, and moves to one of its own if it is dropped with
/// work left: hyper drops it, perhaps unpolled, when the client hangs up or has its answer.
struct Guarded {
    work: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// Only `work` sends to it, so it needs no waker.
    answer: oneshot::Receiver<Response<Body>>,
}

impl Future for Guarded {
    type Output = Response<Body>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.work = self
            .work
            .take()
            .and_then(|mut work| work.as_mut().poll(cx).is_pending().then_some(work));
        match self.answer.try_recv() {
            Ok(response) => Poll::Ready(response),
            Err(TryRecvError::Empty) => Poll::Pending,
            Err(TryRecvError::Closed) => Poll::Ready(bare(StatusCode::BAD_GATEWAY)),
        }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(work);
        }
    }
}

/// Not `async`, so that a [`Guarded`] exists before hyper can drop the future.
pub fn handle(
    proxy: Arc<Proxy>,
    peer: &Peer,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Body>, Infallible>> + use<> {
    let started = Instant::now();
    let is_http1 = request.version() < Version::HTTP_2;
    // hyper holds a head to its limit only if it arrives in pieces.
    let head_size = head_size(&request);
    let method = method::parse(request.method().as_str());
    let is_write = method.as_ref().is_some_and(method::is_write);
    let wants_upgrade = forwarding::prepare(&mut request, peer, is_write);

    let routes = proxy.routes.load();
    let cors = Cors::of(&proxy.options.cors_origins, &routes, &request);
    let matched = method.and_then(|it| routes.select(it, request.uri(), request.headers()));
    let is_guarded = matched.as_ref().is_some_and(|it| {
        it.route.policy.when_needs_body() || may_be_guarded(it, request.headers())
    });
    // A tunnel has no answer to store.
    let is_upgrade = wants_upgrade && !is_guarded;
    if wants_upgrade && is_guarded {
        headers::remove_hop_by_hop(request.headers_mut(), &[]);
    }
    let upgrade = is_upgrade.then(|| hyper::upgrade::on(&mut request));
    let (mut request, mut tap) = (request.map(body::boxed), None);
    let observes = |it: &&Matched| it.route.policy.mode == Mode::Observe && !is_upgrade;
    if let Some(Matched { route, .. }) =
        matched.as_ref().and_then(|it| it.candidates().find(observes))
    {
        let tapped = Tap::attach(&proxy, route, request, started);
        (request, tap) = (tapped.0, Some(tapped.1));
    }
    let flow = match matched {
        _ if head_size > MAX_HEAD => Flow::HeadTooLarge,
        Some(matched) if is_guarded => {
            let (mode, needs_body) =
                (matched.route.policy.mode, matched.route.policy.when_needs_body());
            let (call, answer) = Call::new(proxy.clone(), matched, request.headers(), started);
            let work: Pin<Box<dyn Future<Output = ()> + Send>> = match mode {
                _ if needs_body => {
                    let routing = tap.as_ref().map(|tap| tap.routing());
                    pinned(|| choose_route(call, Intake::new(request), routing))
                }
                Mode::Observe => pinned(|| observe(call, Intake::new(request))),
                _ => pinned(|| enforce(call, Intake::new(request))),
            };
            Flow::Guarded(Guarded { work: Some(work), answer })
        }
        matched => {
            Flow::Through(matched.map_or_else(|| routes.default.clone(), |it| it.route), request)
        }
    };
    async move {
        let mut response = match flow {
            Flow::HeadTooLarge => {
                proxy.count_rejected(true, "message head is too large");
                bare(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
            }
            Flow::Guarded(guarded) => replay::finish(&proxy, guarded.await).await,
            Flow::Through(_, request) if request.method() == Method::CONNECT => {
                bare(StatusCode::NOT_IMPLEMENTED)
            }
            Flow::Through(route, request) => {
                let dialect = Dialect::of(&route.policy, request.headers(), None);
                // Or hyper would copy room for it with every request, guarded ones too.
                let forwarded = pinned(|| pass::forward(&proxy, &route, request, upgrade)).await;
                pass::conclude(&proxy, &route, &dialect, forwarded, started)
            }
        };
        if let Some(mut tap) = tap {
            tap.answered(&response);
        }
        if let Some(cors) = cors {
            cors.apply(&mut response);
        }
        if !is_http1 {
            copy_values(response.headers_mut());
        }
        // Sends clients that keep connections open to the replicas that are staying.
        // A connection would also keep the room for a large head for as long as it lives.
        if is_http1 && !is_upgrade && (proxy.in_flight.is_draining() || head_size > LARGE_HEAD) {
            (response.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

/// HTTP/2 keeps recent header values for as long as its connection lives. One that is a slice of a
/// larger buffer, such as a stored answer, would keep all of that too.
fn copy_values(headers: &mut HeaderMap) {
    for value in headers.values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
}

fn head_size(request: &Request<Incoming>) -> usize {
    let lines = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
    request.uri().path_and_query().map_or(0, |target| target.as_str().len()) + lines.sum::<usize>()
}

/// Whether a write has a key, or its route needs to look further.
fn may_be_guarded(matched: &Matched, request: &HeaderMap) -> bool {
    let Policy { mode, key, dedupe_by, .. } = &matched.route.policy;
    let looks_further =
        key.field.is_some() || (matched.covers_keyless && (key.required || dedupe_by.is_some()));
    *mode != Mode::Off && (looks_further || Key::is_in(request, key))
}

/// Reads the body to find which route takes a request.
async fn choose_route(mut call: Box<Call>, mut intake: Intake, routing: Option<Routing>) {
    let chosen = intake.choose_route(&mut call).await;
    if let Some(routing) = routing {
        routing.decide((!matches!(chosen, Ok(false))).then_some(&call.matched.route));
    }
    let is_guarded = may_be_guarded(&call.matched, intake.headers());
    // A body that could not be read may belong to any of the routes that are left.
    let may_be_enforced = chosen.is_err()
        && call.matched.candidates().any(|it| {
            it.route.policy.mode == Mode::Enforce && may_be_guarded(it, intake.headers())
        });
    match (chosen, call.matched.route.policy.mode) {
        (Ok(true), Mode::Enforce) if is_guarded => Box::pin(enforce(call, intake)).await,
        (Ok(true), Mode::Observe) if is_guarded => Box::pin(observe(call, intake)).await,
        (Err(rejection), mode)
            if mode != Mode::Observe
                || may_be_enforced
                || matches!(rejection, Rejection::Broken) =>
        {
            call.reject(rejection);
            intake.discard();
        }
        _ => pass_keyless(call, intake).await,
    }
}

async fn enforce(mut call: Box<Call>, mut intake: Intake) {
    let proxy = call.proxy.clone();
    match examine_or_replay(&mut call, &mut intake).await {
        Ok(Examined::Replayed) => {}
        Ok(Examined::Guarded(write)) if call.ticket.is_none() => {
            let request = intake.into_buffered();
            let reply = Box::pin(proxy.guard.replay_only(&write, request.headers())).await;
            call.reply(reply);
        }
        Ok(Examined::Guarded(write)) => proxy.guard.run(&write, intake.into_buffered(), call).await,
        Ok(Examined::Keyless) => Box::pin(pass_keyless(call, intake)).await,
        Err(rejection) => {
            call.reject(rejection);
            intake.discard();
        }
    }
}

enum Examined {
    Replayed,
    Guarded(Box<Write>),
    Keyless,
}

/// A likely retry has its record read first. That one read serves it whether it has the first
/// request's bytes or only its meaning.
async fn examine_or_replay(
    call: &mut Box<Call>,
    intake: &mut Intake,
) -> Result<Examined, Rejection> {
    let mut peeked = None;
    if let Some(unparsed) = intake.glance(call).await? {
        let guard = &call.proxy.guard;
        peeked = guard.peek(unparsed.id).await?;
        if let Some(reply) =
            guard.replay_peeked(&unparsed, intake.headers(), peeked.as_deref()).await
        {
            call.reply(reply);
            return Ok(Examined::Replayed);
        }
    }
    let Some(write) = intake.examine(call).await? else { return Ok(Examined::Keyless) };
    if let Some(reply) =
        call.proxy.guard.replay_peeked(&write, intake.headers(), peeked.as_deref()).await
    {
        call.reply(reply);
        return Ok(Examined::Replayed);
    }
    Ok(Examined::Guarded(write))
}

/// For a request that its body has shown to need no guarding.
async fn pass_keyless(mut call: Box<Call>, intake: Intake) {
    call.ticket = None;
    let forwarded =
        pass::forward(&call.proxy, &call.matched.route, intake.into_streaming(), None).await;
    call.send(pass::conclude(
        &call.proxy,
        &call.matched.route,
        &call.dialect,
        forwarded,
        call.started,
    ));
}

async fn observe(mut call: Box<Call>, mut intake: Intake) {
    let proxy = call.proxy.clone();
    let examined = intake.examine(&mut call).await;
    if let Ok(None) = examined {
        return pass_keyless(call, intake).await;
    }
    let request = intake.into_streaming();
    let headers = request.headers().clone();
    let route = call.matched.route.clone();
    let forward = pass::forward(&proxy, &route, request, None);
    let (caught, forwarded) = match examined {
        Ok(Some(write)) if call.ticket.is_some() => {
            proxy.guard.observe(&write, &headers, forward).await
        }
        Err(Rejection::Refused(refusal)) if refusal.code == Code::KeyRequired => {
            (Some(Outcome::WouldKeyRequired), forward.await)
        }
        Err(Rejection::Broken) => return call.reject(Rejection::Broken),
        _ => (None, forward.await),
    };
    let reply = match (caught, forwarded) {
        (caught, Ok(response)) => Reply::Forwarded(caught.unwrap_or(Outcome::Passed), response),
        (Some(caught), Err(refusal)) => {
            Reply::Forwarded(caught, refusal.to_response(&route.policy, &call.dialect))
        }
        (None, Err(refusal)) => Reply::Refused(refusal),
    };
    call.reply(reply);
}
