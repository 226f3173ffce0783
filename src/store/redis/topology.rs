//! Keeps track of which node is the primary for each key, and of how those nodes are.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{InfoDict, ServerError, Value, cmd};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::{info, warn};

use super::{
    node::Node,
    reply::{parse, refusal},
    target::{Layout, Target},
};
use crate::{
    base::sync::lock,
    store::{Health, Options, StoreError},
    telemetry::Metrics,
};

const LAST_SLOT: u16 = 16_383;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Failing requests bring the next check forward, but no closer than this to the last.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const EVICTION_CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub struct Topology {
    target: Target,
    pub timeout: Duration,
    pub wait_replicas: u16,
    /// Whether a server has not understood a command. `SET NX GET` came with Redis 7.
    pub is_old: AtomicBool,
    seeds: Vec<Arc<Node>>,
    /// The data nodes that have been named, by host and port.
    nodes: Mutex<HashMap<(String, u16), Arc<Node>>>,
    /// In the order of their slots. Empty until a sentinel or the cluster has answered.
    shards: watch::Sender<Vec<Shard>>,
    check_requested: Notify,
    source_is_stale: AtomicBool,
}

struct Shard {
    last_slot: u16,
    primary: Arc<Node>,
}

impl Topology {
    pub fn new(target: Target, options: &Options) -> Self {
        let timeout = options.timeout;
        let seed =
            |client: &redis::Client| Node::new(client.clone(), timeout, options.wait_replicas);
        let seeds: Vec<_> = target.seeds.iter().map(seed).collect();
        let shards = match target.layout {
            Layout::Single => seeds.iter().cloned().map(Shard::whole).collect(),
            Layout::Sentinel { .. } | Layout::Cluster => Vec::new(),
        };
        Self {
            target,
            timeout,
            wait_replicas: options.wait_replicas,
            is_old: AtomicBool::new(false),
            seeds,
            nodes: Mutex::default(),
            shards: watch::Sender::new(shards),
            check_requested: Notify::new(),
            source_is_stale: AtomicBool::new(false),
        }
    }

    pub fn known_primary(&self, key: &[u8]) -> Option<Arc<Node>> {
        Shard::find(&self.shards.borrow(), key)
    }

    /// Waits for one to be known.
    pub async fn primary(&self, key: &[u8], deadline: Instant) -> Result<Arc<Node>, StoreError> {
        let mut shards = self.shards.subscribe();
        _ = timeout_at(deadline, shards.wait_for(|all| Shard::find(all, key).is_some())).await;
        self.known_primary(key).ok_or_else(no_primary)
    }

    /// Each primary once, in the order of its first slot.
    pub async fn primaries(&self) -> Result<Vec<Arc<Node>>, StoreError> {
        self.primary(b"", Instant::now() + self.timeout).await?;
        Ok(self.known_primaries())
    }

    /// The node that a `MOVED` or `ASK` error names.
    pub fn redirected(&self, from: &Node, error: &ServerError) -> Result<Arc<Node>, StoreError> {
        let address = (error.details()).and_then(|d| d.split_once(' ')?.1.rsplit_once(':'));
        let named = address.and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (Layout::Cluster, Some((host, port))) = (&self.target.layout, named) else {
            let cause = format!("{}; is store.cluster set?", refusal(error));
            return Err(StoreError::NotApplied(cause));
        };
        self.check_soon();
        self.node(from, host, port)
    }

    pub fn check_soon(&self) {
        self.check_requested.notify_one();
    }

    /// For when a supposed primary turns out to be a replica, which answers pings all the same.
    pub fn ask_another_source(&self) {
        self.source_is_stale.store(true, Relaxed);
        self.check_soon();
    }

    /// Follows failovers and resharding, and reports the store's health. Never returns.
    pub async fn watch(self: Arc<Self>, health: Arc<Health>) {
        let (mut was_up, mut eviction_checked) = (None, None::<Instant>);
        // Moves on after each failure, because a source may be down, cut off or out of date.
        let mut source = 0;
        loop {
            source += usize::from(self.source_is_stale.swap(false, Relaxed));
            let (discovered, pinged) = (self.discover(source).await, self.ping().await);
            source += usize::from(discovered.is_err() || pinged.is_err());
            match &pinged {
                Ok(()) if was_up != Some(true) => info!("the store is reachable"),
                Err(error) if was_up != Some(false) => {
                    let error = discovered.as_ref().err().unwrap_or(error);
                    warn!(%error, "the store is unreachable; writes cannot be guarded");
                }
                _ => {}
            }
            was_up = Some(pinged.is_ok());
            health.checked(pinged.is_ok());
            if pinged.is_err() || matches!(discovered, Ok(true)) {
                eviction_checked = None;
            }
            if pinged.is_ok()
                && eviction_checked.is_none_or(|at| at.elapsed() > EVICTION_CHECK_INTERVAL)
            {
                self.check_eviction(&health.metrics).await;
                eviction_checked = Some(Instant::now());
            }
            sleep(MIN_CHECK_INTERVAL).await;
            if discovered.is_ok() {
                _ = timeout(CHECK_INTERVAL, self.check_requested.notified()).await;
            }
        }
    }

