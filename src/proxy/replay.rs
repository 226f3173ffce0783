//! Turns a stored answer into a response, decoded if its client needs that.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Response, header::CONTENT_LENGTH};
use tokio::task::spawn_blocking;

use self::body::spool::Buffered;
use super::{Dialect, Proxy};
use crate::{
    base::{
        body::{self, Body, Source, bare, coding::Coding, spool::ReceiveError},
        headers,
        memory::FREE,
        outcome::{Code, Refusal},
    },
    guard::Replay,
    request::Route,
    telemetry::warn_throttled,
};

/// A stored answer that decodes to more than this is replayed as it is.
const MAX_DECODED: u64 = 32 << 20;
const TRUE: HeaderValue = HeaderValue::from_static("true");

/// Marks a response whose body is too large to be prepared on the spot.
#[derive(Clone)]
struct Unfinished {
    body: Bytes,
    /// What it is to be decoded from.
    coding: Coding,
    route: Arc<Route>,
}

pub fn respond(
    Replay { answer, recovered, .. }: Replay,
    accept_encoding: &[HeaderValue],
    route: &Arc<Route>,
) -> Response<Body> {
    let mut response = bare(answer.status);
    *response.headers_mut() = answer.headers;
    let fields = response.headers_mut();
    fields.insert(headers::REPLAYED, TRUE);
    if recovered {
        fields.insert(headers::RECOVERED, TRUE);
    }
    let Some(body) = answer.body else {
        fields.insert(headers::BODY_OMITTED, TRUE);
        return response;
    };
    let coding = Some(Coding::of(fields)).filter(|it| !it.is_accepted_by(accept_encoding));
    let coding = coding.unwrap_or(Coding::Identity);
    match coding.decode(&body, FREE) {
        Some(decoded) => set_body(&mut response, body::full(decoded), coding),
        None => {
            _ = response.extensions_mut().insert(Unfinished { body, coding, route: route.clone() })
        }
    }
    response
}

/// Moves a large body to the spool, so that a slow client holds up no other replay.
pub async fn finish(proxy: &Proxy, mut response: Response<Body>) -> Response<Body> {
    let Some(Unfinished { body, coding, route }) = response.extensions_mut().remove() else {
        return response;
    };
    if coding != Coding::Identity {
        match Box::pin(spool(proxy, body.clone(), coding)).await {
            Ok(decoded) => {
                response.headers_mut().insert(CONTENT_LENGTH, decoded.size().into());
                set_body(&mut response, decoded.into_body(), coding);
                return response;
            }
            Err(ReceiveError::NoRoom(error)) => {
                warn_throttled!(%error, "no room to decode a replay in memory or in server.spool_dir");
                return Refusal::from(Code::Overloaded)
                    .to_response(&route.policy, &Dialect::default());
            }
            Err(_) => {}
        }
    }
    *response.body_mut() = match proxy.spool.try_copy(&body) {
        Some(copy) => body::full(copy),
        None => match Box::pin(spool(proxy, body.clone(), Coding::Identity)).await {
            Ok(spooled) => spooled.into_body(),
            Err(_) => body::full(body),
        },
    };
    response
}

async fn spool(proxy: &Proxy, body: Bytes, coding: Coding) -> Result<Buffered, ReceiveError> {
    let mut reservation = None;
    if coding != Coding::Identity {
        let reserved = proxy.spool.memory.for_work(coding.window(), 1).await;
        reservation =
            Some(reserved.map_err(|error| ReceiveError::NoRoom(io::Error::other(error)))?);
    }
    let (spool, limit) =
        (proxy.spool.clone(), if coding == Coding::Identity { u64::MAX } else { MAX_DECODED });
    let filled = spawn_blocking(move || {
        let _reservation = reservation;
        spool.fill(coding.decoder(&body[..]).map_err(|_| ReceiveError::Broken)?, limit)
    });
    filled.await.map_err(|error| ReceiveError::NoRoom(error.into()))?
}

fn set_body(response: &mut Response<Body>, body: Body, decoded_from: Coding) {
    *response.body_mut() = body;
    if decoded_from != Coding::Identity {
        headers::forget_encoding(response.headers_mut());
    }
}
