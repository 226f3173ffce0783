//! The store on Redis or Valkey: one server, a Sentinel group or a Cluster.

mod connection;
mod failover;
mod gate;
mod index;
mod info;
mod keys;
mod link;
mod marker;
mod node;
mod queue;
mod reply;
mod request;
mod restore;
mod scripts;
mod sentinels;
mod tags;
mod target;
mod topology;
mod watch;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use bytes::Bytes;
use redis::{Cmd, FromRedisValue, Value};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub use self::target::{Access, Layout, Target};
use self::{
    node::Node,
    queue::{MAX_SENT_BYTES, Terms},
    reply::parse,
    request::Lane,
    scripts::{CHARGE, DELETE, Form, INSERT, READ, REFUND, REPLACE, Script, TOUCH},
    sentinels::{Proof, without_sentinels},
    topology::Topology,
};
use super::{
    Address, COUNTER_TTL, Engine, Entry, HEAD_SIZE, Health, Listed, Options, Page, Put, Query,
    SCAN_STEP, Space, StoreError,
    journal::{self, Slot},
    millis,
};
use crate::base::{
    digest::{CallId, RecordId},
    revision::{Revision, revision_of},
    sync::lock,
};

/// What a script that has written says of the index.
const LISTED: i64 = 1;
const NOT_LISTED: i64 = 2;

pub struct Redis {
    topology: Arc<Topology>,
    _tasks: [AbortOnDropHandle<()>; 3],
}

impl Redis {
    pub fn new(target: Target, options: &Options, health: Arc<Health>) -> Self {
        let topology = Arc::new(Topology::new(target, options, health));
        let tasks = [
            tokio::spawn(topology.clone().follow()),
            tokio::spawn(topology.clone().watch()),
            tokio::spawn(topology.clone().ask_sentinels()),
        ];
        Self { topology, _tasks: tasks.map(AbortOnDropHandle::new) }
    }

    /// Of the shard that holds `at`, so that a dead one holds up no recovery on the others.
    pub fn last_failure(&self, at: Address) -> Option<Instant> {
        match self.topology.known_primary(&self.topology.keys.of(at)) {
            Some(node) => *lock(&node.last_failure),
            None => Some(Instant::now()),
        }
    }

    pub fn waits_for_replicas(&self) -> bool {
        self.topology.wait_replicas > 0 || self.topology.may_be_replaced()
    }

    pub async fn replicate(&self, at: Address, revision: Revision) -> Result<bool, StoreError> {
        let arguments = |script: &mut Cmd| _ = script.arg(&revision[..]);
        let key = self.topology.keys.of(at);
        if self.topology.wait_replicas > 0 {
            let is_there = self.script::<bool>(Lane::Replicated, &TOUCH, at, arguments).await;
            if is_there.is_err()
                && let Some(node) = self.topology.known_primary(&key)
            {
                *lock(&node.replicated_at) = None;
            }
            if !is_there? {
                return Ok(false);
            }
        }
        match self.topology.proof(&key).await? {
            Proof::Given => Ok(true),
            Proof::OnNewPrimary => self.script(Lane::Main, &TOUCH, at, arguments).await,
            Proof::OnReplicas(node) => {
                let mut touch = TOUCH.call(Form::Source, &key);
                arguments(&mut touch);
                let reply = node.exchange(&node.replicated, &touch, Terms::default()).await;
                if reply.is_err() {
                    *lock(&node.replicated_at) = None;
                }
                parse(reply.map_err(without_sentinels)?)
            }
        }
    }

    pub async fn unlist(
        &self,
        space: Space,
        id: Option<RecordId>,
        due: RangeInclusive<u64>,
    ) -> Result<(), StoreError> {
        self.topology.unlist(space, id, due).await
    }

    fn add_to_journal(
        &self,
        Address(space, id): Address,
        key: &[u8],
        over: Slot,
        put: Option<Put>,
    ) {
        if space == Space::Records {
            self.topology.journals.push(key, journal::Entry { id, over, put, at: Instant::now() });
        }
    }

    /// What a node has is enough for a replay, even while it is being repaired or gets no claims.
    async fn read_if(
        &self,
        key: &[u8],
        limit: usize,
        applies: impl Fn(&Node) -> bool,
    ) -> Option<Bytes> {
        let node = self.topology.known_primary(key).filter(|node| applies(node))?;
        let mut command = READ.call(Form::Source, key);
        let read = Box::pin(node.ask::<Option<_>>(command.arg(limit - 1))).await;
        read.ok().flatten().map(|found| entry(found).value)
    }

