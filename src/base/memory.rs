//! `server.max_memory`, shared out so that no kind of work waits for another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// A body or a stored value up to this size counts as part of its connection.
pub const FREE: u64 = 16 << 10;
/// Work on up to this much has a share of its own, so that it never waits behind large bodies.
pub const SMALL: u64 = 1 << 20;
pub const MAX_WAIT: Duration = Duration::from_secs(60);
/// Semaphores count in 32 bits.
const UNIT: u64 = 1 << 10;
/// A value is copied as it is received, and again as it is decrypted.
const COPIES_OF_A_READ: u64 = 2;

pub struct Memory {
    /// For bodies that wait for the upstream or for their client. The rest go to the spool.
    pub bodies: Arc<Budget>,
    /// For HTTP/2 streams beyond the first of each connection.
    pub streams: Arc<Budget>,
    /// For the store's journal of recent writes.
    pub journal: u64,
    small_work: Share,
    large_work: Share,
    reads: Share,
}

#[derive(Debug, thiserror::Error)]
#[error("server.max_memory has been used up for a minute")]
pub struct Exhausted;

pub struct Share {
    free: Arc<Semaphore>,
    units: u32,
}

/// Memory for some work, given back when it is dropped.
pub struct Reservation(OwnedSemaphorePermit);

impl Memory {
    pub fn new(total: u64) -> Arc<Self> {
        let sixteenths = |count| total / 16 * count;
        Arc::new(Self {
            bodies: Budget::new(sixteenths(2)),
            streams: Budget::new(sixteenths(5)),
            journal: sixteenths(4),
            small_work: Share::new(sixteenths(1)),
            large_work: Share::new(sixteenths(2)),
            reads: Share::new(sixteenths(2)),
        })
    }

    /// For parsing, decoding or storing `size` bytes, which takes `copies` times as much.
    pub async fn for_work(&self, size: u64, copies: u64) -> Result<Reservation, Exhausted> {
        let share = if size <= SMALL { &self.small_work } else { &self.large_work };
        share.reserve(size.saturating_mul(copies)).await
    }

    pub async fn for_reading(&self, size: u64) -> Result<Reservation, Exhausted> {
        self.reads.for_reading(size).await
    }

    pub fn try_for_reading(&self, size: u64) -> Option<Reservation> {
        let units = self.reads.units_for(size * COPIES_OF_A_READ);
        self.reads.free.clone().try_acquire_many_owned(units).ok().map(Reservation)
    }
}

impl Share {
    pub fn new(size: u64) -> Self {
        let units = (size / UNIT).clamp(1, 1 << 28) as u32;
        Self { free: Arc::new(Semaphore::new(units as usize)), units }
    }

    pub async fn for_reading(&self, size: u64) -> Result<Reservation, Exhausted> {
        self.reserve(size * COPIES_OF_A_READ).await
    }

    /// What is larger than the whole share has it alone.
    fn units_for(&self, size: u64) -> u32 {
        size.div_ceil(UNIT).min(self.units.into()) as u32
    }

    async fn reserve(&self, size: u64) -> Result<Reservation, Exhausted> {
        let permit =
            timeout(MAX_WAIT, self.free.clone().acquire_many_owned(self.units_for(size))).await;
        permit.ok().and_then(Result::ok).map(Reservation).ok_or(Exhausted)
    }
}

impl Reservation {
    /// Keeps what a value that was read needs, for as long as anything refers to it.
    pub fn attach(reservation: Option<Self>, value: Bytes) -> Bytes {
        let size = value.len() as u64;
        let Some(Self(mut permit)) = reservation.filter(|_| size > FREE) else { return value };
        let needed = (size * COPIES_OF_A_READ).div_ceil(UNIT) as usize;
        let kept = permit.split(needed).unwrap_or(permit);
        tie(value, kept)
    }
}

/// The bytes that are left to hand out, to those who cannot wait.
pub struct Budget {
    left: AtomicU64,
}

/// A part of a [`Budget`], given back when it is dropped.
pub struct Allowance {
    budget: Arc<Budget>,
    size: u64,
}

impl Budget {
    pub fn new(size: u64) -> Arc<Self> {
        Arc::new(Self { left: size.into() })
    }

    pub fn left(&self) -> u64 {
        self.left.load(Relaxed)
    }

    pub fn allowance(self: &Arc<Self>) -> Allowance {
        Allowance { budget: self.clone(), size: 0 }
    }
}

impl Allowance {
    pub fn grow_to(&mut self, size: u64) -> bool {
        let more = size.saturating_sub(self.size);
        let take = |left: u64| left.checked_sub(more);
        let is_granted = self.budget.left.fetch_update(Relaxed, Relaxed, take).is_ok();
        if is_granted {
            self.size += more;
        }
        is_granted
    }

    pub fn shrink_to(&mut self, size: u64) {
        let less = self.size.saturating_sub(size);
        self.size -= less;
        self.budget.left.fetch_add(less, Relaxed);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Keeps `held` for as long as anything refers to the bytes.
pub fn tie(bytes: Bytes, held: impl Send + 'static) -> Bytes {
    struct Tied<T>(Bytes, T);

    impl<T> AsRef<[u8]> for Tied<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    Bytes::from_owner(Tied(bytes, held))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_beyond_the_budget_runs_alone_and_holds_up_no_small_work() {
        let memory = Memory::new(32 << 20);
        let huge = memory.for_work(1 << 30, 2).await.unwrap();
        assert!(memory.for_work(100 << 10, 2).await.is_ok());
        let started = tokio::time::Instant::now();
        assert!(memory.for_work(2 << 20, 2).await.is_err());
        assert_eq!(started.elapsed().as_secs(), 60);
        drop(huge);
        assert!(memory.for_work(2 << 20, 2).await.is_ok());
    }
}
