//! The port that clients use: sends each request down its path, and turns what comes of it into a
//! response.

mod call;
mod cors;
mod forwarding;
mod handler;
mod intake;
mod pass;
mod refusal;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

pub use self::{forwarding::Peer, handler::handle, intake::PARSING_BUDGET};
use crate::{
    base::body::spool::Spool,
    caller::Callers,
    guard::{Guard, InFlight},
    request::Routes,
    store::Backend,
    telemetry::{LogFormat, Metrics},
    upstream::Pool,
};

/// What all requests share.
pub struct Proxy {
    pub options: Options,
    pub routes: ArcSwap<Routes>,
    pub guard: Guard<Backend, Pool>,
    pub upstream: Pool,
    pub callers: Callers,
    pub spool: Spool,
    /// What is left of [`PARSING_BUDGET`].
    pub parsing: Arc<Semaphore>,
    pub in_flight: Arc<InFlight>,
    /// Client connections, and the tunnels that some of them become.
    pub connections: TaskTracker,
    pub metrics: Arc<Metrics>,
}

pub struct Options {
    pub namespace: String,
    pub body_timeout: Duration,
    pub upstream_timeout: Duration,
    /// As browsers send them, or `*`.
    pub cors_origins: Vec<String>,
    /// `None` turns the call log off.
    pub call_log: Option<LogFormat>,
}
