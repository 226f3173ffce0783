//! Runs the lookup that a held record keeps. It never sends the write.

use std::time::Duration;

use serde::Serialize;
use tracing::info;

use super::{AdminError, Holds, RecordId, check_unchanged};
use crate::{
    ledger::{
        Versioned,
        history::{self, Action, Author},
        lookups,
        references::{Holder, Taker},
    },
    policy::{Mode, Policy},
    record::{
        Conflict, Event, Finding, LookupResult, NoQuestion, Record, Reference, did_not_run,
        is_in_outage_grace,
    },
    request::WhoMaySee,
    store::{Store, StoreError},
    telemetry::{Gap, warn_throttled},
    upstream::Upstream,
};

/// What came of a lookup.
#[derive(Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Looked {
    Recovered,
    Freed,
    Held { finding: Finding, detail: Option<String> },
}

impl<S: Store, U: Upstream> Holds<S, U> {
    /// Unless an operator asks for it, only if it is due. `seen` is the revision that they mean.
    pub async fn look_up(
        &self,
        id: RecordId,
        seen: Option<&str>,
        operator: Option<Author>,
    ) -> Result<Looked, AdminError> {
        let ledger = &*self.ledger;
        let found = self.mark_held(id, ledger.load(id).await?.ok_or(AdminError::NotFound)?).await?;
        check_unchanged(Some(found.value.revision().to_string()), seen)?;
        let route = self.own_route(&found.value).ok_or(Conflict::NoLookup)?;
        let (policy, timeout) = (&route.policy, route.policy.timeout.unwrap_or(self.timeout));
        let details = found
            .value
            .details()
            .filter(|_| policy.mode == Mode::Enforce)
            .ok_or(Conflict::NoLookup)?;
        let input = details
            .kept_lookup(&ledger.sealer, id)
            .map_err(StoreError::from)?
            .ok_or(Conflict::NoLookup)?;
        let is_running = details.last_lookup.is_some_and(|last| last.finding == Finding::Running);
        let is_due = found.value.next_lookup_in(&policy.recovery, timeout) == Some(Duration::ZERO);
        if operator.is_none() && !policy.recovery.background {
            return Err(Conflict::NoLookup.into());
        } else if !is_due && (operator.is_none() || is_running) {
            return Err(Conflict::Changing.into());
        }
        // Of the replicas that find it due, the one that writes this runs it.
        let found = self.change(id, &found, Event::LookupBegan(ledger.now())).await?;
        let record = &found.value;
        let holder = self.holder(id, record, policy).await?;

        let result = match record.question(id, &input, &policy.recovery, &ledger.sealer) {
            Ok(question) => lookups::ask(&self.upstream, &question, timeout).await,
            Err(NoQuestion::NoValue(cause)) => LookupResult::Unclear(cause),
            Err(NoQuestion::NotNeeded) => LookupResult::Skipped,
            Err(NoQuestion::Unreadable) => {
                LookupResult::Unclear("its checkpoint cannot be decrypted".into())
            }
        };
        let author = |reason| operator.clone().unwrap_or_else(|| Author::proxy(reason));
        let free = did_not_run(record, &policy.recovery, &result);
        let (finding, detail) = match (result, free) {
            (LookupResult::Found(_), _) if holder.is_other() => (
                Finding::Unclear,
                Some("another write has its reference, and may have made what was found".into()),
            ),
            (LookupResult::Found(json), _) => {
                let reference = record.reference().map(|link| (link, WhoMaySee::default()));
                let (_, has_body) = lookups::adopt(ledger, id, &found, policy, reference, json)
                    .await?
                    .ok_or(Conflict::Changing)?;
                if !has_body {
                    self.metrics.gap(&route.counters, Gap::BodyOmitted, record.logged(id));
                }
                self.report(id, record, Action::Recovered, author("the lookup found it")).await;
                return Ok(Looked::Recovered);
            }
            (_, Some(permission))
                if !matches!(holder, Holder::Succeeded { is_this_claim: true, .. }) =>
            {
                let next = record.apply(Event::Freed(permission))?;
                ledger
                    .settle(id, found.revision, next)
                    .await?
                    .then_some(())
                    .ok_or(Conflict::Changing)?;
                ledger
                    .tidy_up(record.meta(), record.reference(), policy.quota.keys_per_day.is_some())
                    .await;
                self.report(id, record, Action::Freed, author("the lookup found nothing")).await;
                return Ok(Looked::Freed);
            }
            (LookupResult::Absent, _) => (Finding::Absent, None),
            (LookupResult::NotFound, _) => (Finding::NotFound, None),
            (LookupResult::Skipped, _) => (Finding::Unclear, None),
            (LookupResult::Unclear(cause), _) => {
                warn_throttled!(record = %record.logged(id), cause, "a recovery lookup proved nothing");
                (Finding::Unclear, Some(cause))
            }
        };
        // Read again for its time to live, which has run down meanwhile.
        if let Some(latest) =
            ledger.load(id).await?.filter(|latest| latest.revision == found.revision)
        {
            self.change(id, &latest, Event::LookupEnded(finding)).await?;
        }
        Ok(Looked::Held { finding, detail })
    }

    /// Writes down a lease that has lapsed, so that it is counted once and its owner learns of it.
    pub(super) async fn mark_held(
        &self,
        id: RecordId,
        found: Versioned<Record>,
    ) -> Result<Versioned<Record>, AdminError> {
        found.value.held_for().ok_or(Conflict::NotHeld)?;
        if !found.value.is_marked_running() {
            return Ok(found);
        } else if is_in_outage_grace(self.ledger.since_store_failure(id)) {
            return Err(Conflict::Changing.into());
        }
        let marked = self.change(id, &found, Event::LeaseLapsed).await?;
        self.metrics.unknown.inc();
        Ok(marked)
    }

    async fn change(
        &self,
        id: RecordId,
        found: &Versioned<Record>,
        event: Event<'_>,
    ) -> Result<Versioned<Record>, AdminError> {
        let next = found.value.apply(event)?.record().ok_or(Conflict::Changing)?;
        Ok(self.ledger.replace(id, found.revision, next).await?.ok_or(Conflict::Changing)?)
    }

    /// An owner that died early never took its reference. It is taken now, if it is free, so that no
    /// other write can make what the lookup then finds.
    async fn holder(
        &self,
        id: RecordId,
        record: &Record,
        policy: &Policy,
    ) -> Result<Holder, StoreError> {
        let Some(link) = record.reference() else { return Ok(Holder::ThisClaim) };
        let wanted = Reference::of(id, record.meta(), WhoMaySee::default(), policy);
        let (resend_after, ask_exists) =
            (policy.recovery.resend_after, |_| std::future::ready(None));
        Taker { wanted, link, former: &[], resend_after, ask_exists }.take(&self.ledger).await
    }

    async fn report(&self, id: RecordId, record: &Record, action: Action, author: Author) {
        self.metrics.recovered("background");
        info!(record = %record.logged(id), result = author.reason, "a lookup settled a held write");
        history::settled(&self.ledger, id, Some(record), action, author).await;
    }
}
