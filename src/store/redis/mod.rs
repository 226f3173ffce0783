//! The store on Redis or Valkey: one server, a Sentinel group or a Cluster.
//!
//! Commands are routed here and not by the `redis` crate's cluster and Sentinel clients, because
//! `WAIT` needs a second connection to the very node that took a write, and because the guard
//! needs to know whether a failed command can still run.

mod node;
mod request;
mod target;
mod topology;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use redis::{FromRedisValue, Value};
use tokio_util::task::AbortOnDropHandle;

pub use self::target::Target;
use self::{
    request::{Batch, Lane, Script},
    topology::Topology,
};
use super::{
    Address, Entry, HEAD_SIZE, Health, Page, Put, SCAN_STEP, Space, Stamp, Store, StoreError,
    TALLY_LIFE, millis,
};
use crate::{
    config,
    digest::{CallId, RecordId},
};

/// Leaves a script unless the value has the stamp in `ARGV[1]`, padded as `stamp_of` pads.
const IF_STAMPED: &str = r"
    local head = redis.call('GETRANGE', KEYS[1], '0', '8')
    if head ~= ARGV[1] and (head .. string.rep('\0', 9 - #head) ~= ARGV[1]
        or redis.call('EXISTS', KEYS[1]) == 0) then return 0 end";

static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local life, time = redis.call('PTTL', KEYS[1]), redis.call('TIME')
        if life == -2 then return false end
        return {redis.call('GETRANGE', KEYS[1], '0', ARGV[1]), life, time[1], time[2]}"])
});
static SWAP: LazyLock<Script> = LazyLock::new(|| {
    let swap = r"
        if ARGV[2] then redis.call('SET', KEYS[1], unpack(ARGV, 2)) else redis.call('DEL', KEYS[1]) end
        return 1";
    Script::new(&[IF_STAMPED, swap])
});
/// Writes the value's stamp over itself. `WAIT` covers only its own connection's writes, but
/// replicas apply writes in order, so one that has this write has the value too.
static TOUCH: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[IF_STAMPED, "redis.call('SETRANGE', KEYS[1], '0', head) return 1"])
});
static ADD_SHARE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local held = redis.call('HMGET', KEYS[1], ARGV[1], 'total')
        local more = ARGV[2] - (held[1] or 0)
        if more <= 0 then return 1 end
        local total = (held[2] or 0) + more
        if total > tonumber(ARGV[3]) then return 0 end
        redis.call('HSET', KEYS[1], ARGV[1], ARGV[2], 'total', string.format('%d', total))
        redis.call('PEXPIRE', KEYS[1], ARGV[4])
        return 1"])
});
static REMOVE_SHARE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local held = redis.call('HGET', KEYS[1], ARGV[1])
        if not held then return 0 end
        redis.call('HDEL', KEYS[1], ARGV[1])
        redis.call('HINCRBY', KEYS[1], 'total', '-' .. held)
        return 1"])
});

pub struct Redis {
    topology: Arc<Topology>,
    namespace: String,
    _watcher: AbortOnDropHandle<()>,
}

impl Redis {
    pub fn new(target: Target, settings: &config::Store, health: Arc<Health>) -> Self {
        let topology = Arc::new(Topology::new(target, settings));
        Self {
            _watcher: AbortOnDropHandle::new(tokio::spawn(topology.clone().watch(health))),
            topology,
            namespace: settings.namespace.clone(),
        }
    }

    pub fn waits_for_replicas(&self) -> bool {
        self.topology.wait_replicas > 0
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
        arguments: impl Fn(&mut redis::Cmd) + Sync,
    ) -> Result<T, StoreError> {
        let key = self.key(at);
        let batch = |batch: &mut Batch| batch.script(script, &key, &arguments);
        let mut replies = self.topology.request(lane, &key, batch).await?;
        parse(replies.pop())
    }
}

impl Store for Redis {
    async fn insert(&self, at: Address, put: Put) -> Result<Option<Bytes>, StoreError> {
        let key = self.key(at);
        // Two commands in one round trip. `SET NX GET` would need Redis 7, and on a full or
        // read-only server it fails even when there is an answer to replay.
        let batch = |batch: &mut Batch| {
            batch.command("SET", |set| write_put(set.arg(&key[..]), &put, Some("NX")));
            batch.command("GET", |get| _ = get.arg(&key[..]));
        };
        for _ in 0..3 {
            let mut replies = self.topology.request(Lane::Main, &key, batch).await?;
            match (replies.pop(), replies.pop()) {
                (_, Some(Value::Okay)) => return Ok(None),
                (Some(Value::BulkString(found)), _) => return Ok(Some(found.into())),
                // What stopped the `SET` was gone by the time of the `GET`.
                (Some(Value::Nil), Some(Value::Nil)) => {}
                (get, set) => _ = (parse::<Value>(set)?, parse::<Value>(get)?),
            }
        }
        Err(StoreError::NotApplied("the key keeps changing".into()))
    }

