//! The PostgreSQL store. Every statement is a transaction of its own, has no name and needs no session
//! state, so that a pooler may run each on another connection.

mod batch;
mod connection;
mod failure;
mod lane;
mod monitor;
mod pool;
mod purge;
mod server;
mod settings;
mod target;
mod tls;
mod verifier;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{task::JoinSet, time::Instant};

pub use self::target::Target;
use self::{
    batch::{Found, Kind, Operation},
    lane::{Lane, Worker},
    pool::{Need, Pool, WALK_LIMIT},
    purge::Purge,
    server::Server,
};
use super::{
    Address, COUNTER_TTL, Engine, Entry, HEAD_SIZE, Health, INDEX_PAGE, Listed, Listing, Options,
    Page, Place, Put, Query, SCAN_STEP, Space, StoreError,
};
use crate::base::{
    digest::{CallId, RecordId},
    revision::Revision,
};

/// An operation that moves more bytes than this takes the lane for large ones.
const SMALL: usize = 32 << 10;
/// How much of a value an insert brings back. The server sends its reply before it commits, so a
/// long reply to a proxy that has frozen would keep the whole batch's rows locked.
const INLINE: usize = 2048;

pub struct Postgres {
    pool: Arc<Pool>,
    writes: Lane,
    /// Apart from the writes, so that they need not wait for a commit.
    reads: Lane,
    large: Lane,
    /// What an idle proxy does too.
    chores: Lane,
    /// Listings from the start of an index, which nothing else must wait behind.
    walks: Lane,
    purge: Purge,
    namespace: String,
    /// They end with the store.
    _tasks: JoinSet<()>,
}

impl Postgres {
    pub fn new(target: Target, options: &Options, health: Arc<Health>) -> Self {
        let (pool, mut tasks) =
            (Pool::new(Server::new(target, options.timeout, health)), JoinSet::new());
        tasks.spawn(monitor::run(pool.clone()));
        let mut lane =
            |count, need| Lane::start(Worker { pool: pool.clone(), need }, count, &mut tasks);
        Self {
            // With two workers, one batch runs while the other waits for the disk.
            writes: lane(2, Need::Urgent),
            reads: lane(1, Need::Urgent),
            large: lane(2, Need::Urgent),
            chores: lane(1, Need::Chore),
            walks: lane(1, Need::Walk),
            purge: Purge::default(),
            namespace: options.namespace.clone(),
            pool,
            _tasks: tasks,
        }
    }

    pub async fn purge(&self) {
        self.purge.run(&self.pool).await;
    }

    /// No namespace contains a zero byte, so the keys of each sort together.
    fn key(&self, Address(space, id): Address) -> Vec<u8> {
        [self.namespace.as_bytes(), &[0, space as u8], &id.0].concat()
    }

    fn operation(&self, kind: Kind, at: Address) -> Operation {
        Operation { is_chore: at.0 == Space::Marks, ..Operation::new(kind, self.key(at)) }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.pool.server.timeout
    }

    async fn run(&self, operation: Operation, deadline: Instant) -> Result<Vec<Found>, StoreError> {
        let writes = operation.kind.writes();
        if writes && let Some(cause) = self.pool.server.refusal() {
            return Err(StoreError::NotApplied(cause.into()));
        }
        let lane = match writes {
            _ if operation.is_chore => &self.chores,
            _ if operation.size() > SMALL => &self.large,
            true => &self.writes,
            false => &self.reads,
        };
        let result = lane.run(operation, deadline).await;
        if writes && result.is_err() {
            self.pool.server.write_failed();
        }
        result
    }

    /// Whether the write was done.
    async fn write(&self, operation: Operation) -> Result<bool, StoreError> {
        Ok(self.run(operation, self.deadline()).await?.is_empty())
    }

    /// Tries a small read first, since most values are small whatever the limit.
    async fn fetch(
        &self,
        at: Address,
        limit: usize,
        deadline: Instant,
    ) -> Result<Option<Entry>, StoreError> {
        let mut bound = limit.min(SMALL);
        loop {
            let read = Operation { bound: bound as u64, ..self.operation(Kind::Read, at) };
            match self.run(read, deadline).await?.pop().map(|found| found.entry) {
                Some(entry) if entry.value.len() == bound && bound < limit => bound = limit,
                found => return Ok(found),
            }
        }
    }
}

