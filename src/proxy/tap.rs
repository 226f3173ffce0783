//! Copies an observed write for the report as it streams by, and holds up nothing.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header::CONTENT_ENCODING, request::Parts};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tokio::{runtime::Handle, sync::Semaphore, time::Instant};

use super::context::Proxy;
use crate::{
    base::{
        BoxError,
        body::{Body, NextFrame},
        digest::Hasher,
        headers,
        memory::Allowance,
        offload::{QUICK, offload},
        outcome::Code,
        sync::lock,
    },
    policy::Mode,
    request::{Matched, Route},
    survey::{Content, Observed, Survey},
};

/// A larger body is compared by its bytes.
const MAX_COPY: u64 = 256 << 10;
/// A larger body is not parsed on a thread that serves requests, since several protocols are tried on it.
const SMALL_BODY: u64 = QUICK / 8;

/// For the writes that wait to be parsed. Further ones are compared by their bytes.
static PLACES: Semaphore = Semaphore::const_new(128);
/// They have one parser between them, so that no guarded write waits behind them.
static TURN: Semaphore = Semaphore::const_new(1);

/// Reports its write when it is dropped, which is early if the client leaves.
pub struct Tap {
    survey: Arc<Survey>,
    request: Option<(Matched, Parts)>,
    copy: Arc<Mutex<Copy>>,
    /// `None` if it was not announced.
    size: Option<u64>,
    started: Instant,
    status: Option<StatusCode>,
}

/// Tells a tap which route has taken its write, once the body has decided that.
pub struct Routing(Arc<Mutex<Copy>>);

struct Copy {
    route: Arc<Route>,
    bytes: Vec<u8>,
    room: Allowance,
    /// Takes the place of `bytes` once there is no room.
    hasher: Option<Hasher>,
    size: u64,
    has_ended: bool,
}

struct Copying {
    body: Body,
    copy: Arc<Mutex<Copy>>,
}

impl Tap {
    /// Leaves alone a request that no route may observe.
    pub fn attach(
        proxy: &Proxy,
        matched: &Matched,
        request: Request<Body>,
        started: Instant,
    ) -> (Request<Body>, Option<Box<Self>>) {
        let mut routes = matched.candidates().map(|it| &it.route);
        let Some(route) = routes.find(|it| it.policy.mode == Mode::Observe) else {
            return (request, None);
        };
        let (head, body) = request.into_parts();
        let copy = Arc::new(Mutex::new(Copy {
            route: route.clone(),
            bytes: Vec::new(),
            room: proxy.spool.memory.bodies.allowance(),
            hasher: None,
            size: 0,
            has_ended: false,
        }));
        let mut kept = head.clone();
        kept.extensions.clear();
        let tap = Self {
            survey: proxy.survey.clone(),
            request: Some((matched.clone(), kept)),
            copy: copy.clone(),
            size: body.size_hint().exact(),
            started,
            status: None,
        };
        (Request::from_parts(head, Body::new(Copying { body, copy })), Some(Box::new(tap)))
    }

    pub fn routing(&self) -> Routing {
        Routing(self.copy.clone())
    }

    pub fn answered(&mut self, response: &Response<Body>) {
        let error = response.headers().get(headers::ERROR);
        // Its 502 would count as a write in doubt, but like a 503 it says that nothing ran.
        let is_unsent = error.is_some_and(|it| it == Code::UpstreamUnreachable.as_str());
        self.status =
            Some(if is_unsent { StatusCode::SERVICE_UNAVAILABLE } else { response.status() });
    }
}

impl Routing {
    pub fn decide(self, route: &Arc<Route>) {
        lock(&self.0).route = route.clone();
    }
}

impl Copy {
    fn push(&mut self, data: &[u8]) {
        self.size += data.len() as u64;
        if self.hasher.is_none() && self.size <= MAX_COPY && self.room.grow_to(self.size) {
            return self.bytes.extend_from_slice(data);
        }
        self.keep_only_digest().stream(data);
    }

    fn keep_only_digest(&mut self) -> &mut Hasher {
        let hasher = self.hasher.get_or_insert_with(|| Hasher::new("large"));
        hasher.stream(&std::mem::take(&mut self.bytes))
    }
}

impl HttpBody for Copying {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        let (data, mut copy) = (frame.as_ref().and_then(Frame::data_ref), lock(&self.copy));
        data.into_iter().for_each(|data| copy.push(data));
        copy.has_ended = data.is_none() || self.body.is_end_stream();
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let route =
            Some(lock(&self.copy).route.clone()).filter(|it| it.policy.mode == Mode::Observe);
        let write = route.zip(self.request.take());
        let (Some((route, (matched, head))), Ok(runtime)) = (write, Handle::try_current()) else {
            return;
        };
        let (survey, copy, announced) = (self.survey.clone(), self.copy.clone(), self.size);
        let (started, ended, status) = (self.started, Instant::now(), self.status);
        let is_slow = lock(&copy).bytes.len() as u64 > SMALL_BODY
            || head.headers.contains_key(CONTENT_ENCODING);
        let place = is_slow.then(|| PLACES.try_acquire().ok()).flatten();
        if is_slow && place.is_none() {
            lock(&copy).keep_only_digest();
        }
        let note = move || {
            let Copy { bytes, hasher, size, has_ended, .. } = &mut *lock(&copy);
            let content = match hasher {
                _ if !announced.map_or(*has_ended, |announced| announced == *size) => {
                    Content::Partial
                }
                Some(hasher) => Content::Digest(hasher.finish()),
                None => Content::Whole(std::mem::take(bytes).into()),
            };
            survey.note(&Observed {
                matched: matched.only(&route),
                route,
                head,
                content,
                size: announced.unwrap_or(*size),
                started,
                ended,
                status,
            });
        };
        match place {
            Some(place) => drop(runtime.spawn(async {
                let _turn = TURN.acquire().await;
                offload(MAX_COPY, move || (note(), place)).await
            })),
            // At once, or a quick retry could be noted before the try that it follows.
            None => note(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::memory::Budget,
        config::{Config, test_routes},
        request::AddressSpace,
    };

    #[tokio::test]
    async fn behind_128_bodies_that_wait_for_a_parser_the_bytes_are_compared() {
        let survey = Survey::new(Config::probes().unwrap(), &AddressSpace::default(), false);
        let (survey, routes) = (Arc::new(survey), test_routes("defaults.mode = 'observe'"));
        // None is parsed until this task yields. Each is spelled in its own way, but for the last.
        for spaces in (0..130).chain([129]) {
            let request = Request::post("/orders").header("content-type", "application/json");
            let (head, ()) = request.body(()).unwrap().into_parts();
            let bytes = Vec::from(format!("{{}}{}", " ".repeat(4000 + spaces)));
            let (route, size) = (routes.default.clone(), bytes.len() as u64);
            let room = Budget::new(0).allowance();
            drop(Tap {
                survey: survey.clone(),
                request: routes.select(head.method.clone(), (&head).into()).zip(Some(head)),
                copy: Arc::new(
                    Copy { route, bytes, room, hasher: None, size, has_ended: true }.into(),
                ),
                size: None,
                started: Instant::now(),
                status: Some(StatusCode::CREATED),
            });
        }
        let counts = || survey.report().endpoints.pop().map(|it| (it.writes, it.repeats));
        assert_eq!(counts(), Some((3, 1)));
        drop(PLACES.acquire_many(128).await);
        assert_eq!(counts(), Some((131, 1 + 127)));
    }
}