    async fn read(&self, at: Address) -> Result<Option<Entry>, StoreError> {
        let whole = |script: &mut redis::Cmd| _ = script.arg(-1);
        let found: Option<_> = self.script(Lane::Main, &READ, at, whole).await?;
        Ok(found.map(entry))
    }

    async fn swap(&self, at: Address, stamp: Stamp, put: Option<Put>) -> Result<bool, StoreError> {
        let arguments = |script: &mut redis::Cmd| {
            script.arg(&stamp[..]);
            put.iter().for_each(|put| write_put(script, put, None));
        };
        self.script(Lane::Main, &SWAP, at, arguments).await
    }

    async fn replicate(&self, at: Address, stamp: Stamp) -> Result<bool, StoreError> {
        let arguments = |script: &mut redis::Cmd| _ = script.arg(&stamp[..]);
        self.script(Lane::Replicated, &TOUCH, at, arguments).await
    }

    async fn add_share(
        &self,
        at: Address,
        claim: CallId,
        amount: u64,
        limit: u64,
    ) -> Result<bool, StoreError> {
        let life = millis(TALLY_LIFE);
        let arguments = |script: &mut redis::Cmd| {
            script.arg(&claim.0[..]).arg(amount).arg(limit).arg(life);
        };
        self.script(Lane::Main, &ADD_SHARE, at, arguments).await
    }

    async fn remove_share(&self, at: Address, claim: CallId) -> Result<(), StoreError> {
        let arguments = |script: &mut redis::Cmd| _ = script.arg(&claim.0[..]);
        self.script(Lane::Main, &REMOVE_SHARE, at, arguments).await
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
        let scan = |batch: &mut Batch| {
            let options = ("MATCH", &pattern, "COUNT", SCAN_STEP);
            batch.command("SCAN", |scan| _ = scan.arg(position).arg(options));
        };
        let mut replies = self.topology.request_from(node, scan).await?;
        let (position, keys): (u64, Vec<String>) = parse(replies.pop())?;

        let read = |batch: &mut Batch| {
            for key in &keys {
                batch.script(&READ, key.as_bytes(), |script| _ = script.arg(HEAD_SIZE));
            }
        };
        let replies = match keys.is_empty() {
            true => Vec::new(),
            false => self.topology.request_from(node, read).await?,
        };
        replies.iter().try_for_each(check_listed)?;
        // A key that has expired or moved to another shard since the `SCAN` is left out.
        let entries = keys.iter().zip(replies).filter_map(|(key, reply)| {
            let id: RecordId = key.strip_prefix(&prefix)?.parse().ok()?;
            Some((id, entry(parse(Some(reply)).ok()?)))
        });
        let next = match position {
            0 => (shard + 1 < primaries.len()).then(|| format!("{}-0", shard + 1)),
            _ => Some(format!("{shard}-{position}")),
        };
        let entries = entries.collect();
        Ok(Page { entries, next })
    }
}

/// The arguments of a `SET` after its key.
fn write_put(command: &mut redis::Cmd, put: &Put, condition: Option<&str>) {
    let life = put.life.map(|life| ("PX", millis(life)));
    command.arg(&put.value[..]).arg(life).arg(condition);
}

/// Fails for an error that is about the server, and not about the one key.
fn check_listed(reply: &Value) -> Result<(), StoreError> {
    match reply {
        Value::ServerError(error) if !["MOVED", "ASK", "WRONGTYPE"].contains(&error.code()) => {
            Err(node::refused(error))
        }
        _ => Ok(()),
    }
}

fn entry((value, life, seconds, micros): (Vec<u8>, i64, u64, u64)) -> Entry {
    Entry {
        value: value.into(),
        life: u64::try_from(life).ok().map(Duration::from_millis),
        now: Duration::from_secs(seconds) + Duration::from_micros(micros),
    }
}

fn parse<T: FromRedisValue>(reply: Option<Value>) -> Result<T, StoreError> {
    match reply.unwrap_or_default() {
        Value::ServerError(error) => Err(node::refused(&error)),
        // The error would quote the reply, which may be somebody's answer.
        value => T::from_redis_value(value).map_err(|_| StoreError::Unreadable),
    }
}
