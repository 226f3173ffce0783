//! The connections to one Redis server.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use redis::{
    AsyncConnectionConfig, Client, Cmd, FromRedisValue, Pipeline, ServerError, Value,
    aio::MultiplexedConnection,
};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::{Instant, timeout},
};

use crate::store::StoreError;

/// After a connection fails to open, calls fail at once for this long.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A slow name lookup or handshake may outlast `store.timeout`, and must still get to finish.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The most commands that queue for one connection before their callers wait.
const MAX_QUEUE: usize = 4096;

pub type Replies = Result<Vec<Value>, StoreError>;
type Waiting = (Pipeline, oneshot::Sender<Replies>);

pub struct Node {
    pub address: String,
    pub link: Link,
    /// Leads to a task with its own connection, since `WAIT` holds up all that is behind it.
    replicated: OnceLock<mpsc::Sender<Waiting>>,
}

/// One multiplexed connection, opened again whenever it has failed.
pub struct Link {
    client: Client,
    timeout: Duration,
    current: ArcSwapOption<MultiplexedConnection>,
    /// Locked while connecting, so that one caller does it. Holds the last failure.
    connecting: Mutex<Option<(Instant, StoreError)>>,
}

impl Node {
    pub fn new(client: Client, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            address: client.get_connection_info().addr().to_string(),
            link: Link::new(client, timeout),
            replicated: OnceLock::new(),
        })
    }

    /// Runs a command about the server itself.
    pub async fn ask<T: FromRedisValue>(&self, command: &mut Cmd) -> Result<T, StoreError> {
        let mut pipeline = Pipeline::new();
        pipeline.add_command(command.take());
        super::parse(self.link.send_patiently(&pipeline).await?.pop())
    }

    /// Runs `pipeline`, and returns once `replicas` have what it wrote.
    pub async fn send_replicated(&self, pipeline: Pipeline, replicas: u16) -> Replies {
        let queue = self.replicated.get_or_init(|| {
            let (queue, waiting) = mpsc::channel(MAX_QUEUE);
            let link = Link::new(self.link.client.clone(), self.link.timeout);
            tokio::spawn(replicate(link, waiting, replicas));
            queue
        });
        let (reply, replies) = oneshot::channel();
        _ = queue.send((pipeline, reply)).await;
        let stopped = |_| StoreError::MaybeApplied("the wait for replicas stopped".into());
        replies.await.map_err(stopped)?
    }
}

/// Lets everything that queued up during one `WAIT` share the next.
async fn replicate(link: Link, mut queue: mpsc::Receiver<Waiting>, replicas: u16) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, MAX_QUEUE).await > 0 {
        batch.retain(|(_, reply)| !reply.is_closed());
        let mut joined = Pipeline::new();
        for command in batch.iter().flat_map(|(pipeline, _)| pipeline.cmd_iter()) {
            joined.add_command(command.clone());
        }
        // Ends before its callers give up, so that they can say what was wrong.
        let patience = crate::store::millis(link.timeout * 9 / 10);
        joined.cmd("WAIT").arg(replicas).arg(patience);
        let mut result = link.send_patiently(&joined).await.and_then(|mut replies| {
            match super::parse::<u16>(replies.pop())? {
                reached if reached >= replicas => Ok(replies.into_iter()),
                reached => Err(StoreError::MaybeApplied(format!(
                    "{reached} of {replicas} Redis replicas acknowledged the write"
                ))),
            }
        });
        for (pipeline, reply) in batch.drain(..) {
            let own = result.as_mut().map(|all| all.take(pipeline.len()).collect());
            _ = reply.send(own.map_err(|error| error.clone()));
        }
    }
}

impl Link {
    fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout, current: ArcSwapOption::empty(), connecting: Mutex::new(None) }
    }

    /// Returns one reply for each command. `sent` is set once any of them may reach the server.
    pub async fn send(&self, pipeline: &Pipeline, sent: &mut bool) -> Replies {
        let current = match self.current.load_full() {
            Some(current) => current,
            None => Box::pin(self.connect()).await?,
        };
        *sent = true;
        let mut connection = MultiplexedConnection::clone(&current);
        let replies = match pipeline.cmd_iter().next().filter(|_| pipeline.len() == 1) {
            Some(only) => connection.send_packed_command(only).await.map(|reply| vec![reply]),
            None => connection.send_packed_commands(pipeline, 0, pipeline.len()).await,
        };
        replies.map_err(|error| {
            self.current.compare_and_swap(&current, None);
            StoreError::MaybeApplied(self.describe(&error))
        })
    }

    /// For work that no request's deadline covers.
    async fn send_patiently(&self, pipeline: &Pipeline) -> Replies {
        self.connect().await?;
        let tries = async {
            match self.send(pipeline, &mut false).await {
                // The server may have closed the connection while it was idle.
                Err(StoreError::MaybeApplied(_)) => self.send(pipeline, &mut false).await,
                replies => replies,
            }
        };
        let replies = timeout(self.timeout, tries).await;
        replies.unwrap_or_else(|_| Err(StoreError::MaybeApplied(self.timed_out())))
    }

    /// Gives up on a connection that has gone silent, and describes that.
    pub fn timed_out(&self) -> String {
        self.disconnect();
        self.describe(&"no reply within store.timeout")
    }

    /// The next command gets a new connection, and with it a new look at the server's name.
    pub fn disconnect(&self) {
        self.current.store(None);
    }

    async fn connect(&self) -> Result<Arc<MultiplexedConnection>, StoreError> {
        let mut last_failure = self.connecting.lock().await;
        if let Some(current) = self.current.load_full() {
            return Ok(current);
        }
        if let Some((at, error)) = &*last_failure
            && at.elapsed() < RECONNECT_PAUSE
        {
            return Err(error.clone());
        }
        let failure = match timeout(self.timeout.max(MIN_CONNECT_TIMEOUT), self.open()).await {
            Ok(Ok(connection)) => {
                let connection = Arc::new(connection);
                self.current.store(Some(connection.clone()));
                return Ok(connection);
            }
            Ok(Err(error)) => self.describe(&error),
            Err(_) => self.describe(&"connecting timed out"),
        };
        let error = StoreError::NotApplied(failure);
        *last_failure = Some((Instant::now(), error.clone()));
        Err(error)
    }

    async fn open(&self) -> redis::RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_pipeline_buffer_size(MAX_QUEUE);
        let opening = (self.client).get_multiplexed_async_connection_with_config(&config);
        let mut connection = opening.await?;
        // The kernel accepts connections for a hung server. Claims must not pile up in them.
        connection.send_packed_command(&redis::cmd("PING")).await?;
        Ok(connection)
    }

    fn describe(&self, cause: &dyn std::fmt::Display) -> String {
        let address = self.client.get_connection_info().addr();
        format!("Redis at {address}: {}", without_arguments(&cause.to_string()))
    }
}

/// An error reply.
pub fn refused(error: &ServerError) -> StoreError {
    let cause = without_arguments(error.details().unwrap_or_default());
    StoreError::NotApplied(format!("Redis answered {} {cause}", error.code()))
}

/// Redis quotes the arguments of a command that it does not know: a password, or an answer.
fn without_arguments(message: &str) -> &str {
    message.split(", with args").next().unwrap_or_default()
}
