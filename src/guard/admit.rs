//! Claims a write's key, or acts on the record that is already there.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Guard, Reply, claim::Claim, recovery, unclaimed::Unclaimed};
use crate::{
    base::{
        digest::RecordId,
        outcome::{Code, Refusal},
    },
    ledger::{MAX_ROUNDS, Versioned, address},
    record,
    record::{Action, Event, Record, RecordStatus},
    request::Write,
    store::{Store, StoreError},
    telemetry::Gap,
    upstream::Upstream,
};

/// A waiting duplicate reads the record at intervals that double from the first to the second.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

pub enum Admission<'g, S, U> {
    Claimed(Claim<'g, S, U>),
    Answered(Reply),
    Unclaimed(Unclaimed<'g, S, U>),
}

impl<S, U> Admission<'_, S, U> {
    pub fn refused(refusal: Refusal) -> Self {
        Self::Answered(Reply::Refused(refusal))
    }
}

/// Fails if there is a record that cannot be read.
pub async fn admit<'g, S: Store, U: Upstream>(
    guard: &'g Guard<S, U>,
    write: &Write,
    request: &HeaderMap,
) -> Result<Admission<'g, S, U>, StoreError> {
    let (ledger, wait_until) = (&guard.ledger, Instant::now() + write.policy().wait);
    let mut has_met_open = false;
    for round in 0..MAX_ROUNDS {
        let token = ledger.new_token();
        let record = Record::claim(write, token, guard.options.lease, ledger.now(), &ledger.sealer);
        let (claim, put) = Claim::propose(guard, write.id, token, record);
        let Versioned { value: found, revision } =
            match ledger.insert::<Record>(address(write.id), put).await {
                Ok(Some(found)) if !found.value.is_open_under(token) => found,
                Ok(_) => return Ok(Admission::Claimed(claim)),
                Err(StoreError::Unreadable) => return Err(StoreError::Unreadable),
                Err(error) => {
                    return Ok(Admission::Unclaimed(Unclaimed::new(claim, &error, round > 0)));
                }
            };
        if round == 0 && write.is_for_another_site(&found.meta().fingerprint) {
            guard.report_gap(write, Gap::OtherHost);
        }
        has_met_open |= found.answer().is_none();
        if !has_met_open && found.apply(Event::Superseded(write)) == Ok(None) {
            Box::pin(ledger.swap(address(write.id), revision, None)).await?;
            continue;
        }
        // A replay needs no second round trip. An open record does, to learn its age.
        let admission = match (found.answer(), record::decide(&found, write, request, None)) {
            (Some(_), Action::Replay(answer)) => {
                Some(Admission::Answered(guard.replay(write, &found, answer).await?))
            }
            (Some(_), Action::Refuse(refusal)) => Some(Admission::refused(refusal)),
            _ => {
                drop(found);
                Box::pin(meet_open_record(guard, write, request, wait_until)).await?
            }
        };
        if let Some(admission) = admission {
            return Ok(admission);
        }
    }
    Ok(Admission::refused(Code::InProgress.about(write.id)))
}

/// `None` if the record has changed, and must be looked at afresh.
async fn meet_open_record<'g, S: Store, U: Upstream>(
    guard: &'g Guard<S, U>,
    write: &Write,
    request: &HeaderMap,
    wait_until: Instant,
) -> Result<Option<Admission<'g, S, U>>, StoreError> {
    let mut next = guard.ledger.load::<Record>(write.id).await?;
    while let Some(found) = next {
        let record = &found.value;
        let reply = match record::decide(
            record,
            write,
            request,
            guard.ledger.since_store_failure(write.id),
        ) {
            Action::Replay(answer) => guard.replay(write, record, answer).await?,
            Action::Refuse(refusal) => Reply::Refused(refusal),
            Action::Recover(it) => return recovery::recover(guard, write, &found, it).await,
            Action::Wait => {
                // Or each waiting duplicate would keep a copy of its checkpoint.
                drop(found);
                if stops_running(guard, write.id, wait_until).await {
                    break;
                }
                Reply::Refused(Code::InProgress.about(write.id))
            }
            Action::MarkUnknown => {
                next = mark_unknown(guard, write.id, found).await;
                continue;
            }
        };
        return Ok(Some(Admission::Answered(reply)));
    }
    Ok(None)
}

/// Returns the record as marked, or `None` if it has changed.
async fn mark_unknown(
    guard: &Guard<impl Store, impl Upstream>,
    id: RecordId,
    found: Versioned<Record>,
) -> Option<Versioned<Record>> {
    let unknown = found.value.apply(Event::LeaseLapsed).ok()??;
    match guard.ledger.replace(id, found.revision, unknown.clone()).await {
        Ok(marked) => {
            guard.report_unknown(id, &marked.as_ref()?.value).await;
            marked
        }
        // The mark is only for reporting, and a store that takes no writes can still say "unknown".
        Err(_) => Some(Versioned { value: unknown, ..found }),
    }
}

/// Whether the record is seen to be anything but running, or cannot be read, before `deadline`.
async fn stops_running(
    guard: &Guard<impl Store, impl Upstream>,
    id: RecordId,
    deadline: Instant,
) -> bool {
    let poll = async {
        let [mut pause, longest] = POLL_INTERVALS;
        loop {
            sleep(pause).await;
            pause = (pause * 2).min(longest);
            match guard.ledger.load::<Record>(id).await {
                Ok(Some(found)) if found.value.status() == RecordStatus::Running => {}
                _ => return,
            }
        }
    };
    let stopped = guard.abandoned.run_until_cancelled(guard.polls.run(id, poll));
    Instant::now() < deadline && timeout_at(deadline, stopped).await == Ok(Some(()))
}
