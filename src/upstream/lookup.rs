//! Questions that the proxy puts to the upstream's own read API: who a caller is, whether a
//! reference still exists, and whether a write took effect.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Request, Response,
    header::{
        ACCEPT, AUTHORIZATION, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, COOKIE, HOST,
    },
    uri::PathAndQuery,
};

use super::Upstream;
use crate::{
    BoxError,
    body::{self, Body, coding::Coding},
    config::Policy,
    headers::{FORWARDED_HOST, FORWARDED_PROTO},
};

/// The most of an answer that is searched for a field.
pub const MAX_JSON: u64 = 4 << 20;

/// The headers of a request that a lookup on its behalf carries.
pub fn lookup_headers(policy: &Policy, request: &HeaderMap) -> HeaderMap {
    // Without the forwarding headers, many backends would redirect to https.
    let always = [HOST, COOKIE, FORWARDED_PROTO, FORWARDED_HOST];
    let bearer = policy.caller.jwt.as_ref().map(|_| AUTHORIZATION);
    let listed = policy.caller.headers.iter().chain(&policy.compare.headers);
    let mut headers = HeaderMap::new();
    for name in (always.iter().chain(&bearer)).chain(listed.map(|header| &header.0)) {
        // `extend` replaces, so a name that is listed twice is not sent twice.
        let values = request.get_all(name).iter().cloned();
        headers.extend(values.map(|v| (name.clone(), v)).collect::<HeaderMap>());
    }
    headers
}

pub async fn lookup(
    upstream: &impl Upstream,
    target: PathAndQuery,
    headers: HeaderMap,
    patience: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let mut request = Request::new(body::empty());
    *request.uri_mut() = target.into();
    *request.headers_mut() = headers;
    // A cached "not found" would be taken for proof that a write did not run.
    for (name, value) in [(ACCEPT, "application/json"), (CACHE_CONTROL, "no-cache")] {
        (request.headers_mut().entry(name)).or_insert(HeaderValue::from_static(value));
    }
    fetch(upstream, request, patience).await
}

/// Sends a request and reads its whole answer, decoded.
pub async fn fetch(
    upstream: &impl Upstream,
    request: Request<Body>,
    patience: Duration,
) -> Result<Response<Bytes>, BoxError> {
    let exchange = async {
        let response = upstream.send(upstream.connect().await?, request).await?;
        let (mut head, body) = response.into_parts();
        let body = body::read_whole(body, MAX_JSON).await;
        let body = body.and_then(|body| Coding::of(&head.headers).decode(&body, MAX_JSON));
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_LENGTH);
        let body = body.ok_or("the answer is cut off, damaged or larger than 4 MiB")?;
        Ok(Response::from_parts(head, body))
    };
    let answer = tokio::time::timeout(patience, exchange).await;
    answer.map_err(|_| "no answer came in time")?
}
