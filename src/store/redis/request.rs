//! Gets a command to the node that holds its key, within `store.timeout`.

use std::sync::atomic::Ordering::Relaxed;

use redis::{Cmd, ServerErrorKind, Value};
use tokio::time::Instant;

use super::{
    reply::{RedisReply, is_from_replica, refusal},
    topology::Topology,
};
use crate::store::StoreError;

/// Enough for a redirect, a migration, each form and a stale connection, all at once.
const MAX_TRIES: usize = 7;

#[derive(Clone, Copy)]
pub enum Lane {
    Main,
    /// The reply comes once the replicas have the write.
    Replicated,
    /// For a value that fills a batch by itself.
    Bulk,
}

/// How an operation is put to a server. One that is refused in one form is tried in the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Command,
    ScriptDigest,
    ScriptSource,
}

impl Topology {
    pub async fn request(
        &self,
        lane: Lane,
        key: &[u8],
        mut form: Form,
        command: impl Fn(Form) -> Cmd,
    ) -> RedisReply {
        let deadline = Instant::now() + self.timeout;
        let mut node = match self.known_primary(key) {
            Some(node) => node,
            None => Box::pin(self.primary(key, deadline)).await?,
        };
        let mut asking = false;
        // Once a try has had no reply, no later failure shows that nothing was applied.
        let mut doubt = None;
        let failed = |cause, doubt: Option<String>| {
            self.check_soon();
            Err(match doubt {
                Some(first) => StoreError::MaybeApplied(format!("{first}; then {cause}")),
                None => StoreError::NotApplied(cause),
            })
        };
        for _ in 0..MAX_TRIES {
            let link = match lane {
                Lane::Main => &node.main,
                Lane::Replicated => &node.replicated,
                Lane::Bulk => &node.bulk,
            };
            let reply = match link.send(command(form), asking, deadline).await {
                Ok(reply) => reply,
                // The server may have restarted while the connection was idle.
                Err(StoreError::MaybeApplied(cause)) if doubt.is_none() => {
                    doubt = Some(cause);
                    match Instant::now() < deadline {
                        true => continue,
                        false => return failed("time was up".into(), doubt),
                    }
                }
                Err(error) => return failed(error.to_string(), doubt),
            };
            let Value::ServerError(error) = &reply else {
                return Ok(reply);
            };
            if is_from_replica(&reply) {
                self.ask_another_source();
            }
            match error.kind() {
                Some(ServerErrorKind::NoScript) => form = Form::ScriptSource,
                Some(kind @ (ServerErrorKind::Moved | ServerErrorKind::Ask)) => {
                    match self.redirected(&node, error) {
                        Ok(next) => (node, asking) = (next, kind == ServerErrorKind::Ask),
                        Err(error) => return failed(error.to_string(), doubt),
                    }
                }
                _ if form == Form::Command => {
                    self.is_old.fetch_or(error.details() == Some("syntax error"), Relaxed);
                    form = Form::ScriptDigest;
                }
                _ if doubt.is_some() => return failed(refusal(error), doubt),
                _ => return Ok(reply),
            }
        }
        failed("Redis keeps redirecting".into(), doubt)
    }
}
