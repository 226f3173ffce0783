//! What a retry does about an unknown record: look it up, send it again, or leave it held.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};

use super::{
    Guard, Replay, Reply, admit::Admission, claim::Claim, reference, reference::Holder,
    unclaimed::Unclaimed,
};
use crate::{
    base::outcome::Outcome,
    ledger::{Versioned, address, references},
    policy::Placeholder,
    record::{Answer, Event, LookupResult, Record, Recovery, RecoveryStep, Reference, Resend},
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
    let Some(lookup) = &write.policy().recovery.lookup else { return Ok(None) };
    let open = |checkpoint| guard.ledger.sealer.open(write.id, checkpoint);
    let checkpoint = record.checkpoint().map(open).transpose()?;
    let needs_checkpoint = lookup.placeholders().any(|it| matches!(it, Placeholder::Checkpoint(_)));
    if needs_checkpoint && checkpoint.is_none() {
        return Ok(None);
    }
    let question = write.lookup(lookup, checkpoint.as_deref());
    Ok(question
        .inspect_err(
            |cause| warn_throttled!(record = %write.id, cause, "recovery.lookup cannot be asked"),
        )
        .ok())
}

async fn look_up(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    question: &Question,
) -> LookupResult {
    let reply = guard.look_up(write, question.target.clone()).await.map_err(|it| it.to_string());
    reply.and_then(|reply| LookupResult::of(question, &reply)).unwrap_or_else(|cause| {
        warn_throttled!(record = %write.id, cause, "a recovery lookup proved nothing");
        LookupResult::Unclear
    })
}

/// Makes what a lookup found the record's answer.
async fn adopt(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    found: &Versioned<Record>,
    json: Bytes,
) -> Result<Option<Reply>, StoreError> {
    let (ledger, record, policy) = (&*guard.ledger, &found.value, write.policy());
    if let Some(link) = &write.reference {
        let winner = Reference::undecided(write.id, record.meta().claim, write.audience);
        references::succeed(ledger, link, &winner, &references::created_id(write.id, link, &json))
            .await?;
    }
    let fits = json.len() as u64 <= policy.response.max_size.0;
    let media_type = HeaderValue::from_static("application/json");
    let answer = Answer {
        status: policy.recovery.lookup.as_ref().map_or(StatusCode::OK, |lookup| lookup.status),
        headers: HeaderMap::from_iter([(CONTENT_TYPE, media_type)]),
        body: Some(json),
    };
    let kept = if fits { &answer } else { &answer.without_body() };
    let mut stored = kept.seal(false, &ledger.sealer, write.id);
    stored.recovered = true;
    let Ok(Some(done)) = record.apply(Event::Resolved(stored)) else { return Ok(None) };
    Ok(ledger.replace(write.id, found.revision, done).await?.map(|_| {
        guard.metrics.recovered("lookup");
        if !fits {
            guard.report_gap(write, Gap::BodyOmitted);
        }
        Reply::Replay(Outcome::Recovered, Replay::new(write, record, answer, true))
    }))
}

/// Starts a new attempt. Of the retries that saw one revision, only one can.
async fn take_over<'g, S: Store, U: Upstream>(
    guard: &'g Guard<S, U>,
    write: &Write,
    found: &Versioned<Record>,
    permission: Resend,
) -> Result<Option<Admission<'g, S, U>>, StoreError> {
    let (ledger, token) = (&*guard.ledger, guard.ledger.new_token());
    let event = Event::Resent { permission, write, token, lease: guard.options.lease };
    let Ok(Some(next)) = found.value.apply(event) else { return Ok(None) };
    let (claim, put) = Claim::propose(guard, write.id, token, next);
    let is_ours = |found: Versioned<Record>| found.value.is_open_under(token);
    let taken = match ledger.swap(address(write.id), found.revision, Some(put)).await {
        // A swap that the store repeated fails against its own first run.
        Ok(swapped) => swapped || ledger.load(write.id).await?.is_some_and(is_ours),
        Err(error) => return Ok(Some(Admission::Unclaimed(Unclaimed::new(claim, &error, true)))),
    };
    Ok(taken.then(|| {
        guard.metrics.recovered("resend");
        Admission::Claimed(claim)
    }))
}
