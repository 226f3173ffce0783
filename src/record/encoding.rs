//! The stored form of records and references, version 1. `docs/storage.md` lays it out.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http::StatusCode;

use super::{
    Attempt, Done, Facts, Payload, Phase, Record, Reference, ReferenceLink, State, Success,
};
use crate::{
    digest::{CallId, CallerId, Digest, RecordId, Token},
    store::{Stamp, stamp_of},
};

const VERSION: u8 = 1;
/// All but the payload of a value, unless its path is long.
const USUAL_SIZE: usize = 256;

const RUNNING: u8 = b'r';
const UNKNOWN: u8 = b'u';
const QUIET: u8 = b'q';
const DONE: u8 = b'd';
const UNDECIDED: u8 = b'p';
const DECIDED: u8 = b's';

/// A stored value that is damaged, or was written by a later version or under another key.
/// Whatever it is, it is not absent.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a stored value cannot be read or decrypted")]
pub struct Unreadable;

impl From<bytes::TryGetError> for Unreadable {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

/// Something that is kept in the store.
pub trait Stored: Sized {
    fn write(&self, out: &mut Vec<u8>);
    fn read(input: &mut Bytes) -> Result<Self, Unreadable>;

    /// Enough room for it, as a rule.
    fn size_hint(&self) -> usize {
        USUAL_SIZE
    }

    /// `revision` is random, so that no two writes to one address share a stamp.
    fn encode(&self, revision: [u8; 8]) -> (Stamp, Bytes) {
        let mut out = Vec::with_capacity(self.size_hint());
        out.push(VERSION);
        out.put_slice(&revision);
        self.write(&mut out);
        (stamp_of(&out), out.into())
    }

    fn decode(mut value: Bytes) -> Result<Self, Unreadable> {
        match array::<9>(&mut value)? {
            [VERSION, ..] => Self::read(&mut value),
            _ => Err(Unreadable),
        }
    }
}

impl Stored for Record {
    fn size_hint(&self) -> usize {
        match &self.state {
            State::Done(done) => USUAL_SIZE + done.payload.0.len(),
            State::Open(_) => USUAL_SIZE,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(match self.attempt().map(|attempt| attempt.phase) {
            Some(Phase::Running) => RUNNING,
            Some(Phase::Unknown) => UNKNOWN,
            Some(Phase::Quiet) => QUIET,
            None => DONE,
        });
        let facts = &self.facts;
        out.put_slice(&facts.fingerprint.0);
        out.put_slice(&facts.key.0);
        out.put_slice(&facts.caller.0);
        out.put_slice(&facts.claim.0);
        out.put_uint(facts.created, 6);
        put_duration(out, facts.ttl);
        put_text(out, &facts.request);
        out.put_slice(&self.call.0);
        match &self.state {
            State::Open(attempt) => write_attempt(attempt, out),
            State::Done(done) => {
                out.put_u16(done.status.as_u16());
                out.push(flags([done.recovered, done.body_omitted]));
                out.put_slice(&done.payload.0);
            }
        }
    }

    fn read(input: &mut Bytes) -> Result<Self, Unreadable> {
        let kind = input.try_get_u8()?;
        let facts = Facts {
            fingerprint: Digest(array(input)?),
            key: Digest(array(input)?),
            caller: CallerId(array(input)?),
            claim: CallId(array(input)?),
            created: input.try_get_uint(6)?,
            ttl: duration(input)?,
            request: text(input)?,
        };
        let call = CallId(array(input)?);
        let state = match kind {
            RUNNING => State::Open(read_attempt(Phase::Running, input)?),
            UNKNOWN => State::Open(read_attempt(Phase::Unknown, input)?),
            QUIET => State::Open(read_attempt(Phase::Quiet, input)?),
            DONE => {
                let status = StatusCode::from_u16(input.try_get_u16()?).map_err(|_| Unreadable)?;
                let [recovered, body_omitted] = read_flags(input)?;
                State::Done(Done {
                    status,
                    recovered,
                    body_omitted,
                    payload: Payload(std::mem::take(input)),
                })
            }
            _ => return Err(Unreadable),
        };
        Ok(Self { facts, call, state })
    }
}

fn write_attempt(attempt: &Attempt, out: &mut Vec<u8>) {
    out.put_slice(&attempt.token.0);
    out.push(flags([
        attempt.resent,
        attempt.subject.is_some(),
        attempt.reference.is_some(),
        attempt.checkpoint.is_some(),
    ]));
    if let Some(subject) = &attempt.subject {
        out.put_slice(subject);
    }
    if let Some(link) = &attempt.reference {
        out.put_slice(&link.address.0);
        let id_field = link.id_field.as_ref().map_or("", |path| path.as_str());
        put_text(out, id_field.as_bytes());
        put_duration(out, link.ttl.unwrap_or_default());
    }
    if let Some(checkpoint) = &attempt.checkpoint {
        out.put_slice(&checkpoint.0);
    }
}

fn read_attempt(phase: Phase, input: &mut Bytes) -> Result<Attempt, Unreadable> {
    let token = Token(array(input)?);
    let [resent, has_subject, has_reference, has_checkpoint] = read_flags(input)?;
    Ok(Attempt {
        phase,
        token,
        resent,
        subject: has_subject.then(|| array(input)).transpose()?,
        reference: has_reference.then(|| read_link(input)).transpose()?,
        checkpoint: has_checkpoint.then(|| Payload(std::mem::take(input))),
    })
}

fn read_link(input: &mut Bytes) -> Result<ReferenceLink, Unreadable> {
    Ok(ReferenceLink {
        address: RecordId(array(input)?),
        id_field: String::from_utf8_lossy(&text(input)?).parse().ok(),
        ttl: Some(duration(input)?).filter(|ttl| !ttl.is_zero()),
    })
}

impl Stored for Reference {
    fn write(&self, out: &mut Vec<u8>) {
        out.push(self.success.as_ref().map_or(UNDECIDED, |_| DECIDED));
        out.put_slice(&self.record.0);
        out.put_slice(&self.claim.0);
        if let Some(success) = &self.success {
            put_duration(out, success.at);
            out.put_slice(success.id.as_bytes());
        }
    }

