//! Finds out how the primaries are, and says so.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{Topology, gate::Status, info::Info, marker::Report, node::Node};
use crate::{base::sync::lock, store::StoreError};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// While they answer. To wait for them doubles the commands of a check.
const REPLICAS_INTERVAL: Duration = Duration::from_secs(5);

impl Topology {
    /// Never returns.
    pub async fn watch(self: Arc<Self>) {
        let (mut was_up, mut has_warned) = (None, false);
        loop {
            let checked = self.check_all().await;
            if !has_warned && checked.iter().flatten().any(Info::has_only_snapshots) {
                has_warned = true;
                warn!(
                    "Redis has only snapshots, so a crash loses the writes of proxies that have stopped since the last; set appendonly to yes"
                );
            }
            match &checked {
                Ok(_) if was_up != Some(true) => info!("the store is reachable"),
                Err(error) if was_up != Some(false) => {
                    warn!(%error, "the store is unreachable; writes cannot be guarded")
                }
                _ => {}
            }
            was_up = Some(checked.is_ok());
            self.health.checked(checked.is_ok());
            if checked.is_err() {
                self.ask_another_source();
            }
            // A server that comes back or takes over must be found well within the pause that follows.
            let is_settled = checked.is_ok_and(|all| !all.iter().any(Info::is_replica));
            sleep(if is_settled { CHECK_INTERVAL } else { CHECK_INTERVAL / 5 }).await;
        }
    }

    async fn check_all(self: &Arc<Self>) -> Result<Vec<Info>, StoreError> {
        let (mut failure, mut refusal, mut infos) = (None, None, Vec::new());
        let primaries = self.primaries().await?;
        for node in &primaries {
            match self.check(node).await {
                Ok((info, refused)) => {
                    refusal =
                        refusal.or(refused.map(|it| format!("Redis at {}: {it}", node.address())));
                    infos.push(info);
                }
                Err(error) => {
                    node.failed();
                    failure = Some(error);
                }
            }
        }
        let may_evict = primaries.iter().any(|node| node.eviction().is_some());
        let eviction = primaries.iter().find_map(|node| self.eviction_refusal(node));
        self.health.metrics.store_may_evict.set(may_evict.into());
        if eviction.is_some() || failure.is_none() {
            self.health.eviction.note(eviction.is_none());
        }
        failure.map_or(Ok(()), Err)?;
        self.health.wrote(eviction.or(refusal).map_or(Ok(()), Err));
        Ok(infos)
    }

    /// Also returns why the node would refuse a claim.
    async fn check(
        self: &Arc<Self>,
        node: &Arc<Node>,
    ) -> Result<(Info, Option<String>), StoreError> {
        let info = node.check().await?;
        node.gate.expect(&info.server());
        self.admit(node);
        node.gate.wait_while(Status::Checking).await;
        let report = match node.gate.turn() {
            Some(turn) if node.gate.server() == Some(info.server()) => Report::Complete(turn),
            _ if node.gate.status().is_under_repair() => Report::New,
            _ => Report::Nothing,
        };
        let mut marker = self.mark(node, &node.main, &info, report).await?;
        if matches!(report, Report::Complete(_)) {
            self.trust(&mut marker);
        }
        let mut refusal = marker.refusal;
        // A primary that is cut off from its cluster goes on naming itself.
        if refusal.as_ref().is_some_and(|it| it.contains("CLUSTERDOWN")) {
            self.ask_another_source();
        }
        if info.is_replica() {
            self.ask_another_source();
            node.reconnect();
            refusal = Some("it is a replica; store.url must lead to the primary".into());
        } else if self.wait_replicas > 0 && refusal.is_none() {
            refusal = self.check_replicas(node, node, &info).await.err().map(|it| it.to_string());
        }
        if refusal.is_none() {
            refusal = self.sentinels_refusal(node, &info).await;
        }
        Ok((info, refusal))
    }

    /// Fails unless a write to `node` reaches as many replicas as `waiter` waits for.
    pub async fn check_replicas(
        &self,
        node: &Arc<Node>,
        waiter: &Node,
        info: &Info,
    ) -> Result<(), StoreError> {
        if lock(&waiter.replicated_at).is_some_and(|at| at.elapsed() <= REPLICAS_INTERVAL) {
            return Ok(());
        }
        let marked = self.mark(node, &waiter.replicated, info, Report::Nothing).await;
        *lock(&waiter.replicated_at) = marked.is_ok().then(Instant::now);
        marked.map(drop)
    }
}
