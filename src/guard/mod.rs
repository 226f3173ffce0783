//! Takes one write from its claim to its stored answer.
//!
//! `record` makes every decision. What is here is the I/O, in the order that keeps those decisions
//! true: claim the record, take the reference, charge the quota, send, decide the reference, finish
//! the record, answer the client.

mod admit;
mod answer;
mod attempt;
mod claim;
mod in_flight;
mod observe;
mod recovery;
mod reference;
mod unclaimed;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, header::CONTENT_ENCODING, uri::PathAndQuery};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tracing::warn;

pub use self::in_flight::{InFlight, Ticket};
use self::{admit::Admission, attempt::Attempt, observe::Forwarded};
use crate::{
    base::{
        BoxError,
        body::{
            Body, MAX_JSON,
            coding::Coding,
            spool::{Buffered, Spool},
        },
        digest::{CallId, RecordId},
        headers,
        memory::{FREE, tie},
        outcome::{Code, Outcome, Refusal},
        sync::{SingleFlight, pinned},
    },
    ledger::{Ledger, history, history::Author},
    policy::OnStoreError,
    record::{Action, Answer, Record, StoredAnswer, decide},
    request::Write,
    store::{Store, StoreError},
    telemetry::{Gap, Metrics},
    upstream,
    upstream::Upstream,
};

/// The most claims that are watched at once in case they land late.
const MAX_WATCHED_CLAIMS: usize = 10_000;

pub struct Guard<S, U> {
    ledger: Arc<Ledger<S>>,
    upstream: U,
    spool: Spool,
    options: Options,
    metrics: Arc<Metrics>,
    abandoned: CancellationToken,
    /// Duplicates that wait for one record share one poll of the store.
    polls: SingleFlight<RecordId, ()>,
    watched_claims: Semaphore,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub lease: Duration,
    /// How long a client, or a lookup, waits for the upstream's status.
    pub timeout: Duration,
    /// How long the guard itself waits for the answer.
    pub late_timeout: Duration,
}

/// Whoever sent a write. It is dropped once nothing of the write is left to store.
pub trait Client: Send {
    /// Only the first reply counts. The guard may go on working after it.
    fn reply(&mut self, reply: Reply);
}

/// What a client is told.
pub enum Reply {
    /// The upstream's own answer.
    Forwarded(Outcome, Response<Body>),
    Replay(Outcome, Replay),
    Refused(Refusal),
}

pub struct Replay {
    pub answer: Answer,
    pub recovered: bool,
    pub original: CallId,
}

/// A record that was read without its lease, and so is good only for a replay.
pub struct Peeked {
    id: RecordId,
    record: Record,
}

/// Marks a forwarded answer that the upstream may still be writing. Some backends abort their work
/// on a broken pipe, so it is read for this long after its client has gone.
#[derive(Clone, Copy)]
pub struct Streaming(pub Duration);

impl Replay {
    fn new(write: &Write, record: &Record, answer: Answer, recovered: bool) -> Self {
        let may_see = write.may_see_answer(&record.meta().fingerprint);
        let mut answer = if may_see { answer } else { answer.status_only() };
        if !write.echo.is_empty()
            && let Some(decoded) =
                answer.body.as_ref().and_then(|it| Coding::of(&answer.headers).decode(it, MAX_JSON))
            && let Some(echoed) = write.echo.apply(&answer.headers, &decoded)
        {
            headers::forget_encoding(&mut answer.headers);
            answer.body = Some(echoed.into());
        }
        Self { answer, recovered, original: record.call() }
    }
}

