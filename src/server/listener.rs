//! Accepts connections and speaks HTTP/1.1 or HTTP/2 on them.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
    time::Duration,
};

use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::TryFutureExt;
use http::{Request, Response, Version};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    sync::Semaphore,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::stall::{self, Streams};
use crate::{
    base::{body::Body, pace::Paced, socket::Socket},
    proxy::{MAX_HEAD, Peer},
    telemetry::warn_throttled,
};

const BACKLOG: u32 = 4096;
/// Limits a request's headers, and how much of a body is buffered in each direction.
const MAX_BUFFER: u32 = MAX_HEAD as u32;
const MAX_STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 128 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;
/// Out of file descriptors, connections wait in the backlog while others finish.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// A connection this new has its first request on the way, and closing it would lose that.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

/// As hyper wants it. Every failure is an answer of its own.
pub type Handled = Result<Response<Body>, Infallible>;

/// Answers the requests of one listener.
pub trait Handler: Send + Sync + 'static {
    fn handle(
        &self,
        peer: &Peer,
        request: Request<Incoming>,
    ) -> impl Future<Output = Handled> + Send + 'static + use<Self>;

    /// Whether clients that keep a connection open should take it to another replica.
    fn is_draining(&self) -> bool {
        false
    }

    /// hyper has answered by itself, with 400, 414 or 431, a request that it could not read.
    fn rejected(&self, _: &hyper::Error) {}
}

pub struct Listener<H> {
    handler: H,
    http: Builder<Streams>,
    streams: Streams,
    limits: Limits,
    pub tls: ArcSwapOption<TlsAcceptor>,
    /// Closes the socket, and each connection after its current requests.
    pub stop: CancellationToken,
    /// A child of `stop`, for the connections that were opened since the last `shed`.
    generation: ArcSwap<CancellationToken>,
    connections: TaskTracker,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub header_timeout: Duration,
    /// How long a client may read nothing while bytes wait for it.
    pub write_timeout: Duration,
    /// Further clients wait in the backlog.
    pub max_connections: usize,
}

