//! Sends each request down its path: guarded, observed or passed through.

use std::sync::Arc;

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION};
use hyper::body::Incoming;
use tokio::{sync::oneshot, time::Instant};

use super::{
    App,
    call::Call,
    cors::Cors,
    forwarding::{self, Peer},
    intake::{Intake, Rejection},
    pass,
};
use crate::{
    body::{self, Body, bare},
    config::{Mode, Policy},
    fingerprint::Key,
    guard::{Client, Reply},
    outcome::{Code, Outcome},
    route::{Route, write_method},
};

enum Path {
    Through(Arc<Route>, Request<Body>),
    /// A task of its own will send the answer.
    Guarded(oneshot::Receiver<Response<Body>>),
}

/// Not `async`, because hyper drops the future of a client that has hung up, perhaps unpolled.
/// A guarded write must be in its own task by then.
pub fn handle(
    app: Arc<App>,
    peer: &Peer,
    mut request: Request<Incoming>,
) -> impl Future<Output = Response<Body>> + use<> {
    let started = Instant::now();
    let is_http1 = request.version() < Version::HTTP_2;
    let method = write_method(request.method().as_str());
    let is_upgrade = forwarding::prepare(&mut request, peer, method.is_some());
    let upgrade = is_upgrade.then(|| hyper::upgrade::on(&mut request));
    let request = request.map(body::boxed);

    let routes = app.routes.load();
    let cors = Cors::of(&app.settings.server.cors_origins, &routes, &request);
    let route = match &method {
        Some(method) => routes.find(method, request.uri().path()),
        None => &routes.default,
    };
    let path = match method.is_some() && may_be_guarded(&route.policy, &request) {
        false => Path::Through(route.clone(), request),
        true => {
            let (call, answer) = Call::new(app.clone(), route.clone(), request.headers(), started);
            match route.policy.mode {
                Mode::Observe => tokio::spawn(observe(call, request)),
                _ => tokio::spawn(enforce(call, request)),
            };
            Path::Guarded(answer)
        }
    };
    async move {
        let mut response = match path {
            Path::Guarded(answer) => answer.await.unwrap_or_else(|_| bare(StatusCode::BAD_GATEWAY)),
            Path::Through(_, request) if request.method() == Method::CONNECT => {
                bare(StatusCode::NOT_IMPLEMENTED)
            }
            Path::Through(route, request) => {
                let forwarded = pass::forward(&app, request, upgrade).await;
                pass::conclude(&app, &route, forwarded, started)
            }
        };
        if let Some(cors) = cors {
            cors.apply(response.headers_mut());
        }
        // Sends clients that keep connections open to the replicas that are staying.
        if is_http1 && app.is_draining() && !is_upgrade {
            (response.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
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
    let (app, mut intake) = (call.app.clone(), Intake::new(request));
    match intake.examine(&mut call).await {
        Ok(Some(write)) => app.guard.run(&write, intake.into_buffered(), call).await,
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
    let forwarded = pass::forward(&call.app, intake.into_streaming(), None).await;
    call.send(pass::conclude(&call.app, &call.route, forwarded, call.started));
}

async fn observe(mut call: Call, request: Request<Body>) {
    let (app, mut intake) = (call.app.clone(), Intake::new(request));
    let examined = intake.examine(&mut call).await;
    if let Ok(None) = examined {
        return pass_keyless(call, intake).await;
    }
    let forward = pass::forward(&app, intake.into_streaming(), None);
    let (caught, forwarded) = match examined {
        Ok(Some(write)) => app.guard.observe(&write, forward).await,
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
