//! Takes one write from its claim to its stored answer.
//!
//! What keeps a write from running twice is the order of the steps here. They reach the store, the
//! upstream, the date and randomness only through traits, so that `simulation` can run this code
//! and break it at every step.

mod admit;
mod attempt;
mod checkpoint;
mod claim;
mod observe;
mod operator;
mod quota;
mod recovery;
mod reference;
#[cfg(test)]
mod simulation;
mod verdict;
mod write;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{Request, Response};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::admit::Admission;
pub use self::{
    checkpoint::AttemptToken,
    operator::{Item, Objection},
    write::Write,
};
use crate::{
    body::{Body, spool::Buffered},
    config::Settings,
    digest::{CallId, RecordId},
    outcome::{Code, Outcome, Refusal},
    record::{Answer, Done, Record, Sealer, Stored},
    store::{Address, Put, Space, Stamp, Store, StoreError, stamp_of},
    sync::{SingleFlight, pinned},
    telemetry::Metrics,
    upstream::Upstream,
};

/// How often a step reads and decides again after losing a race, before it gives up.
const MAX_ROUNDS: usize = 16;
/// The most claims that are watched at once in case they land late.
const MAX_SWEEPS: usize = 10_000;

pub struct Guard<S, U> {
    pub store: S,
    pub upstream: U,
    ambient: Box<dyn Ambient>,
    sealer: Sealer,
    metrics: Arc<Metrics>,
    lease: Duration,
    timeout: Duration,
    late_timeout: Duration,
    abandoned: CancellationToken,
    /// Duplicates that wait for one record share one poll of the store.
    watches: SingleFlight<RecordId, ()>,
    sweeps: Semaphore,
}

/// The date and randomness.
pub trait Ambient: Send + Sync {
    /// Time since the epoch. It decides quota days, and never leases.
    fn now(&self) -> Duration;
    fn random(&self) -> [u8; 16];
}

pub struct System;

impl Ambient for System {
    fn now(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn random(&self) -> [u8; 16] {
        rand::random::<u128>().to_ne_bytes()
    }
}

/// Whoever sent a write. It is dropped once nothing of the write is left to store.
pub trait Client: Send {
    /// Only the first reply counts. The guard may go on working after it.
    fn reply(&mut self, reply: Reply);
}

pub enum Reply {
    /// The upstream's own answer.
    Forwarded(Outcome, Response<Body>),
    Replay(Outcome, Replay),
    Refused(Refusal),
}

pub struct Replay {
    pub answer: Answer,
    pub recovered: bool,
    pub original: CallId,
}

/// A value as it was read from the store.
pub struct Found<T> {
    pub value: T,
    stamp: Stamp,
    pub life: Option<Duration>,
    /// The store's clock.
    now: Duration,
}

impl<S: Store, U: Upstream> Guard<S, U> {
    pub fn new(
        store: S,
        upstream: U,
        ambient: Box<dyn Ambient>,
        settings: &Settings,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            store,
            upstream,
            ambient,
            sealer: Sealer::new(&settings.store.encryption_keys),
            metrics,
            lease: settings.store.lease.0,
            timeout: settings.upstream.timeout.0,
            late_timeout: settings.upstream.late_timeout.0,
            abandoned: CancellationToken::new(),
            watches: SingleFlight::new(),
            sweeps: Semaphore::new(MAX_SWEEPS),
        }
    }

    /// Always replies to the client. Dropping this future is as safe as a crash: a record
    /// that it held becomes unknown.
    pub async fn run(&self, write: &Write, request: Request<Buffered>, mut client: impl Client) {
        match self.admit(write).await {
            Ok(Admission::Claimed(claim)) => {
                pinned(|| self.attempt(claim, write, request, client)).await
            }
            Ok(Admission::Answered(reply)) => client.reply(reply),
            Ok(Admission::Unclaimed(unclaimed)) => {
                Box::pin(self.without_claim(unclaimed, write, request, client)).await;
            }
            Err(_) => client.reply(Reply::Refused(Code::StoreUnavailable.about(write.id))),
        }
    }

    /// Makes every write stop waiting and settle as what is known of it now.
    pub fn abandon(&self) {
        self.abandoned.cancel();
    }

    async fn load<T: Stored>(&self, id: RecordId) -> Result<Option<Found<T>>, StoreError> {
        let Some(entry) = self.store.read(address(id)).await? else {
            return Ok(None);
        };
        Ok(Some(Found {
            stamp: stamp_of(&entry.value),
            value: T::decode(entry.value)?,
            life: entry.life,
            now: entry.now,
        }))
    }

    fn encode(&self, value: &impl Stored, life: Option<Duration>) -> (Stamp, Put) {
        let random = self.ambient.random();
        let (stamp, value) = value.encode(std::array::from_fn(|index| random[index]));
        (stamp, Put { value, life })
    }

    /// Replaces a value if it still has `stamp`, and returns its new stamp.
    async fn replace(
        &self,
        id: RecordId,
        stamp: Stamp,
        value: &(impl Stored + Sync),
        life: Option<Duration>,
    ) -> Result<Option<Stamp>, StoreError> {
        let (new_stamp, put) = self.encode(value, life);
        let swapped = self.store.swap(address(id), stamp, Some(put)).await?;
        Ok(swapped.then_some(new_stamp))
    }

    fn replay(&self, id: RecordId, record: &Record, done: &Done) -> Result<Reply, StoreError> {
        let replay = Replay {
            answer: Answer::from_done(done, &self.sealer, id)?,
            recovered: done.recovered,
            original: record.call,
        };
        Ok(Reply::Replay(Outcome::Replayed, replay))
    }
}

fn address(id: RecordId) -> Address {
    Address(Space::Records, id)
}

fn contended() -> StoreError {
    StoreError::NotApplied("the value changed each time it was read".into())
}
