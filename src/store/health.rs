//! What this process has seen of the store lately.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::StoreError;
use crate::{
    base::sync::lock,
    telemetry::{Metrics, warn_throttled},
};

pub struct Health {
    pub metrics: Arc<Metrics>,
    last_failure: Mutex<Option<Instant>>,
}

impl Health {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self { metrics, last_failure: Mutex::default() })
    }

    /// Notes what a store's own background work has found.
    pub fn checked(&self, is_up: bool) {
        self.metrics.store_up.set(is_up.into());
        if !is_up {
            self.failed();
        }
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
