//! One connection to a Redis server, opened again whenever it has failed.
//!
//! One batch of commands is under way at a time, and whatever arrives meanwhile makes the next.
//! Many commands then share each system call and each `WAIT`, and a server that hangs leaves only
//! one batch in doubt.

use std::{
    fmt::Display,
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, Cmd, Pipeline, RedisResult, Value, aio::MultiplexedConnection,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};

use super::reply::{Reply, is_from_replica, parse, without_arguments};
use crate::{
    store::{StoreError, millis},
    sync::lock,
};

/// The least time between two attempts to connect to a server that is down or is no primary.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A slow name lookup or handshake may outlast `store.timeout`, and must still get to finish.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_QUEUE: usize = 16_384;
const MAX_BATCH: usize = 256;

pub struct Link {
    pub address: String,
    queue: mpsc::Sender<Waiting>,
}

struct Waiting {
    /// Taken by the link to send it, or by its caller to give up, whichever comes first.
    command: Arc<Mutex<Option<Cmd>>>,
    /// Whether the node is still importing the key's slot, and wants `ASKING` first.
    asking: bool,
    reply: oneshot::Sender<Reply>,
}

/// The task behind a [`Link`], which ends with it.
struct Driver {
    client: Client,
    timeout: Duration,
    replicas: u16,
    connection: Option<MultiplexedConnection>,
    /// When connecting last ended, with the cause if it failed.
    last_connect: (Instant, Option<String>),
}

impl Link {
    /// Each reply is held back until `replicas` have what its command wrote.
    pub fn new(client: Client, timeout: Duration, replicas: u16) -> Self {
        let (queue, waiting) = mpsc::channel(MAX_QUEUE);
        let address = client.get_connection_info().addr().to_string();
        let last_connect = (Instant::now(), None);
        let driver = Driver { client, timeout, replicas, connection: None, last_connect };
        tokio::spawn(driver.run(waiting));
        Self { address, queue }
    }

    /// Queues the command at once. An error reply is a value like any other.
    pub fn send(
        &self,
        command: Cmd,
        asking: bool,
        deadline: Instant,
    ) -> impl Future<Output = Reply> {
        let (command, (reply, replied)) = (Arc::new(Mutex::new(Some(command))), oneshot::channel());
        _ = self.queue.try_send(Waiting { command: command.clone(), asking, reply });
        async move {
            let cause = match timeout_at(deadline, replied).await {
                Ok(Ok(reply)) => return reply,
                Ok(Err(_)) => describe(&self.address, "too many commands are waiting"),
                Err(_) => describe(&self.address, "no reply within store.timeout"),
            };
            Err(match lock(&command).take() {
                Some(_) => StoreError::NotApplied(cause),
                None => StoreError::MaybeApplied(cause),
            })
        }
    }
}

impl Driver {
    async fn run(mut self, mut queue: mpsc::Receiver<Waiting>) {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, MAX_BATCH).await > 0 {
            let mut replies = match self.connect().await {
                Ok(connection) => self.exchange(connection, &mut batch).await.map(Vec::into_iter),
                Err(cause) => Err(StoreError::NotApplied(cause)),
            };
            for Waiting { asking, reply, .. } in batch.drain(..) {
                let own = replies.as_mut().map(|all| all.nth(asking.into()).unwrap_or_default());
                _ = reply.send(own.map_err(|error| error.clone()));
            }
        }
    }

    /// Sends the commands whose callers still wait, and leaves only those in `batch`.
    async fn exchange(
        &mut self,
        mut connection: MultiplexedConnection,
        batch: &mut Vec<Waiting>,
    ) -> Result<Vec<Value>, StoreError> {
        let mut pipeline = Pipeline::with_capacity(batch.len() + 1);
        batch.retain(|waiting| {
            let command = lock(&waiting.command).take_if(|_| !waiting.reply.is_closed());
            if command.is_some() && waiting.asking {
                pipeline.cmd("ASKING");
            }
            command.map(|command| pipeline.add_command(command)).is_some()
        });
        if batch.is_empty() {
            self.connection = Some(connection);
            return Ok(Vec::new());
        }
        if self.replicas > 0 {
            // Ends before its callers give up, so that they can say what was wrong.
            pipeline.cmd("WAIT").arg(self.replicas).arg(millis(self.timeout * 9 / 10));
        }
        let sending = connection.send_packed_commands(&pipeline, 0, pipeline.len());
        let mut replies =
            self.within(self.timeout, sending).await.map_err(StoreError::MaybeApplied)?;

        // A former primary's name may lead to the new one by now.
        if !replies.iter().any(is_from_replica) || self.last_connect.0.elapsed() < RECONNECT_PAUSE {
            self.connection = Some(connection);
        }
        if self.replicas > 0 {
            let reached: u16 = parse(replies.pop().unwrap_or_default())?;
            if reached < self.replicas {
                return Err(StoreError::MaybeApplied(format!(
                    "{reached} of {} Redis replicas acknowledged the write",
                    self.replicas
                )));
            }
        }
        Ok(replies)
    }

    /// Takes the connection. It is put back only after it has worked.
    async fn connect(&mut self) -> Result<MultiplexedConnection, String> {
        match (self.connection.take(), &self.last_connect) {
            (Some(connection), _) => Ok(connection),
            (None, (at, Some(cause))) if at.elapsed() < RECONNECT_PAUSE => Err(cause.clone()),
            (None, _) => {
                let opened = self.within(self.timeout.max(MIN_CONNECT_TIMEOUT), self.open()).await;
                self.last_connect = (Instant::now(), opened.as_ref().err().cloned());
                opened
            }
        }
    }

    async fn open(&self) -> RedisResult<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let opening = (self.client).get_multiplexed_async_connection_with_config(&config);
        let mut connection = opening.await?;
        // The kernel accepts connections for a hung server. Claims must not pile up in them.
        connection.send_packed_command(&redis::cmd("PING")).await?;
        Ok(connection)
    }

    async fn within<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, String> {
        let address = self.client.get_connection_info().addr();
        match timeout(patience, work).await {
            Ok(result) => result.map_err(|error| describe(address, &error.to_string())),
            Err(_) => Err(describe(address, "it does not answer")),
        }
    }
}

fn describe(address: impl Display, cause: &str) -> String {
    format!("Redis at {address}: {}", without_arguments(cause))
}
