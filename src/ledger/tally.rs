//! Sums by UTC day that all replicas add to, each now and then.
//!
//! A day's sum is spread over a few values, so that replicas seldom race. Each value notes the last
//! batch that it has from each process. So a batch whose fate is not known is simply sent again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::task::spawn_blocking;

use super::{Ledger, MAX_ROUNDS, RecordId, contended};
use crate::{
    base::{digest::Hasher, sync::lock},
    record::{DAY, Document, Sealer},
    store::{Address, Space, Store, StoreError},
    telemetry::warn_throttled,
};

/// The most recent processes that one value remembers.
const MAX_WRITERS: usize = 1000;
/// Of one value, as it is stored.
const MAX_SIZE: usize = 2 << 20;

pub trait Sum: Default + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Part of its addresses.
    const NAME: &str;
    /// For how many days it is kept, today included.
    const DAYS: u64;
    /// Over how many values a day is spread.
    const SHARDS: u64;
    /// Whether it has anything that clients chose, and so is encrypted where answers are.
    const IS_PRIVATE: bool = false;

    fn add(&mut self, other: &Self);
}

pub struct Tally<S, T> {
    ledger: Arc<Ledger<S>>,
    writer: u64,
    /// By day.
    waiting: Mutex<BTreeMap<u64, T>>,
    outbox: tokio::sync::Mutex<Outbox<T>>,
}

#[derive(Default)]
struct Outbox<T> {
    number: u64,
    /// The day and the sum of that batch, until it is known to be stored.
    batch: Option<(u64, Arc<T>)>,
}

#[derive(Default, Deserialize, Serialize)]
struct Shard<T> {
    sum: T,
    /// Each process, with the number of its last batch.
    batches: Vec<(u64, u64)>,
}

impl<S: Store, T: Sum> Tally<S, T> {
    pub fn new(ledger: Arc<Ledger<S>>) -> Self {
        let random = ledger.new_token().0;
        let writer = u64::from_be_bytes(std::array::from_fn(|index| random[index]));
        Self { ledger, writer, waiting: Mutex::default(), outbox: Default::default() }
    }

    /// Adds to today's sum, with no I/O.
    pub fn add(&self, more: T) {
        let (today, mut waiting) = (self.today(), lock(&self.waiting));
        waiting.retain(|day, _| day + T::DAYS > today);
        waiting.entry(today).and_modify(|sum| sum.add(&more)).or_insert(more);
    }

    /// Stores what has been added, if anything has. It may fail or be dropped at any point.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let outbox = &mut *self.outbox.lock().await;
        for _ in 0..=T::DAYS {
            if outbox.batch.is_none() {
                outbox.number += 1;
                outbox.batch = lock(&self.waiting).pop_first().map(|(day, it)| (day, it.into()));
            }
            let Some((day, sum)) = &outbox.batch else { break };
            self.send(*day, sum, outbox.number).await?;
            outbox.batch = None;
        }
        Ok(())
    }

    /// Folds each stored sum and its day into `all`, the oldest day first.
    pub async fn fold<A: Send + 'static>(
        &self,
        mut all: A,
        step: fn(&mut A, u64, &T),
    ) -> Result<A, StoreError> {
        let today = self.today();
        for day in (today + 1).saturating_sub(T::DAYS)..=today {
            let load = async |shard| {
                let at = address::<T>(day, shard);
                Ok::<_, StoreError>(
                    self.ledger.load_from::<Document>(at).await?.map(|it| (at.1, it.value)),
                )
            };
            let found = try_join_all(Vec::from_iter((0..T::SHARDS).map(load))).await?;
            let ledger = self.ledger.clone();
            all = apart(move || {
                for (id, document) in found.iter().flatten() {
                    step(&mut all, day, &Shard::open(document, &ledger.sealer, *id).sum);
                }
                all
            })
            .await?;
        }
        Ok(all)
    }

    async fn send(&self, day: u64, sum: &Arc<T>, number: u64) -> Result<(), StoreError> {
        let (at, batch) = (address::<T>(day, self.writer % T::SHARDS), (self.writer, number));
        for _ in 0..MAX_ROUNDS {
            let end = Duration::from_secs((day + T::DAYS) * DAY);
            let Some(ttl) = end.checked_sub(self.ledger.now()) else { return Ok(()) };
            let found = self.ledger.load_from::<Document>(at).await?;
            let revision = found.as_ref().map(|it| it.revision);
            let (ledger, sum) = (self.ledger.clone(), sum.clone());
            let next = apart(move || {
                let open = |document| Shard::<T>::open(document, &ledger.sealer, at.1);
                let shard = found.as_ref().map(|it| open(&it.value)).unwrap_or_default();
                let sealer = if T::IS_PRIVATE { &ledger.sealer } else { &Sealer::new(&[]) };
                Some(Document::compressed(&shard.with(batch, &sum)?, sealer, at.1, ttl))
            });
            let Some(next) = next.await? else { return Ok(()) };
            let (_, put) = self.ledger.prepare(next);
            let is_over = match revision {
                _ if put.value.len() > MAX_SIZE => {
                    warn_throttled!(of = T::NAME, "today's counts are too many to store");
                    true
                }
                Some(revision) => self.ledger.swap(at, revision, put).await?,
                None => self.ledger.insert::<Document>(at, put).await?.is_none(),
            };
            if is_over {
                return Ok(());
            }
        }
        Err(contended())
    }

    fn today(&self) -> u64 {
        self.ledger.now().as_secs() / DAY
    }
}

impl<T: Sum> Shard<T> {
    /// One that was sealed with a key that has been retired starts afresh.
    fn open(document: &Document, sealer: &Sealer, id: RecordId) -> Self {
        document.open(sealer, id).unwrap_or_default()
    }

    /// `None` if it has that batch already.
    fn with(mut self, batch: (u64, u64), sum: &T) -> Option<Self> {
        if self.batches.contains(&batch) {
            return None;
        }
        self.batches.retain(|(writer, _)| *writer != batch.0);
        self.batches.insert(0, batch);
        self.batches.truncate(MAX_WRITERS);
        self.sum.add(sum);
        Some(self)
    }
}

fn address<T: Sum>(day: u64, shard: u64) -> Address {
    let digest = Hasher::new(T::NAME).count(day as usize).count(shard as usize).finish();
    Address(Space::Marks, RecordId(digest.short()))
}

/// A sum may be large, and must hold up no request.
async fn apart<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, StoreError> {
    spawn_blocking(work).await.map_err(|error| StoreError::NotApplied(error.to_string()))
}
