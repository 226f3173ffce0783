//! What a retry does about an unknown record: look it up, send it again, or leave it held.

use bytes::Bytes;

use super::{
    Guard, Replay, Reply, admit::Admission, claim::Claim, reference, reference::Holder,
    unclaimed::Unclaimed,
};
use crate::{
    base::outcome::Outcome,
    ledger::{Versioned, address, history::Action, lookups},
    record::{Event, LookupResult, NoQuestion, Record, Recovery, RecoveryStep, Resend},
    request::{Question, Write},
    store::{Store, StoreError},
    telemetry::{Gap, warn_throttled},
    upstream::Upstream,
};

/// `None` if the record has changed since it was read.
pub async fn recover<'g, S: Store, U: Upstream>(
    guard: &'g Guard<S, U>,
    write: &Write,
    found: &Versioned<Record>,
    recovery: Recovery<'_>,
) -> Result<Option<Admission<'g, S, U>>, StoreError> {
    let record = &found.value;
    // An owner that died early never took its reference, and never sent anything. What a lookup
    // finds would then be another write's work.
    if let Some(link) = record.reference()
        && let Holder::Other(refusal) =
            reference::take(guard, write, link, record.meta().claim).await?
    {
        return Ok(Some(Admission::refused(refusal)));
    }
    let result = match question(guard, write, record)? {
        Some(question) => look_up(guard, write, &question).await,
        None => LookupResult::Skipped,
    };
    match recovery.next_step(result) {
        RecoveryStep::Adopt(json) => {
            Ok(adopt(guard, write, found, json).await?.map(Admission::Answered))
        }
        RecoveryStep::Resend(permission) => take_over(guard, write, found, permission).await,
        RecoveryStep::Hold(refusal) => Ok(Some(Admission::refused(refusal))),
    }
}

/// `None` if the route has no lookup, or one of its placeholders has no value.
pub fn question(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    record: &Record,
) -> Result<Option<Question>, StoreError> {
    match record.question(write.id, &write.lookup, &write.policy().recovery, &guard.ledger.sealer) {
        Ok(question) => Ok(Some(question)),
        Err(NoQuestion::NotNeeded) => Ok(None),
        Err(NoQuestion::NoValue(cause)) => {
            warn_throttled!(record = %write.id, cause, "recovery.lookup cannot be asked");
            Ok(None)
        }
        Err(NoQuestion::Unreadable) => Err(StoreError::Unreadable),
    }
}

async fn look_up(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    question: &Question,
) -> LookupResult {
    let reply = guard.look_up(write, question.target.clone(), question.headers.clone()).await;
    let result = LookupResult::of(question, reply);
    if let LookupResult::Unclear(cause) = &result {
        warn_throttled!(record = %write.id, cause, "a recovery lookup proved nothing");
    }
    result
}

/// Makes what a lookup found the record's answer.
async fn adopt(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    found: &Versioned<Record>,
    json: Bytes,
) -> Result<Option<Reply>, StoreError> {
    let reference = write.reference.as_ref().map(|link| (link, write.audience));
    let adopted =
        lookups::adopt(&guard.ledger, write.id, found, write.policy(), reference, json).await?;
    let Some((answer, has_body)) = adopted else { return Ok(None) };
    guard.metrics.recovered("lookup");
    if !has_body {
        guard.report_gap(write, Gap::BodyOmitted);
    }
    guard
        .note_settled(write.id, &found.value, Action::Recovered, "a retry's lookup found it")
        .await;
    Ok(Some(Reply::Replay(Outcome::Recovered, Replay::new(write, &found.value, answer, true))))
}

/// Starts a new attempt. Of the retries that saw one revision, only one can.
async fn take_over<'g, S: Store, U: Upstream>(
    guard: &'g Guard<S, U>,
    write: &Write,
    found: &Versioned<Record>,
    permission: Resend,
) -> Result<Option<Admission<'g, S, U>>, StoreError> {
    let (ledger, token) = (&*guard.ledger, guard.ledger.new_token());
    let event = Event::Resent {
        permission,
        write,
        token,
        lease: guard.options.lease,
        sealer: &ledger.sealer,
    };
    let Ok(Some(next)) = found.value.apply(event) else { return Ok(None) };
    let (claim, put) = Claim::propose(guard, write.id, token, next);
    let is_ours = |found: Versioned<Record>| found.value.is_open_under(token);
    let taken = match ledger.swap(address(write.id), found.revision, Some(put)).await {
        // A swap that the store repeated fails against its own first run.
        Ok(swapped) => swapped || ledger.load(write.id).await?.is_some_and(is_ours),
        Err(error) => return Ok(Some(Admission::Unclaimed(Unclaimed::new(claim, &error, true)))),
    };
    if taken {
        guard.metrics.recovered("resend");
        guard.note_settled(write.id, &found.value, Action::Resent, "").await;
    }
    Ok(taken.then_some(Admission::Claimed(claim)))
}
