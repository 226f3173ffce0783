//! One connection to a Redis server, opened again whenever it has failed.
//!
//! One batch of commands is under way at a time, and whatever arrives meanwhile makes the next.
//! Many commands then share each system call and each `WAIT`, and a server that hangs leaves only
//! one batch in doubt.

use std::{
    fmt::Display,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{Arg, Cmd, Pipeline, RedisError, RedisResult, Value, aio::MultiplexedConnection};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};

use super::{
    gate::{Gate, Turn},
    info::Info,
    reply::{RedisReply, is_from_replica, is_login_refused, parse, without_arguments},
    target::Endpoint,
};
use crate::{
    base::sync::lock,
    store::{Health, StoreError, millis},
};

/// The least time between two attempts to connect to a server that is down or is no primary.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A slow name lookup or handshake may outlast `store.timeout`, and must still get to finish.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_QUEUE: usize = 16_384;
const MAX_BATCH: usize = 256;
/// A batch has one `store.timeout` to be answered, so it ends once it has this many bytes.
pub const FULL_BATCH: usize = 1 << 20;

pub struct Link {
    pub address: String,
    queue: mpsc::Sender<Waiting>,
    is_stale: Arc<AtomicBool>,
}

struct Waiting {
    /// Taken by the link to send it, or by its caller to give up, whichever comes first.
    command: Arc<Mutex<Option<Cmd>>>,
    size: usize,
    terms: Terms,
    reply: oneshot::Sender<RedisReply>,
}

#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// Whether the node is still importing the key's slot, and wants `ASKING` first.
    pub asking: bool,
    /// The command is sent only if the node's gate has stayed open since this turn.
    pub turn: Option<Turn>,
}

/// What the links to one node share.
#[derive(Clone)]
pub struct Server {
    pub endpoint: Endpoint,
    pub gate: Arc<Gate>,
    pub health: Arc<Health>,
}

/// The task behind a [`Link`], which ends with it.
struct Driver {
    server: Server,
    timeout: Duration,
    replicas: u16,
    connection: Option<MultiplexedConnection>,
    is_stale: Arc<AtomicBool>,
    /// When connecting last ended, with the cause if it failed.
    last_connect: (Instant, Option<String>),
}

impl Link {
    /// Each reply is held back until `replicas` have what its command wrote.
    pub fn new(server: Server, timeout: Duration, replicas: u16) -> Self {
        let (queue, waiting) = mpsc::channel(MAX_QUEUE);
        let address = server.endpoint.address.to_string();
        let link = Self { address, queue, is_stale: Arc::default() };
        let (is_stale, last_connect) = (link.is_stale.clone(), (Instant::now(), None));
        let driver = Driver { server, timeout, replicas, connection: None, is_stale, last_connect };
        tokio::spawn(driver.run(waiting));
        link
    }

    /// The next batch gets a new connection.
    pub fn reconnect(&self) {
        self.is_stale.store(true, Relaxed);
    }

