//! What this process has seen of the store lately.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::time::Instant;
use tracing::{info, warn};

use super::StoreError;
use crate::{
    base::sync::lock,
    telemetry::{Metrics, warn_throttled},
};

pub struct Health {
    pub metrics: Arc<Metrics>,
    last_failure: Mutex<Option<Instant>>,
    has_logged_in: AtomicBool,
    is_login_refused: AtomicBool,
    /// Unknown until the first write or probe.
    is_writable: Mutex<Option<bool>>,
}

impl Health {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            metrics,
            last_failure: Mutex::default(),
            has_logged_in: false.into(),
            is_login_refused: false.into(),
            is_writable: Mutex::default(),
        })
    }

    /// Notes what a store's own background work has found.
    pub fn checked(&self, is_up: bool) {
        self.metrics.store_up.set(is_up.into());
        if !is_up {
            self.metrics.store_writable.set(0);
            self.failed();
        }
    }

    /// Notes whether a claim would be taken, or why not.
    pub fn wrote(&self, result: Result<(), impl fmt::Display>) {
        self.metrics.store_writable.set(result.is_ok().into());
        let before = lock(&self.is_writable).replace(result.is_ok());
        match result {
            Ok(()) if before == Some(false) => info!("the store takes writes again"),
            Err(cause) if before != Some(false) => {
                warn!(%cause, "the store takes no writes; only replays are served")
            }
            _ => {}
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.metrics.store_up.get() == 1 && *lock(&self.is_writable) == Some(false)
    }

    pub fn found_emptied(&self) {
        self.metrics.store_resets.inc();
        warn!("the store has been emptied; retries of earlier writes can run again");
    }

    pub fn logged_in(&self, is_accepted: bool) {
        self.has_logged_in.fetch_or(is_accepted, Relaxed);
        self.is_login_refused.store(!is_accepted, Relaxed);
    }

    pub fn is_locked_out(&self) -> bool {
        self.is_login_refused.load(Relaxed) && !self.has_logged_in.load(Relaxed)
    }

    pub fn operated(&self, started: Instant, error: Option<&StoreError>) {
        self.metrics.store_latency.observe(started.elapsed().as_secs_f64());
        if let Some(error) = error.filter(|error| !matches!(error, StoreError::BadCursor)) {
            self.metrics.store_errors.inc();
            self.failed();
            warn_throttled!(%error, "a store operation failed");
        }
    }

    pub fn last_failure(&self) -> Option<Instant> {
        *lock(&self.last_failure)
    }

    fn failed(&self) {
        *lock(&self.last_failure) = Some(Instant::now());
    }
}
