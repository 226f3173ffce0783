//! A queue, and the workers that serve it. Whatever arrives while they are busy goes into the
//! next batch, so that many operations share each commit.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Notify, oneshot},
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use super::{
    batch::{self, Found, Kind, Operation},
    failure::Failure,
    pool::{Lease, Need, Pool},
};
use crate::{
    base::sync::lock,
    store::{Line, StoreError},
};

const MAX_BATCH: usize = 128;
/// A batch takes no more operations once it has this many bytes.
const BATCH_SIZE: usize = 1 << 20;
/// A connection's buffers never shrink, so it is replaced after a batch of this many bytes.
const OVERSIZE: usize = 4 << 20;
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// How long past its limit a batch may take to commit on a server that is up. Hanging up sooner
/// would not stop that, and would add a connection to a server that is already slow.
const GRACE: Duration = Duration::from_secs(30);

type Reply = oneshot::Sender<Result<Vec<Found>, StoreError>>;

pub struct Lane(Arc<Queue>);

#[derive(Default)]
struct Queue {
    jobs: Mutex<Line<Job>>,
    has_more: Notify,
}

#[derive(Clone)]
pub struct Worker {
    pub pool: Arc<Pool>,
    pub need: Need,
}

struct Job {
    /// Taken by a worker to send it, or by its caller to give up, who so knows that it never ran.
    operation: Arc<Mutex<Option<Operation>>>,
    size: usize,
    reply: Reply,
}

impl Lane {
    pub fn start(worker: Worker, count: usize, tasks: &mut JoinSet<()>) -> Self {
        let queue = Arc::<Queue>::default();
        for _ in 0..count {
            tasks.spawn(worker.clone().work(queue.clone()));
        }
        Self(queue)
    }

    pub async fn run(
        &self,
        operation: Operation,
        deadline: Instant,
    ) -> Result<Vec<Found>, StoreError> {
        let (size, writes) = (operation.size(), operation.kind.writes());
        let operation = Arc::new(Mutex::new(Some(operation)));
        let (reply, result) = oneshot::channel();
        if lock(&self.0.jobs).push(Job { operation: operation.clone(), size, reply }).is_err() {
            return Err(StoreError::NotApplied("the store's queue is full".into()));
        }
        self.0.has_more.notify_one();
        if let Ok(Ok(result)) = timeout_at(deadline, result).await {
            return result;
        }
        let was_sent = lock(&operation).take().is_none();
        Err(Failure::timeout().store_error(was_sent && writes))
    }
}

impl Worker {
    async fn work(self, queue: Arc<Queue>) {
        loop {
            let jobs = queue.next_batch().await;
            match self.pool.take(self.need).await {
                Ok(connection) => {
                    if self.serve(&connection, jobs).await {
                        self.pool.give_back(connection);
                    }
                }
                Err(failure) => {
                    jobs.into_iter()
                        .for_each(|job| _ = job.reply.send(Err(failure.store_error(false))));
                    sleep(RECONNECT_PAUSE).await;
                }
            }
        }
    }

    /// Answers the jobs, and says whether to keep the connection.
    async fn serve(&self, connection: &Lease, jobs: Vec<Job>) -> bool {
        let size: usize = jobs.iter().map(|job| job.size).sum();
        let wanted = jobs.into_iter().filter(|job| !job.reply.is_closed());
        let mut batch: Vec<_> =
            wanted.filter_map(|job| Some((lock(&job.operation).take()?, job.reply))).collect();
        batch.sort_by(|(a, _), (b, _)| a.key.cmp(&b.key));

        let mut parts = vec![batch];
        while let Some(mut part) = parts.pop() {
            part.retain(|(_, reply)| !reply.is_closed());
            if part.is_empty() {
                continue;
            }
            match self.commit(connection, &part).await {
                Ok(results) => {
                    part.into_iter()
                        .zip(results)
                        .for_each(|((_, to), found)| _ = to.send(Ok(found)));
                }
                // What the server refused may be one operation, and the rest can do without it.
                // Walks have had their time.
                Err(failure)
                    if failure.spares_connection() && part.len() > 1 && self.need != Need::Walk =>
                {
                    let half = part.split_off(part.len() / 2);
                    parts.extend([half, part]);
                }
                Err(failure) => {
                    for (operation, reply) in part {
                        let may_have_run = operation.kind.writes() && !failure.is_rollback;
                        _ = reply.send(Err(failure.store_error(may_have_run)));
                    }
                    if !failure.spares_connection() {
                        let unsent = parts.into_iter().flatten();
                        unsent
                            .for_each(|(_, reply)| _ = reply.send(Err(failure.store_error(false))));
                        return false;
                    }
                }
            }
        }
        size < OVERSIZE
    }

    async fn commit(
        &self,
        connection: &Lease,
        batch: &[(Operation, Reply)],
    ) -> Result<Vec<Vec<Found>>, Failure> {
        let server = &self.pool.server;
        let operations: Vec<_> = batch.iter().map(|(operation, _)| operation).collect();
        // One row that somebody keeps locked must leave time for the rest of its batch.
        let running = batch::run(connection, &operations, server.timeout / 4, connection.limit());
        let result = tokio::select! {
            biased;
            result = running => result,
            () = server.falls_silent() => Err(Failure::timeout()),
            () = self.out_of_patience(connection) => Err(Failure::timeout()),
        };
        let is_claim = |it: &Operation| it.kind == Kind::Insert && self.need == Need::Urgent;
        match &result {
            Ok(results) => {
                let mut outcomes = operations.iter().zip(results);
                if outcomes.any(|(it, found)| is_claim(it) && found.is_empty()) {
                    server.claimed(Ok(()));
                }
            }
            Err(failure) => {
                // The checks may have found the new primary, and not know that this is the former one.
                // And it takes a new connection to find that a grant is missing.
                if failure.is_read_only() || failure.is_denial() {
                    self.pool.replace_all();
                }
                if failure.stops_writes() && operations.iter().all(|it| is_claim(it)) {
                    server.claimed(Err(failure));
                }
            }
        }
        result
    }

    /// A batch gets no [`GRACE`] on a connection that is to be replaced: its server may never commit again.
    async fn out_of_patience(&self, connection: &Lease) {
        sleep(connection.limit().unwrap_or(self.pool.server.timeout)).await;
        let end = Instant::now() + GRACE;
        while self.pool.is_usable(connection) && Instant::now() < end {
            sleep(RECONNECT_PAUSE).await;
        }
    }
}

impl Queue {
    async fn next_batch(&self) -> Vec<Job> {
        let (mut batch, mut size) = (Vec::new(), 0);
        loop {
            let has_more = self.has_more.notified();
            while batch.len() < MAX_BATCH
                && size < BATCH_SIZE
                && let Some(job) = lock(&self.jobs).pop()
            {
                size += job.size;
                batch.push(job);
            }
            if !batch.is_empty() {
                return batch;
            }
            has_more.await;
        }
    }
}
