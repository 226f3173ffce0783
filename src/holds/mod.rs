//! What operators and backends can see of records, and do to them, with no request at hand.

mod census;
mod checkpoint;
mod erase;
mod lookup;
mod notice;
pub mod offers;
mod sweep;
mod tracker;
mod upgrade;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures_util::future::try_join_all;
use tracing::info;

#[cfg(test)]
pub use self::census::Turn;
pub use self::{checkpoint::Checkpoints, sweep::Sweeper};
use crate::{
    base::{
        body::coding::searchable,
        digest::{LoggedId, RecordId},
        method,
    },
    ledger::{
        Item, Ledger, MAX_ROUNDS, Versioned, contended,
        history::{self, Action, Author},
        quota,
        quota::Quota,
        references,
    },
    record::{Answer, Conflict, Event, Next, Only, Record, Reference, reference::HolderStatus},
    request::{Route, Routes, WhoMaySee},
    store::{Listing, Place, Query, Space, Store, StoreError},
    telemetry::Metrics,
    upstream::Upstream,
};

pub struct Holds<S, U> {
    pub ledger: Arc<Ledger<S>>,
    upstream: U,
    routes: Arc<ArcSwap<Routes>>,
    /// Of a lookup, unless its route has its own.
    timeout: Duration,
    metrics: Arc<Metrics>,
}

