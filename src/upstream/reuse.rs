//! Where a connection waits for its next request, and whether it may have one.
//!
//! A write that meets a connection which the upstream is closing cannot be told from one that it
//! read before it crashed. So connections are reused only while the upstream is seen to keep them.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

use super::connection::Connection;
use crate::base::{digest::ShortDigest, sync::lock};

const MAX_IDLE: usize = 2048;
/// A server that closes after each answer without saying so, as uWSGI does, has done it by then.
const PROOF: Duration = Duration::from_millis(100);

/// The connections that any client's request may use.
pub struct Idle {
    timeout: Duration,
    /// Each with the time of its last status: however long the body took to read, the upstream may
    /// have been done by then. The one that came back last is at the end.
    connections: Mutex<VecDeque<(Instant, Connection)>>,
    is_trusted: AtomicBool,
    is_probing: AtomicBool,
    /// How many requests have found none to take.
    misses: AtomicU64,
}

/// The upstream connection of a client connection that has signed in with NTLM or Negotiate. The
/// upstream takes whatever comes over it for that user's.
pub struct PrivateConnection {
    pub id: ShortDigest,
    pub(super) idle: Mutex<Option<Connection>>,
}

impl Default for PrivateConnection {
    fn default() -> Self {
        Self { id: ShortDigest(rand::random()), idle: Mutex::default() }
    }
}

impl Idle {
    pub fn new(timeout: Duration) -> Arc<Self> {
        let idle = Arc::new(Self {
            timeout,
            connections: Mutex::default(),
            is_trusted: false.into(),
            is_probing: false.into(),
            misses: 0.into(),
        });
        if !timeout.is_zero() {
            tokio::spawn(close_stale(Arc::downgrade(&idle), timeout));
        }
        idle
    }

    /// The most recently used, which the upstream is the least likely to be closing.
    pub fn take(&self, is_guarded: bool) -> Option<Connection> {
        let is_fresh = |(since, _): &mut (Instant, _)| since.elapsed() < self.timeout;
        let taken = lock(&self.connections).pop_back_if(is_fresh);
        if let Some((_, mut connection)) = taken {
            if connection.is_open(is_guarded) {
                return Some(connection);
            }
            self.distrust();
        }
        self.misses.fetch_add(1, Relaxed);
        None
    }

    pub fn put(self: &Arc<Self>, since: Instant, connection: Connection) {
        if self.is_trusted.load(Relaxed) {
            let mut connections = lock(&self.connections);
            if connections.len() < MAX_IDLE && since.elapsed() < self.timeout {
                connections.push_back((since, connection));
            }
        } else if let Ok(runtime) = Handle::try_current()
            && !self.timeout.is_zero()
            && !self.is_probing.swap(true, Relaxed)
        {
            runtime.spawn(self.clone().probe(since, connection));
        }
    }

    /// The upstream has closed a connection unannounced. If it is restarting, the rest are next.
    pub fn distrust(&self) {
        self.is_trusted.store(false, Relaxed);
        lock(&self.connections).clear();
    }

    async fn probe(self: Arc<Self>, since: Instant, mut connection: Connection) {
        let misses = self.misses.load(Relaxed);
        sleep(PROOF).await;
        if connection.is_open(true) {
            self.is_trusted.store(true, Relaxed);
            // A server with one worker serves no newer connection until this one is closed.
            if self.misses.load(Relaxed) == misses {
                self.put(since, connection);
            }
        }
        self.is_probing.store(false, Relaxed);
    }
}

/// Some backends tie up a worker for as long as a connection stays open.
async fn close_stale(idle: Weak<Idle>, timeout: Duration) {
    while let Some(idle) = idle.upgrade() {
        let is_stale = |(since, _): &mut (Instant, _)| since.elapsed() >= timeout;
        while lock(&idle.connections).pop_front_if(is_stale).is_some() {}
        drop(idle);
        sleep((timeout / 2).max(Duration::from_millis(10))).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    /// Returns the upstream's end of it.
    async fn put_new(idle: &Arc<Idle>) -> DuplexStream {
        let (near, far) = duplex(64);
        idle.put(Instant::now(), Connection::new(near, Arc::default()).await.unwrap());
        far
    }

    #[tokio::test(start_paused = true)]
    async fn once_one_has_stayed_open_for_100_ms_2048_are_kept() {
        for (open_for, kept) in [(99, 0), (101, 2048)] {
            let (idle, mut ends) = (Idle::new(Duration::from_secs(60)), Vec::new());
            let first = put_new(&idle).await;
            sleep(Duration::from_millis(open_for)).await;
            drop(first);
            sleep(Duration::from_millis(10)).await;
            for _ in 0..2100 {
                ends.push(put_new(&idle).await);
            }
            assert_eq!(lock(&idle.connections).len(), kept);
        }
    }
}
