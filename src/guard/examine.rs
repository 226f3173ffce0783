//! Looks into an answer's body: for its route's conditions, its reference's id and its protocol's result.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::{
    base::{
        body::{
            MAX_JSON, Source,
            coding::Coding,
            spool::{Buffered, Spool},
        },
        offload::{QUICK, offload},
    },
    ledger::references,
    record::{AnswerHead, AttemptOutcome, outcome_of_answer},
    request::{Write, as_utf8, protocol::message::Answer},
};

/// An answer that is to be stored.
pub struct Received {
    pub head: AnswerHead,
    /// `None` if it is too large, or did not arrive whole.
    pub body: Option<Buffered>,
    /// What a reference keeps of it, as JSON.
    pub created_id: String,
    /// Whether a lookup found it.
    pub is_recovered: bool,
}

#[derive(Default)]
pub struct Examined {
    /// `None` if the answer is to be stored.
    pub outcome: Option<AttemptOutcome<Received>>,
    pub created_id: String,
    /// The JSON to store in place of its body.
    pub to_store: Option<Bytes>,
}

impl Examined {
    /// `body` is decoded, and `None` if it is missing, damaged or too large.
    pub fn of(write: &Write, status: StatusCode, headers: &HeaderMap, body: Option<Bytes>) -> Self {
        let mut text = body.map(|it| as_utf8(headers, it));
        let mut examined = Self {
            outcome: outcome_of_answer(write, status, headers, text.as_ref()),
            ..Self::default()
        };
        if examined.outcome.is_some() {
            return examined;
        }
        if let Some(((protocol, to), body)) = write.protocol().zip(text.clone()) {
            let answer = Answer { headers, body: &body, to };
            text = protocol
                .open(answer)
                .filter(|_| !to.is_batch())
                .and_then(|mut it| it.pop())
                .or(text);
            examined.to_store = protocol.to_store(answer);
        }
        if let Some(link) = write.reference.as_ref().filter(|link| link.is_success(status)) {
            examined.created_id =
                references::created_id(write.logged(), link, &text.unwrap_or_default());
        }
        examined
    }
}

/// `content` is the body as it was sent, if all of it has come.
pub async fn examine(
    spool: &Spool,
    write: &Write,
    (status, headers): (StatusCode, &HeaderMap),
    content: Option<&Buffered>,
) -> Examined {
    let (coding, content) = (Coding::of(headers), content.filter(|it| it.size() <= MAX_JSON));
    let unread = || Examined::of(write, status, headers, None);
    let Some(content) = content else { return unread() };
    let small = match content.in_memory() {
        Some([]) => Some(Bytes::new()),
        Some(_) if content.size() <= QUICK => {
            content.load().await.ok().and_then(|it| coding.decode(&it, QUICK))
        }
        _ => None,
    };
    if small.is_some() {
        return Examined::of(write, status, headers, small);
    }
    let _reservation = match (content.in_memory(), coding) {
        (_, Coding::Brotli | Coding::Zstd) => spool.memory.for_work(coding.window(), 1).await.ok(),
        (Some(_), _) => None,
        (None, _) => spool.memory.for_work(content.size(), 2).await.ok(),
    };
    let Ok(content) = content.load().await else { return unread() };
    let (size, write, headers) = (content.len() as u64, write.clone(), headers.clone());
    let examining = offload(size, move || {
        Examined::of(&write, status, &headers, coding.decode(&content, MAX_JSON))
    });
    examining.await.unwrap_or_else(|_| unread())
}
