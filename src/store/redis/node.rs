//! One Redis server.

use std::{sync::Arc, time::Duration};

use redis::{Client, Cmd, FromRedisValue};
use tokio::time::Instant;

use super::{link::Link, reply::parse};
use crate::store::StoreError;

pub struct Node {
    pub main: Link,
    /// A connection of its own, since `WAIT` holds up all that is behind it.
    pub replicated: Link,
    /// Another, for values that could hold up everything else until it times out.
    pub bulk: Link,
    timeout: Duration,
}

impl Node {
    pub fn new(client: Client, timeout: Duration, wait_replicas: u16) -> Arc<Self> {
        let link = |replicas| Link::new(client.clone(), timeout, replicas);
        Arc::new(Self { main: link(0), replicated: link(wait_replicas), bulk: link(0), timeout })
    }

    pub fn address(&self) -> &str {
        &self.main.address
    }

    /// Runs a command that changes nothing and is about no one key.
    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let deadline = Instant::now() + self.timeout;
        let send = || self.main.send(command.clone(), false, deadline);
        parse(match send().await {
            // The server may have closed the connection while it was idle.
            Err(StoreError::MaybeApplied(_)) if Instant::now() < deadline => send().await?,
            reply => reply?,
        })
    }
}