/// `[::]` takes both families whatever the system's default, and IPv4 alone where IPv6 is off.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) if !address.ip().is_unspecified() => TcpSocket::new_v6()?,
        SocketAddr::V6(_) => {
            let Ok(socket) = TcpSocket::new_v6() else {
                return bind(SocketAddr::from(([0, 0, 0, 0], address.port())));
            };
            socket2::SockRef::from(&socket).set_only_v6(false)?;
            socket
        }
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl<H: Handler> Listener<H> {
    pub fn start(
        socket: TcpListener,
        handler: H,
        tls: Option<TlsAcceptor>,
        limits: Limits,
        connections: TaskTracker,
    ) -> Arc<Self> {
        let streams = Streams::new(limits.write_timeout);
        let mut http = Builder::new(streams.clone());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.header_timeout)
            .max_buf_size(MAX_BUFFER as usize)
            .preserve_header_case(true)
            .title_case_headers(true);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(limits.header_timeout)
            .max_header_list_size(MAX_BUFFER)
            .max_send_buf_size(MAX_BUFFER as usize)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let stop = CancellationToken::new();
        let listener = Arc::new(Self {
            handler,
            http,
            streams,
            limits,
            tls: ArcSwapOption::from_pointee(tls),
            generation: ArcSwap::from_pointee(stop.child_token()),
            stop,
            connections,
        });
        listener.connections.spawn(listener.clone().accept(socket));
        listener
    }

    /// Closes the connections that are open now, each after its current requests.
    pub fn shed(&self) {
        self.generation.swap(Arc::new(self.stop.child_token())).cancel();
    }

    /// Stops accepting, and returns when every connection has ended.
    pub async fn close(&self) {
        self.stop.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    async fn accept(self: Arc<Self>, socket: TcpListener) {
        let places = Arc::new(Semaphore::new(self.limits.max_connections));
        let next = async || {
            if places.available_permits() == 0 {
                warn_throttled!(
                    "new clients must wait for a connection to end; raise the limit of open files"
                );
            }
            (places.clone().acquire_owned().await.ok(), socket.accept().await)
        };
        while let Some((place, accepted)) = self.stop.run_until_cancelled(next()).await {
            match accepted {
                Ok((stream, address)) => self.spawn(Socket::from_client(stream, place), address),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn_throttled!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    fn spawn(self: &Arc<Self>, stream: Socket, address: SocketAddr) {
        let this = self.clone();
        match self.tls.load_full() {
            None => self.connections.spawn(this.serve(stream, Peer::new(address, false))),
            Some(tls) => self.connections.spawn(async move {
                let handshake = timeout(this.limits.header_timeout, tls.accept(stream));
                if let Some(Ok(Ok(stream))) = this.stop.run_until_cancelled(handshake).await {
                    this.serve(stream, Peer::new(address, true)).await;
                }
            }),
        };
    }

    /// A connection's errors are its client's doing, and only an unreadable request is reported.
    async fn serve(
        self: Arc<Self>,
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
    ) {
        // Known once the client has sent a request.
        let (opened, version) = (Instant::now(), OnceLock::new());
        let stop = self.generation.load().child_token();
        let service = service_fn(|request: Request<_>| {
            let is_http2 = *version.get_or_init(|| request.version()) == Version::HTTP_2;
            // HTTP/1 is told by a header on the answer, and HTTP/2 by the GOAWAY of a shutdown.
            if is_http2 && self.handler.is_draining() {
                stop.cancel();
            }
            watch_if(is_http2, self.handler.handle(&peer, request))
        });
        let mut connection = pin!((self.http).serve_connection_with_upgrades(
            TokioIo::new(Paced::new(io, Some(self.limits.write_timeout))),
            service
        ));
        // hyper's own timeout starts only once it knows the protocol.
        let mut time_limit = pin!(sleep(self.limits.header_timeout));
        let is_silent = poll_fn(|cx| match version.get() {
            Some(_) => Poll::Pending,
            None => time_limit.as_mut().poll(cx),
        });
        let serving = poll_fn(|cx| {
            if version.get().is_none_or(|&it| it == Version::HTTP_2) && self.streams.are_behind() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            connection.as_mut().poll(cx)
        });
        tokio::select! {
            biased;
            served = serving => {
                let error = served.err().and_then(|error| error.downcast::<hyper::Error>().ok());
                if let Some(error) = error.filter(|error| error.is_parse()) {
                    self.handler.rejected(&error);
                }
            }
            () = is_silent => {}
            () = stop.cancelled() => {
                if version.get().is_none()
                    && timeout_at(opened + FIRST_REQUEST_GRACE, &mut connection).await.is_ok()
                {
                    return;
                }
                connection.as_mut().graceful_shutdown();
                _ = connection.await;
            }
        }
    }
}

/// An HTTP/1 client that stops reading fills its socket, which [`Paced`] notices.
fn watch_if<E>(
    is_http2: bool,
    answer: impl Future<Output = Result<Response<Body>, E>> + Send,
) -> impl Future<Output = Result<Response<Body>, E>> + Send {
    answer.map_ok(move |answer| if is_http2 { answer.map(stall::watch) } else { answer })
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    struct Accepting;

    impl Handler for Accepting {
        fn handle(&self, _: &Peer, _: Request<Incoming>) -> impl Future<Output = Handled> + use<> {
            async { Ok(crate::base::body::bare(StatusCode::CREATED)) }
        }
    }

    /// What a client hears that connects, is shed `age` later, and sends its first request just then.
    async fn answer_when_shed_at(age: Duration) -> String {
        let address = SocketAddr::from(([127, 0, 0, 1], 0));
        let (socket, time_limit) = (bind(address).unwrap(), Duration::from_secs(3600));
        let listener = Listener::start(
            socket,
            Accepting,
            None,
            Limits { header_timeout: time_limit, write_timeout: time_limit, max_connections: 1 },
            TaskTracker::new(),
        );
        let (mut client, server) = duplex(4096);
        tokio::spawn(listener.clone().serve(server, Peer::new(address, false)));
        sleep(age).await;
        listener.shed();
        sleep(Duration::from_millis(1)).await;

        _ = client.write_all(b"POST / HTTP/1.1\r\nHost: a\r\n\r\n").await;
        let mut answer = String::new();
        let closed = timeout(time_limit / 2, client.read_to_string(&mut answer)).await;
        closed.expect("a shed connection to be closed").unwrap();
        answer
    }

    #[tokio::test(start_paused = true)]
    async fn shedding_spares_the_first_request_of_a_new_connection_only() {
        let answer = answer_when_shed_at(Duration::from_millis(1)).await;
        assert!(answer.starts_with("HTTP/1.1 201"), "{answer:?}");
        assert_eq!(answer_when_shed_at(FIRST_REQUEST_GRACE).await, "");
    }
}
