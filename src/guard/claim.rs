//! The lock on a record: an attempt's token, and the lease that keeps it `running`.

use std::{convert::Infallible, future::pending, pin::Pin, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::context::Guard;
use crate::{
    base::{
        digest::{AttemptToken, Token},
        outcome::{Code, Refusal},
        revision::Revision,
    },
    ledger::{MAX_ROUNDS, Versioned, address, contended},
    record::{AttemptOutcome, Cause, Event, Next, Record, Stored, StoredAnswer},
    request::Write,
    store::{Put, Store, StoreError, ahead},
    telemetry::warn_throttled,
    upstream::{Upstream, UpstreamError},
};

/// How long a claim whose reply was lost is watched for once the store answers again. A closed
/// socket's unsent data is retransmitted for about 100 seconds.
const WATCH_PERIOD: Duration = Duration::from_secs(120);
/// Store operations are tried again at intervals that double from the first to the second.
pub const RETRY_INTERVALS: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(1)];

/// After a stall of its own, the proxy has this long to read an answer that is already here.
const LAST_READ: Duration = Duration::from_millis(20);

#[must_use = "a claim that is not ended leaves its record unknown"]
pub struct Claim<'g, S, U> {
    pub guard: &'g Guard<S, U>,
    pub write: &'g Write,
    token: Token,
    /// The record as it was last seen. Others may add a checkpoint, or mark it unknown.
    seen: Box<Versioned<Record>>,
    /// When the last renewal was sent. The store's lease began no earlier.
    renewed: Instant,
    is_lost: bool,
    /// The record as it was found, if others had taken the write for lost.
    pub was_held: Option<Box<Record>>,
}

/// Why an attempt has no status. Nothing was sent, unless it says so.
pub enum SendError {
    Refused(Refusal),
    Store(StoreError),
    MaybeSent(Cause),
}

/// What came of the owner's change to its record.
pub enum Change {
    Written,
    Freed,
    /// Something else has settled the record or taken it over. This is what it is now.
    Taken(Box<Record>),
    /// The record was removed, or was never there. Another write may have the key by now.
    Gone {
        has_successor: bool,
        /// Whether that write's answer will keep out a claim that lands late.
        is_key_settled: bool,
    },
}

impl<'g, S: Store, U: Upstream> Claim<'g, S, U> {
    /// The claim that exists once the returned value has been stored.
    pub fn propose(
        guard: &'g Guard<S, U>,
        write: &'g Write,
        token: Token,
        record: Record,
    ) -> (Self, Put) {
        let (seen, put) = guard.ledger.prepare(record);
        let (seen, renewed) = (Box::new(seen), Instant::now());
        (Self { guard, write, token, seen, renewed, is_lost: false, was_held: None }, put)
    }

    pub fn record(&self) -> &Record {
        &self.seen.value
    }

    pub fn attempt_token(&self) -> AttemptToken {
        AttemptToken(self.write.id, self.token)
    }

    /// How long the record can last without a renewal.
    pub fn longest_life(&self) -> Duration {
        self.guard.options.lease + self.record().meta().ttl
    }

    /// Waits until the replicas hold the claim.
    pub async fn replicate(&mut self) -> Result<(), SendError> {
        // If its revision has moved on, a renewal finds out whether the claim is still there.
        for _ in 0..2 {
            if self.guard.ledger.replicate(self.write.id, self.seen.revision).await? {
                return Ok(());
            }
            Box::pin(self.renew()).await?;
            if self.is_lost {
                return Err(lost());
            }
        }
        Err(contended().into())
    }

    /// Renews the lease for as long as `work` takes. `None` if the proxy is stopping.
    pub async fn renew_while<T>(&mut self, work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let abandoned = &self.guard.abandoned;
        tokio::select! {
            biased;
            output = work => Some(output),
            () = abandoned.cancelled() => None,
            never = self.renew_forever() => match never {},
        }
    }

