//! One attempt at a claimed write: prepare, send, and store what became of it.

use std::{pin::pin, time::Duration};

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::{
    Client, Guard, Reply, Streaming, answer,
    answer::Received,
    claim::{Change, Claim, RETRY_INTERVALS},
    recovery::question,
    reference,
    reference::Holder,
};
use crate::{
    base::{
        body::{Body, Source, spool::Buffered},
        headers,
        memory::{FREE, Reservation},
        outcome::{Code, Outcome, Refusal},
    },
    ledger::{history::Action, quota, references},
    record::{
        Answer, AttemptOutcome, Cause, RecordMeta, Reference, StoredAnswer, refuse_lost_write,
    },
    request::Write,
    store::{Store, StoreError},
    telemetry::{Gap, warn_throttled},
    upstream::{Purpose, Upstream, UpstreamError},
};

/// An answer is copied as it is loaded, sealed, encoded, and put into a command and its batch.
const STORING_COPIES: u64 = 6;
/// How often a store that takes a small write must refuse an answer before its body is left out.
const REFUSALS_OF_A_BODY: u32 = 2;

pub struct Attempt<'g, S, U> {
    pub guard: &'g Guard<S, U>,
    pub write: &'g Write,
    pub claim: Claim<'g, S, U>,
}

/// Why an attempt has no status. Nothing was sent, unless it says so.
pub enum SendError {
    Refused(Refusal),
    Store(StoreError),
    MaybeSent(Cause),
}

