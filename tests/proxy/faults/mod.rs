//! Redis as it is deployed, crashes at random, and limits.

mod chaos;
mod cluster;
#[cfg(target_os = "linux")]
mod exhaustion;
mod hostile;
mod load;
mod outages;
mod races;
mod replicas;
mod secured;
mod sentinel;
mod sink;
#[cfg(target_os = "linux")]
mod uploads;

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::support::*;

/// For tests that are not about `store.timeout`, which a busy machine could otherwise trip.
const PATIENT: &str = "store.timeout = '50s'\n";

/// Held by each test that keeps every core busy, so that they do not starve one another.
fn heavy() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A scene whose store is named by the proxy's file.
fn without_store() -> Scene {
    let mut scene = Scene::embedded();
    scene.store = None;
    scene
}

/// Asserts that a new key runs and is then replayed, and returns its answer.
#[track_caller]
fn assert_guards(proxy: &Proxy, key: &str) -> Answer {
    let first = proxy.post(key).past(OUTAGE).assert_fresh(201);
    proxy.post(key).past(OUTAGE).assert_replays(&first);
    first
}

#[track_caller]
fn assert_unavailable(proxy: &Proxy, key: &str) -> Answer {
    proxy.post(key).send().assert_error(503, "store_unavailable")
}

#[track_caller]
fn await_metric(proxy: &Proxy, name: &str, value: u32) {
    let name = format!("idemproxy_{name}");
    until(&format!("{name} to be {value}"), || proxy.metric(&name) == f64::from(value));
}
