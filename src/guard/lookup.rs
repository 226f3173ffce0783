//! Asks the upstream's read API on behalf of a write: whether it ran, and who has its reference.

use http::{Request, StatusCode};
use serde_json::value::RawValue;

use super::context::Guard;
use crate::{
    base::{
        body::spool::Buffered,
        outcome::{Code, Refusal},
    },
    ledger::{
        lookups,
        references::{Holder, Taker},
    },
    policy::scalar_text,
    record::{LookupResult, NoQuestion, Record, RecordMeta, Reference},
    request::{Question, ReferenceLink, Scheme, Write, former},
    store::{Store, StoreError},
    telemetry::warn_throttled,
    upstream::{self, Upstream},
};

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
            warn_throttled!(record = %write.logged(), cause, "recovery.lookup cannot be asked");
            Ok(None)
        }
        Err(NoQuestion::Unreadable) => Err(StoreError::Unreadable),
    }
}

pub async fn look_up(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    question: &Question,
) -> LookupResult {
    let result = lookups::ask(&guard.upstream, question, guard.options_for(write).timeout).await;
    if let LookupResult::Unclear(cause) = &result {
        warn_throttled!(record = %write.logged(), cause, "a recovery lookup proved nothing");
    }
    result
}

/// Takes a write's reference for a record's claim, unless another has it.
pub async fn take_reference(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    link: &ReferenceLink,
    meta: &RecordMeta,
) -> Result<Holder, StoreError> {
    let taker = Taker {
        wanted: Reference::of(write.id, meta, write.who_may_see, write.policy()),
        link,
        former: &write.former_references,
        resend_after: write.policy().recovery.resend_after,
        ask_exists: |id| ask_exists(guard, write, id),
    };
    taker.take(&guard.ledger).await
}

/// What a write that wants to be sent is told. `None` if the reference is its own.
pub async fn refusal_for(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    request: &Request<Buffered>,
    holder: Holder,
) -> Result<Option<Refusal>, StoreError> {
    let (at, reference) = match holder {
        Holder::ThisClaim => return Ok(None),
        Holder::Running(record) => return Ok(Some(Code::InProgress.about(record))),
        Holder::Unknown(record) => return Ok(Some(Code::OutcomeUnknown.about(record))),
        Holder::Succeeded { at, reference, .. } => (at, reference),
    };
    let mut id = None;
    let formerly =
        || former::who_may_see(&write.origin, write.fingerprint.clone(), request.headers());
    if let Some(reference) = &reference
        && (reference.may_show_id(write.who_may_see)
            || (reference.is_from_earlier_release() && reference.may_show_id(formerly()))
            || repeats_format_1(guard, write, request, reference).await?)
    {
        id = reference.created_id();
    }
    let id = Some(id.unwrap_or("null").into());
    Ok(Some(Refusal { id, ..Code::DuplicateReference.about(at) }))
}

/// A reference of format 1 does not say who may see its id, but the same request may.
async fn repeats_format_1(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    request: &Request<Buffered>,
    reference: &Reference,
) -> Result<bool, StoreError> {
    let first = guard.ledger.load::<Record>(reference.record()).await?.map(|it| it.value);
    let is_its_own = |first: &Record| {
        first.meta().claim == reference.claim() && first.meta().fingerprint.scheme == Scheme::FIRST
    };
    let Some(first) = first.filter(is_its_own) else { return Ok(false) };
    guard.has_old_content(write, request, &first).await
}

/// `id` is JSON. `None` if the route has no `unique.exists`, or that could not be asked.
async fn ask_exists(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    id: String,
) -> Option<StatusCode> {
    let exists = write.policy().unique.as_ref()?.exists.as_ref()?;
    let id = serde_json::from_str::<&RawValue>(&id).ok().and_then(scalar_text);
    let reply = match exists.fill(|_| Some(id.as_ref()?.as_bytes().into())) {
        Ok(target) => {
            let (headers, timeout) =
                (write.lookup.headers.clone(), guard.options_for(write).timeout);
            upstream::lookup(&guard.upstream, target, headers, timeout).await
        }
        Err(cause) => Err(cause.into()),
    };
    let cause = match reply.map(|reply| reply.status()) {
        Ok(status) if status.is_success() || status == StatusCode::NOT_FOUND => {
            return Some(status);
        }
        Ok(status) => format!("it answered {status}"),
        Err(cause) => cause.to_string(),
    };
    warn_throttled!(record = %write.logged(), cause, "`unique.exists` proved nothing");
    None
}
