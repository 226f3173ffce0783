//! What the upstream's answer means for an attempt.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::{Cause, LookupResult, Record, transition::NOBODY};
use crate::{
    policy::{Condition, Evidence, Fit, Repeats, Statuses},
    request::{
        Write,
        protocol::{batch, message::Answer},
    },
};

/// What became of an attempt. `A` is its answer, as it was received or as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptOutcome<A> {
    NotSent,
    /// The upstream answered that it did not act.
    Released,
    /// It said so with a 5xx, and the lookup could not confirm that.
    Unchecked,
    Unknown(Cause),
    Answered(A),
}

/// `None` if the answer is to be stored, unless its body releases it.
pub fn outcome_of_status<A>(write: &Write, status: StatusCode) -> Option<AttemptOutcome<A>> {
    let policy = &write.policy().response;
    if Statuses::contain(&policy.unknown, status) || status.is_informational() {
        return Some(AttemptOutcome::Unknown(Cause::Status));
    }
    let is_success = write.reference.as_ref().is_some_and(|link| link.is_success(status));
    let is_released = Statuses::contain(&policy.release, status)
        || (status.is_client_error() && is_correctable(write) && !is_success);
    is_released.then_some(AttemptOutcome::Released)
}

/// Whether a status that releases frees the key only once the lookup has said absent. A server that
/// fails halfway answers 500 too. A resend or a checkpoint keeps the key in any case.
pub fn must_be_checked(record: &Record, status: StatusCode) -> bool {
    let would_free = !record.is_resend() && record.checkpoint().is_none();
    would_free && status.is_server_error() && status != StatusCode::SERVICE_UNAVAILABLE
}

/// `lookup` is `None` if it was cut short.
pub fn outcome_of_check<A>(
    lookup: Option<LookupResult>,
    answer: impl FnOnce(Bytes) -> A,
) -> AttemptOutcome<A> {
    match lookup {
        Some(LookupResult::Found(json)) => AttemptOutcome::Answered(answer(json)),
        Some(LookupResult::Absent | LookupResult::NotFound) => AttemptOutcome::Released,
        Some(LookupResult::Skipped | LookupResult::Unclear(_)) | None => AttemptOutcome::Unchecked,
    }
}

/// Whether a 4xx says nothing of a held write, since it was resent under another credential than
/// the first, which may be forged. Stored, it would let the next retry run afresh.
pub fn declines_resend(record: &Record, status: StatusCode) -> bool {
    status.is_client_error() && record.meta.fingerprint.credential == Some(NOBODY)
}

/// Whether a 4xx frees the key: the client may correct what is not compared, or is not known to be
/// who it says.
fn is_correctable(write: &Write) -> bool {
    !write.has_key() || !write.body().shape.is_well_formed || write.fingerprint.signature.is_some()
}

/// The same, with the route's conditions. `body` is decoded, and `None` if it could not be read.
pub fn outcome_of_answer<A>(
    write: &Write,
    status: StatusCode,
    headers: &HeaderMap,
    body: Option<&Bytes>,
) -> Option<AttemptOutcome<A>> {
    let opened = write.protocol().zip(body).and_then(|((protocol, to), body)| {
        Some((protocol.open(Answer { headers, body, to })?, to.each().len()))
    });
    let Some((messages, calls)) = opened else {
        return outcome_of_message(write, status, body.map(|it| &it[..]));
    };
    let outcomes =
        Vec::from_iter(messages.iter().map(|it| outcome_of_message::<()>(write, status, Some(it))));
    let released = outcomes.iter().filter(|it| **it == Some(AttemptOutcome::Released)).count();
    match outcomes.iter().any(|it| matches!(it, Some(AttemptOutcome::Unknown(_)))) {
        true => Some(AttemptOutcome::Unknown(Cause::Status)),
        // Some servers give a batch the worst status of its calls.
        false if calls > 1 && messages.iter().any(|it| batch::has_run(it)) => None,
        // A call that got no reply, such as a notification, may have run.
        false if released == outcomes.len() && released >= calls => Some(AttemptOutcome::Released),
        false => outcome_of_status(write, status)
            .or(outcomes.is_empty().then_some(AttemptOutcome::Unknown(Cause::Status))),
    }
}

fn outcome_of_message<A>(
    write: &Write,
    status: StatusCode,
    body: Option<&[u8]>,
) -> Option<AttemptOutcome<A>> {
    let (policy, answer) =
        (&write.policy().response, Evidence::new(status, body.unwrap_or_default()));
    let fit = |condition: &Option<Condition>, repeats| {
        condition.as_ref().map_or(Fit::No, |it| it.fit(&answer, repeats))
    };
    let unknown = Some(AttemptOutcome::Unknown(Cause::Status));
    if fit(&policy.unknown_if, Repeats::Any) != Fit::No {
        return unknown;
    }
    // One rejected item does not show that the others did not run.
    let release = body.map_or(Fit::No, |_| fit(&policy.release_if, Repeats::All));
    let outcome = match (outcome_of_status(write, status), release) {
        (_, Fit::ByText) | (None, Fit::ByShape) => AttemptOutcome::Released,
        (by_status, _) => by_status?,
    };
    // What could not be read may have been what `unknown_if` looks for.
    let is_unread = |it: &Condition| body.is_none() || it.is_cut_short(&answer);
    if policy.unknown_if.as_ref().is_some_and(is_unread) { unknown } else { Some(outcome) }
}
