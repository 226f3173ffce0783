//! Asks all sentinels who the primary is, so that none is believed alone.
//!
//! A primary that is cut off goes on taking writes, and a sentinel beside it goes on naming it. The
//! others promote a replica that lacks those writes, and a proxy on this side could not put them
//! back. So a claim counts once most sentinels have answered after it was made. If they do not, it
//! must reach every replica that could be promoted. If the file lists too few sentinels to tell,
//! it must reach one, which shows that the primary is not cut off from them all.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use redis::cmd;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{Layout, Topology, gate::Status, info::Info, node::Node};
use crate::{base::sync::lock, store::StoreError};

/// While no claim is waiting, the sentinels get this many questions a second between them.
const IDLE_RATE: u32 = 4;
/// Each must still be asked well within the pause that follows a failover.
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps claims from hammering a sentinel that refuses the question.
const FAILURE_PAUSE: Duration = Duration::from_millis(100);

/// A host and a port.
type Name = (String, u16);

pub struct Sentinels {
    /// In the order of the seeds.
    views: watch::Sender<Vec<View>>,
    /// The claims that come while a question is under way share the next one.
    hurry: watch::Sender<()>,
    /// The last of [`Topology::with_replicas`], and how many replicas it waits for.
    waiter: Mutex<Option<(u16, Arc<Node>)>>,
}

/// What a sentinel has last said.
#[derive(Clone, Default)]
struct View {
    asked: Option<Instant>,
    primary: Option<Name>,
    error: Option<String>,
    /// This outlasts a failure.
    group: Option<Group>,
}

/// How many of each a sentinel knows, reachable or not.
#[derive(Clone, Copy, PartialEq)]
struct Group {
    replicas: u16,
    sentinels: usize,
}

/// What shows that a claim will outlast a failover.
pub enum Proof {
    /// Nothing more is needed.
    Given,
    /// There has just been one. The claim must be on the new primary.
    OnNewPrimary,
    /// It must be written again over this node's `replicated` link.
    OnReplicas(Arc<Node>),
}

impl Sentinels {
    pub fn new(count: usize) -> Self {
        let views = watch::Sender::new(vec![View::default(); count]);
        Self { views, hurry: watch::Sender::new(()), waiter: Mutex::default() }
    }

    /// The primary that most name. While there is none such, `is_preferred` chooses.
    pub fn primary(&self, is_preferred: impl Fn(&Name) -> bool) -> Result<Name, StoreError> {
        let views = self.views.borrow();
        let mut named = views.iter().filter_map(|it| it.primary.as_ref());
        let chosen = agreed(&views, None).or(named.clone().find(|it| is_preferred(it)));
        chosen.or(named.next()).cloned().ok_or_else(|| {
            let error = views.iter().find_map(|it| it.error.clone());
            StoreError::NotApplied(error.unwrap_or("no sentinel has answered yet".into()))
        })
    }

    /// Has each asked again.
    pub fn hurry(&self) {
        self.hurry.send_replace(());
    }

    fn replicas(&self) -> Option<u16> {
        self.views.borrow().iter().filter_map(|it| Some(it.group?.replicas)).max()
    }

    /// Whether those that are listed may all be on the smaller side of a partition. With a single
    /// replica nothing is done about it, since every failover would then stop all writes.
    fn needs_a_replica(&self) -> bool {
        let views = self.views.borrow();
        let mut groups = views.iter().filter_map(|it| it.group);
        groups.any(|it| it.sentinels >= 2 * views.len() && it.replicas > 1)
    }

    /// The primary that most name when they are asked now.
    async fn poll(&self, time_limit: Duration) -> Option<Name> {
        let (since, mut views) = (Some(Instant::now()), self.views.subscribe());
        self.hurry();
        let is_decided = |views: &Vec<View>| {
            let failures = views.iter().filter(|it| it.error.is_some()).count();
            let is_complete = views.iter().all(|it| it.asked >= since || it.error.is_some());
            agreed(views, since).is_some() || failures * 2 >= views.len() || is_complete
        };
        let views = timeout(time_limit, views.wait_for(is_decided)).await.ok()?.ok()?;
        agreed(&views, since).cloned()
    }
}

fn agreed(views: &[View], since: Option<Instant>) -> Option<&Name> {
    let named = views.iter().filter(|it| it.asked >= since).filter_map(|it| it.primary.as_ref());
    named.clone().find(|name| named.clone().filter(|it| it == name).count() * 2 > views.len())
}

impl Topology {
    /// Never returns, if there are sentinels.
    pub async fn ask_sentinels(self: Arc<Self>) {
        let Layout::Sentinel { master } = &self.target.layout else { return };
        join_all(self.seeds.iter().enumerate().map(|it| self.keep_asking(it, master))).await;
    }

