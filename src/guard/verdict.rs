//! Decides what the upstream's answer means for a record.

use std::pin::pin;

use bytes::Bytes;
use http::{
    HeaderMap, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use tokio::time::{Instant, timeout_at};

use super::{Guard, Reply, Write, claim::Claim};
use crate::{
    body::{Body, Collector, coding::Coding},
    config::Statuses,
    field::{is_set, select},
    headers::split_parameters,
    outcome::{Code, Outcome},
    record::{Answer, ReferenceLink},
    store::Store,
    upstream::{MAX_JSON, Upstream},
};

pub enum Verdict {
    NotSent,
    Released,
    Unknown,
    /// `id` is what a reference keeps of the answer, as JSON.
    Keep {
        answer: Answer,
        id: String,
    },
}

impl<S: Store, U: Upstream> Guard<S, U> {
    /// Reads as much of the body as the verdict needs. The reply carries all of it regardless.
    pub(super) async fn judge(
        &self,
        claim: &mut Claim<'_, S, U>,
        write: &Write,
        response: Response<Body>,
        deadline: Instant,
    ) -> (Verdict, Option<Reply>) {
        let forward = |outcome, response| Some(Reply::Forwarded(outcome, response));
        match write.verdict_on(response.status()) {
            Some(Verdict::Released) => {
                return (Verdict::Released, forward(Outcome::Released, response));
            }
            Some(verdict) => {
                return (verdict, forward(Outcome::Error(Code::OutcomeUnknown), response));
            }
            None => {}
        }
        let policy = &write.policy().response;
        let is_searched = policy.release_if.is_some() || write.reference.is_some();
        let limit = (policy.max_size.0).max(if is_searched { MAX_JSON } else { 0 });

        let (mut head, body) = response.into_parts();
        let mut collector = Collector::new(body);
        if !is_event_stream(&head.headers) {
            let read = claim.keep(pin!(timeout_at(deadline, collector.read(limit)))).await;
            if !matches!(read, Some(Ok(()))) {
                collector.cut_off();
            }
        }
        // Without a length that it falls short of, an HTTP/1.0 client would take the body for whole.
        if let Some(length) = collector.cut_off_at() {
            head.headers.entry(CONTENT_LENGTH).or_insert((length + 1).into());
        }
        let (content, body) = collector.finish();
        let json = decoded(&head.headers, content.as_ref().filter(|_| is_searched));
        if write.is_released_by(&json) {
            let response = Response::from_parts(head, body);
            return (Verdict::Released, forward(Outcome::Released, response));
        }
        let verdict = Verdict::Keep {
            id: (write.reference.as_ref()).map_or_else(String::new, |link| id_in(&json, link)),
            answer: Answer {
                status: head.status,
                headers: head.headers.clone(),
                body: content.filter(|content| content.len() as u64 <= policy.max_size.0),
            },
        };
        (verdict, forward(Outcome::Stored, Response::from_parts(head, body)))
    }
}

impl Write {
    /// The verdict, if the status alone rules out storing the answer.
    pub(super) fn verdict_on(&self, status: StatusCode) -> Option<Verdict> {
        let policy = &self.policy().response;
        if Statuses::contain(&policy.unknown, status) || status.is_informational() {
            return Some(Verdict::Unknown);
        }
        let is_released = Statuses::contain(&policy.release, status)
            || (status.is_client_error() && self.is_correctable);
        is_released.then_some(Verdict::Released)
    }

    pub(super) fn is_released_by(&self, json: &[u8]) -> bool {
        let condition = self.policy().response.release_if.as_ref();
        (condition.and_then(|it| select(json, Some(&it.field)).found())).is_some_and(is_set)
    }
}

/// The id that an answer gives a reference, as JSON.
pub fn id_in(json: &[u8], link: &ReferenceLink) -> String {
    let id = (link.id_field.as_ref()).and_then(|path| select(json, Some(path)).found());
    id.map_or("null", |id| id.get()).to_owned()
}

/// An answer's body, to search for a field. Empty if it is missing, damaged or too large.
pub fn decoded(headers: &HeaderMap, content: Option<&Bytes>) -> Bytes {
    let decoded = content.and_then(|content| Coding::of(headers).decode(content, MAX_JSON));
    decoded.unwrap_or_default()
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media_type = headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
    let (name, _) = split_parameters(media_type.unwrap_or_default());
    name.eq_ignore_ascii_case(b"text/event-stream")
}