    /// Queues the command at once. An error reply is a value like any other.
    pub fn send(
        &self,
        command: Cmd,
        terms: Terms,
        deadline: Instant,
    ) -> impl Future<Output = RedisReply> {
        let length =
            |argument| if let Arg::Simple(bytes) = argument { <[u8]>::len(bytes) } else { 0 };
        let size = command.args_iter().map(length).sum();
        let (command, (reply, replied)) = (Arc::new(Mutex::new(Some(command))), oneshot::channel());
        _ = self.queue.try_send(Waiting { command: command.clone(), size, terms, reply });
        async move {
            let cause = match timeout_at(deadline, replied).await {
                Ok(Ok(reply)) => return reply,
                Ok(Err(_)) => describe(
                    &self.address,
                    "too many commands are waiting, or the server has changed",
                ),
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
        while next_batch(&mut queue, &mut batch).await.is_some() {
            let mut replies = match self.connect().await {
                Ok(connection) => self.exchange(connection, &mut batch).await.map(Vec::into_iter),
                Err(cause) => Err(StoreError::NotApplied(cause)),
            };
            for Waiting { terms, reply, .. } in batch.drain(..) {
                let missing = || Err(StoreError::MaybeApplied("Redis left out a reply".into()));
                _ = reply.send(match &mut replies {
                    Ok(all) => all.nth(terms.asking.into()).unwrap_or_else(missing),
                    Err(error) => Err(error.clone()),
                });
            }
        }
    }

    /// Sends the commands whose callers still wait, and leaves only those in `batch`.
    async fn exchange(
        &mut self,
        mut connection: MultiplexedConnection,
        batch: &mut Vec<Waiting>,
    ) -> Result<Vec<RedisReply>, StoreError> {
        let mut pipeline = Pipeline::with_capacity(batch.len() + 1);
        let turn = self.server.gate.turn();
        batch.retain(|waiting| {
            let is_let_through = waiting.terms.turn.is_none() || waiting.terms.turn == turn;
            let command =
                lock(&waiting.command).take_if(|_| is_let_through && !waiting.reply.is_closed());
            if command.is_some() && waiting.terms.asking {
                pipeline.cmd("ASKING");
            }
            command.map(|command| pipeline.add_command(command)).is_some()
        });
        if batch.is_empty() {
            self.connection = Some(connection);
            return Ok(Vec::new());
        }
        if self.replicas > 0 {
            // Ends before a caller that did not queue gives up, so that it can say what was wrong.
            pipeline.cmd("WAIT").arg(self.replicas).arg(millis(self.timeout * 9 / 10));
        }
        let sending = connection.send_packed_commands(&pipeline, 0, pipeline.len());
        let mut replies =
            self.within(self.timeout, sending).await.map_err(StoreError::MaybeApplied)?;

        // A former primary's name may lead to the new one by now.
        if !replies.iter().any(is_from_replica) || self.last_connect.0.elapsed() < RECONNECT_PAUSE {
            self.connection = Some(connection);
        }
        let shortfall = self.shortfall(&mut replies);
        let judge = |reply| match (reply, &shortfall) {
            (reply @ Value::ServerError(_), _) | (reply, None) => Ok(reply),
            (_, Some(cause)) => Err(StoreError::MaybeApplied(cause.clone())),
        };
        Ok(replies.into_iter().map(judge).collect())
    }

    /// Takes the reply to `WAIT`, and says why it is not enough.
    fn shortfall(&self, replies: &mut Vec<Value>) -> Option<String> {
        let wanted = Some(self.replicas).filter(|&replicas| replicas > 0)?;
        match parse::<u16>(replies.pop().unwrap_or_default()) {
            Ok(reached) if reached >= wanted => None,
            Ok(reached) => {
                Some(format!("{reached} of {wanted} Redis replicas acknowledged the write"))
            }
            Err(error) => Some(error.to_string()),
        }
    }

    /// Takes the connection. It is put back only after it has worked.
    async fn connect(&mut self) -> Result<MultiplexedConnection, String> {
        let is_stale = self.is_stale.swap(false, Relaxed);
        match (self.connection.take().filter(|_| !is_stale), &self.last_connect) {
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
        let Server { endpoint, gate, health } = &self.server;
        let opening = async {
            let mut connection = endpoint.connect().await?;
            // The kernel accepts connections for a hung server. Claims must not pile up in them.
            let pong = connection.send_packed_command(&redis::cmd("PING")).await?;
            match pong {
                Value::ServerError(error) if error.code() == "NOAUTH" => Err(error.into()),
                _ => Ok::<_, RedisError>(connection),
            }
        };
        let mut connection = opening.await.inspect_err(|error| {
            if is_login_refused(error) {
                health.logged_in(false);
            }
        })?;
        if !endpoint.is_sentinel {
            health.logged_in(true);
        }
        if gate.server().is_some() {
            gate.expect(
                &Info::of(connection.send_packed_command(&redis::cmd("INFO")).await?).server(),
            );
        }
        Ok(connection)
    }

    async fn within<T>(
        &self,
        time_limit: Duration,
        work: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, String> {
        let address = &self.server.endpoint.address;
        match timeout(time_limit, work).await {
            Ok(result) => result.map_err(|error| describe(address, &error.to_string())),
            Err(_) => Err(describe(address, "it does not answer")),
        }
    }
}

/// `None` once the link is gone.
async fn next_batch(queue: &mut mpsc::Receiver<Waiting>, batch: &mut Vec<Waiting>) -> Option<()> {
    let (mut next, mut size) = (Some(queue.recv().await?), 0);
    while let Some(waiting) = next {
        size += waiting.size;
        batch.push(waiting);
        let has_room = batch.len() < MAX_BATCH && size < FULL_BATCH;
        next = has_room.then(|| queue.try_recv().ok()).flatten();
    }
    Some(())
}

fn describe(address: impl Display, cause: &str) -> String {
    format!("Redis at {address}: {}", without_arguments(cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_batch_ends_when_it_is_full_of_commands_or_of_bytes() {
        let (queue, mut waiting) = mpsc::channel(MAX_QUEUE);
        let link = Link { address: String::new(), queue, is_stale: Arc::default() };
        for size in [FULL_BATCH / 4; 8].into_iter().chain([1; MAX_BATCH + 1]) {
            drop(link.send(
                redis::cmd("SET").arg(vec![0_u8; size]).take(),
                Terms::default(),
                Instant::now(),
            ));
        }
        drop(link);
        let (mut batch, mut lengths) = (Vec::new(), Vec::new());
        while next_batch(&mut waiting, &mut batch).await.is_some() {
            lengths.push(std::mem::take(&mut batch).len());
        }
        assert_eq!(lengths, [4, 4, MAX_BATCH, 1]);
    }
}
