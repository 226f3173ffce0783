//! A store that keeps what it has applied, at the end of a network that does anything else.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::world::Process;
use crate::{
    base::{
        digest::{CallId, RecordId},
        revision::{Revision, revision_of},
        sync::lock,
    },
    ledger::{Item, address},
    record::{Record, RecordStatus},
    store::{
        Address, Entry, INDEX_PAGE, Listed, Page, Place, Put, Query, Space, Store, StoreError,
    },
};

#[derive(Default)]
pub struct Data {
    /// Each with its expiry.
    pub values: BTreeMap<Address, (Bytes, Option<Duration>)>,
    pub index: BTreeMap<Address, u64>,
    counters: BTreeMap<Address, BTreeMap<CallId, u64>>,
    /// Where a second copy of an operation that worked came, or will come, late.
    pub doubled: BTreeSet<Address>,
    /// Where an operator has released an answer, after which nobody was watching for late claims.
    pub reopened: BTreeSet<Address>,
    /// How often the record at an address has been released by an operator, or has expired.
    ended: BTreeMap<Address, usize>,
    /// Whether an operator has removed a record whose lease was live.
    pub freed_while_running: bool,
    /// The record whose revision the operator is sending, and whether another has been settled.
    pub decided_on: Option<(RecordId, Record)>,
    pub settled_another: bool,
    /// How often an operator's write has reached each address.
    pub edited: BTreeMap<Address, usize>,
    /// How many operations have been asked for, and how many reported as failed.
    pub operations: usize,
    pub failures: usize,
    /// Makes the next operation time out, and land that much later.
    pub next_delay: Option<Duration>,
}

impl Data {
    pub fn get(&self, at: Address, now: Duration) -> Option<Entry> {
        let (value, expiry) = self.values.get(&at)?;
        let ttl_remaining = expiry.map(|expiry| expiry.saturating_sub(now));
        (ttl_remaining != Some(Duration::ZERO)).then(|| Entry {
            value: value.clone(),
            ttl_remaining,
            now,
        })
    }

    pub fn record(&self, id: RecordId, now: Duration) -> Option<Record> {
        match self.get(address(id), now)?.into() {
            Item::Record(record) => Some(*record),
            Item::Reference(_) | Item::Unreadable => None,
        }
    }

    /// Goes up each time that a key is lawfully free to run again, whatever ran before.
    pub fn generation(&self, id: RecordId, now: Duration) -> usize {
        let at = address(id);
        let has_expired = self.values.contains_key(&at) && self.get(at, now).is_none();
        self.ended.get(&at).unwrap_or(&0) + usize::from(has_expired)
    }

    fn release(&mut self, at: Address, now: Duration) {
        if let Some(record) = self.record(at.1, now) {
            self.freed_while_running |= record.status() == RecordStatus::Running;
            self.reopened.extend(record.answer().map(|_| at));
            *self.ended.entry(at).or_default() += 1;
        }
    }

