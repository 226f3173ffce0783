//! What an operator can see of records, and do to them.

use std::time::Duration;

use super::{
    Guard, MAX_ROUNDS, address, contended,
    verdict::{decoded, id_in},
};
use crate::{
    digest::RecordId,
    record::{Answer, Record, Reference, Standing, Stored},
    store::{Entry, Store, StoreError, stamp_of},
    upstream::Upstream,
};

/// Whatever is stored at an address.
pub enum Item {
    /// With what remains of its time to live.
    Record(Box<Record>, Option<Duration>),
    Reference(Reference),
    Unreadable,
}

#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("nothing is stored there; it may have expired")]
    NotFound,
    #[error("{0}")]
    Conflict(&'static str),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<Entry> for Item {
    fn from(Entry { value, life, .. }: Entry) -> Self {
        let record = Record::decode(value.clone()).map(|it| Self::Record(Box::new(it), life));
        let item = record.or_else(|_| Reference::decode(value).map(Self::Reference));
        item.unwrap_or(Self::Unreadable)
    }
}

impl<S: Store, U: Upstream> Guard<S, U> {
    pub async fn inspect(&self, id: RecordId) -> Result<Item, Objection> {
        let entry = self.store.read(address(id)).await?;
        entry.map(Item::from).ok_or(Objection::NotFound)
    }

    /// Frees a key or a reference, unless its write is running.
    pub async fn release(&self, id: RecordId) -> Result<(), Objection> {
        for round in 0..MAX_ROUNDS {
            let Some(entry) = self.store.read(address(id)).await? else {
                // After the first round, it may be this very call that removed it.
                return (round > 0).then_some(()).ok_or(Objection::NotFound);
            };
            let (stamp, item) = (stamp_of(&entry.value), Item::from(entry));
            if self.is_running(&item).await? {
                return Err(Objection::Conflict("the write is still running"));
            }
            if self.store.swap(address(id), stamp, None).await? {
                if let Item::Record(record, _) = item {
                    let link = record.attempt().and_then(|it| it.reference.as_ref());
                    self.give_back(&record.facts, link, true).await;
                    _ = self.uncount_bytes(&record.facts).await;
                }
                return Ok(());
            }
        }
        Err(contended().into())
    }

    /// Gives an unknown record its answer.
    pub async fn resolve(&self, id: RecordId, answer: &Answer) -> Result<(), Objection> {
        const NOT_UNKNOWN: Objection =
            Objection::Conflict("only an unknown record can be resolved");
        for _ in 0..MAX_ROUNDS {
            let entry = self.store.read(address(id)).await?.ok_or(Objection::NotFound)?;
            let (stamp, Item::Record(record, life)) = (stamp_of(&entry.value), entry.into()) else {
                return Err(NOT_UNKNOWN);
            };
            let Standing::Unknown { attempt, .. } = record.standing(life) else {
                return Err(NOT_UNKNOWN);
            };
            let (facts, link) = (&record.facts, attempt.reference.as_ref());
            if let Some(link) = link.filter(|_| answer.status.is_success()) {
                let created = id_in(&decoded(&answer.headers, answer.body.as_ref()), link);
                self.decide_reference(link, id, facts.claim, &created).await?;
            }
            let done = record.done(record.call, answer.to_done(true, &self.sealer, id));
            if self.replace(id, stamp, &done, Some(facts.ttl)).await?.is_some() {
                self.give_back(facts, link, false).await;
                self.metrics.recovered("operator");
                return Ok(());
            }
        }
        Err(contended().into())
    }

    async fn is_running(&self, item: &Item) -> Result<bool, StoreError> {
        Ok(match item {
            Item::Record(record, life) => record.standing(*life) == Standing::Running,
            Item::Reference(reference) if reference.success.is_none() => {
                (self.holder(reference).await?)
                    .is_some_and(|holder| holder.value.standing(holder.life) == Standing::Running)
            }
            Item::Reference(_) | Item::Unreadable => false,
        })
    }
}
