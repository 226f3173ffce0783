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
        Record, Reference,
        reference::{HolderStatus, ReferenceAction},
    },
    request::{ReferenceLink, Write},
    store::{Store, StoreError},
    telemetry::warn_throttled,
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
        let (mut ours, put) = ledger.prepare(Reference::undecided(write.id, claim, write.audience));
        if ledger.insert::<Reference>(address(at), put).await?.is_some() {
            // Only a read tells the store's time.
            let Some(found) = ledger.load::<Reference>(at).await? else { continue };
            let duplicate = || duplicate(ledger, write, at, Some(&found.value));
            let action = found.value.decide(claim, write.policy().recovery.resend_after);
            let refusal = match action {
                ReferenceAction::Keep => None,
                ReferenceAction::AlreadySucceeded => {
                    return Ok(Holder::Succeeded(duplicate().await?));
                }
                ReferenceAction::AskIfDeleted(id) if is_deleted(guard, write, id).await => None,
                ReferenceAction::AskIfDeleted(_) | ReferenceAction::Refuse => {
                    Some(duplicate().await?)
                }
                ReferenceAction::ReadHolder => {
                    refusal_for_holder(ledger, write, link, &found.value).await?
                }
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
    write: &Write,
    link: &ReferenceLink,
    reference: &Reference,
) -> Result<Option<Refusal>, StoreError> {
    Ok(match references::holder(ledger, reference, &link.success).await? {
        HolderStatus::Free => None,
        HolderStatus::Running => Some(Code::InProgress.about(reference.record())),
        HolderStatus::Unknown => Some(Code::OutcomeUnknown.about(reference.record())),
        HolderStatus::Succeeded => {
            let latest = ledger.load::<Reference>(link.address).await?.map(|latest| latest.value);
            Some(duplicate(ledger, write, link.address, latest.as_ref()).await?)
        }
    })
}

/// Whether `unique.exists` says that what the first write created is gone.
async fn is_deleted(guard: &Guard<impl Store, impl Upstream>, write: &Write, id: &str) -> bool {
    let Some(exists) = (write.policy().unique.as_ref()).and_then(|it| it.exists.as_ref()) else {
        return false;
    };
    let id = serde_json::from_str::<&RawValue>(id).ok().and_then(scalar_text);
    let reply = match exists.fill(|_| Some(id.as_ref()?.as_bytes().into())) {
        Ok(target) => guard
            .look_up(write, target, write.lookup.headers.clone())
            .await
            .map_err(|error| error.to_string()),
        Err(cause) => Err(cause),
    };
    let cause = match reply.map(|reply| reply.status()) {
        Ok(StatusCode::NOT_FOUND) => return true,
        Ok(status) if status.is_success() => return false,
        Ok(status) => format!("it answered {status}"),
        Err(cause) => cause,
    };
    warn_throttled!(record = %write.id, cause, "`unique.exists` proved nothing");
    false
}

async fn duplicate(
    ledger: &Ledger<impl Store>,
    write: &Write,
    at: RecordId,
    reference: Option<&Reference>,
) -> Result<Refusal, StoreError> {
    let mut id = None;
    if let Some(reference) = reference {
        let may_show = reference.may_show_id(write, None) || {
            let first = ledger.load::<Record>(reference.record()).await?;
            reference.may_show_id(write, first.as_ref().map(|first| &first.value))
        };
        id = reference.created_id().filter(|_| may_show);
    }
    Ok(Refusal { id: Some(id.unwrap_or("null").into()), ..Code::DuplicateReference.about(at) })
}
