//! Opens connections to one origin, and reuses them briefly.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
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
    net::{TcpStream, UnixStream},
    time::{Instant, timeout},
};
use tokio_rustls::TlsConnector;

use super::{
    HostHeader, Options, Origin, Purpose, Upstream, UpstreamError,
    connection::{Connection, describe, no_wake},
    reuse::Idle,
};
use crate::base::{
    BoxError, body,
    body::{Body, NextFrame},
    headers, method,
    socket::{Recheck, Socket},
    sync::lock,
    tls,
};

const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    origin: Origin,
    tls: Option<TlsConnector>,
    options: Options,
    latency: Option<Histogram>,
    idle: Arc<Idle>,
}

impl Pool {
    pub fn new(
        origin: Origin,
        options: Options,
        latency: Option<Histogram>,
    ) -> Result<Self, String> {
        let tls = (origin.is_tls()).then(|| tls::client(options.ca_file.as_deref(), None));
        let idle = Idle::new(options.idle_timeout);
        Ok(Self(Arc::new(Shared { origin, tls: tls.transpose()?, options, latency, idle })))
    }

    /// Whether the origin accepts a connection within `time_limit`.
    pub async fn is_listening(&self, time_limit: Duration) -> bool {
        let Origin { path, name, port, .. } = &self.0.origin;
        let connect = async {
            match path {
                Some(path) => UnixStream::connect(path).await.is_ok(),
                None => TcpStream::connect((&*name.to_str(), *port)).await.is_ok(),
            }
        };
        timeout(time_limit, connect).await == Ok(true)
    }
}

/// A connection for one request.
pub struct Loan {
    connection: Connection,
    purpose: Purpose,
    is_reused: bool,
}

impl Upstream for Pool {
    type Connection = Loan;

    async fn connect(&self, purpose: Purpose) -> Result<Loan, UpstreamError> {
        let idle = match &purpose.private {
            Some(private) => {
                lock(&private.idle).take().and_then(|mut it| it.is_open(true).then_some(it))
            }
            None => self.0.idle.take(purpose.is_guarded),
        };
        let is_reused = idle.is_some();
        let connection = match idle {
            Some(connection) => connection,
            None => Box::pin(self.0.open()).await?,
        };
        Ok(Loan { connection, purpose, is_reused })
    }

    async fn send(
        &self,
        mut loan: Loan,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, UpstreamError> {
        let Shared { origin, options, .. } = &*self.0;
        let fields = request.headers_mut();
        if options.host == HostHeader::Upstream || !fields.contains_key(HOST) {
            fields.insert(HOST, origin.authority.clone());
        }
        let is_private = loan.purpose.private.is_some();
        if options.idle_timeout.is_zero() && !is_private {
            (fields.entry(CONNECTION)).or_insert(HeaderValue::from_static("close"));
        }
        // A lookup can sign in too, and has no client connection to belong to.
        let is_spent = !is_private && headers::has_connection_sign_in(fields);
        let started = Instant::now();
        let (mut head, body) = self.0.exchange(&mut loan, request).await?.into_parts();
        let answered = Instant::now();
        if let Some(latency) = &self.0.latency {
            latency.observe((answered - started).as_secs_f64());
        }

        head.version = Version::HTTP_11;
        if head.status != StatusCode::SWITCHING_PROTOCOLS {
            headers::remove_hop_by_hop(&mut head.headers, &[]);
        }
        let is_reusable = remove_framing(&mut head) && !is_spent;
        let loan = Some((loan, self.0.clone()));
        let body = AnswerBody { body, answered, ended: false, is_reusable, loan };
        Ok(Response::from_parts(head, Body::new(body)))
    }
}

/// Returns whether it is certain where this answer ends and the next begins.
fn remove_framing(head: &mut http::response::Parts) -> bool {
    let is_chunked = head.headers.remove(TRANSFER_ENCODING).is_some();
    if head.status == StatusCode::NO_CONTENT {
        let length = head.headers.remove(CONTENT_LENGTH);
        return !is_chunked && length.is_none_or(|length| length == "0");
    }
    // hyper has dropped any `Content-Length` that came beside a `Transfer-Encoding`.
    true
}

impl Shared {
    async fn open(&self) -> Result<Connection, UpstreamError> {
        let opened = timeout(self.options.timeout.min(MAX_CONNECT_TIME), self.dial()).await;
        let opened = opened.unwrap_or(Err("connecting timed out".into()));
        opened.map_err(|e| UpstreamError::NotSent(format!("{}: {}", self.origin, describe(&*e))))
    }