    fn put(&mut self, at: Address, put: &Put, now: Duration) {
        if at.0 == Space::Records {
            self.ended.insert(at, self.generation(at.1, now));
        }
        // As in a Redis Cluster at its worst, a place is never given up with its value.
        self.index.extend(put.due.map(|due| (at, due.at(now.as_millis() as i64) as u64)));
        self.values.insert(at, (put.value.clone(), put.ttl.map(|ttl| now + ttl)));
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
        let is_cut_off = *lock(&self.cut_off_until) > Instant::now();
        world.state().data.operations += 1;
        let delay = world.state().data.next_delay.take();
        let result = match world.fault(1, 8) {
            _ if let Some(delay) = delay => {
                tokio::spawn(sleep(delay).map(move |()| _ = apply()));
                lost()
            }
            _ if is_cut_off => {
                sleep(world.up_to(1_000)).await;
                lost()
            }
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
                tokio::spawn(sleep(world.up_to(20_000)).map(move |()| _ = apply()));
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

    async fn swap(
        &self,
        at: Address,
        revision: Revision,
        put: Option<Put>,
    ) -> Result<bool, StoreError> {
        let is_operator = self.is_operator;
        let decided_on = self.world.state().data.decided_on.clone();
        let seen = decided_on.filter(|(id, _)| is_operator && address(*id) == at).map(|it| it.1);
        let swap = move |data: &mut Data, now| {
            let before = seen.as_ref().and_then(|_| data.record(at.1, now));
            let matches =
                data.get(at, now).is_some_and(|entry| revision_of(&entry.value) == revision);
            match &put {
                Some(put) if matches => {
                    *data.edited.entry(at).or_default() += usize::from(is_operator);
                    data.put(at, put, now);
                }
                None if matches => {
                    let is_done = data.record(at.1, now).is_some_and(|it| it.answer().is_some());
                    if is_operator || is_done {
                        data.release(at, now);
                    }
                    data.values.remove(&at);
                }
                _ => {}
            }
            if let Some((seen, before)) = seen.as_ref().zip(before) {
                let is_done = |it: &Record| it.answer().is_some();
                let is_settled =
                    data.record(at.1, now).is_none_or(|it| is_done(&it) != is_done(&before));
                let about = |it: &Record| (it.call(), is_done(it), it.checkpoint().cloned());
                data.settled_another |= is_settled && about(seen) != about(&before);
            }
            matches
        };
        self.operate("swap", at, swap).await
    }

    async fn replicate(&self, at: Address, revision: Revision) -> Result<bool, StoreError> {
        // Only some worlds wait for replicas, since that wait also finds out about lost claims.
        if self.world.keys_per_day.is_multiple_of(2) {
            return Ok(true);
        }
        let is_there = move |data: &mut Data, now| {
            data.get(at, now).is_some_and(|entry| revision_of(&entry.value) == revision)
        };
        self.operate("replicate", at, is_there).await
    }

    async fn charge(
        &self,
        at: Address,
        claim: CallId,
        amount: u64,
        limit: u64,
    ) -> Result<bool, StoreError> {
        let add = move |data: &mut Data, _| {
            let counter = data.counters.entry(at).or_default();
            let more = amount.saturating_sub(counter.get(&claim).copied().unwrap_or(0));
            let fits = more == 0 || counter.values().sum::<u64>() + more <= limit;
            if fits {
                *counter.entry(claim).or_default() += more;
            }
            fits
        };
        self.operate("charge", at, add).await
    }

    async fn refund(&self, at: Address, claim: CallId) -> Result<(), StoreError> {
        let remove =
            move |data: &mut Data, _| _ = data.counters.entry(at).or_default().remove(&claim);
        self.operate("refund", at, remove).await
    }

    async fn list(
        &self,
        Query { space, after, is_due_only, .. }: Query,
    ) -> Result<Listed, StoreError> {
        let list = move |data: &mut Data, now: Duration| {
            let places = data
                .index
                .iter()
                .filter(|(at, _)| at.0 == space)
                .map(|(at, &due)| Place { due, id: at.1 });
            let is_wanted = |it: &Place| {
                Some(*it) > after && (!is_due_only || it.due <= now.as_millis() as u64)
            };
            let mut places: Vec<_> = places.filter(is_wanted).collect();
            places.sort();
            places.truncate(INDEX_PAGE);
            Listed { places, shard_error: None }
        };
        self.operate("list", Address(space, RecordId([0; 16])), list).await
    }

    async fn unlist(
        &self,
        space: Space,
        id: Option<RecordId>,
        due: RangeInclusive<u64>,
    ) -> Result<(), StoreError> {
        let is_meant = move |at: &Address| at.0 == space && id.is_none_or(|id| id == at.1);
        let unlist = move |data: &mut Data, _| {
            data.index.retain(|at, place| !is_meant(at) || !due.contains(place))
        };
        self.operate("unlist", Address(space, id.unwrap_or(RecordId([0; 16]))), unlist).await
    }

    async fn scan(&self, _: Option<String>) -> Result<Page, StoreError> {
        Err(StoreError::NotApplied("the guard never scans".into()))
    }
}
