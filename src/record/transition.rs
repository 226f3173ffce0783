//! Every way in which a record is made or changed.
//!
//! The result is stored only over the revision that it was made from, so of two events that race,
//! the loser is applied afresh to what the winner left.

use std::time::Duration;

use super::{
    Attempt, AttemptOutcome, Payload, Phase, Record, RecordMeta, RecordStatus, Resend, State,
    StoredAnswer, encoding::ForeignFields,
};
use crate::{base::digest::Token, policy::Policy, request::Write};

pub enum Event<'a> {
    /// The owner is still at work. This also wins back a lease that has lapsed.
    Renewed { token: Token, lease: Duration },
    /// The owner has finished.
    Ended { token: Token, outcome: &'a AttemptOutcome<StoredAnswer> },
    /// The backend has saved the result of a paid call.
    Checkpointed { token: Token, checkpoint: &'a Payload },
    /// Someone has found the owner's lease run out.
    LeaseLapsed,
    /// A lookup or an operator has supplied the answer.
    Resolved(StoredAnswer),
    /// A retry starts a new attempt.
    Resent { permission: Resend, write: &'a Write, token: Token, lease: Duration },
    /// An operator frees the key.
    Released,
}

/// Why an event does not apply to a record.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Conflict {
    #[error("this attempt is over")]
    AttemptIsOver,
    #[error("the write is still running")]
    StillRunning,
    #[error("only an unknown record can be resolved")]
    NotUnknown,
}

impl Record {
    /// The record that claims a write's key. `now` is the time since the epoch.
    pub fn claim(write: &Write, token: Token, lease: Duration, now: Duration) -> Self {
        let ttl = write.policy().hold_ttl;
        Self {
            meta: RecordMeta {
                fingerprint: write.fingerprint.clone(),
                key: write.key,
                caller: write.caller,
                claim: write.call,
                created: now.as_secs(),
                ttl,
                request_line: write.request_line.clone(),
            },
            call: write.call,
            state: State::Open(Attempt::first(write, token)),
            foreign: ForeignFields::default(),
            ttl_remaining: Some(lease + ttl),
        }
    }

    /// Nobody owns an observed record, so it needs neither a token nor a lease.
    pub fn observed(write: &Write, now: Duration) -> Self {
        let ttl_remaining = Some(write.policy().ttl);
        Self { ttl_remaining, ..Self::claim(write, Token([0; 16]), Duration::ZERO, now) }
    }

    /// The record after `event`. `None` frees the key.
    pub fn apply(&self, event: Event<'_>) -> Result<Option<Self>, Conflict> {
        let ttl = self.meta.ttl;
        let next = match event {
            Event::Renewed { token, lease } => {
                self.open(self.owned_by(token)?.in_phase(Phase::Running), Some(lease + ttl))
            }
            Event::Ended { token, outcome } => {
                let attempt = self.owned_by(token)?;
                let may_have_acted = attempt.is_resend || attempt.checkpoint.is_some();
                match outcome {
                    AttemptOutcome::Answered(answer) => self.done(answer.clone()),
                    AttemptOutcome::Unknown => {
                        self.open(attempt.in_phase(Phase::Unknown), Some(ttl))
                    }
                    AttemptOutcome::NotSent | AttemptOutcome::Released if may_have_acted => {
                        self.open(attempt.in_phase(Phase::Quiet), Some(ttl))
                    }
                    AttemptOutcome::NotSent | AttemptOutcome::Released => return Ok(None),
                }
            }
            // These two keep the time to live, so that they neither renew a lease nor extend a hold.
            Event::Checkpointed { token, checkpoint } => {
                let checkpoint = Some(checkpoint.clone());
                self.open(
                    Attempt { checkpoint, ..self.owned_by(token)?.clone() },
                    self.ttl_remaining,
                )
            }
            Event::LeaseLapsed => {
                self.open(self.unknown()?.in_phase(Phase::Unknown), self.ttl_remaining)
            }
            Event::Resolved(answer) => {
                self.unknown()?;
                self.done(answer)
            }
            Event::Resent { permission: Resend { .. }, write, token, lease } => {
                let checkpoint = self.unknown()?.checkpoint.clone();
                let attempt =
                    Attempt { is_resend: true, checkpoint, ..Attempt::first(write, token) };
                let ttl = write.policy().hold_ttl;
                let mut next = self.open(attempt, Some(lease + ttl));
                (next.call, next.meta.ttl) = (write.call, ttl);
                // Either of two unverified signatures may be the forged one.
                (next.meta.fingerprint.signature).take_if(|first| Some(*first) != write.fingerprint.signature);
                next
            }
            Event::Released if self.status() == RecordStatus::Running => {
                return Err(Conflict::StillRunning);
            }
            Event::Released => return Ok(None),
        };
        Ok(Some(next))
    }

    fn owned_by(&self, token: Token) -> Result<&Attempt, Conflict> {
        self.attempt().filter(|attempt| attempt.token == token).ok_or(Conflict::AttemptIsOver)
    }

    fn unknown(&self) -> Result<&Attempt, Conflict> {
        let is_unknown = matches!(self.status(), RecordStatus::Unknown { .. });
        self.attempt().filter(|_| is_unknown).ok_or(Conflict::NotUnknown)
    }

    fn open(&self, attempt: Attempt, ttl_remaining: Option<Duration>) -> Self {
        let (meta, foreign) = (self.meta.clone(), self.foreign.clone());
        Self { meta, call: self.call, state: State::Open(attempt), foreign, ttl_remaining }
    }

    fn done(&self, answer: StoredAnswer) -> Self {
        let ttl = self.attempt().and_then(|attempt| attempt.done_ttl).unwrap_or(self.meta.ttl);
        Self {
            meta: RecordMeta { ttl, ..self.meta.clone() },
            call: self.call,
            state: State::Done(answer),
            foreign: self.foreign.once_done(),
            ttl_remaining: Some(ttl),
        }
    }
}

impl Attempt {
    fn first(write: &Write, token: Token) -> Self {
        let Policy { ttl, hold_ttl, .. } = *write.policy();
        Self {
            phase: Phase::Running,
            token,
            is_resend: false,
            done_ttl: (ttl != hold_ttl).then_some(ttl),
            lookup_digest: write.lookup_digest(),
            reference: write.reference.clone(),
            checkpoint: None,
        }
    }

    fn in_phase(&self, phase: Phase) -> Self {
        Self { phase, ..self.clone() }
    }
}
