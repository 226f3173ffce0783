//! Decides and removes the references of `unique`, for whoever settles their record.

use super::{Ledger, MAX_ROUNDS, address, contended};
use crate::{
    base::digest::{CallId, RecordId},
    policy::select,
    record::{Record, Reference, reference::HolderStatus},
    request::ReferenceLink,
    store::{Store, StoreError},
    telemetry::warn_throttled,
};

/// Notes that `winner` has succeeded and created `id`, unless a success is noted already.
pub async fn succeed(
    ledger: &Ledger<impl Store>,
    link: &ReferenceLink,
    winner: &Reference,
    id: &str,
) -> Result<(), StoreError> {
    let at = link.address;
    for _ in 0..MAX_ROUNDS {
        let Some(found) = ledger.load::<Reference>(at).await? else {
            // Only a read tells the store's time, so there must be something to read.
            ledger.insert::<Reference>(address(at), ledger.prepare(winner.clone()).1).await?;
            continue;
        };
        let decided = match found.value.succeed(winner, link, id) {
            Some(next) => ledger.replace(at, found.revision, next).await?,
            None => Some(found),
        };
        if let Some(decided) = decided
            && ledger.replicate(at, decided.revision).await?
        {
            return Ok(());
        }
    }
    Err(contended())
}

/// What the reference of `record` keeps of its answer, as JSON.
pub fn created_id(record: RecordId, link: &ReferenceLink, json: &[u8]) -> String {
    let Some(field) = &link.id_field else { return "null".into() };
    let id = select(json, Some(field)).found().map(|id| id.get().to_owned());
    id.unwrap_or_else(|| {
        warn_throttled!(%record, %field, "`unique.id` finds nothing in an answer; duplicates will be shown a null id");
        "null".into()
    })
}

/// Removes a reference that `claim` left undecided.
pub async fn remove(
    ledger: &Ledger<impl Store>,
    at: RecordId,
    claim: CallId,
) -> Result<(), StoreError> {
    if let Some(found) = ledger.load::<Reference>(at).await?
        && found.value.is_undecided_under(claim)
    {
        ledger.swap(address(at), found.revision, None).await?;
    }
    Ok(())
}

/// What has become of the write that took an undecided reference.
pub async fn holder(
    ledger: &Ledger<impl Store>,
    reference: &Reference,
    success: &[u16],
) -> Result<HolderStatus, StoreError> {
    let found = ledger.load::<Record>(reference.record()).await?;
    Ok(reference.judge_holder(found.as_ref().map(|found| &found.value), success))
}