    /// Asks one node where the data is, and says whether the primaries have changed.
    async fn discover(&self, source: usize) -> Result<bool, StoreError> {
        let mut sources = self.seeds.clone();
        let shards = match &self.target.layout {
            Layout::Single => return Ok(false),
            Layout::Sentinel { master } => {
                let sentinel = &sources[source % sources.len()];
                let mut question = cmd("SENTINEL");
                let question = question.arg("GET-MASTER-ADDR-BY-NAME").arg(master);
                let unknown = || format!("the sentinel {} has no {master:?}", sentinel.address());
                let named: Option<(String, u16)> = sentinel.ask(question).await?;
                let (host, port) = named.ok_or_else(|| StoreError::NotApplied(unknown()))?;
                vec![Shard::whole(self.node(sentinel, &host, port)?)]
            }
            Layout::Cluster => {
                sources.extend(self.known_primaries());
                self.slots(&sources[source % sources.len()]).await?
            }
        };
        let addresses = |nodes: Vec<Arc<Node>>| -> Vec<String> {
            nodes.iter().map(|node| node.address().to_owned()).collect()
        };
        let before = addresses(self.known_primaries());
        self.shards.send_replace(shards);
        lock(&self.nodes).retain(|_, node| Arc::strong_count(node) > 1);
        let primaries = addresses(self.known_primaries());
        if primaries != before {
            info!(?primaries, "found the Redis primaries");
        }
        Ok(primaries != before)
    }

    async fn slots(&self, source: &Node) -> Result<Vec<Shard>, StoreError> {
        let ranges: Vec<Vec<Value>> = source.ask(cmd("CLUSTER").arg("SLOTS")).await?;
        let mut shards = Vec::new();
        for range in ranges {
            let mut fields = range.into_iter().skip(1);
            let last_slot = parse(fields.next().unwrap_or_default())?;
            let mut primary = parse::<Vec<Value>>(fields.next().unwrap_or_default())?.into_iter();
            let host: Option<String> = parse(primary.next().unwrap_or_default())?;
            let primary = self.node(
                source,
                &host.unwrap_or_default(),
                parse(primary.next().unwrap_or_default())?,
            )?;
            shards.push(Shard { last_slot, primary });
        }
        shards.sort_by_key(|shard| shard.last_slot);
        match shards.is_empty() {
            true => Err(StoreError::NotApplied("the cluster has no slots".into())),
            false => Ok(shards),
        }
    }

    /// An empty `host` is that of the node which named it.
    fn node(&self, named_by: &Node, host: &str, port: u16) -> Result<Arc<Node>, StoreError> {
        let host = match (host, named_by.address().rsplit_once(':')) {
            ("", Some((same_host, _))) => same_host,
            _ => host,
        };
        let mut nodes = lock(&self.nodes);
        if let Some(node) = nodes.get(&(host.to_owned(), port)) {
            return Ok(node.clone());
        }
        let client = (self.target.data_client(host, port)).map_err(StoreError::NotApplied)?;
        let node = Node::new(client, self.timeout, self.wait_replicas);
        nodes.insert((host.to_owned(), port), node.clone());
        Ok(node)
    }

    fn known_primaries(&self) -> Vec<Arc<Node>> {
        let mut primaries = Vec::new();
        for Shard { primary, .. } in &*self.shards.borrow() {
            if !primaries.iter().any(|known| Arc::ptr_eq(known, primary)) {
                primaries.push(primary.clone());
            }
        }
        primaries
    }

    async fn ping(&self) -> Result<(), StoreError> {
        let primaries = self.known_primaries();
        if primaries.is_empty() {
            return Err(no_primary());
        }
        for node in primaries {
            node.ask::<Value>(&cmd("PING")).await?;
        }
        Ok(())
    }

    /// Reads `INFO`, because managed services block `CONFIG`.
    async fn check_eviction(&self, metrics: &Metrics) {
        let mut may_evict = false;
        for node in self.known_primaries() {
            let info = node.ask::<InfoDict>(cmd("INFO").arg("memory")).await.ok();
            let policy = info.and_then(|info| info.get::<String>("maxmemory_policy"));
            if let Some(policy) = policy.filter(|policy| policy != "noeviction") {
                may_evict = true;
                if metrics.store_may_evict.get() == 0 {
                    warn!(
                        node = node.address(),
                        policy,
                        "Redis may evict records, and their writes could then run twice; \
                         set maxmemory-policy to noeviction"
                    );
                }
            }
        }
        metrics.store_may_evict.set(may_evict.into());
    }
}

impl Shard {
    fn whole(primary: Arc<Node>) -> Self {
        let last_slot = LAST_SLOT;
        Self { last_slot, primary }
    }

    fn find(shards: &[Self], key: &[u8]) -> Option<Arc<Node>> {
        let index = match shards {
            [_] => 0,
            _ => {
                let slot = crc16::State::<crc16::XMODEM>::calculate(key) & LAST_SLOT;
                shards.partition_point(|shard| shard.last_slot < slot)
            }
        };
        shards.get(index).map(|shard| shard.primary.clone())
    }
}

fn no_primary() -> StoreError {
    StoreError::NotApplied("no Redis primary is known".into())
}
