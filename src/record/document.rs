//! A stored value that is sealed JSON, for what no request has to read.

use std::time::Duration;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Expiry, Payload, Sealer, Stored, Unreadable,
    encoding::field,
    format::{read_start, start},
};
use crate::{base::digest::RecordId, store::Due};

const KIND: u8 = b'j';

#[derive(Clone)]
pub struct Document {
    payload: Payload,
    pub ttl_remaining: Option<Duration>,
    due: Option<Due>,
}

impl Document {
    pub fn new(
        content: &impl Serialize,
        sealer: &Sealer,
        id: RecordId,
        ttl: Option<Duration>,
        due: Option<Due>,
    ) -> Self {
        let payload = sealer.seal(id, 256, |out| _ = serde_json::to_writer(out, content));
        Self { payload, ttl_remaining: ttl, due }
    }

    /// For one that may be large.
    pub fn compressed(
        content: &impl Serialize,
        sealer: &Sealer,
        id: RecordId,
        ttl: Duration,
    ) -> Self {
        let payload = sealer.pack(id, &serde_json::to_vec(content).unwrap_or_default());
        Self { payload, ttl_remaining: Some(ttl), due: None }
    }

    pub fn open<T: DeserializeOwned>(
        &self,
        sealer: &Sealer,
        id: RecordId,
    ) -> Result<T, Unreadable> {
        serde_json::from_slice(&sealer.open(id, &self.payload)?).map_err(|_| Unreadable)
    }
}

impl Stored for Document {
    fn ttl_remaining(&self) -> Option<Duration> {
        self.ttl_remaining
    }

    fn due(&self) -> Option<Due> {
        self.due
    }

    fn encode(&self, nonce: [u8; 8]) -> Bytes {
        [&start(nonce, KIND, 16, |_| {}), &self.payload.0[..]].concat().into()
    }

    fn decode(mut value: Bytes, expiry: Expiry) -> Result<Self, Unreadable> {
        let (KIND, has_fields) = read_start(&mut value)? else { return Err(Unreadable) };
        while has_fields && field(&mut value)?.is_some() {}
        Ok(Self { payload: Payload(value), ttl_remaining: expiry.ttl_remaining, due: None })
    }
}
