//! Sends each request down its path: guarded, observed or passed through.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION};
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
    Proxy,
    call::Call,
    cors::Cors,
    forwarding::{
        Peer, {self},
    },
    intake::{Intake, Rejection},
    pass,
};
use crate::{
    base::{
        body,
        body::{Body, bare},
        outcome::{Code, Outcome},
        sync::pinned,
    },
    guard::{Client, Reply},
    policy::{Mode, Policy, write_method},
    request::{Key, Route},
};

enum Flow {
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
    let method = write_method(request.method().as_str());
    let is_upgrade = forwarding::prepare(&mut request, peer, method.is_some());
    let upgrade = is_upgrade.then(|| hyper::upgrade::on(&mut request));
    let request = request.map(body::boxed);

    let routes = proxy.routes.load();
    let cors = Cors::of(&proxy.options.cors_origins, &routes, &request);
    let route = match &method {
        Some(method) => routes.find(method, request.uri().path()),
        None => &routes.default,
    };
    let flow = match method.is_some() && may_be_guarded(&route.policy, &request) {
        false => Flow::Through(route.clone(), request),
        true => {
            let (call, answer) =
                Call::new(proxy.clone(), route.clone(), request.headers(), started);
            let work: Pin<Box<dyn Future<Output = ()> + Send>> = match route.policy.mode {
                Mode::Observe => pinned(|| observe(call, request)),
                _ => pinned(|| enforce(call, request)),
            };
            Flow::Guarded(Guarded { work: Some(work), answer })
        }
    };
    async move {
        let mut response = match flow {
            Flow::Guarded(guarded) => guarded.await,
            Flow::Through(_, request) if request.method() == Method::CONNECT => {
                bare(StatusCode::NOT_IMPLEMENTED)
            }
            Flow::Through(route, request) => {
                let forwarded = pass::forward(&proxy, request, upgrade).await;
                pass::conclude(&proxy, &route, forwarded, started)
            }
        };
        if let Some(cors) = cors {
            cors.apply(&mut response);
        }
        // Sends clients that keep connections open to the replicas that are staying.
        if is_http1 && proxy.in_flight.is_draining() && !is_upgrade {
            (response.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

/// Whether a write has a key, or its route needs to look further.
fn may_be_guarded(policy: &Policy, request: &Request<Body>) -> bool {
    policy.mode != Mode::Off
        && (policy.key.required
            || policy.key.field.is_some()
            || policy.dedupe_by.is_some()
            || Key::is_in(request.headers(), &policy.key))
}

async fn enforce(mut call: Call, request: Request<Body>) {
    let (proxy, mut intake) = (call.proxy.clone(), Intake::new(request));
    match intake.examine(&mut call).await {
        Ok(Some(write)) => proxy.guard.run(&write, intake.into_buffered(), call).await,
        Ok(None) => Box::pin(pass_keyless(call, intake)).await,
        Err(rejection) => {
            call.reject(rejection);
            intake.discard();
        }
    }
}

/// For a write that turned out to have no key in its body.
async fn pass_keyless(mut call: Call, intake: Intake) {
    call.ticket = None;
    let forwarded = pass::forward(&call.proxy, intake.into_streaming(), None).await;
    call.send(pass::conclude(&call.proxy, &call.route, forwarded, call.started));
}

async fn observe(mut call: Call, request: Request<Body>) {
    let (proxy, mut intake) = (call.proxy.clone(), Intake::new(request));
    let examined = intake.examine(&mut call).await;
    if let Ok(None) = examined {
        return pass_keyless(call, intake).await;
    }
    let request = intake.into_streaming();
    let headers = request.headers().clone();
    let forward = pass::forward(&proxy, request, None);
    let (caught, forwarded) = match examined {
        Ok(Some(write)) => proxy.guard.observe(&write, &headers, forward).await,
        Err(Rejection::Refused(refusal)) if refusal.code == Code::KeyRequired => {
            (Some(Outcome::WouldKeyRequired), forward.await)
        }
        Err(Rejection::Broken) => return call.reject(Rejection::Broken),
        _ => (None, forward.await),
    };
    let reply = match (caught, forwarded) {
        (caught, Ok(response)) => Reply::Forwarded(caught.unwrap_or(Outcome::Passed), response),
        (Some(caught), Err(refusal)) => {
            Reply::Forwarded(caught, refusal.to_response(&call.route.policy))
        }
        (None, Err(refusal)) => Reply::Refused(refusal),
    };
    call.reply(reply);
}
