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
    offload::offload_if_large,
};

/// The sizes up to which a reply is read in turn, each with the room that such replies share. One of
/// unknown size so takes little, unless it turns out to need more.
static SIZES: LazyLock<[(u64, Option<Share>); 3]> = LazyLock::new(|| {
    [(FREE, None), (256 << 10, Some(Share::new(8 << 20))), (MAX_JSON, Some(Share::new(16 << 20)))]
});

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

/// A reply keeps its room for as long as it lasts.
async fn read(mut body: Body, coding: Coding) -> Result<Option<Bytes>, BoxError> {
    let (mut sent, length, mut room) = (Vec::new(), body.size_hint().exact(), None);
    for (limit, share) in SIZES.iter().filter(|(limit, _)| length <= Some(*limit)) {
        let (limit, known) = (*limit, length.filter(|_| coding == Coding::Identity));
        if let Some(share) = share {
            room = Some(share.for_reading(known.unwrap_or(limit)).await?);
        }
        while sent.len() as u64 <= limit {
            let Some(frame) = body.frame().await else {
                body = body::empty();
                break;
            };
            sent.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        let whole = match coding {
            _ if sent.len() as u64 > limit => None,
            Coding::Identity => Some(std::mem::take(&mut sent).into()),
            _ => {
                let sent = Bytes::copy_from_slice(&sent);
                offload_if_large(limit as usize, move || coding.decode(&sent, limit)).await?
            }
        };
        if let Some(whole) = whole {
            return Ok(Some(Reservation::attach(room, whole)));
        }
    }
    Ok(None)
}
