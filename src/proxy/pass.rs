//! Passes an unguarded request through, streaming both ways.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::{body::Body as _, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout_at};

use super::{context::Proxy, refusal};
use crate::{
    base::{
        BoxError,
        body::Body,
        method,
        outcome::{Code, Outcome, Refusal},
        sync::lock,
    },
    policy::Mode,
    request::{Dialect, Reason, Route, Unguarded},
    telemetry::warn_throttled,
    upstream::{Purpose, Upstream, UpstreamError},
};

/// A longer body restarts `upstream.timeout` with each piece, so that an upload may take any time.
const SHORT_BODY: u64 = 16 << 10;

pub async fn forward(
    proxy: &Proxy,
    route: &Route,
    mut request: Request<Body>,
    upgrade: Option<OnUpgrade>,
    _: Unguarded,
) -> Result<Response<Body>, Refusal> {
    let (upstream, timeout) =
        (&proxy.upstream, route.policy.timeout.unwrap_or(proxy.options.upstream_timeout));
    let mut since = Instant::now();
    let is_long = (request.body().size_hint().upper()).is_none_or(|size| size > SHORT_BODY);
    let progress = is_long.then(|| Arc::new(Mutex::new(since)));
    if let Some(progress) = progress.clone() {
        let note = move |_: &_| *lock(&progress) = Instant::now();
        request = request.map(|body| body.inspect_frame(note).boxed_unsync());
    }

    // With no record, nothing keeps a retry of a write from running again.
    let again = method::is_safe(request.method()).then_some(Duration::from_secs(1));
    let failed = |error| failed(error, again);
    let connection = upstream.connect(Purpose::unguarded(&request)).await.map_err(failed)?;
    let mut sending = pin!(upstream.send(connection, request));
    let mut response = loop {
        if route.policy.mode == Mode::Observe {
            break sending.await.map_err(failed)?;
        } else if let Ok(response) = timeout_at(since + timeout, &mut sending).await {
            break response.map_err(failed)?;
        }
        let latest = progress.as_ref().map(|progress| *lock(progress));
        since = (latest.filter(|&latest| latest > since))
            .ok_or_else(|| Refusal::from(Code::UpstreamTimeout).retry_after(again))?;
    };
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = upgrade.ok_or(Code::OutcomeUnknown)?;
        (proxy.connections).spawn(tunnel(client, hyper::upgrade::on(&mut response)));
    }
    Ok(response)
}

/// Counts an unguarded request, and gives its answer.
pub fn conclude(
    proxy: &Proxy,
    route: &Route,
    dialect: &Dialect,
    forwarded: Result<(Unguarded, Response<Body>), Refusal>,
    started: Instant,
) -> Response<Body> {
    let (outcome, response) = match forwarded {
        Ok((why, response))
            if why.reason() == Reason::NoKey && route.policy.mode == Mode::Enforce =>
        {
            (Outcome::Keyless, response)
        }
        Ok((_, response)) => (Outcome::Passed, response),
        Err(it) => {
            (Outcome::Error(it.code), refusal::respond(&it, &route.policy, dialect, &proxy.spool))
        }
    };
    proxy.metrics.request(&route.counters, outcome, response.status());
    (proxy.metrics.unguarded_latency).observe(started.elapsed().as_secs_f64());
    response
}

fn failed(error: UpstreamError, again: Option<Duration>) -> Refusal {
    warn_throttled!(%error, "a request failed at the upstream");
    match error {
        UpstreamError::NotSent(_) => Code::UpstreamUnreachable.into(),
        UpstreamError::MaybeSent(_) => Refusal::from(Code::OutcomeUnknown).retry_after(again),
    }
}

async fn tunnel(client: OnUpgrade, upstream: OnUpgrade) -> Result<(), BoxError> {
    let (client, upstream) = tokio::try_join!(client, upstream)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream)).await?;
    Ok(())
}
