//! A connection, as both sides of the proxy want it.

use std::{
    cell::RefCell,
    io::{self, ErrorKind, IoSlice, Read},
    os::fd::AsFd,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
};

/// Copying this much into one buffer costs less than the kernel's `writev`. hyper can do that too,
/// but then copies bodies of any size, and keeps the room for as long as the connection.
const JOIN_UP_TO: usize = 8 << 10;

/// A full socket is otherwise not writable until about a megabyte has drained, so a slow reader
/// would look like one that has stopped.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 128 << 10;

thread_local! {
    static JOINED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Once set, the next read asks the kernel even if the runtime knows of nothing to read.
pub type Recheck = Arc<AtomicBool>;

pub struct Socket<S = TcpStream> {
    stream: S,
    /// Among the connections that a listener allows. It follows the socket into a tunnel.
    _place: Option<OwnedSemaphorePermit>,
    /// Only a connection to the upstream has one.
    recheck: Option<Recheck>,
    /// The kernel reports a reset only once. Without it, a body that was cut off could look whole.
    was_reset: bool,
}

impl<S: AsFd> Socket<S> {
    pub fn from_client(stream: S, place: Option<OwnedSemaphorePermit>) -> Self {
        _ = SockRef::from(&stream).set_tcp_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT);
        Self { stream, _place: place, recheck: None, was_reset: false }
    }

    /// A server that refuses an upload early closes without reading it, which resets the
    /// connection. Its answer is still there to be read, but hyper would give up at the failed
    /// write and a plain 401 would become an unknown outcome. So such writes are dropped, and the
    /// read that follows finds either the answer or the end of the connection.
    pub fn to_upstream(stream: S, recheck: Recheck) -> Self {
        Self { recheck: Some(recheck), ..Self::from_client(stream, None) }
    }
}

impl<S: AsyncRead + AsFd + Unpin> AsyncRead for Socket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let is_rechecked = self.recheck.as_ref().is_some_and(|it| it.swap(false, Relaxed));
        match Pin::new(&mut self.stream).poll_read(cx, buffer) {
            Poll::Ready(read) => read?,
            Poll::Pending if !is_rechecked => return Poll::Pending,
            Poll::Pending => {
                match (&*SockRef::from(&self.stream))
                    .read(buffer.initialize_unfilled_to(room.min(64)))
                {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                    read => buffer.advance(read?),
                }
            }
        }
        Poll::Ready(match self.was_reset && buffer.remaining() == room {
            true => Err(ErrorKind::ConnectionReset.into()),
            false => Ok(()),
        })
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        let stream = Pin::new(&mut self.stream);
        let written = match slices {
            [only] => stream.poll_write(cx, only),
            _ if length <= JOIN_UP_TO => JOINED.with_borrow_mut(|joined| {
                joined.clear();
                slices.iter().for_each(|slice| joined.extend_from_slice(slice));
                stream.poll_write(cx, joined)
            }),
            _ => stream.poll_write_vectored(cx, slices),
        };
        Poll::Ready(ready!(written).or_else(|error| match error.kind() {
            kind @ (ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
                if self.recheck.is_some() =>
            {
                self.was_reset |= kind == ErrorKind::ConnectionReset;
                Ok(length)
            }
            _ => Err(error),
        }))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, Interest},
        net::TcpListener,
    };

    use super::*;

    #[tokio::test]
    async fn a_recheck_finds_a_close_that_the_runtime_has_not_seen() {
        let ((ours, theirs), recheck) =
            (tokio::net::UnixStream::pair().unwrap(), Recheck::default());
        let mut socket = Socket::to_upstream(ours, recheck.clone());
        let mut read = || {
            let cx = &mut Context::from_waker(std::task::Waker::noop());
            Pin::new(&mut socket).poll_read(cx, &mut ReadBuf::new(&mut [0])).is_ready()
        };
        drop(theirs);
        assert!(!read());
        recheck.store(true, Relaxed);
        assert!(read());
    }

    #[tokio::test]
    async fn a_little_reading_makes_a_full_socket_writable() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let socket = Socket::from_client(listener.accept().await.unwrap().0, None);
        socket.stream.writable().await.unwrap();
        let sent: usize = std::iter::from_fn(|| socket.stream.try_write(&[0; 8192]).ok()).sum();
        client.read_exact(&mut vec![0; sent.min(256 << 10)]).await.unwrap();
        let patience = std::time::Duration::from_secs(30);
        tokio::time::timeout(patience, socket.stream.writable()).await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn a_reset_that_a_write_met_comes_after_the_answer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut socket, mut server) =
            (Socket::to_upstream(stream, Recheck::default()), listener.accept().await.unwrap().0);
        socket.write_all(b"never read").await.unwrap();
        server.peek(&mut [0]).await.unwrap();
        server.write_all(b"half an answer").await.unwrap();
        drop(server);
        socket.stream.ready(Interest::ERROR).await.unwrap();

        socket.write_all(b"more").await.unwrap();
        let mut answer = Vec::new();
        let end = socket.read_to_end(&mut answer).await.map_err(|error| error.kind());
        assert_eq!((&answer[..], end), (&b"half an answer"[..], Err(ErrorKind::ConnectionReset)));
    }
}
