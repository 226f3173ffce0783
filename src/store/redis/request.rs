//! Gets a command to the node that holds its key, within `store.timeout`.

use std::{borrow::Cow, sync::Arc};

use redis::{Cmd, ServerErrorKind, Value};
use tokio::time::Instant;

use super::{
    Form,
    queue::Terms,
    reply::{RedisReply, is_denial, is_from_replica, refusal},
    topology::Topology,
};
use crate::store::StoreError;

/// Enough for a redirect, a migration, a lost script, a stale connection and a failover, all at once.
const MAX_TRIES: usize = 10;

#[derive(Clone, Copy)]
pub enum Lane {
    Main,
    /// The same connection, unless the node may evict what is written.
    Claim,
    /// The reply comes once the replicas have the write.
    Replicated,
    /// For a value so large that nothing else could be under way beside it.
    Bulk,
}

impl Topology {
    /// `confirmed` sees each reply before the gate is looked at again. So a write is either in the
    /// journal when a repair begins, or is sent once more after it.
    pub async fn request(
        self: &Arc<Self>,
        lane: Lane,
        key: &[u8],
        command: impl Fn(Form) -> Cmd,
        confirmed: impl Fn(&Value),
    ) -> RedisReply {
        let mut deadline = Instant::now() + self.timeout;
        let (mut form, mut asking, mut redirect) = (Form::Digest, false, None);
        // Once a try has had no reply, no later failure shows that nothing was applied.
        let mut doubt = None;
        let mut cause = Cow::from("the primary keeps changing");
        for _ in 0..MAX_TRIES {
            let node = match redirect.clone().or_else(|| self.known_primary(key)) {
                Some(node) => node,
                None => Box::pin(self.primary(key, deadline)).await?,
            };
            let failed = |cause| {
                // Leases are renewed all the same while replicas are missing.
                if !matches!(lane, Lane::Replicated) {
                    node.failed();
                }
                cause
            };
            let Some(turn) = node.gate.turn() else {
                match Box::pin(self.await_admission(&node, &mut deadline)).await {
                    Ok(()) => redirect.take_if(|node| node.gate.turn().is_none()),
                    Err(error) => {
                        cause = failed(error).into();
                        break;
                    }
                };
                continue;
            };
            if matches!(lane, Lane::Claim)
                && let Some(refusal) = self.eviction_refusal(&node)
            {
                cause = refusal.into();
                break;
            }
            let link = match lane {
                Lane::Main | Lane::Claim => &node.main,
                Lane::Replicated => &node.replicated,
                Lane::Bulk => &node.bulk,
            };
            let reply = link
                .send(
                    command(if asking { Form::Importing } else { form }),
                    Terms { asking, turn: Some(turn) },
                    deadline,
                )
                .await;
            reply.iter().for_each(&confirmed);
            if node.gate.turn() != Some(turn) {
                if !matches!(reply, Err(StoreError::NotApplied(_))) {
                    doubt.get_or_insert("the primary changed".into());
                }
                (asking, redirect) = (false, None);
                continue;
            }
            let error = match reply {
                Ok(Value::ServerError(error)) => error,
                Ok(reply) => return Ok(reply),
                // The server may have restarted while the connection was idle.
                Err(StoreError::MaybeApplied(first)) if doubt.is_none() => {
                    (doubt, cause) = (Some(failed(first)), "time was up".into());
                    match Instant::now() < deadline {
                        true => continue,
                        false => break,
                    }
                }
                Err(error) => {
                    cause = failed(error.to_string()).into();
                    break;
                }
            };
            cause = refusal(&error).into();
            match error.kind() {
                Some(ServerErrorKind::NoScript) => form = Form::Source,
                Some(kind @ (ServerErrorKind::Moved | ServerErrorKind::Ask)) => {
                    let Some(next) = self.redirected(&node, &error) else {
                        cause += "; is store.cluster set?";
                        break;
                    };
                    (redirect, asking) = (Some(next), kind == ServerErrorKind::Ask);
                }
                _ => {
                    node.failed();
                    // A new connection finds out whether the login is still good for anything.
                    if is_denial(&error) {
                        node.reconnect();
                    }
                    if is_from_replica(&Value::ServerError(error)) {
                        self.ask_another_source();
                    }
                    break;
                }
            }
        }
        self.check_soon();
        Err(match doubt {
            Some(first) => StoreError::MaybeApplied(format!("{first}; then {cause}")),
            None => StoreError::NotApplied(cause.into()),
        })
    }
}
