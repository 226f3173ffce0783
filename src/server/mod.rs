//! The process: listeners, the path of each request, reloads and shutdown.

mod call;
mod cors;
mod forwarding;
mod handler;
mod in_flight;
mod intake;
mod lifecycle;
mod listener;
mod pass;
mod reload;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use tokio::sync::{Notify, Semaphore};
use tokio_util::task::TaskTracker;

use self::in_flight::InFlight;
pub use self::lifecycle::run;
use crate::{
    BoxError,
    body::spool::Spool,
    caller::Callers,
    config::{Config, Settings},
    guard::{Guard, System},
    route::Routes,
    store::Backend,
    telemetry::Metrics,
    upstream::Pool,
};

/// What all requests share.
pub struct App {
    pub settings: Settings,
    pub guard: Guard<Backend, Pool>,
    pub metrics: Arc<Metrics>,
    routes: ArcSwap<Routes>,
    callers: Callers,
    spool: Spool,
    /// What is left of [`intake::PARSING_BUDGET`].
    parsing: Arc<Semaphore>,
    in_flight: Arc<InFlight>,
    /// Client connections, and the tunnels that some of them become.
    connections: TaskTracker,
    draining: AtomicBool,
    drain_begun: Notify,
}

impl App {
    fn new(config: Config) -> Result<Self, BoxError> {
        let Config { settings, routes, location } = config;
        let Settings { server, upstream, .. } = &settings;
        let metrics = Arc::new(Metrics::new()?);
        let latency = Some(metrics.upstream_latency.clone());
        let pool = Pool::new(settings.origin.clone(), upstream.clone(), latency)?;
        let store = Backend::open(location, &settings.store, metrics.clone())?;
        let spool_dir = server.spool_dir.clone().unwrap_or_else(std::env::temp_dir);
        Ok(Self {
            callers: Callers::new(pool.clone(), upstream.timeout.0),
            guard: Guard::new(store, pool, Box::new(System), &settings, metrics.clone()),
            routes: ArcSwap::from_pointee(routes),
            spool: Spool::new(spool_dir, server.max_spool.0),
            parsing: Arc::new(Semaphore::new(intake::PARSING_BUDGET as usize)),
            in_flight: InFlight::new(server.max_in_flight.get(), metrics.in_flight.clone()),
            connections: TaskTracker::new(),
            draining: AtomicBool::new(false),
            drain_begun: Notify::new(),
            metrics,
            settings,
        })
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Turns unready, and returns when the guarded writes that are in flight now are stored.
    pub async fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.drain_begun.notify_one();
        self.in_flight.settled().await;
    }
}
