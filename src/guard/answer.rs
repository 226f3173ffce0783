//! Reads as much of the upstream's answer as its record needs.

use std::{borrow::Cow, pin::pin};

use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
    response::Parts,
};
use tokio::time::{Instant, timeout_at};

use super::{
    claim::Claim,
    examine::{Examined, Received, examine},
    reply::Streaming,
};
use crate::{
    base::{
        body::{
            self, Body, MAX_JSON, Source,
            spool::{Buffered, ReceiveError},
        },
        headers,
        outcome::{Code, Outcome},
    },
    record::{AnswerHead, AttemptOutcome, declines_resend, outcome_of_status},
    request::{Write, protocol::mcp},
    store::Store,
    upstream::Upstream,
};

/// The response carries all of the body, however much of it was read.
pub async fn read(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    mut response: Response<Body>,
    deadline: Instant,
) -> (AttemptOutcome<Received>, Response<Body>) {
    let (guard, write) = (claim.guard, claim.write);
    let policy = &write.policy().response;
    if let Some(outcome) =
        outcome_of_status(write, response.status()).filter(|_| !policy.has_conditions())
    {
        response.extensions_mut().insert(Streaming(guard.options_for(write).late_timeout));
        return (outcome, response);
    }
    let (mut head, rest) = response.into_parts();
    let (whole, body) = receive(claim, &mut head, rest, deadline).await;
    let outcome = judge(claim, head.status, &head.headers, whole).await;
    (outcome, Response::from_parts(head, body))
}

/// A larger body is neither stored nor looked into.
pub fn most_to_read(write: &Write) -> u64 {
    write.policy().response.max_size.0.max(if is_searched(write) { MAX_JSON } else { 0 })
}

fn is_searched(write: &Write) -> bool {
    write.policy().response.has_conditions()
        || write.reference.is_some()
        || write.protocol().is_some()
}

/// What an answer means for its attempt. `whole` is its body, if all of that has been read.
pub async fn judge(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    status: StatusCode,
    headers: &HeaderMap,
    mut whole: Option<Buffered>,
) -> AttemptOutcome<Received> {
    let (write, mut created_id, mut headers) = (claim.write, String::new(), Cow::Borrowed(headers));
    if is_searched(write) {
        let examining =
            Box::pin(examine(&claim.guard.spool, write, (status, &headers), whole.as_ref()));
        let examined = claim.renew_while({ examining }.as_mut()).await;
        let examined = examined.unwrap_or_else(|| Examined::of(write, status, &headers, None));
        if let Some(outcome) = examined.outcome {
            return outcome;
        }
        created_id = examined.created_id;
        if let Some(json) = examined.to_store {
            // It may have to wait for the store, as the answer itself may.
            let (mut copy, limit) =
                (claim.guard.spool.for_answer(), write.policy().response.max_size.0);
            whole = Box::pin(copy.push(json, limit)).await.ok().map(|()| copy.finish());
            label_as_json(headers.to_mut());
        }
    }
    if declines_resend(claim.record(), status) {
        return AttemptOutcome::Released;
    }
    let policy = &write.policy().response;
    AttemptOutcome::Answered(Received {
        head: AnswerHead::new(status, &headers, policy.replay_cookies),
        body: whole.filter(|content| content.size() <= policy.max_size.0),
        created_id,
        is_recovered: false,
    })
}

/// A replay may go to another session, which must not be told that it has the first one's id.
fn label_as_json(answer: &mut HeaderMap) {
    headers::forget_encoding(answer);
    answer.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer.remove(mcp::SESSION);
}

/// The body if all of it has come within `limit`, and the body for the client.
async fn receive(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    head: &mut Parts,
    mut rest: Body,
    deadline: Instant,
) -> (Option<Buffered>, Body) {
    let late_timeout = claim.guard.options_for(claim.write).late_timeout;
    let mut receiver = claim.guard.spool.for_answer();
    let mut received = Err(ReceiveError::TooLarge);
    if !headers::is_event_stream(&head.headers) {
        let receive = pin!(timeout_at(
            deadline,
            receiver.receive(&mut rest, most_to_read(claim.write), late_timeout)
        ));
        let in_time = claim.await_upstream(receive).await.and_then(Result::ok);
        received = in_time.unwrap_or(Err(ReceiveError::Silent));
    }
    let content = receiver.finish();
    match received {
        Ok(()) => (Some(content.clone()), content.into_body()),
        Err(ReceiveError::TooLarge | ReceiveError::NoRoom(_)) => {
            head.extensions.insert(Streaming(late_timeout));
            (None, body::chain(content.into_body(), rest))
        }
        Err(ReceiveError::Silent | ReceiveError::Broken) => {
            // Without a length that it falls short of, an HTTP/1.0 client would take it for whole.
            head.headers.entry(CONTENT_LENGTH).or_insert((content.size() + 1).into());
            (None, body::chain(content.into_body(), body::cut_off()))
        }
    }
}

/// How a call that gets the upstream's own answer is counted.
pub fn counted(outcome: &AttemptOutcome<Received>) -> Outcome {
    match outcome {
        AttemptOutcome::Answered(it) if it.is_recovered => Outcome::Recovered,
        AttemptOutcome::Answered(_) => Outcome::Stored,
        AttemptOutcome::Released => Outcome::Released,
        _ => Outcome::Error(Code::OutcomeUnknown),
    }
}
