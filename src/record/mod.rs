//! What is stored for a write, and how it may change. No I/O and no clock.
//!
//! A record holds no deadline. Its time to live in the store is its only timer: a running record
//! is written to live for `lease + ttl`, so its lease has lapsed once `ttl` or less remains. Every
//! replica therefore judges leases by the store's clock, and a record whose owner died expires
//! `ttl` after it became unknown without anyone touching it.

mod answer;
mod encoding;
mod seal;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

pub use self::{
    answer::Answer,
    encoding::{Stored, Unreadable},
    seal::{Payload, Sealer, SealingKey},
};
use crate::{
    config::{OnUnknown, Recovery},
    digest::{CallId, CallerId, Digest, RecordId, Token},
    field::FieldPath,
};

/// In seconds.
pub const DAY: u64 = 86_400;

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub facts: Facts,
    /// The call that made the current attempt, or that supplied the answer.
    pub call: CallId,
    pub state: State,
}

/// What stays the same over a record's life, except that a resend brings its route's `ttl`.
#[derive(Clone, Debug, PartialEq)]
pub struct Facts {
    pub fingerprint: Digest,
    pub key: Digest,
    pub caller: CallerId,
    /// The call that made the record. References and quota shares are held in its name.
    pub claim: CallId,
    /// Seconds since the epoch.
    pub created: u64,
    pub ttl: Duration,
    /// Method and path, for operators.
    pub request: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Open(Attempt),
    Done(Done),
}

/// The latest attempt at a write that has no answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub phase: Phase,
    pub token: Token,
    /// Whether an earlier attempt may have run.
    pub resent: bool,
    /// A digest of what the first request gives a recovery lookup to ask about.
    pub subject: Option<[u8; 16]>,
    pub reference: Option<ReferenceLink>,
    pub checkpoint: Option<Payload>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// Until the lease lapses.
    Running,
    Unknown,
    /// Unknown, with the upstream known to have stopped working on it.
    Quiet,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Done {
    pub status: StatusCode,
    pub recovered: bool,
    pub body_omitted: bool,
    /// The headers and body.
    pub payload: Payload,
}

/// All that it takes to decide a record's reference, so that an operator needs no route for it.
#[derive(Clone, Debug, PartialEq)]
pub struct ReferenceLink {
    pub address: RecordId,
    pub id_field: Option<FieldPath>,
    pub ttl: Option<Duration>,
}

/// A value of a `unique` field, and the write that holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub record: RecordId,
    pub claim: CallId,
    /// `None` until that write succeeds.
    pub success: Option<Success>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Success {
    /// Since the epoch, by the store's clock.
    pub at: Duration,
    /// The id of what the write created, as JSON.
    pub id: String,
}

/// A record's state as a request finds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing<'a> {
    Running,
    Unknown { attempt: &'a Attempt, age: Duration },
    Done(&'a Done),
}

/// What became of an attempt.
#[derive(Clone, Debug)]
pub enum Ending {
    NotSent,
    /// The upstream answered that it did not act.
    Released,
    Unknown,
    Answered(Done),
}

impl Record {
    /// `life` is what the store says remains of its time to live.
    pub fn standing(&self, life: Option<Duration>) -> Standing<'_> {
        let ttl = self.facts.ttl;
        match &self.state {
            State::Done(done) => Standing::Done(done),
            State::Open(attempt) => match (attempt.phase, life) {
                (Phase::Running, Some(life)) if life > ttl => Standing::Running,
                (_, life) => {
                    Standing::Unknown { attempt, age: ttl.saturating_sub(life.unwrap_or(ttl)) }
                }
            },
        }
    }

    /// The time to live that this record is written with.
    pub fn life(&self, lease: Duration) -> Duration {
        match self.attempt() {
            Some(attempt) if attempt.phase == Phase::Running => lease + self.facts.ttl,
            _ => self.facts.ttl,
        }
    }

    pub fn attempt(&self) -> Option<&Attempt> {
        match &self.state {
            State::Open(attempt) => Some(attempt),
            State::Done(_) => None,
        }
    }

    /// Whether the holder of `token` may change this record.
    pub fn is_open_under(&self, token: Token) -> bool {
        self.attempt().is_some_and(|open| open.token == token)
    }

    /// The record once its attempt has ended so. `None` frees the key.
    pub fn ended(&self, ending: &Ending) -> Option<Self> {
        let may_have_acted = |attempt: &Attempt| attempt.resent || attempt.checkpoint.is_some();
        match ending {
            Ending::Answered(done) => Some(self.done(self.call, done.clone())),
            Ending::Unknown => Some(self.in_phase(Phase::Unknown)),
            Ending::NotSent | Ending::Released => {
                (self.attempt().is_some_and(may_have_acted)).then(|| self.in_phase(Phase::Quiet))
            }
        }
    }

    pub fn done(&self, call: CallId, done: Done) -> Self {
        Self { facts: self.facts.clone(), call, state: State::Done(done) }
    }

    pub fn in_phase(&self, phase: Phase) -> Self {
        self.with_attempt(|attempt| attempt.phase = phase)
    }

    pub fn with_attempt(&self, change: impl FnOnce(&mut Attempt)) -> Self {
        let mut record = self.clone();
        if let State::Open(attempt) = &mut record.state {
            change(attempt);
        }
        record
    }
}

impl Facts {
    /// The UTC day of its creation, counted from the epoch. Only that day's quota is given back.
    pub fn day(&self) -> u64 {
        self.created / DAY
    }

    pub fn method_and_path(&self) -> (&str, &str) {
        let request = std::str::from_utf8(&self.request).unwrap_or_default();
        request.split_once(' ').unwrap_or_default()
    }
}

impl Attempt {
    /// How long until an attempt that has been unknown for `age` is certainly over.
    pub fn quiet_in(&self, age: Duration, recovery: &Recovery) -> Duration {
        match self.phase {
            Phase::Quiet => Duration::ZERO,
            Phase::Running | Phase::Unknown => recovery.resend_after.0.saturating_sub(age),
        }
    }

    /// Whether the write may be sent again once it is quiet. `absent` is what a lookup said.
    pub fn may_resend(&self, recovery: &Recovery, absent: bool) -> bool {
        let resumable = self.checkpoint.is_some() && recovery.checkpoints;
        resumable
            || match recovery.on_unknown {
                OnUnknown::Hold => false,
                OnUnknown::ResendIfAbsent => absent,
                OnUnknown::Resend => true,
            }
    }
}
