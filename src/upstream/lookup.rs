//! Questions that the proxy puts to the upstream's own read API: who a caller is, whether a
//! reference still exists, and whether a write took effect.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Request, Response,
    header::{ACCEPT, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH},
    uri::PathAndQuery,
};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::{Purpose, Upstream};
use crate::base::{
    BoxError, body,
    body::{Body, MAX_JSON, coding::Coding},
    memory::{FREE, Reservation, Share},
    offload::offload,
};

/// Room for two of the largest, each with a copy.
static LARGE_REPLIES: LazyLock<Share> = LazyLock::new(|| Share::new(4 * MAX_JSON));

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
    fetch(upstream, request, time_limit).await
}

/// Sends a request and reads its whole answer, decoded.
pub async fn fetch(
    upstream: &impl Upstream,
    request: Request<Body>,
    time_limit: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let exchange = async {
        let response = upstream.send(upstream.connect(Purpose::default()).await?, request).await?;
        let (mut head, body) = response.into_parts();
        let body = read(body, Coding::of(&head.headers)).await?;
        let body = body.ok_or("the answer is cut off, damaged or larger than 4 MiB")?;
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_LENGTH);
        Ok(Response::from_parts(head, body))
    };
    let answer = tokio::time::timeout(time_limit, exchange).await;
    answer.map_err(|_| "no answer came in time")?
}

/// What is small comes at once. The rest waits for room, and keeps that for as long as it lasts.
async fn read(mut body: Body, coding: Coding) -> Result<Option<Bytes>, BoxError> {
    let (mut start, size) = (Vec::new(), body.size_hint().exact());
    while start.len() as u64 <= FREE {
        let Some(frame) = body.frame().await else {
            body = body::empty();
            break;
        };
        start.extend(frame?.into_data().unwrap_or_default());
    }
    let start = Bytes::from(start);
    if let Some(small) = (start.len() as u64 <= FREE).then(|| coding.decode(&start, FREE)).flatten()
    {
        return Ok(Some(small));
    }
    let most = size.filter(|_| coding == Coding::Identity).unwrap_or(MAX_JSON).min(MAX_JSON);
    let room = LARGE_REPLIES.for_reading(most).await?;
    let whole =
        match (body::read_whole(body::chain(body::full(start), body), MAX_JSON).await, coding) {
            (whole @ None, _) | (whole, Coding::Identity) => whole,
            (Some(it), _) => offload(it.len() as u64, move || coding.decode(&it, MAX_JSON)).await?,
        };
    Ok(whole.map(|it| Reservation::attach(Some(room), it)))
}
