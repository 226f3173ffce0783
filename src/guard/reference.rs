//! `unique`: one value of a field belongs to one write.
//!
//! An undecided reference has no lease. It names a claim, and holds for as long as that claim's
//! record is open. A success decides the reference before it finishes the record, so an undecided
//! reference whose record is gone or done belongs to a write that failed.

use serde_json::value::RawValue;

use super::{Found, Guard, MAX_ROUNDS, Write, address, contended};
use crate::{
    digest::{CallId, RecordId},
    field::scalar_text,
    outcome::{Code, Refusal},
    record::{Record, Reference, ReferenceLink, Standing, Success},
    store::{Stamp, Store, StoreError},
    upstream::{self, Upstream},
};

/// Who has a reference, with what a write that wants to send it must be told.
pub enum Holder {
    ThisClaim,
    /// This claim, one of whose attempts is known to have succeeded.
    Succeeded(Refusal),
    Other(Refusal),
}

impl<S: Store, U: Upstream> Guard<S, U> {
    pub(super) async fn take_reference(
        &self,
        write: &Write,
        link: &ReferenceLink,
        claim: CallId,
    ) -> Result<Holder, StoreError> {
        let (at, record, success) = (link.address, write.id, None);
        let ours = Reference { record, claim, success };
        for _ in 0..MAX_ROUNDS {
            let stamp = match self.insert_or_load(at, &ours).await? {
                Ok(stamp) => Some(stamp),
                Err(None) => None,
                Err(Some(found)) => match (&found.value.success, found.value.claim == claim) {
                    (None, true) => Some(found.stamp),
                    (Some(success), true) => {
                        return Ok(Holder::Succeeded(duplicate(at, &success.id)));
                    }
                    (_, false) => match self.objection(write, at, &found).await? {
                        Some(refusal) => return Ok(Holder::Other(refusal)),
                        None => self.replace(at, found.stamp, &ours, None).await?,
                    },
                },
            };
            if let Some(stamp) = stamp
                && self.store.replicate(address(at), stamp).await?
            {
                return Ok(Holder::ThisClaim);
            }
        }
        Err(contended())
    }

    /// Notes a success, whoever holds the reference by now, unless one is noted already.
    pub(super) async fn decide_reference(
        &self,
        link: &ReferenceLink,
        record: RecordId,
        claim: CallId,
        id: &str,
    ) -> Result<(), StoreError> {
        let (at, success) = (link.address, None);
        let mut ours = Reference { record, claim, success };
        for _ in 0..MAX_ROUNDS {
            ours.success = None;
            let stamp = match self.load::<Reference>(at).await? {
                // Only a read tells the store's time, so there must be something to read.
                None => self.insert_or_load(at, &ours).await.map(|_| None)?,
                Some(found) if found.value.success.is_some() => Some(found.stamp),
                Some(found) => {
                    let id = id.to_owned();
                    ours.success = Some(Success { at: found.now, id });
                    self.replace(at, found.stamp, &ours, link.ttl).await?
                }
            };
            if let Some(stamp) = stamp
                && self.store.replicate(address(at), stamp).await?
            {
                return Ok(());
            }
        }
        Err(contended())
    }

    /// Removes a reference that `claim` left undecided.
    pub(super) async fn drop_reference(
        &self,
        at: RecordId,
        claim: CallId,
    ) -> Result<(), StoreError> {
        if let Some(found) = self.load::<Reference>(at).await?
            && (found.value.claim == claim && found.value.success.is_none())
        {
            self.store.swap(address(at), found.stamp, None).await?;
        }
        Ok(())
    }

    /// The record that holds an undecided reference, unless that claim is gone.
    pub(super) async fn holder(
        &self,
        reference: &Reference,
    ) -> Result<Option<Found<Record>>, StoreError> {
        let found = self.load::<Record>(reference.record).await?;
        Ok(found.filter(|found| found.value.facts.claim == reference.claim))
    }

    /// The stamp of `reference` if it went in, and otherwise what is there.
    async fn insert_or_load(
        &self,
        at: RecordId,
        reference: &Reference,
    ) -> Result<Result<Stamp, Option<Found<Reference>>>, StoreError> {
        let (stamp, put) = self.encode(reference, None);
        Ok(match self.store.insert(address(at), put).await? {
            None => Ok(stamp),
            Some(_) => Err(self.load(at).await?),
        })
    }

    /// Why another claim's reference cannot be taken, unless it is free.
    async fn objection(
        &self,
        write: &Write,
        at: RecordId,
        found: &Found<Reference>,
    ) -> Result<Option<Refusal>, StoreError> {
        if let Some(success) = &found.value.success {
            // Right after a success, a 404 may only mean that a read replica lags.
            let is_settled = found.now >= success.at + write.policy().recovery.resend_after.0;
            let is_deleted = is_settled && self.is_deleted(write, &success.id).await;
            return Ok((!is_deleted).then(|| duplicate(at, &success.id)));
        }
        let Some(holder) = self.holder(&found.value).await? else {
            return Ok(None);
        };
        Ok(match holder.value.standing(holder.life) {
            Standing::Running => Some(Code::InProgress.about(found.value.record)),
            Standing::Unknown { .. } => Some(Code::OutcomeUnknown.about(found.value.record)),
            Standing::Done(done) if !done.status.is_success() => None,
            // It succeeded between the two reads, or a failover lost the decision.
            Standing::Done(_) => {
                let success = (self.load::<Reference>(at).await?).and_then(|now| now.value.success);
                Some(duplicate(at, success.as_ref().map_or("null", |it| &it.id)))
            }
        })
    }

    /// Whether `unique.exists` says that what the first write created is gone.
    async fn is_deleted(&self, write: &Write, id: &str) -> bool {
        let exists = (write.policy().unique.as_ref()).and_then(|unique| unique.exists.as_ref());
        let id = serde_json::from_str::<&RawValue>(id).ok().and_then(scalar_text);
        let target =
            exists.and_then(|exists| exists.fill(|_| Some(id.as_ref()?.as_bytes().into())));
        let Some(target) = target else { return false };
        let headers = write.lookup_headers.clone();
        let reply = upstream::lookup(&self.upstream, target, headers, self.timeout).await;
        reply.is_ok_and(|reply| reply.status() == http::StatusCode::NOT_FOUND)
    }
}

fn duplicate(at: RecordId, id: &str) -> Refusal {
    let mut refusal = Code::DuplicateReference.about(at);
    refusal.id = Some(id.to_owned());
    refusal
}