    async fn keep_asking(&self, (index, sentinel): (usize, &Arc<Node>), master: &str) {
        let Sentinels { views, hurry, .. } = &self.sentinels;
        let (mut hurried, mut view) = (hurry.subscribe(), View::default());
        let idle =
            (Duration::from_secs(self.seeds.len() as u64) / IDLE_RATE).min(MAX_IDLE_INTERVAL);
        let mut next_count = Instant::now();
        loop {
            hurried.mark_unchanged();
            let asked = Instant::now();
            let named = ask_primary(sentinel, master).await;
            if named.is_ok() && asked >= next_count {
                let group = ask_group(sentinel, master).await.or(view.group);
                if let Some(Group { sentinels, .. }) = group.filter(|_| group != view.group)
                    && sentinels > self.seeds.len()
                {
                    warn!(
                        sentinels,
                        "store.sentinel.nodes does not list every sentinel, so a partition may go unnoticed"
                    );
                }
                view.group = group;
                // A sentinel that has just started is about to find them.
                let has_replicas = group.is_some_and(|it| it.replicas > 0);
                next_count = asked + if has_replicas { COUNT_INTERVAL } else { MAX_IDLE_INTERVAL };
            }
            let is_news = named.as_ref().is_ok_and(|it| view.primary.as_ref() != Some(it));
            view.asked = Some(asked);
            view.error = named.as_ref().err().map(ToString::to_string);
            view.primary = named.ok();
            views.send_modify(|views| views[index].clone_from(&view));
            if is_news {
                self.sentinels.hurry();
                self.check_soon();
            }
            if view.error.is_some() {
                sleep(FAILURE_PAUSE).await;
            }
            _ = timeout(idle, hurried.changed()).await;
        }
    }

    /// For a write that the primary has just confirmed.
    pub async fn proof(&self, key: &[u8]) -> Result<Proof, StoreError> {
        if !self.may_be_replaced() {
            return Ok(Proof::Given);
        }
        let node = self.primary(key, Instant::now() + self.timeout).await?;
        let Some(name) = self.sentinels.poll(self.timeout).await else {
            return self.with_replicas(&node, self.sentinels.replicas()).map(Proof::OnReplicas);
        };
        if self.is_named(&node, &name) {
            return match self.sentinels.needs_a_replica() {
                true => self.with_replicas(&node, Some(1)).map(Proof::OnReplicas),
                false => Ok(Proof::Given),
            };
        }
        self.check_soon();
        _ = timeout(self.timeout, node.gate.wait_while(Status::Open)).await;
        match node.gate.status() {
            Status::Retired => Ok(Proof::OnNewPrimary),
            _ => Err(StoreError::NotApplied("the Redis primary has changed".into())),
        }
    }

    pub fn may_be_replaced(&self) -> bool {
        matches!(self.target.layout, Layout::Sentinel { .. })
            && self.sentinels.replicas() != Some(0)
    }

    /// Why a claim would now have no proof.
    pub async fn sentinels_refusal(&self, node: &Arc<Node>, info: &Info) -> Option<String> {
        let is_agreed = agreed(&self.sentinels.views.borrow(), None).is_some();
        if !self.may_be_replaced() || (is_agreed && !self.sentinels.needs_a_replica()) {
            return None;
        }
        let replicas = if is_agreed { Some(1) } else { self.sentinels.replicas() };
        let checking = async {
            let waiter = self.with_replicas(node, replicas)?;
            self.check_replicas(node, &waiter, info).await.map_err(without_sentinels)
        };
        checking.await.err().map(|it| it.to_string())
    }

    /// The same server, with a `replicated` link that waits for so many replicas.
    fn with_replicas(&self, node: &Node, replicas: Option<u16>) -> Result<Arc<Node>, StoreError> {
        let unknown = || {
            let cause = "most sentinels are silent or disagree, and none answers SENTINEL MASTER";
            StoreError::NotApplied(cause.into())
        };
        let replicas = replicas.ok_or_else(unknown)?;
        let mut waiter = lock(&self.sentinels.waiter);
        waiter.take_if(|(count, it)| (*count, it.address()) != (replicas, node.address()));
        let (keys, health) = (self.keys.clone(), self.health.clone());
        let open = || Node::new(node.endpoint.clone(), keys, self.timeout, replicas, health);
        Ok(waiter.get_or_insert_with(|| (replicas, open())).1.clone())
    }

    pub fn is_named(&self, node: &Node, (host, port): &Name) -> bool {
        self.target.data_node(host, *port).address == node.endpoint.address
    }
}

async fn ask_primary(sentinel: &Node, master: &str) -> Result<Name, StoreError> {
    let named: Option<Name> =
        sentinel.ask(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(master)).await?;
    let unknown = || format!("the sentinel {} has no {master:?}", sentinel.address());
    named.ok_or_else(|| StoreError::NotApplied(unknown()))
}

async fn ask_group(sentinel: &Node, master: &str) -> Option<Group> {
    let fields: HashMap<String, String> =
        sentinel.ask(cmd("SENTINEL").arg("MASTER").arg(master)).await.ok()?;
    let number = |name: &str| fields.get(name)?.parse::<u16>().ok();
    let others = number("num-other-sentinels")?;
    Some(Group { replicas: number("num-slaves")?, sentinels: usize::from(others) + 1 })
}

/// Says why a claim had to wait for replicas.
pub fn without_sentinels(error: StoreError) -> StoreError {
    StoreError::NotApplied(format!(
        "most sentinels are silent, disagree or are not listed, so the primary may have been replaced: {error}"
    ))
}
