//! Every way in which a record is made or changed.
//!
//! The result is stored only over the revision that it was made from, so of two events that race,
//! the loser is applied afresh to what the winner left.

use std::time::Duration;

use super::{
    Attempt, AttemptOutcome, Cause, Details, Finding, Free, LastLookup, Payload, Phase, Record,
    RecordMeta, RecordStatus, Resend, Sealer, State, StoredAnswer, encoding::ForeignFields,
};
use crate::{
    base::digest::{RecordId, Token},
    policy::Policy,
    request::{Scheme, Write},
};

pub enum Event<'a> {
    /// The owner is still at work. This also wins back a lease that has lapsed.
    Renewed {
        token: Token,
        lease: Duration,
    },
    /// The owner has finished.
    Ended {
        token: Token,
        outcome: &'a AttemptOutcome<StoredAnswer>,
    },
    /// The backend has saved the result of a paid call.
    Checkpointed {
        token: Token,
        checkpoint: &'a Payload,
    },
    /// Someone has found the owner's lease run out.
    LeaseLapsed,
    /// A lookup or an operator has supplied the answer.
    Resolved(StoredAnswer),
    /// A retry starts a new attempt.
    Resent {
        permission: Resend,
        write: &'a Write,
        token: Token,
        lease: Duration,
        sealer: &'a Sealer,
    },
    /// A write that is a duplicate only while the first is running has come after it.
    Superseded(&'a Write),
    /// An operator frees the key.
    Released {
        only: Only,
        resend_after: Duration,
    },
    /// A replica takes its turn at the background lookup, at this time since the epoch.
    LookupBegan(Duration),
    LookupEnded(Finding),
    /// The background lookup has shown that the write did not run.
    Freed(Free),
    /// An operator drops what the record at this address holds of its caller's data.
    Erased(RecordId),
}

/// Which records a release may free.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Only {
    NotRunning,
    Held,
    /// Held, quiet and without a checkpoint.
    Quiet,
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
    #[error("the record is not held")]
    NotHeld,
    #[error("the write may still run, or has a checkpoint")]
    NotQuiet,
    #[error(
        "the record has no lookup to run, or its route's `match` or `when` has changed; see recovery.background and store.encryption_keys"
    )]
    NoLookup,
    #[error("the record is being looked up, or has just changed")]
    Changing,
}

impl Record {
    /// The record that claims a write's key. `now` is the time since the epoch.
    pub fn claim(
        write: &Write,
        token: Token,
        lease: Duration,
        now: Duration,
        sealer: &Sealer,
    ) -> Self {
        let attempt =
            Attempt { details: Details::of(write, sealer), ..Attempt::first(write, token) };
        Self::new(write, attempt, lease, now)
    }

    fn new(write: &Write, attempt: Attempt, lease: Duration, now: Duration) -> Self {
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
            state: State::Open(attempt),
            foreign: ForeignFields::default(),
            ttl_remaining: Some(lease + ttl),
        }
    }

    /// Nobody owns an observed record, so it needs neither a token nor a lease.
    pub fn observed(write: &Write, now: Duration) -> Self {
        let ttl_remaining = Some(write.policy().ttl);
        Self {
            ttl_remaining,
            ..Self::new(write, Attempt::first(write, Token([0; 16])), Duration::ZERO, now)
        }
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
                    AttemptOutcome::Unknown(cause) => {
                        self.open(attempt.held(Phase::Unknown, Some(*cause)), Some(ttl))
                    }
                    AttemptOutcome::Released if may_have_acted => {
                        self.open(attempt.held(Phase::Quiet, Some(Cause::Status)), Some(ttl))
                    }
                    AttemptOutcome::NotSent if may_have_acted => {
                        self.open(attempt.held(Phase::Quiet, attempt.details.cause), Some(ttl))
                    }
                    AttemptOutcome::NotSent | AttemptOutcome::Released => return Ok(None),
                }
            }
            // These keep the time to live, so that they neither renew a lease nor extend a hold.
            Event::Checkpointed { token, checkpoint } => {
                let checkpoint = Some(checkpoint.clone());
                self.open(
                    Attempt { checkpoint, ..self.owned_by(token)?.clone() },
                    self.ttl_remaining,
                )
            }
            Event::LeaseLapsed => {
                // A cause would turn a record of format 1 into one that its owner cannot read.
                let cause = Some(Cause::ProxyLost)
                    .filter(|_| self.meta.fingerprint.scheme != Scheme::FIRST);
                self.open(self.unknown()?.held(Phase::Unknown, cause), self.ttl_remaining)
            }
            Event::LookupBegan(now) => {
                let (mut attempt, age) =
                    (self.unknown()?.clone(), self.held_for().unwrap_or_default());
                let tries =
                    attempt.details.last_lookup.map_or(0, |last| last.tries).saturating_add(1);
                attempt.details.last_lookup =
                    Some(LastLookup { at: now.as_secs(), age, tries, finding: Finding::Running });
                self.open(attempt, self.ttl_remaining)
            }
            Event::LookupEnded(finding) => {
                let mut attempt = self.unknown()?.clone();
                attempt.details.last_lookup.iter_mut().for_each(|last| last.finding = finding);
                self.open(attempt, self.ttl_remaining)
            }
            Event::Erased(id) => {
                let mut next = self.clone();
                match &mut next.state {
                    State::Done(answer) => *answer = answer.erased(id),
                    // A checkpoint stays, or a resend would pay again.
                    State::Open(it) => (it.details.note, it.details.kept_lookup) = (None, None),
                }
                next
            }
            Event::Freed(Free { .. }) => return self.unknown().map(|_| None),
            Event::Resolved(answer) => {
                self.unknown()?;
                self.done(answer)
            }
            Event::Resent { permission: Resend { .. }, write, token, lease, sealer } => {
                let checkpoint = self.unknown()?.checkpoint.clone();
                let details = Details { cause: self.cause(), ..Details::of(write, sealer) };
                let attempt = Attempt {
                    is_resend: true,
                    checkpoint,
                    details,
                    ..Attempt::first(write, token)
                };
                let ttl = write.policy().hold_ttl;
                let mut next = self.open(attempt, Some(lease + ttl));
                (next.call, next.meta.ttl) = (write.call, ttl);
                // Either of two unverified signatures may be the forged one.
                (next.meta.fingerprint.signature)
                    .take_if(|first| Some(*first) != write.fingerprint.signature);
                next
            }
            Event::Superseded(write) if write.is_fleeting && self.answer().is_some() => {
                return Ok(None);
            }
            Event::Superseded(_) => return Err(Conflict::StillRunning),
            Event::Released { only, resend_after } => {
                let is_quiet = self.quiet_in(resend_after) == Some(Duration::ZERO)
                    && self.checkpoint().is_none();
                return match only {
                    Only::Held | Only::Quiet if self.held_for().is_none() => Err(Conflict::NotHeld),
                    Only::Quiet if !is_quiet => Err(Conflict::NotQuiet),
                    _ if self.status() == RecordStatus::Running => Err(Conflict::StillRunning),
                    _ => Ok(None),
                };
            }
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
            details: Details::default(),
        }
    }

    /// A new hold begins, so earlier lookups say nothing of it.
    fn held(&self, phase: Phase, cause: Option<Cause>) -> Self {
        Self {
            details: Details { cause, last_lookup: None, ..self.details.clone() },
            ..self.in_phase(phase)
        }
    }

    fn in_phase(&self, phase: Phase) -> Self {
        Self { phase, ..self.clone() }
    }
}
