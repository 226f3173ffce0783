//! Message bodies: streaming them, holding them, and undoing their compression.

pub mod coding;
pub mod spool;

use std::{
    io::BufRead,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Full, combinators::UnsyncBoxBody};
use hyper::body::{Body as HttpBody, Frame};

use super::BoxError;

/// The most of an answer that is searched for a field.
pub const MAX_JSON: u64 = 4 << 20;

pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type NextFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub fn boxed(body: impl HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    boxed(Full::new(bytes.into()))
}

pub fn empty() -> Body {
    boxed(Empty::new())
}

/// An answer that is only a status.
pub fn bare(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(empty());
    *response.status_mut() = status;
    response
}

/// `first`, and after it `second`.
pub fn chain(first: Body, second: Body) -> Body {
    let first = Some(first);
    Body::new(Chain { first, second })
}

/// Ends `body` with trailers, if there are any.
fn with_trailers(body: Body, trailers: Option<HeaderMap>) -> Body {
    let Some(trailers) = trailers else {
        return body;
    };
    // A chain has no length, and trailers can only follow a body that is sent without one.
    let trailers = empty().with_trailers(std::future::ready(Some(Ok(trailers))));
    chain(body, boxed(trailers))
}

/// A body that can be read more than once.
pub trait Source {
    fn size(&self) -> u64;
    fn in_memory(&self) -> Option<&[u8]>;
    fn open(&self) -> Box<dyn BufRead + '_>;
}

impl Source for &[u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn in_memory(&self) -> Option<&[u8]> {
        Some(self)
    }

    fn open(&self) -> Box<dyn BufRead + '_> {
        Box::new(*self)
    }
}

/// Reads a body into memory, and can pass all of it on wherever the reading stopped.
pub struct Collector {
    data: Chunks,
    trailers: Option<HeaderMap>,
    rest: Rest,
}

enum Rest {
    Unread(Body),
    Nothing,
    CutOff,
}

impl Collector {
    pub fn new(body: Body) -> Self {
        Self { data: Chunks::default(), trailers: None, rest: Rest::Unread(body) }
    }

    /// Reads until the body ends, breaks off or proves longer than `limit`. Cancel safe.
    pub async fn read(&mut self, limit: u64) {
        while let Rest::Unread(body) = &mut self.rest
            && body.size_hint().lower() <= limit
            && self.data.len() as u64 <= limit
        {
            match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => self.data.push(data),
                Some(Ok(Err(frame))) => self.trailers = frame.into_trailers().ok(),
                Some(Err(_)) => self.rest = Rest::CutOff,
                None => self.rest = Rest::Nothing,
            }
        }
    }

    /// Gives up on whatever has not arrived.
    pub fn cut_off(&mut self) {
        if let Rest::Unread(_) = self.rest {
            self.rest = Rest::CutOff;
        }
    }

    /// How much had arrived, if the body broke off.
    pub fn cut_off_at(&self) -> Option<usize> {
        matches!(self.rest, Rest::CutOff).then(|| self.data.len())
    }

    /// The content, if all of it was read, and the body as its recipient should get it.
    pub fn finish(mut self) -> (Option<Bytes>, Body) {
        let data = self.data.take();
        let whole = matches!(self.rest, Rest::Nothing).then(|| data.clone());
        let body = match self.rest {
            Rest::Unread(rest) => chain(full(data), rest),
            Rest::Nothing => with_trailers(full(data), self.trailers),
            Rest::CutOff => chain(full(data), Body::new(CutOff { flushed: false })),
        };
        (whole, body)
    }
}

/// The whole of a body, unless it breaks off or is longer than `limit`.
pub async fn read_whole(body: Body, limit: u64) -> Option<Bytes> {
    let mut collector = Collector::new(body);
    collector.read(limit).await;
    collector.finish().0
}

/// Bytes that arrive in pieces. Most bodies are one piece, which is never copied.
#[derive(Default)]
struct Chunks {
    only: Bytes,
    many: BytesMut,
}

impl Chunks {
    fn len(&self) -> usize {
        self.only.len() + self.many.len()
    }

    fn push(&mut self, piece: Bytes) {
        if self.len() == 0 {
            self.only = piece;
        } else {
            self.many.extend_from_slice(&std::mem::take(&mut self.only));
            self.many.extend_from_slice(&piece);
        }
    }

    fn take(&mut self) -> Bytes {
        let Self { only, many } = std::mem::take(self);
        if many.is_empty() { only } else { many.freeze() }
    }
}

struct Chain {
    first: Option<Body>,
    second: Body,
}

impl HttpBody for Chain {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        if let Some(first) = &mut self.first {
            match ready!(Pin::new(first).poll_frame(cx)) {
                None => self.first = None,
                frame => return Poll::Ready(frame),
            }
        }
        Pin::new(&mut self.second).poll_frame(cx)
    }
}

/// Fails, so that the recipient cannot take what came before for a whole body.
struct CutOff {
    flushed: bool,
}

impl HttpBody for CutOff {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        // hyper discards what it has buffered when a body fails. Yielding lets the status out.
        if !std::mem::replace(&mut self.flushed, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Some(Err("the body was cut off".into())))
    }
}