impl<S: Store, U: Upstream> Guard<S, U> {
    pub fn new(
        ledger: Arc<Ledger<S>>,
        upstream: U,
        spool: Spool,
        options: Options,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            ledger,
            upstream,
            spool,
            options,
            metrics,
            abandoned: CancellationToken::new(),
            polls: SingleFlight::new(),
            watched_claims: Semaphore::new(MAX_WATCHED_CLAIMS),
        }
    }

    /// Always replies to the client. Dropping this future is as safe as a crash: a record
    /// that it held becomes unknown.
    pub async fn run(&self, write: &Write, request: Request<Buffered>, mut client: impl Client) {
        match admit::admit(self, write, request.headers()).await {
            Ok(Admission::Claimed(claim)) => {
                pinned(|| Attempt { guard: self, write, claim }.run(request, client)).await
            }
            Ok(Admission::Answered(reply)) => client.reply(reply),
            Ok(Admission::Unclaimed(it)) => Box::pin(it.run(self, write, request, client)).await,
            Err(error) => client.reply(self.refuse_for(write, &error)),
        }
    }

    /// Reads the record of what is probably a retry. It may miss one that is there.
    pub async fn peek(&self, id: RecordId) -> Result<Option<Box<Peeked>>, Refusal> {
        match self.ledger.peek(id).await {
            Ok(found) => Ok(found.map(|record| Box::new(Peeked { id, record }))),
            Err(StoreError::Unreadable) => Ok(None),
            Err(_) => Err(Code::StoreUnavailable.into()),
        }
    }

    /// `None` unless the record has this write's answer. It changes nothing in the store.
    pub async fn replay_peeked(
        &self,
        write: &Write,
        request: &HeaderMap,
        peeked: Option<&Peeked>,
    ) -> Option<Reply> {
        let record = &peeked.filter(|it| it.id == write.id)?.record;
        self.replay_found(write, request, record).await
    }

    /// For a write that there is no room to send. It changes nothing in the store.
    pub async fn replay_only(&self, write: &Write, request: &HeaderMap) -> Reply {
        let record = match self.ledger.load::<Record>(write.id).await {
            Ok(Some(found)) => found.value,
            Err(error @ StoreError::Unreadable) => return self.refuse_for(write, &error),
            Ok(None) | Err(_) => return Reply::Refused(Code::Overloaded.into()),
        };
        let refused = || match decide(&record, write, request, None) {
            Action::Refuse(refusal) => Reply::Refused(refusal),
            _ => Reply::Refused(Code::Overloaded.about(write.id)),
        };
        self.replay_found(write, request, &record).await.unwrap_or_else(refused)
    }

    /// For a write that has not waited for the record, so a fleeting one may be another visitor's.
    async fn replay_found(
        &self,
        write: &Write,
        request: &HeaderMap,
        record: &Record,
    ) -> Option<Reply> {
        (!write.is_fleeting).then_some(())?;
        let Action::Replay(answer) = decide(record, write, request, None) else { return None };
        if write.is_for_another_site(&record.meta().fingerprint) {
            self.report_gap(write, Gap::OtherHost);
        }
        let replay = self.replay(write, record, answer).await;
        Some(replay.unwrap_or_else(|error| self.refuse_for(write, &error)))
    }

    fn refuse_for(&self, write: &Write, error: &StoreError) -> Reply {
        if matches!(error, StoreError::Unreadable) {
            self.metrics.unreadable(write.id);
        }
        Reply::Refused(Code::StoreUnavailable.about(write.id))
    }

    /// Runs `forward` at once, whatever the store says or does. Also returns what enforcing would
    /// have caught.
    pub async fn observe(
        &self,
        write: &Write,
        request: &HeaderMap,
        forward: impl Future<Output = Forwarded>,
    ) -> (Option<Outcome>, Forwarded) {
        observe::observe(self, write, request, forward).await
    }

    /// Makes every write stop waiting and settle as what is known of it now.
    pub fn abandon(&self) {
        self.abandoned.cancel();
    }

    async fn replay(
        &self,
        write: &Write,
        record: &Record,
        stored: &StoredAnswer,
    ) -> Result<Reply, StoreError> {
        let mut reservation = None;
        if stored.room_to_open() > FREE {
            let reserved = Box::pin(self.spool.memory.for_work(stored.room_to_open(), 1)).await;
            reservation =
                Some(reserved.map_err(|error| StoreError::NotApplied(error.to_string()))?);
        }
        let mut replay = Replay::new(
            write,
            record,
            stored.open(&self.ledger.sealer, write.id)?,
            stored.recovered,
        );
        // One that has to be decoded waits for memory again, and must hold none of it meanwhile.
        if let Some(reservation) =
            reservation.filter(|_| !replay.answer.headers.contains_key(CONTENT_ENCODING))
        {
            replay.answer.body = replay.answer.body.map(|body| tie(body, reservation));
        }
        Ok(Reply::Replay(Outcome::Replayed, replay))
    }

    /// The time limits under a write's route.
    fn options_for(&self, write: &Write) -> Options {
        let Some(timeout) = write.policy().timeout else { return self.options };
        Options { timeout, late_timeout: self.options.late_timeout.max(timeout), ..self.options }
    }

    fn report_gap(&self, write: &Write, gap: Gap) {
        self.metrics.gap(&write.route.counters, gap, write.id);
    }

    /// Asks the upstream's read API a question on behalf of a write.
    async fn look_up(
        &self,
        write: &Write,
        target: PathAndQuery,
        headers: HeaderMap,
    ) -> Result<Response<Bytes>, BoxError> {
        upstream::lookup(&self.upstream, target, headers, self.options_for(write).timeout).await
    }

    async fn report_unknown(&self, id: RecordId, record: &Record) {
        self.metrics.unknown.inc();
        history::log_held(&self.ledger, id, record);
        // If this fails, the next sweep does it.
        _ = Box::pin(history::held(&self.ledger, id, record)).await;
    }

    async fn note_settled(
        &self,
        id: RecordId,
        record: &Record,
        action: history::Action,
        reason: &str,
    ) {
        Box::pin(history::settled(&self.ledger, id, Some(record), action, Author::proxy(reason)))
            .await;
    }

    /// Whether a write goes ahead although the store has failed. If so, it is logged and counted.
    fn goes_unprotected(&self, write: &Write) -> bool {
        let forwards = write.policy().on_store_error == OnStoreError::Forward;
        if forwards {
            self.metrics.unprotected.inc();
            warn!(route = write.route.label, call_id = %write.call, "the store failed; forwarding a write unprotected");
        }
        forwards
    }
}