    /// [`Self::renew_while`], for a wait on the upstream. Where another replica may resend the
    /// write, it also gives up when the lease lapses: `resend_after` counts from then, and only a
    /// closed connection tells the upstream to stop.
    pub async fn await_upstream<T>(
        &mut self,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Option<T> {
        if !self.write.policy().recovery.may_resend() {
            return self.renew_while(work).await;
        }
        let abandoned = &self.guard.abandoned;
        tokio::select! {
            biased;
            output = work => Some(output),
            () = abandoned.cancelled() => None,
            () = Box::pin(self.renew_until_lapsed()) => None,
        }
    }

    /// Fails unless the lease is held now. The store is asked only if half of it has gone by.
    pub async fn check_lease(&mut self) -> Result<(), SendError> {
        let lease = self.guard.options.lease;
        if self.renewed.elapsed() >= lease / 2 {
            Box::pin(self.renew()).await?;
        }
        (!self.is_lost && self.renewed.elapsed() < lease).then_some(()).ok_or_else(lost)
    }

    pub async fn end(
        &mut self,
        outcome: &AttemptOutcome<StoredAnswer>,
    ) -> Result<Change, StoreError> {
        let token = self.token;
        self.apply(|| Event::Ended { token, outcome }).await
    }

    pub fn would_free(&self, outcome: &AttemptOutcome<StoredAnswer>) -> bool {
        matches!(
            self.record().apply(Event::Ended { token: self.token, outcome }),
            Ok(Next::Goes(_))
        )
    }

    /// Whether [`Self::end`] has freed the key, given what it returned.
    pub fn has_freed(&self, change: &Change, outcome: &AttemptOutcome<StoredAnswer>) -> bool {
        match change {
            Change::Freed => true,
            // A removal whose reply was lost finds the record gone when it is repeated. After a
            // whole `ttl`, it may be another attempt's record that has expired instead.
            Change::Gone { .. } => {
                self.would_free(outcome) && self.renewed.elapsed() < self.record().meta().ttl
            }
            Change::Written | Change::Taken(_) => false,
        }
    }

    /// A timed-out insert may still reach the store. Keeps deleting it, so that an unsent write
    /// does not become unknown.
    pub async fn end_if_it_lands(mut self) {
        let Ok(_permit) = self.guard.watched_claims.try_acquire() else {
            return warn_throttled!(record = %self.write.logged(), "an unsent write may turn up as unknown");
        };
        let [mut pause, longest] = RETRY_INTERVALS;
        let give_up = Instant::now() + self.longest_life().max(WATCH_PERIOD);
        let mut watched = Duration::ZERO;
        while watched < WATCH_PERIOD && Instant::now() < give_up {
            match self.end(&AttemptOutcome::NotSent).await {
                Ok(Change::Written | Change::Freed) => return,
                // The answer to one that counts only while it runs is removed by the next.
                Ok(Change::Gone { is_key_settled: true, .. }) if !self.write.only_while_running => {
                    return;
                }
                Ok(Change::Taken(_) | Change::Gone { .. }) => watched += pause,
                Err(_) => watched = Duration::ZERO,
            }
            sleep(pause).await;
            pause = (pause * 2).min(longest).min(self.guard.options.lease / 2);
        }
    }

    async fn renew_forever(&mut self) -> Infallible {
        loop {
            self.renew_when_due().await;
        }
    }

    async fn renew_until_lapsed(&mut self) {
        let lease = self.guard.options.lease;
        let last_read = LAST_READ.min(lease / 10);
        while timeout_at(self.renewed + (lease - last_read), self.renew_when_due()).await.is_ok() {}
        sleep(last_read).await;
    }

    async fn renew_when_due(&mut self) {
        let lease = self.guard.options.lease;
        if self.is_lost {
            return pending().await;
        }
        sleep_until(self.renewed + lease / 3).await;
        if Box::pin(self.renew()).await.is_err() {
            sleep((lease / 10).min(RETRY_INTERVALS[1])).await;
        }
    }

    /// Writes the record anew, so that a retry which has seen it lapsed cannot take it.
    pub async fn renew(&mut self) -> Result<(), StoreError> {
        let (sent, token, lease) = (Instant::now(), self.token, self.guard.options.lease);
        match ahead(self.apply(|| Event::Renewed { token, lease })).await? {
            Change::Written => self.renewed = sent,
            Change::Freed | Change::Taken(_) | Change::Gone { .. } => self.is_lost = true,
        }
        Ok(())
    }

    /// Applies an event to the record, for as long as that is open under this claim's token.
    async fn apply<'e>(&mut self, event: impl Fn() -> Event<'e>) -> Result<Change, StoreError> {
        let (ledger, at) = (&*self.guard.ledger, address(self.write.id));
        for _ in 0..MAX_ROUNDS {
            let sent = match self.record().apply(event()) {
                Err(_) => return Ok(Change::Taken(Box::new(self.record().clone()))),
                Ok(Next::Goes(free)) => {
                    match Box::pin(ledger.delete(at, self.seen.revision, free)).await? {
                        true => return Ok(Change::Freed),
                        false => None,
                    }
                }
                Ok(Next::Stays(next)) => {
                    let (next, put) = ledger.prepare(next);
                    if ledger.swap(at, self.seen.revision, put).await? {
                        *self.seen = next;
                        return Ok(Change::Written);
                    }
                    Some(next.revision)
                }
            };
            if let Some(change) = Box::pin(self.catch_up(sent)).await? {
                return Ok(change);
            }
        }
        Err(contended())
    }

    /// Reads the record after a change to it has failed. `None` if it is still this claim's.
    async fn catch_up(&mut self, sent: Option<Revision>) -> Result<Option<Change>, StoreError> {
        Ok(Some(match self.guard.ledger.load::<Record>(self.write.id).await? {
            Some(found) if found.value.is_open_under(self.token) => {
                if !found.value.is_marked_running() {
                    self.was_held = Some(Box::new(found.value.clone()));
                }
                *self.seen = found;
                return Ok(None);
            }
            // The store repeated the swap, whose first run had worked.
            Some(found) if sent == Some(found.revision) => Change::Written,
            Some(found) if found.value.meta().claim == self.record().meta().claim => {
                Change::Taken(Box::new(found.value))
            }
            found => Change::Gone {
                has_successor: found.is_some(),
                is_key_settled: found.is_some_and(|Versioned { value, .. }| {
                    value.answer().is_some() && value.ttl_remaining() > Some(WATCH_PERIOD)
                }),
            },
        }))
    }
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

fn lost() -> SendError {
    SendError::Refused(Code::StoreUnavailable.into())
}
