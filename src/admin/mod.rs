//! The admin port: probes, metrics, checkpoints, records and draining.

mod records;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{CONTENT_TYPE, ORIGIN, WWW_AUTHENTICATE},
};
use hyper::body::Incoming;
use serde_json::json;
use tokio::time::timeout;
use tracing::info;

pub use self::records::{Listing, Resolution, State, Summary};
use crate::{
    body::{self, Body},
    digest::Digest,
    guard::{AttemptToken, Objection},
    headers,
    server::App,
    store::StoreError,
    upstream::MAX_JSON,
};

const MAX_CHECKPOINT: u64 = 256 << 10;
/// Under the second that Kubernetes gives a probe.
const READY_TIMEOUT: Duration = Duration::from_millis(800);

/// A status, and what to tell the operator.
struct Problem(StatusCode, String);

type Handled = Result<Response<Body>, Problem>;

pub async fn handle(app: Arc<App>, request: Request<Incoming>) -> Response<Body> {
    dispatch(&app, request).await.unwrap_or_else(|Problem(status, detail)| {
        let problem = json!({ "status": status.as_u16(), "title": status.canonical_reason(), "detail": detail });
        let mut response = respond(status, "application/problem+json", problem.to_string());
        if status == StatusCode::UNAUTHORIZED {
            (response.headers_mut()).insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    })
}

async fn dispatch(app: &App, request: Request<Incoming>) -> Handled {
    let (head, body) = request.into_parts();
    let path: Vec<&str> = head.uri.path().split('/').filter(|s| !s.is_empty()).collect();
    if let ["records" | "drain", ..] = path[..] {
        authorize(app, &head.headers)?;
    }
    match (head.method, &path[..]) {
        (Method::GET | Method::HEAD, ["live"]) => Ok(text("live\n")),
        (Method::GET | Method::HEAD, ["ready"]) => ready(app).await,
        (Method::GET, ["metrics"]) => {
            let metrics = app.metrics.render().map_err(unavailable)?;
            Ok(respond(StatusCode::OK, prometheus::TEXT_FORMAT, metrics))
        }
        (Method::GET, ["checkpoint"]) => {
            let content = app.guard.checkpoint(attempt(&head.headers)?).await?;
            Ok(respond(StatusCode::OK, "application/octet-stream", content))
        }
        (Method::PUT, ["checkpoint"]) => {
            let content = receive(app, body, MAX_CHECKPOINT).await?;
            app.guard.save_checkpoint(attempt(&head.headers)?, &content).await?;
            Ok(no_content())
        }
        (Method::GET, ["records"]) => records::list(app, head.uri.query().unwrap_or("")).await,
        (Method::GET, ["records", id]) => records::show(app, id).await,
        (Method::DELETE, ["records", id]) => records::release(app, id).await,
        (Method::PUT, ["records", id, "response"]) => {
            records::resolve(app, id, &receive(app, body, MAX_JSON).await?).await
        }
        (Method::POST, ["drain"]) => drain(app).await,
        (_, ["live" | "ready" | "metrics" | "checkpoint" | "records" | "drain"])
        | (_, ["records", _] | ["records", _, "response"]) => {
            Err(Problem(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method".into()))
        }
        _ => Err(Problem(StatusCode::NOT_FOUND, "there is no such path".into())),
    }
}

fn authorize(app: &App, request: &HeaderMap) -> Result<(), Problem> {
    let admin = &app.settings.admin;
    // Comparing digests takes no longer for a guess that is nearly right.
    let digest = |token: &str| Digest::of(token.as_bytes());
    let objection = match &admin.token {
        Some(token) if headers::bearer(request).map(digest) == Some(digest(token.expose())) => {
            return Ok(());
        }
        Some(_) => "send admin.token as `Authorization: Bearer TOKEN`",
        None if !admin.listen.0.ip().is_loopback() => {
            "set admin.token; the admin port is not on loopback"
        }
        // Any web page can make a browser on this machine post to loopback.
        None if request.contains_key(ORIGIN) => "set admin.token to call this from a web page",
        None => return Ok(()),
    };
    Err(Problem(StatusCode::UNAUTHORIZED, objection.into()))
}

/// Leaves the store out: when it fails it does so for every replica, and reads should go on.
async fn ready(app: &App) -> Handled {
    if app.is_draining() {
        Err(unavailable("draining"))
    } else if !app.guard.upstream.is_listening(READY_TIMEOUT).await {
        Err(unavailable("the upstream accepts no connections"))
    } else {
        Ok(text("ready\n"))
    }
}

async fn drain(app: &App) -> Handled {
    info!(action = "drain", "an operator asked for a drain");
    match timeout(app.settings.server.drain_timeout.0, app.drain()).await {
        Ok(()) => Ok(text("drained\n")),
        Err(_) => Err(unavailable("writes are still in flight after server.drain_timeout")),
    }
}

fn attempt(request: &HeaderMap) -> Result<AttemptToken, Problem> {
    let missing = || bad_request("send the write's X-Idempotency-Attempt header");
    let token = request.get(headers::ATTEMPT).ok_or_else(missing)?;
    Ok(token.to_str().unwrap_or_default().parse()?)
}

async fn receive(app: &App, body: Incoming, limit: u64) -> Result<Bytes, Problem> {
    let reading = body::read_whole(body::boxed(body), limit);
    match timeout(app.settings.server.body_timeout.0, reading).await {
        Ok(Some(content)) => Ok(content),
        Ok(None) => {
            let detail = format!("the body is cut off or larger than {} KiB", limit >> 10);
            Err(Problem(StatusCode::PAYLOAD_TOO_LARGE, detail))
        }
        Err(_) => Err(Problem(StatusCode::REQUEST_TIMEOUT, "the body did not arrive".into())),
    }
}

impl From<Objection> for Problem {
    fn from(objection: Objection) -> Self {
        let status = match objection {
            Objection::NotFound => StatusCode::NOT_FOUND,
            Objection::Conflict(_) => StatusCode::CONFLICT,
            Objection::Store(StoreError::BadCursor) => StatusCode::BAD_REQUEST,
            Objection::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, objection.to_string())
    }
}

fn bad_request(detail: impl ToString) -> Problem {
    Problem(StatusCode::BAD_REQUEST, detail.to_string())
}

fn unavailable(detail: impl ToString) -> Problem {
    Problem(StatusCode::SERVICE_UNAVAILABLE, detail.to_string())
}

fn respond(
    status: StatusCode,
    media_type: &'static str,
    content: impl Into<Bytes>,
) -> Response<Body> {
    let mut response = Response::new(body::full(content));
    *response.status_mut() = status;
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

fn text(content: &'static str) -> Response<Body> {
    respond(StatusCode::OK, "text/plain", content)
}

fn no_content() -> Response<Body> {
    body::bare(StatusCode::NO_CONTENT)
}
