//! One attempt at a claimed write: send it, store what became of it, and tell the client.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use tokio::time::timeout;

use super::{
    alias, answer,
    claim::{Change, Claim, SendError},
    examine::Received,
    lookup::{look_up, question},
    reply::{Client, Reply},
    send::send,
    settle,
    stream::{self, Ending},
};
use crate::{
    base::{
        body::{Body, spool::Buffered},
        outcome::{Code, Outcome, Refusal},
    },
    ledger::{lookups, references},
    record::{
        Answer, AnswerHead, AttemptOutcome, must_be_checked, outcome_of_check, outcome_of_status,
        refuse_lost_write,
    },
    request::Write,
    store::{Store, ahead},
    telemetry::Gap,
    upstream::Upstream,
};

/// How long a client's 5xx waits for the lookup. A quick retry then finds the write settled.
const PATIENCE: Duration = Duration::from_secs(2);

pub async fn run(
    mut claim: Claim<'_, impl Store, impl Upstream>,
    request: Request<Buffered>,
    mut client: impl Client,
) {
    let (head, body) = request.into_parts();
    let click = claim.write.may_have_a_next_click().then(|| Box::new(head.clone()));
    let (request, mut ending) = (Request::from_parts(head, body), None);
    let (outcome, reply) = match send(&mut claim, request, &mut client).await {
        Ok((response, deadline)) if stream::is_to_be_followed(claim.write, &response) => {
            let (outcome, end) =
                Box::pin(stream::follow(&mut claim, response, deadline, &mut client)).await;
            ending = Some(end);
            (outcome, None)
        }
        Ok((response, deadline)) => {
            let (outcome, response) = match answer::read(&mut claim, response, deadline).await {
                (AttemptOutcome::Released, it) if must_be_checked(claim.record(), it.status()) => {
                    Box::pin(check_failure(&mut claim, it, &mut client)).await
                }
                (outcome, response) => (outcome, Some(response)),
            };
            let reply = response.map(|it| Reply::Forwarded(answer::counted(&outcome), it));
            (outcome, reply)
        }
        Err(SendError::MaybeSent(cause)) => (AttemptOutcome::Unknown(cause), None),
        Err(SendError::Refused(it)) => (AttemptOutcome::NotSent, Some(refuse(&claim, it))),
        // Freeing the key is likely to fail as well, and the client should not wait for that.
        Err(SendError::Store(_)) => {
            Box::pin(client.reply(refuse(&claim, Code::StoreUnavailable.into()))).await;
            (AttemptOutcome::NotSent, None)
        }
    };
    let stored = ahead(settle::store(&mut claim, &outcome)).await;
    let reply = reply.unwrap_or_else(|| refuse_lost(&claim));
    let reply = match (&stored, &outcome) {
        (Ok(change @ (Change::Taken(_) | Change::Gone { .. })), AttemptOutcome::Answered(_)) => {
            Box::pin(reconsider(&claim, change, reply)).await
        }
        _ => reply,
    };
    if let (Some(click), AttemptOutcome::Answered(received)) = (click, &outcome)
        && let Some(answer) = reply.with_new_cookies()
    {
        Box::pin(ahead(alias::store(claim.guard, claim.write, &click, (&answer, received)))).await;
    }
    client.reply(reply).await;
    ending.into_iter().for_each(Ending::send);
    if stored.is_err() {
        Box::pin(settle::keep_storing(claim, outcome)).await;
    }
}

/// Asks the lookup whether a write that ended in a 5xx has run after all. Gives back the response,
/// unless the client has it by now.
async fn check_failure(
    claim: &mut Claim<'_, impl Store, impl Upstream>,
    response: Response<Body>,
    client: &mut impl Client,
) -> (AttemptOutcome<Received>, Option<Response<Body>>) {
    let (guard, write, mut response) = (claim.guard, claim.write, Some(response));
    let Ok(Some(question)) = question(guard, write, claim.record()) else {
        if response
            .iter()
            .all(|it| outcome_of_status::<()>(write, it.status()) == Some(AttemptOutcome::Released))
        {
            guard.report_gap(write, Gap::Released5xx);
        }
        return (AttemptOutcome::Released, response);
    };
    let asking = async {
        let mut asking = pin!(look_up(guard, write, &question));
        if let Ok(result) = timeout(PATIENCE, &mut asking).await {
            return result;
        } else if let Some(response) = response.take() {
            client.reply(Reply::Forwarded(Outcome::Error(Code::OutcomeUnknown), response)).await;
        }
        asking.await
    };
    let result = claim.renew_while(pin!(asking)).await;
    (outcome_of_check(result, |json| found(write, json)), response)
}

fn found(write: &Write, json: Bytes) -> Received {
    let created_id =
        write.reference.as_ref().map(|link| references::created_id(write.logged(), link, &json));
    let Answer { status, headers, body } = lookups::answer_of(write.policy(), json);
    let body = body.filter(|it| it.len() as u64 <= write.policy().response.max_size.0);
    let (head, created_id) =
        (AnswerHead::new(status, &headers, false), created_id.unwrap_or_default());
    Received { head, body: body.map(Buffered::from), created_id, is_recovered: true }
}

/// The reply of an attempt whose answer could not be stored, since its record is no longer its own.
async fn reconsider(
    claim: &Claim<'_, impl Store, impl Upstream>,
    change: &Change,
    reply: Reply,
) -> Reply {
    match (change, reply) {
        // Every client of a write must get the one answer that is stored.
        (Change::Taken(record), _) => {
            let reply = match record.answer() {
                Some(answer) => claim.guard.replay(claim.write, record, answer).await.ok(),
                None => None,
            };
            reply.unwrap_or(Reply::Refused(Code::InProgress.about(claim.write.id)))
        }
        (Change::Gone { .. }, Reply::Forwarded(_, answer)) => {
            Reply::Forwarded(Outcome::Unprotected, answer)
        }
        (_, reply) => reply,
    }
}

/// The refusal of a resend names its record, since an earlier attempt may have run.
fn refuse(claim: &Claim<'_, impl Store, impl Upstream>, refusal: Refusal) -> Reply {
    let resent = claim.record().is_resend().then_some(claim.write.id);
    Reply::Refused(Refusal { record: refusal.record.or(resent), ..refusal })
}

fn refuse_lost(claim: &Claim<'_, impl Store, impl Upstream>) -> Reply {
    let can_look_up = matches!(question(claim.guard, claim.write, claim.record()), Ok(Some(_)));
    Reply::Refused(refuse_lost_write(claim.record(), claim.write, can_look_up))
}
