//! Stores what became of an attempt, and keeps at it while the store fails.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{
    claim::{Change, Claim, RETRY_INTERVALS},
    examine::Received,
};
use crate::{
    base::{
        body::{Source, spool::Buffered},
        digest::CallerId,
        memory::{FREE, Reservation},
    },
    ledger::{history::Action, quota, references},
    record::{AttemptOutcome, Reference, StoredAnswer},
    store::{Store, StoreError, ahead},
    telemetry::Gap,
    upstream::Upstream,
};

/// An answer is copied as it is loaded, sealed, encoded, and put into a command and its batch.
pub const STORING_COPIES: u64 = 6;
/// How often a store that takes a small write must refuse an answer before its body is left out.
const REFUSALS_OF_A_BODY: u32 = 2;

/// Safe to repeat after a failure at any point.
pub async fn store(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    outcome: &AttemptOutcome<Received>,
) -> Result<Change, StoreError> {
    let mut _reservation = None;
    let outcome = match outcome {
        AttemptOutcome::NotSent => AttemptOutcome::NotSent,
        AttemptOutcome::Released => AttemptOutcome::Released,
        AttemptOutcome::Unchecked => AttemptOutcome::Unchecked,
        AttemptOutcome::Unknown(cause) => AttemptOutcome::Unknown(*cause),
        AttemptOutcome::Answered(received) => {
            decide_reference(claim, received).await?;
            let body;
            (body, _reservation) = load(claim, received.body.as_ref()).await;
            let body = within_quota(claim, received, body).await?;
            let mut answer =
                received.head.seal(body.as_deref(), &claim.guard.ledger.sealer, claim.write.id);
            answer.recovered = received.is_recovered;
            AttemptOutcome::Answered(answer)
        }
    };
    let change = claim.end(&outcome).await?;
    if let AttemptOutcome::Answered(answer) = &outcome {
        report_answer(claim, answer, &change);
    }
    let is_plain = matches!((&change, &outcome), (Change::Written, AttemptOutcome::Answered(_)));
    let has_more =
        claim.write.reference.is_some() || claim.write.policy().quota.keys_per_day.is_some();
    if !is_plain || has_more || claim.was_held.is_some() {
        Box::pin(tidy_up(claim, &change, &outcome)).await;
    }
    Ok(change)
}

/// Keeps trying until the store takes the outcome, or the record must have expired.
pub async fn keep_storing(
    mut claim: Claim<'_, impl Store, impl Upstream>,
    mut outcome: AttemptOutcome<Received>,
) {
    let (metrics, id) = (&claim.guard.metrics, claim.write.logged());
    let has_answer = matches!(outcome, AttemptOutcome::Answered(_));
    metrics.unstored.add(has_answer.into());
    let give_up = Instant::now() + claim.longest_life();
    let [mut pause, longest] = RETRY_INTERVALS;
    let mut refusals = 0;
    let is_stored = loop {
        let is_stopping = claim.renew_while(pin!(sleep(pause))).await.is_none();
        let is_last = is_stopping || Instant::now() > give_up;
        if let AttemptOutcome::Answered(Received { body: body @ Some(_), .. }) = &mut outcome {
            refusals = if claim.renew().await.is_ok() { refusals + 1 } else { 0 };
            body.take_if(|_| refusals > REFUSALS_OF_A_BODY);
        }
        match ahead(store(&mut claim, &outcome)).await {
            Ok(_) => break true,
            Err(StoreError::Unreadable) => break false,
            Err(_) if is_last => break false,
            Err(_) => pause = Duration::min(pause * 2, longest),
        }
    };
    metrics.unstored.sub(has_answer.into());
    match is_stored {
        true => info!(record = %id, "settled a record that the store had not taken"),
        false => warn!(record = %id, "gave up on settling a record; it will be unknown"),
    }
}

async fn decide_reference(
    claim: &Claim<'_, impl Store, impl Upstream>,
    received: &Received,
) -> Result<(), StoreError> {
    let write = claim.write;
    let Some(link) = write.reference.as_ref().filter(|it| it.is_success(received.head.status))
    else {
        return Ok(());
    };
    let winner = Reference::of(write.id, claim.record().meta(), write.who_may_see, write.policy());
    Box::pin(references::succeed(&claim.guard.ledger, link, &winner, &received.created_id)).await
}

