//! What operators and backends can see of records, and do to them, with no request at hand.

mod checkpoint;

use std::sync::Arc;

pub use self::checkpoint::Checkpoints;
use crate::{
    base::{body::coding::searchable, digest::RecordId},
    ledger::{
        Item, Ledger, MAX_ROUNDS, Versioned, address, contended, quota, quota::Quota, references,
    },
    record::{Answer, Conflict, Event, Reference, reference::HolderStatus},
    request::Audience,
    store::{Store, StoreError},
    telemetry::Metrics,
};

pub struct Holds<S> {
    ledger: Arc<Ledger<S>>,
    metrics: Arc<Metrics>,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("nothing is stored there; it may have expired")]
    NotFound,
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl<S: Store> Holds<S> {
    pub fn new(ledger: Arc<Ledger<S>>, metrics: Arc<Metrics>) -> Self {
        Self { ledger, metrics }
    }

    pub async fn inspect(&self, id: RecordId) -> Result<Item, AdminError> {
        Ok(self.ledger.load_item(id).await?.ok_or(AdminError::NotFound)?.value)
    }

    /// One step through all records and references, and the cursor of the next.
    pub async fn scan(
        &self,
        cursor: Option<String>,
    ) -> Result<(Vec<(RecordId, Item)>, Option<String>), AdminError> {
        Ok(self.ledger.scan(cursor).await?)
    }

    /// Frees a key or a reference, unless its write is running.
    pub async fn release(&self, id: RecordId) -> Result<(), AdminError> {
        let ledger = &*self.ledger;
        for round in 0..MAX_ROUNDS {
            let Some(Versioned { value: item, revision }) = ledger.load_item(id).await? else {
                // After the first round, it may be this very call that removed it.
                return (round > 0).then_some(()).ok_or(AdminError::NotFound);
            };
            match &item {
                Item::Record(record) => _ = record.apply(Event::Released)?,
                Item::Reference(reference) if reference.created_id().is_none() => {
                    if references::holder(ledger, reference, &[]).await? == HolderStatus::Running {
                        return Err(Conflict::StillRunning.into());
                    }
                }
                Item::Reference(_) | Item::Unreadable => {}
            }
            if ledger.swap(address(id), revision, None).await? {
                if let Item::Record(record) = item {
                    ledger.tidy_up(record.meta(), record.reference(), true).await;
                    _ = quota::refund(ledger, Quota::Bytes, record.meta()).await;
                }
                return Ok(());
            }
        }
        Err(contended().into())
    }

    /// Gives an unknown record its answer.
    pub async fn resolve(&self, id: RecordId, answer: &Answer) -> Result<(), AdminError> {
        let ledger = &*self.ledger;
        for _ in 0..MAX_ROUNDS {
            let found = ledger.load_item(id).await?.ok_or(AdminError::NotFound)?;
            let Item::Record(record) = found.value else {
                return Err(Conflict::NotUnknown.into());
            };
            let next = record.apply(Event::Resolved(answer.seal(true, &ledger.sealer, id)))?;
            let (meta, link) = (record.meta(), record.reference());
            if let Some(link) = link.filter(|link| link.is_success(answer.status)) {
                let json = searchable(&answer.headers, answer.body.as_ref());
                let winner = Reference::undecided(id, meta.claim, Audience::default());
                references::succeed(
                    ledger,
                    link,
                    &winner,
                    &references::created_id(id, link, &json),
                )
                .await?;
            }
            let put = next.map(|next| ledger.prepare(next).1);
            if ledger.swap(address(id), found.revision, put).await? {
                ledger.tidy_up(meta, link, false).await;
                self.metrics.recovered("operator");
                return Ok(());
            }
        }
        Err(contended().into())
    }
}
