//! Asks a lookup, and makes what it has found a record's answer, for a retry or for the background.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};

use super::{Ledger, RecordId, Versioned, references};
use crate::{
    base::{
        memory::{FREE, tie},
        offload::offload_if_large,
    },
    policy::Policy,
    record::{Answer, Event, LookupResult, Next, Record, Reference},
    request::{Question, ReferenceLink, WhoMaySee},
    store::{Store, StoreError},
    upstream::{self, Upstream},
};

/// Asks, and reads a large reply off the serving threads.
pub async fn ask(
    upstream: &impl Upstream,
    question: &Question,
    time_limit: Duration,
) -> LookupResult {
    let reply = upstream::ask(upstream, &question.request, time_limit).await;
    let body = reply.as_ref().map(|it| it.body().clone()).unwrap_or_default();
    let question = question.clone();
    match offload_if_large(body.len(), move || LookupResult::of(&question, reply)).await {
        // It is the copy that the reply has room for.
        Ok(LookupResult::Found(json)) if json.len() as u64 > FREE => {
            LookupResult::Found(tie(json, body))
        }
        result => result.unwrap_or_else(|error| LookupResult::Unclear(error.to_string())),
    }
}

pub fn answer_of(policy: &Policy, json: Bytes) -> Answer {
    let label = (CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Answer {
        status: policy.recovery.lookup.as_ref().map_or(StatusCode::OK, |lookup| lookup.status),
        headers: HeaderMap::from_iter([label]),
        body: Some(json),
    }
}

/// Returns the answer and whether its body was stored, or `None` if the record has changed.
pub async fn adopt(
    ledger: &Ledger<impl Store>,
    id: RecordId,
    found: &Versioned<Record>,
    policy: &Policy,
    reference: Option<(&ReferenceLink, WhoMaySee)>,
    json: Bytes,
) -> Result<Option<(Answer, bool)>, StoreError> {
    let record = &found.value;
    if let Some((link, who_may_see)) = reference {
        let winner = Reference::of(id, record.meta(), who_may_see, policy);
        references::succeed(
            ledger,
            link,
            &winner,
            &references::created_id(record.logged(id), link, &json),
        )
        .await?;
    }
    let fits = json.len() as u64 <= policy.response.max_size.0;
    let answer = answer_of(policy, json);
    let kept = if fits { &answer } else { &answer.without_body() };
    let mut stored = kept.seal(false, &ledger.sealer, id);
    stored.recovered = true;
    let Ok(Next::Stays(done)) = record.apply(Event::Resolved(stored)) else { return Ok(None) };
    Ok(ledger.replace(id, found.revision, done).await?.map(|_| (answer, fits)))
}
