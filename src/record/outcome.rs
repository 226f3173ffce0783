//! What the upstream's answer means for an attempt.

use http::StatusCode;

use super::Cause;
use crate::{
    policy::{Statuses, is_set, select},
    request::Write,
};

/// What became of an attempt. `A` is its answer, as it was received or as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptOutcome<A> {
    NotSent,
    /// The upstream answered that it did not act.
    Released,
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
        || (status.is_client_error() && write.is_correctable && !is_success);
    is_released.then_some(AttemptOutcome::Released)
}

/// Whether an answer's body meets `response.release_if`.
pub fn is_released_by(write: &Write, json: &[u8]) -> bool {
    let field = write.policy().response.release_if.as_ref();
    field.and_then(|field| select(json, Some(field)).found()).is_some_and(is_set)
}
