//! The store on Redis or Valkey: one server, a Sentinel group or a Cluster.

mod link;
mod node;
mod reply;
mod request;
mod scripts;
mod target;
mod topology;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use redis::{Cmd, FromRedisValue, RedisWrite, Value};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub use self::target::{Access, Layout, Target};
use self::{
    link::FULL_BATCH,
    reply::parse,
    request::{Form, Lane},
    scripts::{CHARGE, INSERT, READ, REFUND, SWAP, Script, TOUCH},
    topology::Topology,
};
use super::{
    Address, COUNTER_TTL, Engine, Entry, HEAD_SIZE, Health, Options, Page, Put, SCAN_STEP, Space,
    StoreError, millis,
};
use crate::base::{
    digest::{CallId, RecordId},
    revision::Revision,
};

pub struct Redis {
    topology: Arc<Topology>,
    namespace: String,
    _watcher: AbortOnDropHandle<()>,
}

impl Redis {
    pub fn new(target: Target, options: &Options, health: Arc<Health>) -> Self {
        let topology = Arc::new(Topology::new(target, options));
        Self {
            _watcher: AbortOnDropHandle::new(tokio::spawn(topology.clone().watch(health))),
            topology,
            namespace: options.namespace.clone(),
        }
    }

    pub fn waits_for_replicas(&self) -> bool {
        self.topology.wait_replicas > 0
    }

    pub async fn replicate(&self, at: Address, revision: Revision) -> Result<bool, StoreError> {
        let arguments = |script: &mut Cmd| _ = script.arg(&revision[..]);
        self.script(Lane::Replicated, &TOUCH, at, arguments).await
    }

    /// `namespace:r:id`. With no hash tag, one caller's records spread over a cluster's shards.
    fn key(&self, Address(space, id): Address) -> Vec<u8> {
        let mut digits = [0; 32];
        _ = hex::encode_to_slice(id.0, &mut digits);
        [self.namespace.as_bytes(), &[b':', space as u8, b':'], &digits].concat()
    }

    async fn script<T: FromRedisValue>(
        &self,
        lane: Lane,
        script: &Script,
        at: Address,
        arguments: impl Fn(&mut Cmd) + Sync,
    ) -> Result<T, StoreError> {
        let key = self.key(at);
        let command = |form| {
            let mut command = script.call(form, &key);
            arguments(&mut command);
            command
        };
        parse(self.topology.request(lane, &key, Form::ScriptDigest, command).await?)
    }
}

impl Engine for Redis {
    async fn insert(
        &self,
        at: Address,
        put: Put,
        _limit: usize,
    ) -> Result<Option<Bytes>, StoreError> {
        let key = self.key(at);
        let command = |form| match form {
            Form::Command => {
                let mut set = Cmd::with_capacity(7, key.len() + put.value.len() + 32);
                write_put(set.arg("SET").arg(&key[..]), &put).arg("NX").arg("GET").take()
            }
            script => write_put(&mut INSERT.call(script, &key), &put).take(),
        };
        let is_old = self.topology.is_old.load(Relaxed);
        let form = if is_old { Form::ScriptDigest } else { Form::Command };
        let found = self.topology.request(Lane::Main, &key, form, command).await?;
        Ok(parse::<Option<Vec<u8>>>(found)?.map(Bytes::from))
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
        let arguments = |script: &mut Cmd| {
            script.arg(&revision[..]);
            put.iter().for_each(|put| _ = write_put(script, put));
        };
        let is_large = put.as_ref().is_some_and(|put| put.value.len() >= FULL_BATCH);
        self.script(if is_large { Lane::Bulk } else { Lane::Main }, &SWAP, at, arguments).await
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

    /// The cursor is a shard's number and that shard's own cursor.
    async fn scan(&self, cursor: Option<String>) -> Result<Page, StoreError> {
        let cursor = cursor.as_deref().unwrap_or("0-0").split_once('-');
        let (shard, position): (usize, u64) = cursor
            .and_then(|(shard, position)| shard.parse().ok().zip(position.parse().ok()))
            .ok_or(StoreError::BadCursor)?;
        let primaries = self.topology.primaries().await?;
        let node = primaries.get(shard).ok_or(StoreError::BadCursor)?;

        let prefix = format!("{}:{}:", self.namespace, Space::Records as u8 as char);
        let pattern = format!("{prefix}{}", "?".repeat(32));
        let options = ("MATCH", &pattern, "COUNT", SCAN_STEP);
        let (position, keys): (u64, Vec<String>) =
            node.ask(redis::cmd("SCAN").arg(position).arg(options)).await?;

        let deadline = Instant::now() + self.topology.timeout;
        let read = |key: &String| {
            let mut command = READ.call(Form::ScriptSource, key.as_bytes());
            command.arg(HEAD_SIZE);
            node.main.send(command, false, deadline)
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
            0 => (shard + 1 < primaries.len()).then(|| format!("{}-0", shard + 1)),
            _ => Some(format!("{shard}-{position}")),
        };
        Ok(Page { entries, next })
    }
}

/// The arguments of a `SET` after its key.
fn write_put<'c>(command: &'c mut Cmd, put: &Put) -> &'c mut Cmd {
    command.reserve_space_for_args([put.value.len(), 2, 20]);
    command.arg(&put.value[..]).arg(put.ttl.map(|ttl| ("PX", millis(ttl))))
}

fn entry((value, ttl, seconds, micros): (Vec<u8>, i64, u64, u64)) -> Entry {
    Entry {
        value: value.into(),
        ttl_remaining: u64::try_from(ttl).ok().map(Duration::from_millis),
        now: Duration::from_secs(seconds) + Duration::from_micros(micros),
    }
}
