//! The lock on a record: an attempt's token, and the lease that keeps it `running`.

use std::{convert::Infallible, future::pending, pin::Pin, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};

use super::{Guard, MAX_ROUNDS, address, contended};
use crate::{
    digest::{RecordId, Token},
    record::{Ending, Phase, Record},
    store::{Put, Stamp, Store, StoreError},
    telemetry::warn_throttled,
    upstream::Upstream,
};

/// How long a claim whose reply was lost is watched for once the store answers again. A closed
/// socket's unsent data is retransmitted for about 100 seconds.
const SWEEP_PERIOD: Duration = Duration::from_secs(120);
/// Store operations are tried again at intervals that double from the first to the second.
pub const RETRY_INTERVALS: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(1)];

#[must_use = "a claim that is not ended leaves its record unknown"]
pub struct Claim<'g, S, U> {
    guard: &'g Guard<S, U>,
    pub id: RecordId,
    pub token: Token,
    /// The record as it was last seen. Others may add a checkpoint, or mark it unknown.
    pub record: Record,
    stamp: Stamp,
    /// When the last renewal was sent. The store's lease began no earlier.
    renewed: Instant,
    is_lost: bool,
}

pub enum Change {
    Written,
    Freed,
    /// Something else has settled the record or taken it over. This is what it is now.
    Taken(Box<Record>),
    /// The record was removed, or was never there. Another write may have the key by now.
    Gone {
        is_key_settled: bool,
    },
}

impl<'g, S: Store, U: Upstream> Claim<'g, S, U> {
    /// The claim that exists once the returned value has been stored.
    pub fn propose(
        guard: &'g Guard<S, U>,
        id: RecordId,
        token: Token,
        record: Record,
    ) -> (Self, Put) {
        let (stamp, put) = guard.encode(&record, Some(record.life(guard.lease)));
        let claim =
            Self { guard, id, token, record, stamp, renewed: Instant::now(), is_lost: false };
        (claim, put)
    }

    /// Waits until the replicas hold the claim. `false` if it has been lost.
    pub async fn replicate(&mut self) -> Result<bool, StoreError> {
        // If its stamp has moved on, a renewal finds out whether the claim is still there.
        for _ in 0..2 {
            if self.guard.store.replicate(address(self.id), self.stamp).await? {
                return Ok(true);
            }
            Box::pin(self.renew()).await?;
            if self.is_lost {
                return Ok(false);
            }
        }
        Err(contended())
    }

    /// Renews the lease for as long as `work` takes. `None` if the proxy is stopping.
    pub async fn keep<T>(&mut self, work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let abandoned = &self.guard.abandoned;
        tokio::select! {
            biased;
            output = work => Some(output),
            () = abandoned.cancelled() => None,
            never = self.renew_forever() => match never {},
        }
    }

    /// Whether the lease is held now. The store is asked only if half of it has gone by.
    pub async fn is_held(&mut self) -> Result<bool, StoreError> {
        let lease = self.guard.lease;
        if self.renewed.elapsed() >= lease / 2 {
            Box::pin(self.renew()).await?;
        }
        Ok(!self.is_lost && self.renewed.elapsed() < lease)
    }

    /// Whether the record, in whatever hands it is by now, can have reached the end of its `ttl`.
    pub fn may_have_expired(&self) -> bool {
        self.renewed.elapsed() >= self.record.facts.ttl
    }

    pub async fn end(&mut self, ending: &Ending) -> Result<Change, StoreError> {
        self.change(|record| record.ended(ending)).await
    }

    /// Keeps ending a claim that may land at any time, so that it does not turn into an unknown
    /// record of a write that was never sent.
    pub async fn sweep(mut self) {
        let Ok(_permit) = self.guard.sweeps.try_acquire() else {
            return warn_throttled!(record = %self.id, "an unsent write may turn up as unknown");
        };
        let [mut pause, longest] = RETRY_INTERVALS;
        let give_up = Instant::now() + self.record.life(self.guard.lease).max(SWEEP_PERIOD);
        let mut watched = Duration::ZERO;
        while watched < SWEEP_PERIOD && Instant::now() < give_up {
            match self.end(&Ending::NotSent).await {
                Ok(Change::Written | Change::Freed | Change::Gone { is_key_settled: true }) => {
                    return;
                }
                Ok(Change::Taken(_) | Change::Gone { .. }) => watched += pause,
                Err(_) => watched = Duration::ZERO,
            }
            sleep(pause).await;
            pause = (pause * 2).min(longest).min(self.guard.lease / 2);
        }
    }

    async fn renew_forever(&mut self) -> Infallible {
        let lease = self.guard.lease;
        while !self.is_lost {
            sleep_until(self.renewed + lease / 3).await;
            if Box::pin(self.renew()).await.is_err() {
                sleep((lease / 10).min(RETRY_INTERVALS[1])).await;
            }
        }
        pending().await
    }

    /// Writes the record anew, so that a retry which has seen it lapsed cannot take it.
    async fn renew(&mut self) -> Result<(), StoreError> {
        let sent = Instant::now();
        let running = |record: &Record| Some(record.in_phase(Phase::Running));
        match self.change(running).await? {
            Change::Written => self.renewed = sent,
            Change::Freed | Change::Taken(_) | Change::Gone { .. } => self.is_lost = true,
        }
        Ok(())
    }

    /// Applies `next` to the record for as long as that is open under this claim's token.
    async fn change(
        &mut self,
        next: impl Fn(&Record) -> Option<Record>,
    ) -> Result<Change, StoreError> {
        let guard = self.guard;
        for _ in 0..MAX_ROUNDS {
            let next = next(&self.record);
            let encode = |next: &Record| guard.encode(next, Some(next.life(guard.lease)));
            let (stamp, put) = next.as_ref().map(encode).unzip();
            if guard.store.swap(address(self.id), self.stamp, put).await? {
                let Some((next, stamp)) = next.zip(stamp) else {
                    return Ok(Change::Freed);
                };
                (self.record, self.stamp) = (next, stamp);
                return Ok(Change::Written);
            }
            match Box::pin(guard.load::<Record>(self.id)).await? {
                Some(found) if found.value.is_open_under(self.token) => {
                    (self.record, self.stamp) = (found.value, found.stamp);
                }
                // The store repeated the swap, whose first run had worked.
                Some(found) if Some(found.stamp) == stamp => return Ok(Change::Written),
                Some(found) if found.value.facts.claim == self.record.facts.claim => {
                    return Ok(Change::Taken(Box::new(found.value)));
                }
                found => {
                    let is_key_settled = found.is_some_and(|found| {
                        found.value.attempt().is_none() && found.life > Some(SWEEP_PERIOD)
                    });
                    return Ok(Change::Gone { is_key_settled });
                }
            }
        }
        Err(contended())
    }
}
