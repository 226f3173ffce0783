//! A store that keeps what it has applied, at the end of a network that does anything else.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::sleep;

use super::world::Process;
use crate::{
    digest::CallId,
    store::{Address, Entry, Page, Put, Stamp, Store, StoreError, stamp_of},
};

#[derive(Default)]
pub struct Data {
    /// Each with its expiry.
    pub values: BTreeMap<Address, (Bytes, Option<Duration>)>,
    tallies: BTreeMap<Address, BTreeMap<CallId, u64>>,
    /// Where a second copy of an operation that worked came, or will come, late.
    pub doubled: BTreeSet<Address>,
    /// How many operations have been reported as failed.
    pub failures: usize,
}

impl Data {
    pub fn get(&self, at: Address, now: Duration) -> Option<Entry> {
        let (value, expiry) = self.values.get(&at)?;
        let life = expiry.map(|expiry| expiry.saturating_sub(now));
        (life != Some(Duration::ZERO)).then(|| Entry { value: value.clone(), life, now })
    }

    fn put(&mut self, at: Address, put: &Put, now: Duration) {
        self.values.insert(at, (put.value.clone(), put.life.map(|life| now + life)));
    }
}

impl Process {
    async fn operate<T>(
        &self,
        name: &'static str,
        at: Address,
        operation: impl Fn(&mut Data, Duration) -> T + Send + 'static,
    ) -> Result<T, StoreError> {
        let (world, owned) = (&self.world, self.world.clone());
        let apply = move || {
            owned.note(name, at);
            operation(&mut owned.state().data, owned.date())
        };
        let lost = || Err(StoreError::MaybeApplied("no reply".into()));
        self.step().await;
        let result = match world.fault(1, 8) {
            None => Ok(apply()),
            Some(0) => Err(StoreError::NotApplied("refused".into())),
            Some(1) => lost(),
            Some(2) => Ok(apply()).and(lost()),
            // Sent twice, and answered the second time.
            Some(3) => {
                apply();
                sleep(world.up_to(300)).await;
                Ok(apply())
            }
            // It arrives long after its sender gave up, or a second copy of it does.
            Some(kind @ (4 | 5)) => {
                let result = if kind == 4 { lost() } else { Ok(apply()) };
                world.state().data.doubled.extend(result.is_ok().then_some(at));
                let late = sleep(world.up_to(20_000));
                tokio::spawn(async move {
                    late.await;
                    apply();
                });
                result
            }
            Some(_) => {
                sleep(world.up_to(900)).await;
                let output = apply();
                sleep(world.up_to(900)).await;
                Ok(output)
            }
        };
        if result.is_err() {
            world.note("store failed", name);
            world.state().data.failures += 1;
        }
        // Lets other replicas in between any two operations.
        if world.below(3) == 0 {
            tokio::task::yield_now().await;
        }
        self.step().await;
        result
    }
}

impl Store for Process {
    async fn insert(&self, at: Address, put: Put) -> Result<Option<Bytes>, StoreError> {
        let insert = move |data: &mut Data, now| {
            let found = data.get(at, now).map(|entry| entry.value);
            if found.is_none() {
                data.put(at, &put, now);
            }
            found
        };
        self.operate("insert", at, insert).await
    }

    async fn read(&self, at: Address) -> Result<Option<Entry>, StoreError> {
        self.operate("read", at, move |data, now| data.get(at, now)).await
    }

    async fn swap(&self, at: Address, stamp: Stamp, put: Option<Put>) -> Result<bool, StoreError> {
        let swap = move |data: &mut Data, now| {
            let matches = data.get(at, now).is_some_and(|entry| stamp_of(&entry.value) == stamp);
            match &put {
                Some(put) if matches => data.put(at, put, now),
                None if matches => _ = data.values.remove(&at),
                _ => {}
            }
            matches
        };
        self.operate("swap", at, swap).await
    }

    async fn replicate(&self, at: Address, stamp: Stamp) -> Result<bool, StoreError> {
        // Only some worlds wait for replicas, since that wait also finds out about lost claims.
        if self.world.keys_per_day.is_multiple_of(2) {
            return Ok(true);
        }
        let is_there = move |data: &mut Data, now| {
            data.get(at, now).is_some_and(|entry| stamp_of(&entry.value) == stamp)
        };
        self.operate("replicate", at, is_there).await
    }

    async fn add_share(
        &self,
        at: Address,
        claim: CallId,
        amount: u64,
        limit: u64,
    ) -> Result<bool, StoreError> {
        let add = move |data: &mut Data, _| {
            let tally = data.tallies.entry(at).or_default();
            let more = amount.saturating_sub(tally.get(&claim).copied().unwrap_or(0));
            let fits = more == 0 || tally.values().sum::<u64>() + more <= limit;
            if fits {
                *tally.entry(claim).or_default() += more;
            }
            fits
        };
        self.operate("add share", at, add).await
    }

    async fn remove_share(&self, at: Address, claim: CallId) -> Result<(), StoreError> {
        let remove =
            move |data: &mut Data, _| _ = data.tallies.entry(at).or_default().remove(&claim);
        self.operate("remove share", at, remove).await
    }

    async fn scan(&self, _: Option<String>) -> Result<Page, StoreError> {
        Err(StoreError::NotApplied("the guard never scans".into()))
    }
}
