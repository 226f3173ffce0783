//! Puts into the index the open records that the first release wrote, by scanning the store.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Holds, RecordId};
use crate::{
    ledger::Item,
    record::{Document, Stored},
    request::Scheme,
    store::{Address, Space, Store, StoreError},
    upstream::Upstream,
};

const COMPLETE: Address = Address(Space::Chores, RecordId(*b"index is filled "));
/// While this is there, no other replica starts a scan.
const NOT_DUE: Address = Address(Space::Chores, RecordId(*b"no scan is due  "));
/// How soon the next scan is due, while a replica of that release may be writing and otherwise.
const INTERVALS: [Duration; 2] = [Duration::from_secs(300), Duration::from_secs(86_400)];
/// Between the steps of a scan, to leave the store to the writes.
const PAUSE: Duration = Duration::from_millis(2);

impl<S: Store, U: Upstream> Holds<S, U> {
    pub(super) async fn is_index_complete(&self) -> Result<bool, StoreError> {
        Ok(self.ledger.has_index() && self.ledger.load_from::<Document>(COMPLETE).await?.is_some())
    }

    /// Scans, if that is due and no other replica has begun to.
    pub(super) async fn backfill(&self) -> Result<(), StoreError> {
        let ledger = &*self.ledger;
        let flag = |at: Address, ttl| {
            ledger.prepare(Document::new(&(), &ledger.sealer, at.1, Some(ttl), None))
        };
        let (mut turn, put) = flag(NOT_DUE, INTERVALS[0] / 10);
        if ledger.insert::<Document>(NOT_DUE, put).await?.is_some() {
            return Ok(());
        }
        let (mut cursor, mut is_mixed, mut renewed) = (None, false, Instant::now());
        loop {
            let items;
            (items, cursor) = ledger.scan(cursor).await?;
            for (id, item) in items {
                let Item::Record(record) = item else { continue };
                let is_old = record.meta().fingerprint.scheme == Scheme::FIRST;
                is_mixed |= is_old
                    && ledger.now().as_secs() < record.meta().created + 2 * INTERVALS[0].as_secs();
                // A newer one is missing too if a replica's ACL has denied it the index.
                if record.due().is_some() && (is_old || record.held_for().is_some()) {
                    ledger.enlist(id).await?;
                }
            }
            if cursor.is_none() || !ledger.has_index() {
                break;
            }
            if renewed.elapsed() > INTERVALS[0] / 30 {
                let (next, put) = flag(NOT_DUE, INTERVALS[0] / 10);
                ledger.swap(NOT_DUE, turn.revision, Some(put)).await?;
                (turn, renewed) = (next, Instant::now());
            }
            sleep(PAUSE).await;
        }
        if ledger.has_index() {
            let (_, put) = flag(COMPLETE, 30 * INTERVALS[1]);
            // What such a replica writes next is not indexed, so listings must go on scanning.
            let put = Some(put).filter(|_| !is_mixed);
            match (ledger.load_from::<Document>(COMPLETE).await?, put) {
                (Some(found), put) => _ = ledger.swap(COMPLETE, found.revision, put).await?,
                (None, Some(put)) => _ = ledger.insert::<Document>(COMPLETE, put).await?,
                (None, None) => {}
            }
            ledger
                .swap(
                    NOT_DUE,
                    turn.revision,
                    Some(flag(NOT_DUE, INTERVALS[usize::from(!is_mixed)]).1),
                )
                .await?;
        }
        Ok(())
    }
}
