//! Questions that the proxy puts to the upstream's own read API: who a caller is, whether a
//! reference still exists, and whether a write took effect.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Request, Response,
    header::{ACCEPT, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH},
    uri::PathAndQuery,
};

use super::{Purpose, Upstream};
use crate::base::{
    BoxError, body,
    body::{Body, MAX_JSON, coding::Coding},
    offload::offload,
};

pub async fn lookup(
    upstream: &impl Upstream,
    target: PathAndQuery,
    headers: HeaderMap,
    time_limit: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let mut request = Request::new(Bytes::new());
    *request.uri_mut() = target.into();
    *request.headers_mut() = headers;
    ask(upstream, &request, time_limit).await
}

pub async fn ask(
    upstream: &impl Upstream,
    request: &Request<Bytes>,
    time_limit: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let mut request = request.clone().map(body::full);
    // A cached "not found" would be taken for proof that a write did not run.
    for (name, value) in [(ACCEPT, "application/json"), (CACHE_CONTROL, "no-cache")] {
        (request.headers_mut().entry(name)).or_insert(HeaderValue::from_static(value));
    }
    fetch(upstream, request, time_limit, MAX_JSON).await
}

/// Sends a request and reads its whole answer, decoded.
pub async fn fetch(
    upstream: &impl Upstream,
    request: Request<Body>,
    time_limit: Duration,
    max_size: u64,
) -> Result<Response<Bytes>, BoxError> {
    let exchange = async {
        let response = upstream.send(upstream.connect(Purpose::default()).await?, request).await?;
        let (mut head, body) = response.into_parts();
        let body = body::read_whole(body, max_size).await;
        let body = match (body, Coding::of(&head.headers)) {
            (body @ None, _) | (body, Coding::Identity) => body,
            (Some(body), coding) => {
                offload(body.len() as u64, move || coding.decode(&body, max_size)).await?
            }
        };
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_LENGTH);
        let body = body.ok_or_else(|| {
            format!("the answer is cut off, damaged or larger than {} MiB", max_size >> 20)
        })?;
        Ok(Response::from_parts(head, body))
    };
    let answer = tokio::time::timeout(time_limit, exchange).await;
    answer.map_err(|_| "no answer came in time")?
}