    fn read(input: &mut Bytes) -> Result<Self, Unreadable> {
        let kind = input.try_get_u8()?;
        Ok(Self {
            record: RecordId(array(input)?),
            claim: CallId(array(input)?),
            success: match kind {
                UNDECIDED => None,
                DECIDED => Some(Success {
                    at: duration(input)?,
                    id: String::from_utf8_lossy(input).into_owned(),
                }),
                _ => return Err(Unreadable),
            },
        })
    }
}

fn flags<const N: usize>(flags: [bool; N]) -> u8 {
    (0..N).map(|bit| u8::from(flags[bit]) << bit).sum()
}

/// A flag that is not known here could change the meaning of everything after it.
fn read_flags<const N: usize>(input: &mut Bytes) -> Result<[bool; N], Unreadable> {
    let byte = input.try_get_u8()?;
    let flags = std::array::from_fn(|bit| byte >> bit & 1 == 1);
    (byte >> N == 0).then_some(flags).ok_or(Unreadable)
}

fn put_duration(out: &mut Vec<u8>, duration: Duration) {
    out.put_uint(duration.as_millis() as u64, 6);
}

fn duration(input: &mut Bytes) -> Result<Duration, Unreadable> {
    Ok(Duration::from_millis(input.try_get_uint(6)?))
}

/// Writes up to 16 MiB after its length. Nothing that is stored this way comes close.
pub(super) fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.put_uint(text.len() as u64, 3);
    out.put_slice(text);
}

pub(super) fn text(input: &mut Bytes) -> Result<Bytes, Unreadable> {
    let length = input.try_get_uint(3)? as usize;
    (length <= input.len()).then(|| input.split_to(length)).ok_or(Unreadable)
}

pub(super) fn array<const N: usize>(input: &mut Bytes) -> Result<[u8; N], Unreadable> {
    let mut array = [0; N];
    input.try_copy_to_slice(&mut array)?;
    Ok(array)
}
