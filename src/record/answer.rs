//! An answer on its way into a record, and back out.

use bytes::{BufMut, Bytes};
use http::{
    HeaderMap, HeaderName, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, DATE, LOCATION, SET_COOKIE, TRAILER},
};

use super::{
    Payload, Sealer, Unreadable,
    encoding::{self, put_pairs},
};
use crate::{
    base::{digest::RecordId, headers},
    request::Scheme,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// `None` if it was too large to keep, or did not arrive whole.
    pub body: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredAnswer {
    pub status: StatusCode,
    /// Whether a lookup found it.
    pub recovered: bool,
    pub(super) body_omitted: bool,
    /// The headers and body.
    pub(super) payload: Payload,
}

impl Answer {
    pub fn without_body(&self) -> Self {
        let body = None;
        Self { body, ..self.clone() }
    }

    pub fn status_only(&self) -> Self {
        Self { status: self.status, headers: HeaderMap::new(), body: None }
    }

    /// What a replay needs of this answer. Without its body, that is the status and `Location`.
    pub fn seal(
        &self,
        keep_cookies: bool,
        scheme: Scheme,
        sealer: &Sealer,
        id: RecordId,
    ) -> StoredAnswer {
        let is_kept = |name: &HeaderName| match *name {
            LOCATION => true,
            DATE | CONTENT_LENGTH | TRAILER => false,
            SET_COOKIE if !keep_cookies => false,
            _ => self.body.is_some() && !headers::is_hop_by_hop(name),
        };
        let body = self.body.as_deref().unwrap_or_default();
        let write = |out: &mut Vec<u8>| {
            put_pairs(out, self.headers.iter().filter(|(name, _)| is_kept(name)));
            out.put_slice(body);
        };
        // The first release must be able to open its own records, and knows no compression.
        let payload = if scheme == Scheme::FIRST || self.headers.contains_key(CONTENT_ENCODING) {
            sealer.seal(id, body.len() + 256, write)
        } else {
            let mut plain = Vec::with_capacity(body.len() + 256);
            write(&mut plain);
            sealer.pack(id, &plain)
        };
        StoredAnswer {
            status: self.status,
            recovered: false,
            body_omitted: self.body.is_none(),
            payload,
        }
    }
}

impl StoredAnswer {
    /// Nothing is left to encrypt.
    pub(super) fn erased(&self, id: RecordId) -> Self {
        let answer = Answer { status: self.status, headers: HeaderMap::new(), body: None };
        Self {
            recovered: self.recovered,
            ..answer.seal(false, Scheme::FIRST, &Sealer::new(&[]), id)
        }
    }

    pub fn room_to_open(&self) -> u64 {
        self.payload.room_to_open() as u64
    }

    pub fn has_body(&self) -> bool {
        !self.body_omitted
    }

    pub fn open(&self, sealer: &Sealer, id: RecordId) -> Result<Answer, Unreadable> {
        let mut input = sealer.open(id, &self.payload)?;
        let headers = encoding::headers(&mut input)?;
        Ok(Answer { status: self.status, headers, body: (!self.body_omitted).then_some(input) })
    }
}