    async fn script<T: FromRedisValue>(
        &self,
        lane: Lane,
        script: &Script,
        at: Address,
        arguments: impl Fn(&mut Cmd) + Sync,
    ) -> Result<T, StoreError> {
        let key = self.topology.keys.of(at);
        let command = |form| {
            let mut command = script.call(form, &key);
            arguments(&mut command);
            command
        };
        parse(self.topology.request(lane, &key, command, |_| {}).await?)
    }
}

impl Engine for Redis {
    async fn read_value(&self, at: Address, limit: usize) -> Result<Option<Bytes>, StoreError> {
        let key = self.topology.keys.of(at);
        // `insert` knows how to replay from a node that is not open yet.
        if self.topology.known_primary(&key).is_none_or(|node| node.gate.turn().is_none()) {
            return Ok(None);
        }
        let command = |_| {
            let mut command = Cmd::with_capacity(4, 32 + key.len());
            command.arg("GETRANGE").arg(&key[..]).arg("0").arg(limit - 1);
            command
        };
        let found: Vec<u8> =
            parse(self.topology.request(Lane::Main, &key, command, |_| {}).await?)?;
        Ok((!found.is_empty()).then(|| found.into()))
    }

    async fn insert(
        &self,
        at: Address,
        put: Put,
        limit: usize,
    ) -> Result<Option<Bytes>, StoreError> {
        let key = self.topology.keys.of(at);
        if let Some(found) =
            self.read_if(&key, limit, |it| it.gate.status().is_under_repair()).await
        {
            return Ok(Some(found));
        }

        let command = |form| {
            let mut command = INSERT.call_with_room(form, &key, put.value.len());
            self.topology.write_change(command.arg(limit - 1), at, &key, &[], Some(&put));
            command
        };
        let confirmed = |reply: &Value| {
            let tombstone = match reply {
                Value::Array(items) if let [_, Value::BulkString(it)] = &items[..] => {
                    Some(revision_of(it))
                }
                Value::Int(_) => None,
                // A repeated insert finds its own first run, whose reply was lost.
                Value::BulkString(found) if revision_of(found) == revision_of(&put.value) => None,
                _ => return,
            };
            self.add_to_journal(at, &key, Slot::Empty { tombstone }, Some(put.clone()));
        };
        let is_claim = at.0 == Space::Records && put.due.is_some();
        let lane = if is_claim { Lane::Claim } else { Lane::Main };
        let reply = match self.topology.request(lane, &key, command, confirmed).await {
            Ok(reply) => reply,
            Err(error) => {
                let gets_no_claims = |it: &Node| self.topology.eviction_refusal(it).is_some();
                return self.read_if(&key, limit, gets_no_claims).await.map(Some).ok_or(error);
            }
        };
        let (found, needs_listing) = match reply {
            Value::Int(listed) => (None, listed == NOT_LISTED),
            Value::Array(items) => (None, items.first() == Some(&Value::Int(NOT_LISTED))),
            found => {
                let found = Bytes::from(parse::<Vec<u8>>(found)?);
                let is_own = revision_of(&found) == revision_of(&put.value);
                (Some(found), is_own && put.due.is_some())
            }
        };
        if needs_listing {
            Box::pin(self.topology.enlist(at, &key, put.due)).await?;
        }
        Ok(found)
    }

    async fn read(&self, at: Address, limit: usize) -> Result<Option<Entry>, StoreError> {
        let whole = |script: &mut Cmd| _ = script.arg(limit - 1);
        let found: Option<_> = self.script(Lane::Main, &READ, at, whole).await?;
        Ok(found.map(entry))
    }

    async fn swap(
        &self,
        at: Address,
        revision: Revision,
        put: Option<Put>,
    ) -> Result<bool, StoreError> {
        let key = self.topology.keys.of(at);
        let (script, size) = put.as_ref().map_or((&DELETE, 0), |put| (&REPLACE, put.value.len()));
        let command = |form| {
            let mut command = script.call_with_room(form, &key, size);
            self.topology.write_change(
                command.arg(&revision[..]),
                at,
                &key,
                &revision,
                put.as_ref(),
            );
            command
        };
        let confirmed = |reply: &Value| {
            if matches!(reply, Value::Int(LISTED | NOT_LISTED)) {
                self.add_to_journal(at, &key, Slot::Value(revision), put.clone());
            }
        };
        let lane = if size >= MAX_SENT_BYTES { Lane::Bulk } else { Lane::Main };
        let result: i64 = parse(self.topology.request(lane, &key, command, confirmed).await?)?;
        if result == NOT_LISTED {
            Box::pin(self.topology.enlist(at, &key, put.and_then(|put| put.due))).await?;
        }
        Ok(result != 0)
    }