impl<S: Store, U: Upstream> Attempt<'_, S, U> {
    pub async fn run(mut self, request: Request<Buffered>, mut client: impl Client) {
        let (guard, write) = (self.guard, self.write);
        let (outcome, reply) = match self.send(request, &mut client).await {
            Ok((response, deadline)) => {
                let streaming = Streaming(guard.options_for(write).late_timeout);
                let (outcome, reply) = answer::read(
                    &guard.spool,
                    &mut self.claim,
                    write,
                    response,
                    deadline,
                    streaming,
                )
                .await;
                (outcome, Some(reply))
            }
            Err(SendError::MaybeSent(cause)) => (AttemptOutcome::Unknown(cause), None),
            Err(SendError::Refused(it)) => (AttemptOutcome::NotSent, Some(self.refuse(it))),
            // Freeing the key is likely to fail as well, and the client should not wait for that.
            Err(SendError::Store(_)) => {
                client.reply(self.refuse(Code::StoreUnavailable.into()));
                (AttemptOutcome::NotSent, None)
            }
        };
        let stored = self.store(&outcome).await;
        if let (AttemptOutcome::Released, Some(Reply::Forwarded(_, it))) = (&outcome, &reply)
            && it.status().is_server_error()
            && self.claim.would_free(&AttemptOutcome::Released)
            && !matches!(stored, Ok(Change::Taken(_)))
            && crate::record::outcome_of_status::<()>(write, it.status())
                == Some(AttemptOutcome::Released)
            && it.status() != StatusCode::SERVICE_UNAVAILABLE
        {
            guard.report_gap(write, Gap::Released5xx);
        }
        let is_answered = matches!(outcome, AttemptOutcome::Answered(_));
        let reply = match (&stored, reply) {
            // Every client of a write must get the one answer that is stored.
            (Ok(Change::Taken(record)), _) if is_answered => {
                let reply = match record.answer() {
                    Some(answer) => Box::pin(guard.replay(write, record, answer)).await.ok(),
                    None => None,
                };
                reply.unwrap_or(Reply::Refused(Code::InProgress.about(write.id)))
            }
            (Ok(Change::Gone { .. }), Some(Reply::Forwarded(_, answer))) if is_answered => {
                Reply::Forwarded(Outcome::Passed, answer)
            }
            (_, Some(reply)) => reply,
            (_, None) => {
                let record = self.claim.record();
                let can_look_up = matches!(question(guard, write, record), Ok(Some(_)));
                Reply::Refused(refuse_lost_write(record, write, can_look_up))
            }
        };
        client.reply(reply);
        if stored.is_err() {
            Box::pin(self.keep_storing(outcome)).await;
        }
    }

    /// The refusal of a resend names its record, since an earlier attempt may have run.
    fn refuse(&self, refusal: Refusal) -> Reply {
        let resent = self.claim.record().is_resend().then_some(self.write.id);
        Reply::Refused(Refusal { record: refusal.record.or(resent), ..refusal })
    }

    /// Returns the upstream's answer, and the time by which its body is due.
    async fn send(
        &mut self,
        request: Request<Buffered>,
        client: &mut impl Client,
    ) -> Result<(Response<Body>, Instant), SendError> {
        let (guard, write) = (self.guard, self.write);
        let prepared = self.prepare().await;
        let is_protected = self.is_protected(prepared)?;
        let mut request = request.map(Buffered::into_body);
        if write.policy().recovery.checkpoints {
            self.add_checkpoint_headers(request.headers_mut());
        }

        let (started, options) = (Instant::now(), guard.options_for(write));
        let purpose = Purpose::guarded(&request);
        let connection = self.claim.renew_while(pin!(guard.upstream.connect(purpose))).await;
        let connection = connection.ok_or_else(stopping)??;
        if is_protected {
            let checked = self.claim.check_lease().await;
            self.is_protected(checked)?;
        }
        if guard.abandoned.is_cancelled() {
            return Err(stopping());
        }

        let deadline = Instant::now() + options.late_timeout;
        let status = pin!(async {
            let mut sending = pin!(guard.upstream.send(connection, request));
            let client_deadline = deadline.min(started + options.timeout);
            if let Ok(response) = timeout_at(client_deadline, &mut sending).await {
                return Some(response);
            }
            if client_deadline < deadline {
                client.reply(Reply::Refused(Code::UpstreamTimeout.about(write.id)));
            }
            timeout_at(deadline, sending).await.ok()
        });
        let response = self.claim.await_upstream(write, status).await;
        let cause = match response {
            Some(Some(response)) => return Ok((response?, deadline)),
            Some(None) => Cause::Timeout,
            None if guard.abandoned.is_cancelled() => Cause::Shutdown,
            None => Cause::ConnectionLost,
        };
        Err(SendError::MaybeSent(cause))
    }

    /// Does all that must be in the store before a write is sent.
    async fn prepare(&mut self) -> Result<(), SendError> {
        let (guard, write) = (self.guard, self.write);
        self.claim.replicate().await?;
        if write.reference.is_none() && write.policy().quota.keys_per_day.is_none() {
            return Ok(());
        }
        let meta = self.claim.record().meta().clone();
        let mut reserving = Box::pin(reserve(guard, write, &meta));
        self.claim.renew_while(reserving.as_mut()).await.ok_or_else(stopping)?
    }

    /// Passes on a step's error, unless the store failed and the write goes ahead without it.
    fn is_protected(&self, step: Result<(), SendError>) -> Result<bool, SendError> {
        match step {
            Ok(()) => Ok(true),
            Err(SendError::Store(StoreError::NotApplied(_) | StoreError::MaybeApplied(_)))
                if !self.claim.record().is_resend() && self.guard.goes_unprotected(self.write) =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    fn add_checkpoint_headers(&self, request: &mut HeaderMap) {
        let token = self.claim.attempt_token().to_string();
        request.extend(token.parse().ok().map(|token| (headers::ATTEMPT, token)));
        if self.claim.record().checkpoint().is_some() {
            request.insert(headers::RESUMED, HeaderValue::from_static("true"));
        }
    }

    /// Stores what became of the attempt. Safe to repeat after a failure at any point.
    async fn store(&mut self, outcome: &AttemptOutcome<Received>) -> Result<Change, StoreError> {
        let (guard, write) = (self.guard, self.write);
        let (ledger, link) = (&*guard.ledger, write.reference.as_ref());
        let mut _reservation = None;
        let outcome = match outcome {
            AttemptOutcome::NotSent => AttemptOutcome::NotSent,
            AttemptOutcome::Released => AttemptOutcome::Released,
            AttemptOutcome::Unknown(cause) => AttemptOutcome::Unknown(*cause),
            AttemptOutcome::Answered(received) => {
                if let Some(link) = link.filter(|link| link.is_success(received.status)) {
                    let winner = Reference::undecided(
                        write.id,
                        self.claim.record().meta().claim,
                        write.audience,
                    );
                    Box::pin(references::succeed(ledger, link, &winner, &received.created_id))
                        .await?;
                }
                let answer;
                (answer, _reservation) = self.load(received).await;
                AttemptOutcome::Answered(self.within_quota(&answer).await?)
            }
        };
        let change = self.claim.end(&outcome).await?;
        if let AttemptOutcome::Answered(answer) = &outcome {
            self.report_gaps(answer, &change);
        }
        let meta = self.claim.record().meta();
        match (&change, &outcome) {
            _ if self.claim.has_freed(&change, &outcome) => {
                let is_charged = write.policy().quota.keys_per_day.is_some();
                Box::pin(ledger.tidy_up(meta, link, is_charged)).await;
            }
            (Change::Gone { .. }, AttemptOutcome::Answered(_) | AttemptOutcome::Unknown(_)) => {
                warn!(record = %write.id, "a write's record has vanished; a retry will run again");
            }
            (Change::Written, AttemptOutcome::Answered(it))
                if link.is_some_and(|link| !link.is_success(it.status)) =>
            {
                Box::pin(ledger.tidy_up(meta, link, false)).await;
            }
            (Change::Written, AttemptOutcome::Unknown(_) | AttemptOutcome::Released) => {
                Box::pin(guard.report_unknown(write.id, self.claim.record())).await;
            }
            _ => {}
        }
        let late = match (&change, &outcome) {
            (Change::Written, AttemptOutcome::Answered(_)) => Some(Action::Recovered),
            (Change::Freed, _) => Some(Action::Freed),
            _ => None,
        };
        if let Some((held, action)) = self.claim.was_held.as_ref().zip(late) {
            guard.note_settled(write.id, held, action, "its own proxy came back").await;
        }
        Ok(change)
    }

    /// The answer in memory, with room for storing it. Where that cannot be had, it has no body.
    async fn load(&mut self, received: &Received) -> (Answer, Option<Reservation>) {
        let (mut body, mut reservation) = (received.body.as_ref(), None);
        if let Some(size) = body.map(Buffered::size).filter(|&size| size > FREE) {
            let mut reserving = Box::pin(self.guard.spool.memory.for_work(size, STORING_COPIES));
            reservation = self.claim.renew_while(reserving.as_mut()).await.and_then(Result::ok);
            body = body.filter(|_| reservation.is_some());
        }
        let body = match body {
            Some(body) => body.load().await.ok(),
            None => None,
        };
        (Answer { status: received.status, headers: received.headers.clone(), body }, reservation)
    }

    fn report_gaps(&self, answer: &StoredAnswer, change: &Change) {
        let has_successor = match change {
            Change::Taken(record) => record.call() != self.write.call,
            Change::Gone { has_successor, .. } => *has_successor,
            Change::Written | Change::Freed => false,
        };
        if has_successor && answer.status.as_u16() < 400 {
            self.guard.report_gap(self.write, Gap::RanTwice);
        } else if matches!(change, Change::Written) && !answer.has_body() {
            self.guard.report_gap(self.write, Gap::BodyOmitted);
        }
    }

    /// The answer as it is stored: without its body, if that is past the day's quota.
    async fn within_quota(&self, answer: &Answer) -> Result<StoredAnswer, StoreError> {
        let (ledger, policy) = (&*self.guard.ledger, self.write.policy());
        let scheme = self.claim.record().meta().fingerprint.scheme;
        let seal = |it: &Answer| {
            it.seal(policy.response.replay_cookies, scheme, &ledger.sealer, self.write.id)
        };
        let size = answer.body.as_ref().map_or(0, |body| body.len() as u64);
        if let Some(limit) = policy.quota.bytes_per_day.filter(|_| size > 0) {
            let meta = self.claim.record().meta();
            if !Box::pin(quota::charge_bytes(ledger, meta, size, limit.0)).await? {
                return Ok(seal(&answer.without_body()));
            }
        }
        Ok(seal(answer))
    }

    /// Keeps trying until the store takes the outcome, or the record must have expired.
    async fn keep_storing(mut self, mut outcome: AttemptOutcome<Received>) {
        let (metrics, id) = (&self.guard.metrics, self.write.id);
        let has_answer = matches!(outcome, AttemptOutcome::Answered(_));
        metrics.unstored.add(has_answer.into());
        let give_up = Instant::now() + self.claim.longest_life();
        let [mut pause, longest] = RETRY_INTERVALS;
        let mut refusals = 0;
        let is_stored = loop {
            let is_stopping = self.claim.renew_while(pin!(sleep(pause))).await.is_none();
            let is_last = is_stopping || Instant::now() > give_up;
            if let AttemptOutcome::Answered(Received { body: body @ Some(_), .. }) = &mut outcome {
                refusals = if self.claim.renew().await.is_ok() { refusals + 1 } else { 0 };
                body.take_if(|_| refusals > REFUSALS_OF_A_BODY);
            }
            match self.store(&outcome).await {
                Ok(_) => break true,
                Err(StoreError::Unreadable) => break false,
                Err(_) if is_last => break false,
                Err(_) => pause = Duration::min(pause * 2, longest),
            }
        };
        metrics.unstored.sub(has_answer.into());
        match is_stored {
            true => info!(record = %id, "settled a record that the store had not taken"),
            false => warn!(record = %id, "gave up on settling a record; it will be unknown"),
        }
    }
}

/// The reference comes first, so that a duplicate never holds a unit that another write needs.
async fn reserve(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    meta: &RecordMeta,
) -> Result<(), SendError> {
    if let Some(link) = &write.reference
        && let Holder::Succeeded(refusal) | Holder::Other(refusal) =
            reference::take(guard, write, link, meta.claim).await?
    {
        return Err(SendError::Refused(refusal));
    }
    if let Some(limit) = write.policy().quota.keys_per_day
        && !quota::charge_key(&guard.ledger, meta, limit).await?
    {
        let wait = quota::until_midnight(&guard.ledger);
        return Err(SendError::Refused(Refusal::from(Code::QuotaExceeded).retry_after(Some(wait))));
    }
    Ok(())
}

fn stopping() -> SendError {
    SendError::Refused(Code::Overloaded.into())
}

impl From<StoreError> for SendError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<UpstreamError> for SendError {
    fn from(error: UpstreamError) -> Self {
        warn_throttled!(%error, "a guarded write failed at the upstream");
        match error {
            UpstreamError::NotSent(_) => Self::Refused(Code::UpstreamUnreachable.into()),
            UpstreamError::MaybeSent(_) => Self::MaybeSent(Cause::ConnectionLost),
        }
    }
}
