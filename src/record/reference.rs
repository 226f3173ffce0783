//! `unique`: one value of a field belongs to one write.
//!
//! An undecided reference has no lease. It names a claim, and holds for as long as that claim's
//! record is open. A success decides the reference before it finishes the record, so an undecided
//! reference whose record is gone or done belongs to a write that failed. It expires only once that
//! record is long gone, so that a hold which nobody settles leaves nothing behind.

use std::time::Duration;

use http::StatusCode;

use super::{DAY, Expiry, Free, Record, RecordMeta, RecordStatus};
use crate::{
    base::digest::{CallId, RecordId},
    policy::Policy,
    request::{ReferenceLink, Scheme, WhoMaySee},
};

/// Far more than an attempt can take. A reference outlasts its record by at least this much.
const MARGIN: Duration = Duration::from_secs(DAY);

/// A value of a `unique` field, and the write that holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub(super) record: RecordId,
    pub(super) claim: CallId,
    /// `None` if it is from before scheme 3.
    pub(super) scheme: Option<Scheme>,
    /// Who may see its id. Empty in format 1.
    pub(super) who_may_see: WhoMaySee,
    /// `None` until that write succeeds.
    pub(super) success: Option<Success>,
    pub(super) expiry: Expiry,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Success {
    /// Since the epoch, by the store's clock.
    pub at: Duration,
    /// The id of what the write created, as JSON.
    pub id: String,
}

/// What a claim that wants a reference may do about the one that it finds.
pub enum ReferenceAction<'a> {
    /// It has the reference already.
    Keep,
    /// One of its own attempts is known to have succeeded, so none may be sent.
    AlreadySucceeded,
    /// Another write succeeded.
    Refuse,
    /// Another write succeeded, but `unique.exists` may say that what has this id is gone.
    AskIfDeleted(MayBeGone<'a>),
    /// Another write has it for now; see [`Reference::judge_holder`].
    ReadHolder,
}

/// What a write created, by its id as JSON.
pub struct MayBeGone<'a>(&'a str);

/// What the record that took an undecided reference says about it.
#[derive(Debug, PartialEq)]
pub enum HolderStatus {
    /// It has failed.
    Free(Free),
    Running,
    Unknown,
    /// It succeeded between the two reads, or a failover lost the decision.
    Succeeded,
}

impl MayBeGone<'_> {
    pub fn id(&self) -> &str {
        self.0
    }

    /// Takes the status with which `unique.exists` has answered.
    pub fn free_if_gone(self, status: Option<StatusCode>) -> Option<Free> {
        (status == Some(StatusCode::NOT_FOUND)).then_some(Free(()))
    }
}

impl Reference {
    /// What a record's claim takes. It outlasts the record, held or done, so that if a failover loses
    /// the decision the two still refuse a duplicate. A resend lasts for as long as the route says now.
    pub fn of(
        record: RecordId,
        meta: &RecordMeta,
        who_may_see: WhoMaySee,
        policy: &Policy,
    ) -> Self {
        Self::undecided(
            record,
            meta.claim,
            who_may_see,
            meta.ttl.max(policy.hold_ttl).max(policy.ttl),
        )
    }

    pub(super) fn undecided(
        record: RecordId,
        claim: CallId,
        who_may_see: WhoMaySee,
        life: Duration,
    ) -> Self {
        // An owner that comes back at the end of a hold starts another. With a second margin, few
        // resends have to extend it.
        let ttl_remaining = Some(life.saturating_add(MARGIN).saturating_mul(2));
        let (scheme, expiry) =
            (Some(Scheme::CURRENT), Expiry { ttl_remaining, ..Expiry::default() });
        Self { record, claim, scheme, who_may_see, success: None, expiry }
    }

    /// For a claim that has it already, and may start a new attempt. `None` if it lasts long enough.
    pub fn extended(&self, wanted: &Self) -> Option<Self> {
        let is_short = self.expiry.ttl_remaining? + MARGIN < wanted.expiry.ttl_remaining?;
        is_short.then(|| Self { expiry: wanted.expiry, ..self.clone() })
    }

    pub fn decide(&self, claim: CallId, resend_after: Duration) -> ReferenceAction<'_> {
        match (&self.success, self.claim == claim) {
            (None, true) => ReferenceAction::Keep,
            (None, false) => ReferenceAction::ReadHolder,
            (Some(_), true) => ReferenceAction::AlreadySucceeded,
            // Right after a success, a 404 may only mean that a read replica lags.
            (Some(it), false) if self.expiry.now < it.at + resend_after => ReferenceAction::Refuse,
            (Some(it), false) => ReferenceAction::AskIfDeleted(MayBeGone(&it.id)),
        }
    }

    /// `record` is what is stored now at [`Self::record`], which may be a later claim's.
    /// `success` has the statuses that count as one besides 2xx.
    pub fn judge_holder(&self, record: Option<&Record>, success: &[u16]) -> HolderStatus {
        match record.filter(|record| record.meta.claim == self.claim).map(Record::status) {
            Some(RecordStatus::Running) => HolderStatus::Running,
            Some(RecordStatus::Unknown { .. }) => HolderStatus::Unknown,
            Some(RecordStatus::Done(status))
                if status.is_success() || success.contains(&status.as_u16()) =>
            {
                HolderStatus::Succeeded
            }
            Some(RecordStatus::Done(_)) | None => HolderStatus::Free(Free(())),
        }
    }

    /// The reference once `winner` has succeeded and created `id`, whoever held it until now.
    /// `None` if it has a success already.
    pub fn succeed(&self, winner: &Self, link: &ReferenceLink, id: &str) -> Option<Self> {
        self.success.is_none().then(|| Self {
            success: Some(Success { at: self.expiry.now, id: id.to_owned() }),
            expiry: Expiry { ttl_remaining: link.ttl, ..self.expiry },
            // An operator does not know who may see it, which the claim itself has left here.
            ..if self.claim == winner.claim { self } else { winner }.clone()
        })
    }

    /// For `claim`, whose write has failed.
    pub fn give_up(&self, claim: CallId) -> Option<Free> {
        (self.claim == claim && self.success.is_none()).then_some(Free(()))
    }

    pub fn may_show_id(&self, to: WhoMaySee) -> bool {
        self.who_may_see.includes(WhoMaySee { sender: self.scheme.and(to.sender), ..to })
    }

    pub fn is_from_earlier_release(&self) -> bool {
        self.scheme.is_none()
    }

    /// The record of the write that took it.
    pub fn record(&self) -> RecordId {
        self.record
    }

    pub fn claim(&self) -> CallId {
        self.claim
    }

    /// As JSON, once its write has succeeded.
    pub fn created_id(&self) -> Option<&str> {
        self.success.as_ref().map(|success| success.id.as_str())
    }
}
