//! Claims a write's key, or decides what the record that is already there means for it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::{Guard, MAX_ROUNDS, Reply, Write, address, claim::Claim};
use crate::{
    digest::{RecordId, Token},
    outcome::{Code, Refusal},
    record::{Record, Standing, State, Stored},
    store::{Store, StoreError},
    upstream::Upstream,
};

/// A waiting duplicate reads the record at intervals that double from the first to the second.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

pub enum Admission<'g, S, U> {
    Claimed(Claim<'g, S, U>),
    Answered(Reply),
    Unclaimed(Unclaimed<'g, S, U>),
}

/// The store failed while a claim was being written.
pub struct Unclaimed<'g, S, U> {
    /// The claim, if it may have landed or may land yet.
    pub in_doubt: Option<Claim<'g, S, U>>,
    /// Whether the key is known to have had a record.
    pub had_record: bool,
}

impl<'g, S, U> Admission<'g, S, U> {
    pub fn refused(refusal: Refusal) -> Self {
        Self::Answered(Reply::Refused(refusal))
    }

    pub fn unclaimed(claim: Claim<'g, S, U>, error: &StoreError, had_record: bool) -> Self {
        Self::Unclaimed(Unclaimed {
            in_doubt: matches!(error, StoreError::MaybeApplied(_)).then_some(claim),
            had_record,
        })
    }
}

impl<S: Store, U: Upstream> Guard<S, U> {
    /// Fails if there is a record that cannot be read.
    pub(super) async fn admit(&self, write: &Write) -> Result<Admission<'_, S, U>, StoreError> {
        let wait_until = Instant::now() + write.policy().wait.0;
        for round in 0..MAX_ROUNDS {
            let token = Token(self.ambient.random());
            let record = write.first_record(token, self.ambient.now().as_secs());
            let (claim, put) = Claim::propose(self, write.id, token, record);
            let record = match self.store.insert(address(write.id), put).await {
                Ok(None) => return Ok(Admission::Claimed(claim)),
                Ok(Some(found)) => Record::decode(found)?,
                Err(error) => return Ok(Admission::unclaimed(claim, &error, round > 0)),
            };
            if record.is_open_under(token) {
                return Ok(Admission::Claimed(claim));
            }
            let admission = match self.settled_reply(write, &record)? {
                Some(reply) => Some(Admission::Answered(reply)),
                None => Box::pin(self.meet_open_record(write, wait_until)).await?,
            };
            if let Some(admission) = admission {
                return Ok(admission);
            }
        }
        Ok(Admission::refused(Code::InProgress.about(write.id)))
    }

    /// The reply, if it does not depend on the record's age.
    pub(super) fn settled_reply(
        &self,
        write: &Write,
        record: &Record,
    ) -> Result<Option<Reply>, StoreError> {
        if (record.facts.fingerprint, record.facts.caller) != (write.fingerprint, write.caller) {
            return Ok(Some(Reply::Refused(Code::KeyReused.about(write.id))));
        }
        match &record.state {
            State::Done(done) => self.replay(write.id, record, done).map(Some),
            State::Open(_) => Ok(None),
        }
    }

    /// `None` if the record has changed, and must be looked at afresh.
    async fn meet_open_record(
        &self,
        write: &Write,
        wait_until: Instant,
    ) -> Result<Option<Admission<'_, S, U>>, StoreError> {
        let Some(found) = self.load::<Record>(write.id).await? else {
            return Ok(None);
        };
        if let Some(reply) = self.settled_reply(write, &found.value)? {
            return Ok(Some(Admission::Answered(reply)));
        }
        if let Standing::Unknown { attempt, age } = found.value.standing(found.life) {
            return self.recover(write, &found, attempt, age).await;
        }
        let ended = self.watches.run(write.id, self.watch(write.id));
        let ended = self.abandoned.run_until_cancelled(ended);
        if Instant::now() < wait_until && timeout_at(wait_until, ended).await == Ok(Some(())) {
            return Ok(None);
        }
        Ok(Some(Admission::refused(Code::InProgress.about(write.id))))
    }

    /// Returns once the record is not seen to be running.
    async fn watch(&self, id: RecordId) {
        let [mut pause, longest] = POLL_INTERVALS;
        loop {
            sleep(pause).await;
            pause = (pause * 2).min(longest);
            match self.load::<Record>(id).await {
                Ok(Some(found)) if found.value.standing(found.life) == Standing::Running => {}
                _ => return,
            }
        }
    }
}
