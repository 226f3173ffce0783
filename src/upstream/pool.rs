//! Opens connections to one origin, and reuses them briefly.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING},
};
use hyper::body::{Body as HttpBody, Incoming, SizeHint};
use prometheus::Histogram;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsConnector;

use super::{
    HostHeader, Options, Origin, Upstream, UpstreamError,
    connection::{Connection, describe, no_wake},
};
use crate::base::{
    BoxError,
    body::{Body, NextFrame},
    headers,
    socket::Socket,
    sync::lock,
    tls,
};

const MAX_IDLE: usize = 2048;
const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    origin: Origin,
    tls: Option<TlsConnector>,
    options: Options,
    latency: Option<Histogram>,
    /// Each with the time of its last status: however long the body took to read, the upstream may
    /// have been done by then. The one that came back last is at the end.
    idle: Mutex<VecDeque<(Instant, Connection)>>,
}

impl Pool {
    pub fn new(
        origin: Origin,
        options: Options,
        latency: Option<Histogram>,
    ) -> Result<Self, String> {
        let tls = (origin.is_tls()).then(|| tls::client(options.ca_file.as_deref()));
        let period = options.idle_timeout;
        let shared = Arc::new(Shared {
            origin,
            tls: tls.transpose()?,
            options,
            latency,
            idle: Mutex::default(),
        });
        if !period.is_zero() {
            tokio::spawn(close_idle(Arc::downgrade(&shared), period));
        }
        Ok(Self(shared))
    }

    /// Whether the origin accepts a connection within `time_limit`.
    pub async fn is_listening(&self, time_limit: Duration) -> bool {
        matches!(timeout(time_limit, self.0.open_socket()).await, Ok(Ok(_)))
    }
}

impl Upstream for Pool {
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, UpstreamError> {
        while let Some(mut connection) = self.0.take_idle() {
            // Polling lets it notice that the upstream has closed it meanwhile.
            if connection.poll_idle(&mut no_wake()) == Poll::Ready(true) {
                return Ok(connection);
            }
        }
        let opening =
            Box::pin(timeout(self.0.options.timeout.min(MAX_CONNECT_TIME), self.0.open()));
        let opened = opening.await.unwrap_or(Err("connecting timed out".into()));
        opened.map_err(|e| UpstreamError::NotSent(format!("{}: {}", self.0.origin, describe(&*e))))
    }

    async fn send(
        &self,
        mut connection: Connection,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, UpstreamError> {
        let Shared { origin, options, .. } = &*self.0;
        let fields = request.headers_mut();
        if options.host == HostHeader::Upstream || !fields.contains_key(HOST) {
            fields.insert(HOST, origin.authority.clone());
        }
        if options.idle_timeout.is_zero() {
            (fields.entry(CONNECTION)).or_insert(HeaderValue::from_static("close"));
        }
        let started = Instant::now();
        let (mut head, body) = connection.send(request).await?.into_parts();
        let answered = Instant::now();
        if let Some(latency) = &self.0.latency {
            latency.observe((answered - started).as_secs_f64());
        }

        head.version = Version::HTTP_11;
        if head.status != StatusCode::SWITCHING_PROTOCOLS {
            headers::remove_hop_by_hop(&mut head.headers, &[]);
        }
        if head.headers.remove(TRANSFER_ENCODING).is_some() {
            head.headers.remove(CONTENT_LENGTH);
        }
        let connection = Some((connection, self.0.clone()));
        let body = AnswerBody { body, answered, ended: false, connection };
        Ok(Response::from_parts(head, Body::new(body)))
    }
}

impl Shared {
    async fn open_socket(&self) -> io::Result<TcpStream> {
        TcpStream::connect((&*self.origin.name.to_str(), self.origin.port)).await
    }

    async fn open(&self) -> Result<Connection, BoxError> {
        let socket = Socket::to_upstream(self.open_socket().await?);
        Ok(match &self.tls {
            None => Connection::new(socket).await?,
            Some(tls) => {
                Connection::new(tls.connect(self.origin.name.clone(), socket).await?).await?
            }
        })
    }

    /// The most recently used, which the upstream is the least likely to be closing.
    fn take_idle(&self) -> Option<Connection> {
        let fresh = |(since, _): &mut (Instant, _)| since.elapsed() < self.options.idle_timeout;
        lock(&self.idle).pop_back_if(fresh).map(|(_, idle)| idle)
    }

    fn put_idle(&self, since: Instant, connection: Connection) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE && since.elapsed() < self.options.idle_timeout {
            idle.push_back((since, connection));
        }
    }
}

/// Some backends tie up a worker for as long as a connection stays open.
async fn close_idle(pool: Weak<Shared>, idle_timeout: Duration) {
    while let Some(pool) = pool.upgrade() {
        let is_stale = |(since, _): &mut (Instant, _)| since.elapsed() >= idle_timeout;
        while lock(&pool.idle).pop_front_if(is_stale).is_some() {}
        drop(pool);
        sleep((idle_timeout / 2).max(Duration::from_millis(10))).await;
    }
}

/// Drives its connection while it is read, and returns it to the pool afterwards.
struct AnswerBody {
    body: Incoming,
    answered: Instant,
    ended: bool,
    connection: Option<(Connection, Arc<Shared>)>,
}

impl HttpBody for AnswerBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        let mut frame = Pin::new(&mut self.body).poll_frame(&mut no_wake());
        if let (Poll::Pending, Some((connection, _))) = (&frame, &mut self.connection) {
            connection.drive(cx);
            frame = Pin::new(&mut self.body).poll_frame(&mut no_wake());
        }
        let frame = ready!(frame).transpose()?;
        self.ended = frame.as_ref().is_none_or(|frame| frame.is_trailers());
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for AnswerBody {
    fn drop(&mut self) {
        let (answered, is_read) = (self.answered, self.ended || self.body.is_end_stream());
        let Some((mut connection, pool)) = self.connection.take().filter(|_| is_read) else {
            return;
        };
        if connection.was_idle() {
            return pool.put_idle(answered, connection);
        }
        match connection.poll_idle(&mut no_wake()) {
            Poll::Ready(true) => pool.put_idle(answered, connection),
            Poll::Ready(false) => {}
            // The upstream answered before it had all of the request, which is still going out.
            Poll::Pending => {
                let Ok(runtime) = tokio::runtime::Handle::try_current() else {
                    return;
                };
                runtime.spawn(async move {
                    let idle = poll_fn(|cx| connection.poll_idle(cx));
                    if timeout(pool.options.late_timeout, idle).await == Ok(true) {
                        pool.put_idle(answered, connection);
                    }
                });
            }
        }
    }
}
