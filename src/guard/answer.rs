//! Reads as much of the upstream's answer as its record needs.

use std::pin::pin;

use bytes::Bytes;
use http::{Response, header::CONTENT_LENGTH};
use tokio::time::{Instant, timeout_at};

use super::{Reply, Streaming, claim::Claim};
use crate::{
    base::{
        body::{Body, Collector, MAX_JSON, coding::searchable},
        headers,
        outcome::{Code, Outcome},
    },
    record::{Answer, AttemptOutcome, is_released_by, outcome_of_status},
    request::Write,
    store::Store,
    upstream::Upstream,
};

/// An answer that is to be stored.
pub struct Received {
    pub answer: Answer,
    /// The decoded body, for a reference to find its id in.
    pub json: Bytes,
}

/// The reply carries all of the body, however much of it was read.
pub async fn read(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    write: &Write,
    mut response: Response<Body>,
    deadline: Instant,
    streaming: Streaming,
) -> (AttemptOutcome<Received>, Reply) {
    let released =
        |response| (AttemptOutcome::Released, Reply::Forwarded(Outcome::Released, response));
    if let Some(outcome) = outcome_of_status(write, response.status()) {
        response.extensions_mut().insert(streaming);
        return match outcome {
            AttemptOutcome::Released => released(response),
            _ => (outcome, Reply::Forwarded(Outcome::Error(Code::OutcomeUnknown), response)),
        };
    }
    let policy = &write.policy().response;
    let is_searched = policy.release_if.is_some() || write.reference.is_some();
    let limit = (policy.max_size.0).max(if is_searched { MAX_JSON } else { 0 });

    let (mut head, body) = response.into_parts();
    let mut collector = Collector::new(body);
    if !headers::is_event_stream(&head.headers) {
        let read =
            claim.await_upstream(write, pin!(timeout_at(deadline, collector.read(limit)))).await;
        if !matches!(read, Some(Ok(()))) {
            collector.cut_off();
        }
    }
    // Without a length that it falls short of, an HTTP/1.0 client would take the body for whole.
    if let Some(length) = collector.cut_off_at() {
        head.headers.entry(CONTENT_LENGTH).or_insert((length + 1).into());
    }
    let (content, body) = collector.finish();
    if content.is_none() {
        head.extensions.insert(streaming);
    }
    let json = searchable(&head.headers, content.as_ref().filter(|_| is_searched));
    if is_released_by(write, &json) {
        return released(Response::from_parts(head, body));
    }
    let received = Received {
        json: if write.reference.is_some() { json } else { Bytes::new() },
        answer: Answer {
            status: head.status,
            headers: head.headers.clone(),
            body: content.filter(|content| content.len() as u64 <= policy.max_size.0),
        },
    };
    let reply = Reply::Forwarded(Outcome::Stored, Response::from_parts(head, body));
    (AttemptOutcome::Answered(received), reply)
}