    async fn charge(
        &self,
        at: Address,
        claim: CallId,
        amount: u64,
        limit: u64,
    ) -> Result<bool, StoreError> {
        let ttl = millis(COUNTER_TTL);
        let arguments = |script: &mut Cmd| {
            script.arg(&claim.0[..]).arg(amount).arg(limit).arg(ttl);
        };
        self.script(Lane::Main, &CHARGE, at, arguments).await
    }

    async fn refund(&self, at: Address, claim: CallId) -> Result<(), StoreError> {
        let arguments = |script: &mut Cmd| _ = script.arg(&claim.0[..]);
        self.script(Lane::Main, &REFUND, at, arguments).await
    }

    /// The cursor is a shard's number, that shard's own cursor, and the server that gave it out.
    async fn scan(&self, cursor: Option<String>) -> Result<Page, StoreError> {
        let mut parts = cursor.as_deref().unwrap_or("0-0").splitn(3, '-');
        let mut number = || parts.next()?.parse::<u64>().ok();
        let (shard, position) = number().zip(number()).ok_or(StoreError::BadCursor)?;
        let (shard, issuer) = (shard as usize, parts.next());
        let primaries = self.topology.primaries().await?;
        let node = primaries.get(shard).ok_or(StoreError::BadCursor)?;

        let mut deadline = Instant::now() + self.topology.timeout;
        self.topology.await_admission(node, &mut deadline).await.map_err(StoreError::NotApplied)?;
        let turn = node.gate.turn();
        let server = crc16::State::<crc16::XMODEM>::calculate(
            node.gate.server().unwrap_or_default().as_bytes(),
        )
        .to_string();
        // Each run of a server has its own order of keys, so after a failover the shard starts again.
        let position = if issuer.is_none_or(|it| it == server) { position } else { 0 };

        let prefix = format!("{}:{}:", self.topology.keys.namespace, Space::Records as u8 as char);
        let pattern = format!("{prefix}{}", "?".repeat(32));
        let options = ("MATCH", &pattern, "COUNT", SCAN_STEP);
        let (position, keys): (u64, Vec<String>) =
            node.ask(redis::cmd("SCAN").arg(position).arg(options)).await?;

        let deadline = Instant::now() + self.topology.timeout;
        let read = |key: &String| {
            let mut command = READ.call(Form::Source, key.as_bytes());
            command.arg(HEAD_SIZE);
            node.main.send(command, Terms::default(), deadline)
        };
        let reads: Vec<_> = keys.iter().map(read).collect();
        let mut entries = Vec::new();
        for (key, read) in keys.iter().zip(reads) {
            let id = key.strip_prefix(&prefix).and_then(|id| id.parse::<RecordId>().ok());
            let found: Option<_> = match read.await? {
                // It has moved to another shard since the `SCAN`, or is not one of ours.
                Value::ServerError(e) if ["MOVED", "ASK", "WRONGTYPE"].contains(&e.code()) => None,
                reply => parse(reply)?,
            };
            entries.extend(id.zip(found.map(entry)));
        }
        let next = match position {
            _ if turn.is_none() || node.gate.turn() != turn => Some(format!("{shard}-0")),
            0 => (shard + 1 < primaries.len()).then(|| format!("{}-0", shard + 1)),
            _ => Some(format!("{shard}-{position}-{server}")),
        };
        Ok(Page { entries, next })
    }

    async fn list(&self, query: Query) -> Result<Listed, StoreError> {
        self.topology.list(query).await
    }
}

fn entry((value, ttl, seconds, micros): (Vec<u8>, i64, u64, u64)) -> Entry {
    Entry {
        value: value.into(),
        ttl_remaining: u64::try_from(ttl).ok().map(Duration::from_millis),
        now: Duration::from_secs(seconds) + Duration::from_micros(micros),
    }
}