/// Some records, and the cursor of the next.
pub type Step = (Vec<(RecordId, Item)>, Option<String>);

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("nothing is stored there; it may have expired")]
    NotFound,
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl<S: Store, U: Upstream> Holds<S, U> {
    pub fn new(
        ledger: Arc<Ledger<S>>,
        upstream: U,
        routes: Arc<ArcSwap<Routes>>,
        timeout: Duration,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { ledger, upstream, routes, timeout, metrics }
    }

    /// The route that made a record, if the record names it and the file still has it.
    fn own_route(&self, record: &Record) -> Option<Arc<Route>> {
        self.routes.load().labelled(&record.details()?.route).cloned()
    }

    /// Its own route or else a guess, which must not decide what a lookup asks: of the routes that
    /// its path has now, the first of those that wait the longest.
    pub fn route_of(&self, record: &Record) -> Arc<Route> {
        self.own_route(record).unwrap_or_else(|| {
            let (routes, (method, path)) = (self.routes.load(), record.meta().method_and_path());
            let candidates = method::parse(method).map(|it| routes.candidates(&it, path));
            let slowest = candidates
                .into_iter()
                .flatten()
                .rev()
                .max_by_key(|it| it.policy.recovery.resend_after);
            slowest.unwrap_or_else(|| routes.default.clone())
        })
    }

    /// Whether the upstream may still be working on an open record's write.
    pub fn may_still_run(&self, record: &Record) -> bool {
        let quiet_in = record.quiet_in(self.route_of(record).policy.recovery.resend_after);
        record.answer().is_none() && quiet_in != Some(Duration::ZERO)
    }

    /// One step through at least the open records, or the held ones. The oldest come first, unless
    /// the index is not complete and this has to scan.
    pub async fn open_records(
        &self,
        cursor: Option<String>,
        is_held_only: bool,
    ) -> Result<Step, AdminError> {
        let after = match cursor.as_deref().map(|cursor| cursor.parse::<Place>()) {
            None if upgrade::is_index_complete(&self.ledger).await? => None,
            Some(Ok(after)) => Some(after),
            None | Some(Err(_)) => return self.scan(cursor).await,
        };
        let listed = self
            .ledger
            .list(Query {
                space: Space::Records,
                after,
                is_due_only: is_held_only,
                listing: Listing::Complete,
            })
            .await?;
        let next = listed.next().map(|place| place.to_string());
        listed.shard_error.map_or(Ok(()), Err)?;
        let mut seen = std::collections::HashSet::new();
        let ids = listed.places.iter().map(|place| place.id).filter(|&id| seen.insert(id));
        let found = try_join_all(Vec::from_iter(ids.map(|id| self.ledger.load_head(id)))).await?;
        Ok((found.into_iter().flatten().collect(), next))
    }

    pub async fn inspect(&self, id: RecordId) -> Result<Item, AdminError> {
        Ok(self.ledger.load_item(id).await?.ok_or(AdminError::NotFound)?.value)
    }

    /// One step through all records and references, and the cursor of the next.
    pub async fn scan(&self, cursor: Option<String>) -> Result<Step, AdminError> {
        Ok(self.ledger.scan(cursor).await?)
    }

    /// Frees a key or a reference, unless its write is running. `seen` is the revision that the
    /// operator has decided on.
    pub async fn release(
        &self,
        id: RecordId,
        seen: Option<&str>,
        only: Only,
        author: Author,
    ) -> Result<(), AdminError> {
        let (ledger, mut first_claim) = (&*self.ledger, None);
        for round in 0..MAX_ROUNDS {
            let Some(Versioned { value: item, revision }) = ledger.load_item(id).await? else {
                // After the first round, somebody else has done what was asked.
                return (round > 0).then_some(()).ok_or(AdminError::NotFound);
            };
            check_unchanged(item.revision(), seen)?;
            let record = if let Item::Record(record) = &item { Some(&**record) } else { None };
            let claim = match &item {
                Item::Record(record) => Some(record.meta().claim),
                Item::Reference(reference) => Some(reference.claim()),
                Item::Unreadable => None,
            };
            // What the operator meant is gone, and a retry has taken its place.
            if *first_claim.get_or_insert(claim) != claim {
                return Ok(());
            }
            if ledger.settle(id, revision, self.released(&item, only).await?).await? {
                // A reference does not say whether its address is made from a password.
                let logged = LoggedId(record.and_then(|it| it.logged(id).0));
                info!(action = "release", record = %logged, by = author.by, reason = author.reason, "an operator released a record");
                history::settled(ledger, id, record, Action::Released, author).await;
                if let Some(record) = record {
                    ledger.tidy_up(record.meta(), record.reference(), true).await;
                    _ = quota::refund(ledger, Quota::Bytes, record.meta()).await;
                }
                return Ok(());
            }
        }
        Err(contended().into())
    }

    async fn released(&self, item: &Item, only: Only) -> Result<Next, AdminError> {
        let is_running = match item {
            Item::Record(record) => {
                let resend_after = self.route_of(record).policy.recovery.resend_after;
                return Ok(record.apply(Event::Released { only, resend_after })?);
            }
            Item::Reference(it) if it.created_id().is_none() => {
                references::holder(&self.ledger, it, &[]).await? == HolderStatus::Running
            }
            Item::Reference(_) | Item::Unreadable => false,
        };
        Ok(Next::Goes(only.release_other(is_running)?))
    }

    /// Gives an unknown record its answer.
    pub async fn resolve(
        &self,
        id: RecordId,
        seen: Option<&str>,
        answer: &Answer,
        author: Author,
    ) -> Result<(), AdminError> {
        let ledger = &*self.ledger;
        for _ in 0..MAX_ROUNDS {
            let found = ledger.load_item(id).await?.ok_or(AdminError::NotFound)?;
            check_unchanged(found.value.revision(), seen)?;
            let Item::Record(record) = found.value else {
                return Err(Conflict::NotUnknown.into());
            };
            let stored = answer.seal(true, &ledger.sealer, id);
            let next = record.apply(Event::Resolved(stored))?;
            let (meta, link) = (record.meta(), record.reference());
            if let Some(link) = link.filter(|link| link.is_success(answer.status)) {
                let json = searchable(&answer.headers, answer.body.as_ref());
                let winner =
                    Reference::of(id, meta, WhoMaySee::default(), &self.route_of(&record).policy);
                references::succeed(
                    ledger,
                    link,
                    &winner,
                    &references::created_id(record.logged(id), link, &json),
                )
                .await?;
            }
            if ledger.settle(id, found.revision, next).await? {
                ledger.tidy_up(meta, link, false).await;
                self.metrics.recovered("operator");
                let status = answer.status.as_u16();
                info!(action = "resolve", record = %record.logged(id), status, by = author.by, reason = author.reason, "an operator resolved a record");
                history::settled(ledger, id, Some(&record), Action::Resolved, author).await;
                return Ok(());
            }
        }
        Err(contended().into())
    }
}

fn check_unchanged(revision: Option<String>, seen: Option<&str>) -> Result<(), Conflict> {
    match seen {
        Some(seen) if revision.as_deref() != Some(seen) => Err(Conflict::OtherRevision),
        _ => Ok(()),
    }
}