    async fn dial(&self) -> Result<Connection, BoxError> {
        let (Origin { path, name, port, .. }, recheck) = (&self.origin, Recheck::default());
        if let Some(path) = path {
            let socket = Socket::to_upstream(UnixStream::connect(path).await?, recheck.clone());
            return Ok(Connection::new(socket, recheck).await?);
        }
        let stream = TcpStream::connect((&*name.to_str(), *port)).await?;
        let socket = Socket::to_upstream(stream, recheck.clone());
        Ok(match &self.tls {
            None => Connection::new(socket, recheck).await?,
            Some(tls) => Connection::new(tls.connect(name.clone(), socket).await?, recheck).await?,
        })
    }

    /// A read that meets a dead connection is sent once more, on a new one.
    async fn exchange(
        &self,
        loan: &mut Loan,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, UpstreamError> {
        let may_repeat = loan.is_reused
            && !loan.purpose.is_guarded
            && method::is_safe(request.method())
            && request.body().is_end_stream();
        let (head, body) = request.into_parts();
        let copy = may_repeat.then(|| Box::new(head.clone()));
        let sent = loan.connection.send(Request::from_parts(head, body)).await;
        if sent.is_err() && loan.is_reused {
            self.idle.distrust();
        }
        let (Err(_), Some(head)) = (&sent, copy) else { return sent };
        loan.connection = Box::pin(self.open()).await?;
        Box::pin(loan.connection.send(Request::from_parts(*head, body::empty()))).await
    }

    fn take_back(&self, answered: Instant, Loan { connection, purpose, .. }: Loan) {
        match purpose.private {
            Some(private) => _ = lock(&private.idle).get_or_insert(connection),
            None => self.idle.put(answered, connection),
        }
    }
}

/// Drives its connection while it is read, and returns it to the pool afterwards.
struct AnswerBody {
    body: Incoming,
    answered: Instant,
    ended: bool,
    is_reusable: bool,
    loan: Option<(Loan, Arc<Shared>)>,
}

impl HttpBody for AnswerBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        let mut frame = Pin::new(&mut self.body).poll_frame(&mut no_wake());
        if let (Poll::Pending, Some((loan, _))) = (&frame, &mut self.loan) {
            loan.connection.drive(cx);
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
        let Some((mut loan, pool)) = self.loan.take().filter(|_| is_read && self.is_reusable)
        else {
            return;
        };
        if loan.connection.was_idle() {
            return pool.take_back(answered, loan);
        }
        match loan.connection.poll_idle(&mut no_wake()) {
            Poll::Ready(true) => pool.take_back(answered, loan),
            Poll::Ready(false) => {}
            // The upstream answered before it had all of the request, which is still going out.
            Poll::Pending => {
                let Ok(runtime) = tokio::runtime::Handle::try_current() else {
                    return;
                };
                runtime.spawn(async move {
                    let idle = poll_fn(|cx| loan.connection.poll_idle(cx));
                    if timeout(pool.options.late_timeout, idle).await == Ok(true) {
                        pool.take_back(answered, loan);
                    }
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn connecting_takes_ten_seconds_at_most() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let origin: Origin = format!("https://{}", silent.local_addr().unwrap()).parse().unwrap();
        for (timeout, seconds) in [(3, 3), (30, 10)] {
            let options = Options::occasional(Duration::from_secs(timeout));
            let (pool, started) =
                (Pool::new(origin.clone(), options, None).unwrap(), Instant::now());
            let result = pool.connect(Purpose::default()).await;
            assert!(matches!(result, Err(UpstreamError::NotSent(_))));
            assert_eq!(started.elapsed().as_secs(), seconds);
        }
    }
}
