//! Reads as much of the upstream's answer as its record needs.

use std::pin::pin;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header::CONTENT_LENGTH};
use tokio::time::{Instant, timeout_at};

use self::body::{
    coding::Coding,
    spool::{ReceiveError, Spool},
};
use super::{Buffered, Reply, Streaming, claim::Claim};
use crate::{
    base::{
        body::{self, Body, MAX_JSON, Source},
        headers,
        outcome::{Code, Outcome},
    },
    ledger::references,
    record::{AttemptOutcome, outcome_of_answer, outcome_of_status},
    request::{Write, as_utf8},
    store::Store,
    upstream::Upstream,
};

/// An answer that is to be stored.
pub struct Received {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// `None` if it is too large, or did not arrive whole.
    pub body: Option<Buffered>,
    /// What a reference keeps of it, as JSON.
    pub created_id: String,
}

/// The reply carries all of the body, however much of it was read.
pub async fn read(
    spool: &Spool,
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    write: &Write,
    mut response: Response<Body>,
    deadline: Instant,
    streaming: Streaming,
) -> (AttemptOutcome<Received>, Reply) {
    let policy = &write.policy().response;
    let unstored = |outcome, response| {
        let counted = if matches!(outcome, AttemptOutcome::Released) {
            Outcome::Released
        } else {
            Outcome::Error(Code::OutcomeUnknown)
        };
        (outcome, Reply::Forwarded(counted, response))
    };
    if let Some(outcome) =
        outcome_of_status(write, response.status()).filter(|_| !policy.has_conditions())
    {
        response.extensions_mut().insert(streaming);
        return unstored(outcome, response);
    }
    let is_searched = policy.has_conditions() || write.reference.is_some();
    let limit = (policy.max_size.0).max(if is_searched { MAX_JSON } else { 0 });

    let (mut head, mut rest) = response.into_parts();
    let mut receiver = spool.for_answer();
    let mut received = Err(ReceiveError::TooLarge);
    if !headers::is_event_stream(&head.headers) {
        let receive = pin!(timeout_at(deadline, receiver.receive(&mut rest, limit, streaming.0)));
        received = claim
            .await_upstream(write, receive)
            .await
            .and_then(Result::ok)
            .unwrap_or(Err(ReceiveError::Silent));
    }
    let content = receiver.finish();
    let (whole, body) = match received {
        Ok(()) => (Some(content.clone()), content.into_body()),
        Err(ReceiveError::TooLarge | ReceiveError::NoRoom(_)) => {
            head.extensions.insert(streaming);
            (None, body::chain(content.into_body(), rest))
        }
        Err(ReceiveError::Silent | ReceiveError::Broken) => {
            // Without a length that it falls short of, an HTTP/1.0 client would take it for whole.
            head.headers.entry(CONTENT_LENGTH).or_insert((content.size() + 1).into());
            (None, body::chain(content.into_body(), body::cut_off()))
        }
    };
    let mut created_id = String::new();
    if is_searched {
        let link = write.reference.as_ref().filter(|link| link.is_success(head.status));
        let mut search = Box::pin(search(spool, &head.headers, whole.as_ref()));
        let json = claim.renew_while(search.as_mut()).await.flatten();
        drop(search);
        if let Some(outcome) = outcome_of_answer(write, head.status, json.as_deref()) {
            return unstored(outcome, Response::from_parts(head, body));
        }
        created_id = link.map_or(created_id, |link| {
            references::created_id(write.id, link, &json.unwrap_or_default())
        });
    }
    let kept = whole.filter(|content| content.size() <= policy.max_size.0);
    let received =
        Received { status: head.status, headers: head.headers.clone(), body: kept, created_id };
    let reply = Reply::Forwarded(Outcome::Stored, Response::from_parts(head, body));
    (AttemptOutcome::Answered(received), reply)
}

/// The decoded body, to look into at once. `None` if it is missing, damaged or too large.
pub async fn search(
    spool: &Spool,
    headers: &HeaderMap,
    content: Option<&Buffered>,
) -> Option<Bytes> {
    let content = content.filter(|content| content.size() <= MAX_JSON)?;
    let _reservation = match content.in_memory() {
        Some(_) => None,
        None => spool.memory.for_work(content.size(), 2).await.ok(),
    };
    let decoded = match content.load().await.ok()? {
        empty if empty.is_empty() => empty,
        content => Coding::of(headers).decode(&content, MAX_JSON)?,
    };
    Some(as_utf8(headers, decoded))
}
