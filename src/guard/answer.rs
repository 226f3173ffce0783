//! Reads as much of the upstream's answer as its record needs.

use std::pin::pin;

use http::{Response, header::CONTENT_LENGTH};
use tokio::time::{Instant, timeout_at};

use super::{Reply, claim::Claim};
use crate::{
    base::{
        body::{Body, Collector, MAX_JSON, coding::searchable},
        headers,
        outcome::{Code, Outcome},
    },
    record::{Answer, AttemptOutcome, created_id, is_released_by, outcome_of_status},
    request::Write,
    store::Store,
    upstream::Upstream,
};

/// An answer that is to be stored.
pub struct Received {
    pub answer: Answer,
    /// What a reference keeps of it, as JSON.
    pub created_id: String,
}

/// The reply carries all of the body, however much of it was read.
pub async fn read(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    write: &Write,
    response: Response<Body>,
    deadline: Instant,
) -> (AttemptOutcome<Received>, Reply) {
    let released =
        |response| (AttemptOutcome::Released, Reply::Forwarded(Outcome::Released, response));
    match outcome_of_status(write, response.status()) {
        Some(AttemptOutcome::Released) => return released(response),
        Some(outcome) => {
            return (outcome, Reply::Forwarded(Outcome::Error(Code::OutcomeUnknown), response));
        }
        None => {}
    }
    let policy = &write.policy().response;
    let is_searched = policy.release_if.is_some() || write.reference.is_some();
    let limit = (policy.max_size.0).max(if is_searched { MAX_JSON } else { 0 });

    let (mut head, body) = response.into_parts();
    let mut collector = Collector::new(body);
    if !headers::is_event_stream(&head.headers) {
        let read = claim.renew_while(pin!(timeout_at(deadline, collector.read(limit)))).await;
        if !matches!(read, Some(Ok(()))) {
            collector.cut_off();
        }
    }
    // Without a length that it falls short of, an HTTP/1.0 client would take the body for whole.
    if let Some(length) = collector.cut_off_at() {
        head.headers.entry(CONTENT_LENGTH).or_insert((length + 1).into());
    }
    let (content, body) = collector.finish();
    let json = searchable(&head.headers, content.as_ref().filter(|_| is_searched));
    if is_released_by(write, &json) {
        return released(Response::from_parts(head, body));
    }
    let received = Received {
        created_id: (write.reference.as_ref()).map_or_else(String::new, |it| created_id(it, &json)),
        answer: Answer {
            status: head.status,
            headers: head.headers.clone(),
            body: content.filter(|content| content.len() as u64 <= policy.max_size.0),
        },
    };
    let reply = Reply::Forwarded(Outcome::Stored, Response::from_parts(head, body));
    (AttemptOutcome::Answered(received), reply)
}
