//! Takes the reference of a write that has a value in its route's `unique.field`.

use http::StatusCode;
use serde_json::value::RawValue;

use super::Guard;
use crate::{
    base::{
        digest::{CallId, RecordId},
        outcome::{Code, Refusal},
    },
    ledger::{Ledger, MAX_ROUNDS, address, contended, references},
    policy::scalar_text,
    record::{
        Reference,
        reference::{HolderStatus, ReferenceAction},
    },
    request::{ReferenceLink, Write},
    store::{Store, StoreError},
    upstream::Upstream,
};

/// Who has a reference, with what a write that wants to send it must be told.
pub enum Holder {
    ThisClaim,
    /// This claim, one of whose attempts is known to have succeeded.
    Succeeded(Refusal),
    Other(Refusal),
}

pub async fn take(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    link: &ReferenceLink,
    claim: CallId,
) -> Result<Holder, StoreError> {
    let (ledger, at) = (&*guard.ledger, link.address);
    for _ in 0..MAX_ROUNDS {
        let (mut ours, put) = ledger.prepare(Reference::undecided(write.id, claim));
        if ledger.insert::<Reference>(address(at), put).await?.is_some() {
            // Only a read tells the store's time.
            let Some(found) = ledger.load::<Reference>(at).await? else { continue };
            let duplicate = |reference: &Reference| duplicate(at, Some(reference));
            let action = found.value.decide(claim, write.policy().recovery.resend_after);
            let refusal = match action {
                ReferenceAction::Keep => None,
                ReferenceAction::AlreadySucceeded => {
                    return Ok(Holder::Succeeded(duplicate(&found.value)));
                }
                ReferenceAction::AskIfDeleted(id) if is_deleted(guard, write, id).await => None,
                ReferenceAction::AskIfDeleted(_) | ReferenceAction::Refuse => {
                    Some(duplicate(&found.value))
                }
                ReferenceAction::ReadHolder => refusal_for_holder(ledger, at, &found.value).await?,
            };
            if let Some(refusal) = refusal {
                return Ok(Holder::Other(refusal));
            }
            let taken = match action {
                ReferenceAction::Keep => Some(found),
                _ => ledger.replace(at, found.revision, ours.value).await?,
            };
            let Some(taken) = taken else { continue };
            ours = taken;
        }
        if ledger.replicate(at, ours.revision).await? {
            return Ok(Holder::ThisClaim);
        }
    }
    Err(contended())
}

/// `None` if the write that took an undecided reference has failed.
async fn refusal_for_holder(
    ledger: &Ledger<impl Store>,
    at: RecordId,
    reference: &Reference,
) -> Result<Option<Refusal>, StoreError> {
    Ok(match references::holder(ledger, reference).await? {
        HolderStatus::Free => None,
        HolderStatus::Running => Some(Code::InProgress.about(reference.record())),
        HolderStatus::Unknown => Some(Code::OutcomeUnknown.about(reference.record())),
        HolderStatus::Succeeded => {
            let latest = ledger.load::<Reference>(at).await?;
            Some(duplicate(at, latest.as_ref().map(|latest| &latest.value)))
        }
    })
}

/// Whether `unique.exists` says that what the first write created is gone.
async fn is_deleted(guard: &Guard<impl Store, impl Upstream>, write: &Write, id: &str) -> bool {
    let exists = (write.policy().unique.as_ref()).and_then(|unique| unique.exists.as_ref());
    let id = serde_json::from_str::<&RawValue>(id).ok().and_then(scalar_text);
    let target = exists.and_then(|exists| exists.fill(|_| Some(id.as_ref()?.as_bytes().into())));
    let Some(target) = target else { return false };
    guard.look_up(write, target).await.is_ok_and(|reply| reply.status() == StatusCode::NOT_FOUND)
}

fn duplicate(at: RecordId, reference: Option<&Reference>) -> Refusal {
    let id = reference.and_then(Reference::created_id).unwrap_or("null");
    Refusal { id: Some(id.to_owned()), ..Code::DuplicateReference.about(at) }
}
