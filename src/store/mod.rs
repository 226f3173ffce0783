//! A few atomic operations on single keys. The rules that use them are written once, in `record`.

mod backend;
#[cfg(test)]
mod contract;
mod health;
pub mod journal;
mod line;
pub mod postgres;
pub mod redis;
mod sqlite;

use std::{fmt, ops::RangeInclusive, path::PathBuf, str::FromStr, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

pub use self::{backend::Backend, line::ahead};
use self::{health::Health, line::Line};
use crate::base::{
    digest::{CallId, RecordId},
    memory::Memory,
    revision::Revision,
    text::Secret,
    tls,
};

/// A scan returns at least this much of each value: all but the end of its answer or checkpoint.
pub const HEAD_SIZE: usize = 2048;
/// About how many entries one step of a scan looks at.
const SCAN_STEP: usize = 200;
pub const INDEX_PAGE: usize = 500;
/// After a walk through an index, the next waits for this many times as long as it took.
pub const REST_PER_WALK: u32 = 20;
/// A quota counter outlasts its UTC day by more than a day.
const COUNTER_TTL: Duration = Duration::from_secs(49 * 3600);

/// Every operation is safe to repeat, since one that failed may still have run.
pub trait Store: Send + Sync + 'static {
    /// The value alone, in one quick step. It may miss one that is large, or that a failover has
    /// yet to put back.
    fn read_value(&self, at: Address) -> impl StoreFuture<Option<Bytes>> {
        async move { Ok(self.read(at).await?.map(|entry| entry.value)) }
    }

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

    /// The next [`INDEX_PAGE`] places in a space's index. A value is listed from the moment that it
    /// is stored with a [`Due`]. Places may remain of values that have none any more.
    fn list(&self, query: Query) -> impl StoreFuture<Listed>;

    /// Removes places within `due` that have outlasted their values: that of `id`, or all.
    fn unlist(
        &self,
        space: Space,
        id: Option<RecordId>,
        due: RangeInclusive<u64>,
    ) -> impl StoreFuture<()>;

    /// Removes expired values, where the store does not by itself. One replica calls it each second.
    fn purge(&self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Whether it answers, but refuses claims.
    fn is_read_only(&self) -> bool {
        false
    }

    /// When this process last found the part of the store that holds `at` failing.
    fn last_failure(&self, _at: Address) -> Option<Instant> {
        None
    }
}

/// What each kind of store provides. It differs from [`Store`] in that it returns only the first
/// `limit` bytes of a value, so that memory can be set aside before a large one is read.
trait Engine: Sync {
    fn read_value(&self, at: Address, limit: usize) -> impl StoreFuture<Option<Bytes>> {
        async move { Ok(self.read(at, limit).await?.map(|entry| entry.value)) }
    }
    fn insert(&self, at: Address, put: Put, limit: usize) -> impl StoreFuture<Option<Bytes>>;
    fn read(&self, at: Address, limit: usize) -> impl StoreFuture<Option<Entry>>;
    fn swap(&self, at: Address, revision: Revision, put: Option<Put>) -> impl StoreFuture<bool>;
    fn charge(&self, at: Address, claim: CallId, amount: u64, limit: u64)
    -> impl StoreFuture<bool>;
    fn refund(&self, at: Address, claim: CallId) -> impl StoreFuture<()>;
    fn scan(&self, cursor: Option<String>) -> impl StoreFuture<Page>;
    fn list(&self, query: Query) -> impl StoreFuture<Listed>;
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
    /// The history, one event to a value.
    Events = b'e',
    /// Which events each record has.
    Trails = b'h',
    /// What replicas tell each other, and have found out about the store itself.
    Marks = b'c',
}

#[derive(Clone, Debug)]
pub struct Put {
    pub value: Bytes,
    /// `None` keeps it for ever.
    pub ttl: Option<Duration>,
    /// `None` leaves it out of the index.
    pub due: Option<Due>,
}

/// Where a value stands in its space's index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Due {
    /// In this many milliseconds, by the store's clock.
    In(i64),
    At(u64),
}

/// A value's entry in an index, which is sorted by these fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub due: u64,
    pub id: RecordId,
}

#[derive(Clone, Copy)]
pub struct Query {
    pub space: Space,
    pub after: Option<Place>,
    /// Whether to stop at the store's present time.
    pub is_due_only: bool,
    pub listing: Listing,
}

/// What a listing is for, so that a store can make the frequent ones cheap.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Complete,
    /// It is repeated all the time, and may be minutes late with a place in an unusual spot.
    Routine,
    /// The same, for the places of the last few seconds. It must not wait behind a long one.
    Recent,
}

pub struct Listed {
    pub places: Vec<Place>,
    /// Why a shard did not answer. Its places are then missing.
    pub shard_error: Option<StoreError>,
}

impl Due {
    pub fn at(self, now_millis: i64) -> i64 {
        match self {
            Self::In(millis) => (now_millis + millis).max(0),
            Self::At(due) => due as i64,
        }
    }
}

impl Place {
    pub const FIRST: Self = Self { due: 0, id: RecordId([0; 16]) };
}

/// The cursor of a listing. Its dot tells it from the cursor of a scan, which has none.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.due, self.id)
    }
}

impl FromStr for Place {
    type Err = StoreError;

    fn from_str(text: &str) -> Result<Self, StoreError> {
        let place = |(due, id): (&str, &str)| {
            Some(Self { due: due.parse::<i64>().ok()?.try_into().ok()?, id: id.parse().ok()? })
        };
        text.split_once('.').and_then(place).ok_or(StoreError::BadCursor)
    }
}

impl Listed {
    /// Where the next page starts.
    pub fn next(&self) -> Option<Place> {
        self.places.get(INDEX_PAGE - 1).copied()
    }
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
    /// An insert has met a value, and then failed to fetch all of it.
    #[error("{0}")]
    Occupied(String),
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
    pub allow_eviction: bool,
    pub memory: Arc<Memory>,
    pub shorten: Shorten,
}

/// Cuts a done record down to what keeps its write from running again. `None` for any other value.
pub type Shorten = fn(RecordId, Bytes) -> Option<Bytes>;

/// What it takes to be let in to a server, besides its URL.
#[derive(Clone, Default)]
pub struct Login {
    pub username: Option<Secret>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub client_cert: Option<tls::Identity>,
    /// What the certificate must name, where the server is known by an IP address.
    pub server_name: Option<String>,
}

impl Login {
    /// Reads the file anew, so that a rotated password needs no restart.
    fn password(&self) -> Result<Option<Secret>, String> {
        let password = match &self.password_file {
            Some(path) => String::from_utf8_lossy(&tls::read(path)?).parse().ok(),
            None => self.password.clone(),
        };
        // An empty variable is how deployments say that there is none.
        Ok(password.filter(|password| !password.expose().is_empty()))
    }
}

pub enum Location {
    Embedded { path: PathBuf, is_default: bool },
    Redis(Box<redis::Target>),
    Postgres(Box<postgres::Target>),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded { path, .. } => write!(f, "embedded, in {}", path.display()),
            Self::Redis(target) => target.fmt(f),
            Self::Postgres(target) => target.fmt(f),
        }
    }
}

/// Rounds down to milliseconds, but not to zero, which stores take for "expired" or refuse.
fn millis(ttl: Duration) -> i64 {
    (ttl.as_millis() as i64).max(1)
}
