//! Keeps a connection's memory small, and ends one whose peer has stopped reading.
//!
//! hyper doubles a connection's buffer each time that a read fills it, and keeps it that large. So
//! only a few connections may fill theirs.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take},
    time::{Sleep, sleep},
};

use super::memory::{Allowance, Budget};

/// One byte less than hyper's first buffer.
const NARROW_READ: u64 = (8 << 10) - 1;
/// How many connections may read more at a time.
static WIDE: LazyLock<Arc<Budget>> = LazyLock::new(|| Budget::new(64));

pub struct Paced<T> {
    io: Take<T>,
    wide: Option<Allowance>,
    write_timeout: Option<Duration>,
    /// Runs while a write waits for the peer.
    stall: Option<Pin<Box<Sleep>>>,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Paced<T> {
    pub fn new(io: T, write_timeout: Option<Duration>) -> Self {
        Self { io: io.take(0), wide: None, write_timeout, stall: None }
    }

    fn write<R>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        match (write(Pin::new(self.io.get_mut()), cx), self.write_timeout) {
            (Poll::Pending, Some(limit)) => {
                ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx));
                Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
            }
            (written, _) => {
                self.stall = None;
                written
            }
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Paced<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { io, wide, .. } = self.get_mut();
        io.set_limit(if wide.is_some() { u64::MAX } else { NARROW_READ });
        let read = Pin::new(&mut *io).poll_read(cx, buffer);
        if io.limit() == 0 {
            let mut allowance = WIDE.allowance();
            *wide = allowance.grow_to(1).then_some(allowance);
        }
        read
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Paced<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |io, cx| io.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |io, cx| io.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.get_ref().is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, |io, cx| io.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, |io, cx| io.poll_shutdown(cx))
    }
}
