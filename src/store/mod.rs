//! A few atomic operations on single keys. The rules that use them are written once, in `record`.

#[cfg(test)]
mod contract;
mod health;
pub mod redis;
mod sqlite;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use self::{health::Health, redis::Redis, sqlite::Sqlite};
use crate::{
    base::{
        digest::{CallId, RecordId},
        revision::Revision,
    },
    telemetry::Metrics,
};

/// A scan returns at least this much of each value: all but the end of its answer or checkpoint.
pub const HEAD_SIZE: usize = 2048;
/// About how many entries one step of a scan looks at.
const SCAN_STEP: usize = 200;
/// A quota counter outlasts its UTC day by more than a day.
const COUNTER_TTL: Duration = Duration::from_secs(49 * 3600);

/// Every operation is safe to repeat, since one that failed may still have run.
pub trait Store: Send + Sync + 'static {
    /// Stores a value if there is none; otherwise returns the one that is there, which is this
    /// very value if the operation was repeated.
    fn insert(&self, at: Address, put: Put) -> impl StoreFuture<Option<Bytes>>;

    fn read(&self, at: Address) -> impl StoreFuture<Option<Entry>>;

    /// Replaces the value, or with `None` deletes it, if it still has this revision.
    fn swap(&self, at: Address, revision: Revision, put: Option<Put>) -> impl StoreFuture<bool>;

    /// Waits until the value is on as many replicas as configured. `false` if it has changed.
    fn replicate(&self, at: Address, revision: Revision) -> impl StoreFuture<bool>;

    /// Raises what `claim` is charged on a quota counter to `amount`, unless the total would then pass `limit`.
    fn charge(&self, at: Address, claim: CallId, amount: u64, limit: u64)
    -> impl StoreFuture<bool>;

    fn refund(&self, at: Address, claim: CallId) -> impl StoreFuture<()>;

    /// One step through [`Space::Records`]. An entry that exists throughout comes at least once.
    fn scan(&self, cursor: Option<String>) -> impl StoreFuture<Page>;

    /// When this process last found the store failing.
    fn last_failure(&self) -> Option<Instant> {
        None
    }
}

pub trait StoreFuture<T>: Future<Output = Result<T, StoreError>> + Send {}

impl<T, F: Future<Output = Result<T, StoreError>> + Send> StoreFuture<T> for F {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(pub Space, pub RecordId);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Space {
    /// Enforced records, and references.
    Records = b'r',
    Observed = b'o',
    Counters = b'q',
}

#[derive(Clone, Debug)]
pub struct Put {
    pub value: Bytes,
    /// `None` keeps it for ever.
    pub ttl: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub value: Bytes,
    /// What remains of its time to live.
    pub ttl_remaining: Option<Duration>,
    /// The store's clock, as time since the epoch.
    pub now: Duration,
}

pub struct Page {
    pub entries: Vec<(RecordId, Entry)>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    NotApplied(String),
    /// The operation may have run, or may run yet.
    #[error("{0}")]
    MaybeApplied(String),
    #[error("a stored value cannot be read or decrypted")]
    Unreadable,
    #[error("the cursor is not one that this store gave out")]
    BadCursor,
}

pub struct Options {
    pub namespace: String,
    /// The limit of each operation.
    pub timeout: Duration,
    pub wait_replicas: u16,
}

pub enum Location {
    Embedded { path: PathBuf, is_default: bool },
    Redis(Box<redis::Target>),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded { path, .. } => write!(f, "embedded, in {}", path.display()),
            Self::Redis(target) => target.fmt(f),
        }
    }
}

/// The configured store, with each operation measured.
#[derive(Clone)]
pub struct Backend {
    kind: Arc<Kind>,
    health: Arc<Health>,
}

enum Kind {
    Embedded(Sqlite),
    Redis(Redis),
}

impl Backend {
    /// Redis need not be up yet.
    pub fn open(
        location: Location,
        options: &Options,
        metrics: Arc<Metrics>,
    ) -> Result<Self, String> {
        let health = Health::new(metrics);
        let kind = match location {
            Location::Embedded { path, .. } => {
                Kind::Embedded(Sqlite::open(&path, options, health.clone()).map_err(|cause| {
                    format!("cannot open the store {}: {cause}", path.display())
                })?)
            }
            Location::Redis(target) => Kind::Redis(Redis::new(*target, options, health.clone())),
        };
        Ok(Self { kind: Arc::new(kind), health })
    }

    /// Leaves the embedded store as a single file.
    pub async fn close(&self) {
        if let Kind::Embedded(store) = &*self.kind {
            store.close().await;
        }
    }
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        async fn $name(&self, $($argument: $type),*) -> Result<$output, StoreError> {
            let started = Instant::now();
            let result = match &*self.kind {
                Kind::Embedded(store) => store.$name($($argument),*).await,
                Kind::Redis(store) => store.$name($($argument),*).await,
            };
            self.health.operated(started, result.as_ref().err());
            result
        }
    )*};
}

impl Store for Backend {
    delegate! {
        fn insert(at: Address, put: Put) -> Option<Bytes>;
        fn read(at: Address) -> Option<Entry>;
        fn swap(at: Address, revision: Revision, put: Option<Put>) -> bool;
        fn charge(at: Address, claim: CallId, amount: u64, limit: u64) -> bool;
        fn refund(at: Address, claim: CallId) -> ();
        fn scan(cursor: Option<String>) -> Page;
    }

    fn last_failure(&self) -> Option<Instant> {
        self.health.last_failure()
    }

    async fn replicate(&self, at: Address, revision: Revision) -> Result<bool, StoreError> {
        match &*self.kind {
            Kind::Redis(store) if store.waits_for_replicas() => {
                let started = Instant::now();
                let result = Box::pin(store.replicate(at, revision)).await;
                self.health.operated(started, result.as_ref().err());
                result
            }
            _ => Ok(true),
        }
    }
}

/// Rounds down to milliseconds, but not to zero, which stores take for "expired" or refuse.
fn millis(ttl: Duration) -> i64 {
    (ttl.as_millis() as i64).max(1)
}
