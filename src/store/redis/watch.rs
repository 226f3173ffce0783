//! Finds out how the primaries are, and says so.

use std::{sync::Arc, time::Duration};

use redis::{Value, cmd};
use tokio::time::sleep;
use tracing::{info, warn};

use super::{Topology, gate::Status, info::Info, node::Node};
use crate::store::StoreError;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What has been warned of, until it is put right.
#[derive(Default)]
struct Risks {
    eviction: bool,
    no_persistence: bool,
}

impl Topology {
    /// Never returns.
    pub async fn watch(self: Arc<Self>) {
        let (mut was_up, mut risks) = (None, Risks::default());
        loop {
            let checked = self.check_all(&mut risks).await;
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

    async fn check_all(self: &Arc<Self>, risks: &mut Risks) -> Result<Vec<Info>, StoreError> {
        let (mut failure, mut refusal, mut infos) = (None, None, Vec::new());
        for node in self.primaries().await? {
            match self.check(&node).await {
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
        failure.map_or(Ok(()), Err)?;
        self.health.wrote(refusal.map_or(Ok(()), Err));
        risks.update(&infos);
        self.health.metrics.store_may_evict.set(risks.eviction.into());
        Ok(infos)
    }

    /// Also returns why the node would refuse a claim.
    async fn check(
        self: &Arc<Self>,
        node: &Arc<Node>,
    ) -> Result<(Info, Option<String>), StoreError> {
        node.ask::<Value>(&cmd("PING")).await?;
        let info = node.info().await?;
        node.gate.expect(&info.server());
        self.admit(node);
        node.gate.wait_while(Status::Checking).await;
        let is_new = node.gate.status().is_under_repair();
        let mut refusal =
            self.mark(node, &node.main, &info, is_new).await?.and_then(|it| it.refusal);
        // A primary that is cut off from its cluster goes on naming itself.
        if refusal.as_ref().is_some_and(|it| it.contains("CLUSTERDOWN")) {
            self.ask_another_source();
        }
        if info.is_replica() {
            self.ask_another_source();
            node.reconnect();
            refusal = Some("it is a replica; store.url must lead to the primary".into());
        } else if self.wait_replicas > 0 && refusal.is_none() {
            refusal = self
                .mark(node, &node.replicated, &info, false)
                .await
                .err()
                .map(|it| it.to_string());
        }
        Ok((info, refusal))
    }
}

impl Risks {
    fn update(&mut self, infos: &[Info]) {
        let mut policies = infos.iter().map(|info| info.get("maxmemory_policy"));
        let risky = policies.find(|policy| policy.as_deref() != Some("noeviction"));
        match &risky {
            _ if self.eviction => {}
            Some(Some(policy)) => warn!(
                policy,
                "Redis may evict records, and their writes could then run twice; set maxmemory-policy to noeviction"
            ),
            Some(None) => warn!(
                "the eviction policy of Redis cannot be read, and restarts may go unnoticed; allow INFO, and make sure that maxmemory-policy is noeviction"
            ),
            None => {}
        }
        let no_persistence =
            infos.iter().any(|info| info.get("aof_enabled").is_some_and(|it| it == "0"));
        if no_persistence && !self.no_persistence {
            warn!(
                "Redis has no persistence beyond snapshots, so a restart lets recent writes run twice; set appendonly to yes"
            );
        }
        *self = Self { eviction: risky.is_some(), no_persistence };
    }
}
