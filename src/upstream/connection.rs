//! One HTTP/1.1 connection, driven by whichever task is using it.
//!
//! With no task of its own, a request is written in the same poll that checks its lease, and is
//! certainly abandoned when its future is dropped.

use std::{
    error::Error,
    future::poll_fn,
    pin::{Pin, pin},
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker},
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::http1::{Builder, SendRequest},
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::coop::unconstrained,
};

use super::UpstreamError;
use crate::base::{body::Body, pace::Paced, socket::Recheck};

/// Limits an answer's headers, and how much of a body is buffered in each direction.
const MAX_BUFFER: usize = 128 << 10;
const MAX_HEADER_LINES: usize = 1000;

type Driver = Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>;

pub struct Connection {
    sender: SendRequest<Body>,
    /// `None` once the connection has closed or been upgraded.
    driver: Option<Driver>,
    recheck: Recheck,
}

impl Connection {
    pub async fn new(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        recheck: Recheck,
    ) -> hyper::Result<Self> {
        let (sender, driver) = Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_headers(MAX_HEADER_LINES)
            .max_header_size(MAX_BUFFER)
            .max_buf_size(MAX_BUFFER)
            .handshake(TokioIo::new(Paced::new(io, None)))
            .await?;
        let driver: Option<Driver> = Some(Box::pin(driver.with_upgrades()));
        Ok(Self { sender, driver, recheck })
    }

    /// Does whatever reading and writing is due. Errors surface in the request or its body.
    pub fn drive(&mut self, cx: &mut Context<'_>) {
        if (self.driver.as_mut()).is_some_and(|driver| driver.as_mut().poll(cx).is_ready()) {
            self.driver = None;
        }
    }

    /// Whether it could take a request when it was last driven.
    pub fn was_idle(&self) -> bool {
        self.driver.is_some() && self.sender.is_ready()
    }

    /// Whether an idle connection can take a request. The runtime learns of a close only at its
    /// next turn, so `asks_kernel` is for where that could leave a write in doubt.
    pub fn is_open(&mut self, asks_kernel: bool) -> bool {
        self.recheck.store(asks_kernel, Relaxed);
        self.poll_idle(&mut no_wake()) == Poll::Ready(true)
    }

    /// Ready with `true` when it can take a request, and with `false` when it never will.
    pub fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        self.drive(cx);
        match self.driver {
            None => Poll::Ready(false),
            Some(_) if self.sender.is_ready() => Poll::Ready(true),
            Some(_) => Poll::Pending,
        }
    }

    pub async fn send(
        &mut self,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, UpstreamError> {
        // Exempt from the budget that makes tasks yield, as it has no waker to resume it with.
        let mut response = pin!(unconstrained(self.sender.try_send_request(request)));
        let response = poll_fn(|cx| {
            self.drive(cx);
            response.as_mut().poll(&mut no_wake())
        });
        // hyper hands a request back only if it has written none of it.
        response.await.map_err(|mut error| match error.take_message() {
            Some(_) => UpstreamError::NotSent(describe(error.error())),
            None => UpstreamError::MaybeSent(describe(error.error())),
        })
    }
}

/// For polling what only [`Connection::drive`] can make ready, right after that. A real waker would
/// have the task wake itself, and be polled once more for nothing.
pub fn no_wake() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// An error with its causes.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(|e| e.to_string()).collect::<Vec<_>>().join(": ")
}
