//! The one thread that touches the database. Whatever arrives while it syncs one transaction
//! goes into the next, so that many operations share each `fsync`.

use std::{
    sync::{
        Arc,
        mpsc::{
            Receiver, RecvTimeoutError, SyncSender, {self},
        },
    },
    time::{Duration, Instant, SystemTime},
};

use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use tokio::sync::oneshot;

use crate::{
    base::BoxError,
    store::{Health, StoreError},
};

const MAX_QUEUE: usize = 16_384;
const MAX_BATCH: usize = 512;
const PURGE_INTERVAL: Duration = Duration::from_secs(1);

/// Does some housekeeping at a time in milliseconds, and says whether more is due.
type Purge = fn(&Connection, i64) -> rusqlite::Result<bool>;

pub struct Writer {
    queue: SyncSender<Message>,
    timeout: Duration,
}

enum Message {
    Run(Box<dyn Job>),
    Close(oneshot::Sender<()>),
}

/// An operation, whose result is held back until its transaction is on disk.
trait Job: Send {
    fn run(&mut self, db: &Connection, now: i64) -> rusqlite::Result<()>;
    fn finish(self: Box<Self>, error: Option<StoreError>);
}

struct Operation<T, F> {
    operation: F,
    output: Option<T>,
    reply: oneshot::Sender<Result<T, StoreError>>,
}

impl<T: Send, F: FnMut(&Connection, i64) -> rusqlite::Result<T> + Send> Job for Operation<T, F> {
    fn run(&mut self, db: &Connection, now: i64) -> rusqlite::Result<()> {
        if !self.reply.is_closed() {
            self.output = Some((self.operation)(db, now)?);
        }
        Ok(())
    }

    fn finish(self: Box<Self>, error: Option<StoreError>) {
        if let Some(result) = error.map(Err).or(self.output.map(Ok)) {
            _ = self.reply.send(result);
        }
    }
}

impl Writer {
    pub fn start(
        db: Connection,
        timeout: Duration,
        purge: Purge,
        health: Arc<Health>,
    ) -> Result<Self, BoxError> {
        db.busy_timeout(timeout.min(Duration::from_secs(60)))?;
        let (queue, messages) = mpsc::sync_channel(MAX_QUEUE);
        health.checked(true);
        let thread = std::thread::Builder::new().name("store".into());
        thread.spawn(move || serve(db, &messages, purge, &health))?;
        Ok(Self { queue, timeout })
    }

    /// Runs `operation` atomically, with the time in milliseconds since the epoch.
    pub async fn run<T: Send + 'static>(
        &self,
        operation: impl FnMut(&Connection, i64) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, result) = oneshot::channel();
        let job = Box::new(Operation { operation, output: None, reply });
        if self.queue.try_send(Message::Run(job)).is_err() {
            return Err(StoreError::NotApplied("the store's queue is full".into()));
        }
        match tokio::time::timeout(self.timeout, result).await {
            Ok(Ok(result)) => result,
            _ => Err(StoreError::MaybeApplied("the store timed out".into())),
        }
    }

    pub async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        if self.queue.try_send(Message::Close(closing)).is_ok() {
            _ = tokio::time::timeout(self.timeout, closed).await;
        }
    }
}

fn serve(mut db: Connection, messages: &Receiver<Message>, purge: Purge, health: &Health) {
    let mut purge_at = Instant::now();
    let mut closing = None;
    while closing.is_none() {
        let first = match messages.recv_timeout(purge_at.saturating_duration_since(Instant::now()))
        {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let mut jobs = Vec::new();
        for message in first.into_iter().chain(messages.try_iter()).take(MAX_BATCH) {
            match message {
                Message::Run(job) => jobs.push(job),
                Message::Close(sender) => closing = Some(sender),
            }
        }
        commit(&mut db, jobs, health);
        if Instant::now() >= purge_at && !transact(&mut db, purge).unwrap_or(false) {
            purge_at = Instant::now() + PURGE_INTERVAL;
        }
    }
    drop(db);
    drop(closing);
}

fn commit(db: &mut Connection, mut jobs: Vec<Box<dyn Job>>, health: &Health) {
    if jobs.is_empty() {
        return;
    }
    let changes = db.total_changes();
    let result = transact(db, |db, now| jobs.iter_mut().try_for_each(|job| job.run(db, now)));
    // A read that works says nothing about a disk that is full.
    if result.is_err() || db.total_changes() != changes {
        health.checked(result.is_ok());
    }
    let error = match result {
        Ok(()) => None,
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
            Some(StoreError::NotApplied(error.to_string()))
        }
        // On a full disk, the replays in this batch can still succeed without the writes.
        Err(_) if jobs.len() > 1 => {
            return jobs.into_iter().for_each(|job| commit(db, vec![job], health));
        }
        Err(error) => Some(StoreError::MaybeApplied(error.to_string())),
    };
    jobs.into_iter().for_each(|job| job.finish(error.clone()));
}

fn transact<T>(
    db: &mut Connection,
    work: impl FnOnce(&Connection, i64) -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let output = work(&transaction, now.as_millis() as i64)?;
    transaction.commit()?;
    Ok(output)
}