/// The body in memory, with room for storing it. `None` where that cannot be had.
async fn load(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    body: Option<&Buffered>,
) -> (Option<Bytes>, Option<Reservation>) {
    let Some(body) = body else { return (None, None) };
    let mut reservation = None;
    if body.size() > FREE {
        let mut reserving =
            Box::pin(claim.guard.spool.memory.for_work(body.size(), STORING_COPIES));
        let Some(Ok(reserved)) = claim.renew_while(reserving.as_mut()).await else {
            return (None, None);
        };
        reservation = Some(reserved);
    }
    (body.load().await.ok(), reservation)
}

/// `None` if the body is past the day's quota.
async fn within_quota(
    claim: &Claim<'_, impl Store, impl Upstream>,
    received: &Received,
    body: Option<Bytes>,
) -> Result<Option<Bytes>, StoreError> {
    let size = body.as_ref().map_or(0, |body| body.len() as u64);
    let Some(limit) =
        claim.write.policy().quota.bytes_per_day.filter(|_| size > 0 && !received.is_recovered)
    else {
        return Ok(body);
    };
    let meta = claim.record().meta();
    let payer = meta.may_be_forged(received.head.status).map_or(meta.caller, |it| CallerId(it.0));
    let charge = quota::charge_bytes(&claim.guard.ledger, payer, meta.claim, size, limit.0);
    Ok(if Box::pin(charge).await? { body } else { None })
}

fn report_answer(
    claim: &Claim<'_, impl Store, impl Upstream>,
    answer: &StoredAnswer,
    change: &Change,
) {
    let has_successor = match change {
        Change::Taken(record) => record.call() != claim.write.call,
        Change::Gone { has_successor, .. } => *has_successor,
        Change::Written | Change::Freed => false,
    };
    if answer.recovered && matches!(change, Change::Written) {
        claim.guard.metrics.recovered("lookup");
    }
    if has_successor && answer.status.as_u16() < 400 {
        claim.guard.report_gap(claim.write, Gap::RanTwice);
    } else if matches!(change, Change::Written) && !answer.has_body() {
        claim.guard.report_gap(claim.write, Gap::BodyOmitted);
    }
}

/// Gives back what a failed write held, and notes what has become of a held one.
async fn tidy_up(
    claim: &Claim<'_, impl Store, impl Upstream>,
    change: &Change,
    outcome: &AttemptOutcome<StoredAnswer>,
) {
    let (guard, write, meta) = (claim.guard, claim.write, claim.record().meta());
    let (link, is_charged) =
        (write.reference.as_ref(), write.policy().quota.keys_per_day.is_some());
    match (change, outcome) {
        _ if claim.has_freed(change, outcome) => {
            guard.ledger.tidy_up(meta, link, is_charged).await;
        }
        (Change::Gone { .. }, AttemptOutcome::Answered(_) | AttemptOutcome::Unknown(_)) => {
            warn!(record = %write.logged(), "a write's record has vanished; a retry will run again");
        }
        (Change::Written, AttemptOutcome::Answered(it)) => {
            let is_refunded = is_charged && meta.may_be_forged(it.status).is_some();
            guard
                .ledger
                .tidy_up(meta, link.filter(|link| !link.is_success(it.status)), is_refunded)
                .await;
        }
        (
            Change::Written,
            AttemptOutcome::Unknown(_) | AttemptOutcome::Unchecked | AttemptOutcome::Released,
        ) => {
            guard.report_held(write.id, claim.record()).await;
        }
        _ => {}
    }
    let late = match (change, outcome) {
        (Change::Written, AttemptOutcome::Answered(_)) => Some(Action::Recovered),
        (Change::Freed, _) => Some(Action::Freed),
        _ => None,
    };
    if let Some((held, action)) = claim.was_held.as_ref().zip(late) {
        guard.report_settled(write.id, held, action, "its own proxy came back").await;
    }
}
