//! The one thread that touches the database. Whatever arrives while it syncs one transaction
//! goes into the next, so that many operations share each `fsync`.

use std::{
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use rusqlite::{Connection, ErrorCode};
use tokio::sync::oneshot;

use super::disk::{Database, is_full};
use crate::{
    base::{BoxError, sync::lock},
    store::{Health, Line, StoreError},
    telemetry::warn_throttled,
};

const MAX_BATCH: usize = 512;
const PURGE_INTERVAL: Duration = Duration::from_secs(1);
/// The most expired rows of each table that one transaction removes.
const PURGE_STEP: usize = 256;

/// Does a step of housekeeping at a time in milliseconds, and says whether more is due.
type Purge = fn(&Connection, i64, usize) -> rusqlite::Result<bool>;

pub struct Writer {
    queue: Arc<Queue>,
    timeout: Duration,
}

#[derive(Default)]
struct Queue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    jobs: Line<Box<dyn Job>>,
    /// Dropped once the jobs are done and the database is closed.
    closing: Option<oneshot::Sender<()>>,
    is_closed: bool,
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
        db: Database,
        timeout: Duration,
        purge: Purge,
        health: Arc<Health>,
    ) -> Result<Self, BoxError> {
        let queue = Arc::<Queue>::default();
        let mut worker = Worker { db, health, is_full: false };
        worker.probe();
        let (thread, served) = (std::thread::Builder::new().name("store".into()), queue.clone());
        thread.spawn(move || worker.serve(&served, purge))?;
        Ok(Self { queue, timeout })
    }

    /// Runs `operation` atomically, with the time in milliseconds since the epoch.
    pub async fn run<T: Send + 'static>(
        &self,
        operation: impl FnMut(&Connection, i64) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, result) = oneshot::channel();
        let job = Box::new(Operation { operation, output: None, reply });
        if !self.queue.change(|it| !it.is_closed && it.jobs.push(job).is_ok()) {
            return Err(StoreError::NotApplied("the store's queue is full".into()));
        }
        match tokio::time::timeout(self.timeout, result).await {
            Ok(Ok(result)) => result,
            _ => Err(StoreError::MaybeApplied("the store timed out".into())),
        }
    }

    pub async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        self.queue.change(|it| (it.closing, it.is_closed) = (Some(closing), true));
        _ = tokio::time::timeout(self.timeout, closed).await;
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.queue.change(|it| it.is_closed = true);
    }
}

impl Waiting {
    fn is_idle(&self) -> bool {
        self.jobs.is_empty() && !self.is_closed
    }
}

impl Queue {
    fn change<T>(&self, change: impl FnOnce(&mut Waiting) -> T) -> T {
        let mut waiting = lock(&self.waiting);
        let (was_idle, output) = (waiting.is_idle(), change(&mut waiting));
        drop(waiting);
        // Each notice is a system call, and the worker only ever waits while it is idle.
        if was_idle {
            self.changed.notify_one();
        }
        output
    }

    /// Empty if nothing has come within `wait`, and `None` once nothing more can.
    fn next_batch(&self, wait: Duration) -> Option<Vec<Box<dyn Job>>> {
        let waited = self.changed.wait_timeout_while(lock(&self.waiting), wait, |it| it.is_idle());
        let (mut waiting, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let jobs = Vec::from_iter(std::iter::from_fn(|| waiting.jobs.pop()).take(MAX_BATCH));
        Some(jobs).filter(|it| !it.is_empty() || !waiting.is_closed)
    }
}

struct Worker {
    db: Database,
    health: Arc<Health>,
    /// From a write that found no room until a probe finds some.
    is_full: bool,
}

impl Worker {
    fn serve(mut self, queue: &Queue, purge: Purge) {
        let mut purge_at = Instant::now();
        while let Some(jobs) = queue.next_batch(purge_at.saturating_duration_since(Instant::now()))
        {
            self.commit(jobs);
            if Instant::now() >= purge_at && !self.purge(purge) {
                purge_at = Instant::now() + PURGE_INTERVAL;
                if self.is_full {
                    self.probe();
                }
            }
        }
        self.db.close();
        lock(&queue.waiting).closing = None;
    }

    fn commit(&mut self, mut jobs: Vec<Box<dyn Job>>) {
        if jobs.is_empty() {
            return;
        }
        let changes = self.db.total_changes();
        let result =
            self.db.transact(|db, now| jobs.iter_mut().try_for_each(|job| job.run(db, now)));
        let error = match result {
            Ok(()) => {
                // A read that works says nothing about writes.
                if self.db.total_changes() != changes {
                    self.wrote();
                }
                None
            }
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                self.failed(&error);
                Some(StoreError::NotApplied(error.to_string()))
            }
            // On a full disk, the replays in this batch can still succeed without the writes.
            Err(_) if jobs.len() > 1 => {
                return jobs.into_iter().for_each(|job| self.commit(vec![job]));
            }
            Err(error) => {
                self.failed(&error);
                Some(match is_full(&error) {
                    true => StoreError::NotApplied(error.to_string()),
                    false => StoreError::MaybeApplied(error.to_string()),
                })
            }
        };
        jobs.into_iter().for_each(|job| job.finish(error.clone()));
    }

    /// Says whether more is due. A log that cannot grow may have room only for a small step.
    fn purge(&mut self, purge: Purge) -> bool {
        let mut step = PURGE_STEP;
        loop {
            match self.db.transact(|db, now| purge(db, now, step)) {
                Ok(is_more_due) => return is_more_due,
                Err(error) if is_full(&error) && step > 1 => step /= 4,
                Err(error) => {
                    warn_throttled!(%error, "expired records cannot be removed");
                    return false;
                }
            }
        }
    }

    /// Finds out whether there is room, by writing a value and deleting it.
    fn probe(&mut self) {
        let sql =
            "INSERT OR REPLACE INTO entries (key, expires, value) VALUES (x'', 0, zeroblob(16384));
                   DELETE FROM entries WHERE key = x''";
        match self.db.transact(|db, _| db.execute_batch(sql)) {
            Ok(()) => {
                self.is_full = false;
                self.wrote();
            }
            Err(error) => self.failed(&error),
        }
    }

    fn wrote(&self) {
        self.health.checked(true);
        // A small write can fit where others do not, and must not make the log flap.
        if !self.is_full {
            self.health.wrote(Ok::<_, &str>(()));
        }
    }

    fn failed(&mut self, error: &rusqlite::Error) {
        self.health.checked(is_full(error));
        if is_full(error) {
            self.is_full = true;
            self.health.wrote(Err(format_args!("the disk is full ({error})")));
        }
    }
}