impl Engine for Postgres {
    async fn insert(
        &self,
        at: Address,
        put: Put,
        limit: usize,
    ) -> Result<Option<Bytes>, StoreError> {
        let (deadline, bound) = (self.deadline(), limit.min(INLINE));
        // A long value may be gone by the time that it is read, but hardly twice.
        for _ in 0..3 {
            let mut head = None;
            if !self.pool.server.takes_writes() {
                head = self.fetch(at, bound, deadline).await?;
            }
            if head.is_none() {
                let insert = Operation { bound: bound as u64, ..self.operation(Kind::Insert, at) };
                head = self.run(insert.with(put.clone()), deadline).await?.pop().map(|it| it.entry);
            }
            if head.as_ref().is_none_or(|it| it.value.len() < bound || bound == limit) {
                return Ok(head.map(|it| it.value));
            }
            let whole = self.fetch(at, limit, deadline).await;
            if let Some(entry) = whole.map_err(|error| StoreError::Occupied(error.to_string()))? {
                return Ok(Some(entry.value));
            }
        }
        Err(StoreError::Occupied("the value changed each time it was read".into()))
    }

    async fn read(&self, at: Address, limit: usize) -> Result<Option<Entry>, StoreError> {
        self.fetch(at, limit, self.deadline()).await
    }

    async fn swap(
        &self,
        at: Address,
        revision: Revision,
        put: Option<Put>,
    ) -> Result<bool, StoreError> {
        let operation = match put {
            Some(put) => self.operation(Kind::Swap, at).with(put),
            None => self.operation(Kind::Delete, at),
        };
        self.write(Operation { token: revision.into(), ..operation }).await
    }

    async fn charge(
        &self,
        at: Address,
        claim: CallId,
        amount: u64,
        limit: u64,
    ) -> Result<bool, StoreError> {
        let (charge, ttl) = (self.operation(Kind::Charge, at), Some(COUNTER_TTL));
        self.write(Operation { token: claim.0.into(), ttl, amount, bound: limit, ..charge }).await
    }

    async fn refund(&self, at: Address, claim: CallId) -> Result<(), StoreError> {
        let refund = Operation { token: claim.0.into(), ..self.operation(Kind::Refund, at) };
        self.write(refund).await.map(drop)
    }

    async fn scan(&self, cursor: Option<String>) -> Result<Page, StoreError> {
        let first = cursor.map_or(Ok(RecordId([0; 16])), |cursor| cursor.parse());
        let first = Address(Space::Records, first.map_err(|_| StoreError::BadCursor)?);
        let scan = Operation {
            token: self.key(Address(Space::Records, RecordId([0xff; 16]))),
            amount: SCAN_STEP as u64 + 1,
            bound: HEAD_SIZE as u64,
            ..self.operation(Kind::Scan, first)
        };
        let found = self.run(scan, self.deadline()).await?;
        let next = found.get(SCAN_STEP).map(|found| found.id.to_string());
        let entries = found.into_iter().take(SCAN_STEP).map(|found| (found.id, found.entry));
        let live = entries.filter(|(_, entry)| entry.ttl_remaining != Some(Duration::ZERO));
        Ok(Page { entries: live.collect(), next })
    }

    async fn list(
        &self,
        Query { space, after, is_due_only, listing }: Query,
    ) -> Result<Listed, StoreError> {
        let after = after.unwrap_or(Place::FIRST);
        let list = Operation {
            amount: INDEX_PAGE as u64,
            bound: is_due_only.into(),
            due: Some(after.due as i64),
            ..self.operation(Kind::List, Address(space, after.id))
        };
        let found = match listing {
            Listing::Recent => self.chores.run(list, self.deadline()).await?,
            // A walk must not keep an operator waiting for a server that is down.
            _ if !self.pool.server.is_up() => self.walks.run(list, self.deadline()).await?,
            _ => self.walks.run(list, self.deadline() + WALK_LIMIT).await?,
        };
        // All operations share one type of row, which has no column for `due`. So a listing returns
        // it in the column `remaining`, which is read into `ttl_remaining`.
        let place = |Found { id, entry }| Place {
            due: entry.ttl_remaining.unwrap_or_default().as_millis() as u64,
            id,
        };
        Ok(Listed { places: found.into_iter().map(place).collect(), shard_error: None })
    }
}
