//! Gets commands to the node that holds their key, within `store.timeout`.

use std::sync::Arc;

use redis::{Cmd, Pipeline, ServerErrorKind, Value};
use tokio::time::timeout;

use super::{
    node::{Node, Replies},
    topology::Topology,
};
use crate::store::StoreError;

/// Enough for a redirect, a migration, a lost script and a stale connection, all at once.
const MAX_TRIES: usize = 6;

#[derive(Clone, Copy)]
pub enum Lane {
    Main,
    /// The reply comes once the replicas have the write.
    Replicated,
}

pub struct Script {
    source: String,
    sha: String,
}

impl Script {
    pub fn new(pieces: &[&str]) -> Self {
        let source = pieces.join("\n");
        let sha = redis::Script::new(&source).get_hash().to_owned();
        Self { source, sha }
    }
}

/// Commands that travel together.
pub struct Batch {
    pipeline: Pipeline,
    /// Whether the node is still importing the slot, and wants `ASKING` before each command.
    asking: bool,
    send_scripts: bool,
}

impl Batch {
    pub fn command(&mut self, name: &str, arguments: impl FnOnce(&mut Cmd)) {
        if self.asking {
            self.pipeline.cmd("ASKING");
        }
        let mut command = Cmd::with_capacity(8, 1024);
        arguments(command.arg(name));
        self.pipeline.add_command(command);
    }

    pub fn script(&mut self, script: &Script, key: &[u8], arguments: impl FnOnce(&mut Cmd)) {
        let (name, code) = match self.send_scripts {
            true => ("EVAL", &script.source),
            false => ("EVALSHA", &script.sha),
        };
        self.command(name, |eval| arguments(eval.arg(code).arg("1").arg(key)));
    }
}

/// Where a request has got to. It outlives the request's future, which a timeout drops.
struct Progress {
    node: Option<Arc<Node>>,
    sent: bool,
}

impl Topology {
    /// One reply for each command, error replies included. Every command is about `key`.
    pub fn request(
        &self,
        lane: Lane,
        key: &[u8],
        fill: impl Fn(&mut Batch),
    ) -> impl Future<Output = Replies> {
        self.send(lane, Some(key), None, fill)
    }

    /// Asks one node, and follows no redirect.
    pub async fn request_from(&self, node: &Arc<Node>, fill: impl Fn(&mut Batch)) -> Replies {
        self.send(Lane::Main, None, Some(node.clone()), fill).await
    }

    async fn send(
        &self,
        lane: Lane,
        key: Option<&[u8]>,
        node: Option<Arc<Node>>,
        fill: impl Fn(&mut Batch),
    ) -> Replies {
        let mut progress = Progress { node, sent: false };
        let tried = timeout(self.timeout, self.tries(lane, key, &fill, &mut progress)).await;
        let cause = match (tried, lane, progress.node) {
            (Ok(Ok(replies)), ..) => return Ok(replies),
            (Ok(Err(error)), ..) => error.to_string(),
            (Err(_), Lane::Main, Some(node)) => node.link.timed_out(),
            (Err(_), Lane::Replicated, _) => "the Redis replicas did not answer in time".into(),
            (Err(_), _, None) => "no Redis primary is known for this key".into(),
        };
        self.check_soon();
        Err(match progress.sent {
            true => StoreError::MaybeApplied(cause),
            false => StoreError::NotApplied(cause),
        })
    }

    async fn tries(
        &self,
        lane: Lane,
        key: Option<&[u8]>,
        fill: &impl Fn(&mut Batch),
        progress: &mut Progress,
    ) -> Replies {
        let (mut asking, mut send_scripts, mut reconnected) = (false, false, false);
        for _ in 0..MAX_TRIES {
            let node = match &mut progress.node {
                Some(node) => node,
                unknown => unknown.insert(self.primary(key.unwrap_or_default()).await),
            };
            let mut batch = Batch { pipeline: Pipeline::with_capacity(2), asking, send_scripts };
            fill(&mut batch);
            let replies = match lane {
                Lane::Main => node.link.send(&batch.pipeline, &mut progress.sent).await,
                Lane::Replicated => {
                    Box::pin(node.send_replicated(batch.pipeline, self.wait_replicas)).await
                }
            };
            let mut replies = match replies {
                // The server may have restarted while the connection was idle.
                Err(StoreError::MaybeApplied(_)) if progress.sent && !reconnected => {
                    reconnected = true;
                    continue;
                }
                replies => replies?,
            };
            if asking {
                replies = replies.into_iter().skip(1).step_by(2).collect();
            }

            let errors = replies.iter().filter_map(|reply| match reply {
                Value::ServerError(error) => Some((error.kind()?, error)),
                _ => None,
            });
            let mut again = false;
            for (kind, error) in errors {
                match kind {
                    ServerErrorKind::NoScript => (send_scripts, again) = (true, true),
                    ServerErrorKind::Moved | ServerErrorKind::Ask if key.is_some() => {
                        *node = self.redirected(node, error)?;
                        (asking, again) = (kind == ServerErrorKind::Ask, true);
                    }
                    // A former primary. Its name, or a sentinel, may lead to the new one by now.
                    ServerErrorKind::ReadOnly | ServerErrorKind::MasterDown => {
                        node.link.disconnect();
                        self.doubt_informant();
                    }
                    _ => {}
                }
            }
            if again {
                continue;
            }
            // An error now does not show that the first try did nothing. A value that was read
            // after it does, and is how a full server replays.
            if reconnected
                && let [Value::ServerError(error), rest @ ..] = &replies[..]
                && !matches!(rest, [Value::BulkString(_)])
            {
                return Err(super::node::refused(error));
            }
            return Ok(replies);
        }
        Err(StoreError::NotApplied("Redis keeps redirecting".into()))
    }
}
