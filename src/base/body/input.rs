//! Hands a held body to a parser: decoded, within a limit, and off the serving threads if large.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use super::{Source, buffered::Buffered, coding::Coding};
use crate::base::{
    digest::{Digest, Hasher},
    memory::Memory,
    offload::offload,
};

/// Parsing takes about this many times a body's size.
const PARSING_COPIES: u64 = 2;
/// What a compressed body is first assumed to decode to.
const LIKELY_DECODED: u64 = 1 << 20;
const PURGE_ABOVE: u64 = 4 << 20;
/// In one batch.
pub const MAX_CALLS: usize = 10_000;
/// Of their ids, operations and the fields that their route reads.
pub const MAX_KEPT: usize = 4 << 20;

/// Each way of reading it gives `Ok(None)` if it cannot be decoded.
pub struct Input<'a> {
    source: &'a dyn Source,
    coding: Coding,
    /// Of its decoded size.
    limit: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the body is larger than `max_body`")]
    TooLarge,
    #[error("a batch may have {MAX_CALLS} calls, with 4 MiB of ids, operations and fields to read")]
    BatchTooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl<'a> Input<'a> {
    pub fn new(source: &'a dyn Source, coding: Coding, limit: u64) -> Self {
        Self { source, coding, limit }
    }

    /// As it was sent.
    pub fn source(&self) -> &'a dyn Source {
        self.source
    }

    /// The same body under a route's `max_body`.
    pub fn within(&self, limit: u64) -> Result<Self, ReadError> {
        let within = Self::new(self.source, self.coding, self.limit.min(limit));
        (self.source.size() <= limit).then_some(within).ok_or(ReadError::TooLarge)
    }

    /// Whether it is read as far as a route with this `max_body` would.
    pub fn reaches(&self, limit: u64) -> bool {
        self.limit.max(self.source.size()) >= limit
    }

    pub fn whole<T>(&self, parse: impl FnOnce(&[u8]) -> Option<T>) -> Result<Option<T>, ReadError> {
        if let (Coding::Identity, Some(body)) = (self.coding, self.source.in_memory()) {
            return Ok(parse(body));
        }
        let mut body = Vec::with_capacity(self.source.size() as usize);
        let read = self.stream(|input| input.read_to_end(&mut body).ok())?;
        Ok(read.and_then(|_| parse(&body)))
    }

    pub fn stream<T>(
        &self,
        parse: impl FnOnce(&mut dyn BufRead) -> Option<T>,
    ) -> Result<Option<T>, ReadError> {
        match self.coding {
            Coding::Identity => Ok(parse(&mut self.source.open())),
            Coding::Gzip | Coding::Deflate => {
                let decoder = self.coding.decoder(self.source.open())?;
                let mut decoded = BufReader::new(decoder.take(self.limit + 1));
                let parsed = parse(&mut decoded);
                match decoded.get_ref().limit() {
                    0 => Err(ReadError::TooLarge),
                    _ => Ok(parsed),
                }
            }
            Coding::Brotli | Coding::Zstd | Coding::Other => Ok(None),
        }
    }

    /// Of its decoded bytes or, if it does not decode, of those that were sent.
    pub fn digest(&self) -> Result<Digest, ReadError> {
        let decoded = match self.coding {
            Coding::Identity => None,
            _ => self.stream(|body| digest_of("bytes", body).ok())?,
        };
        decoded.map_or_else(|| self.digest_as_sent(), Ok)
    }

    pub fn digest_as_sent(&self) -> Result<Digest, ReadError> {
        let domain = if self.coding == Coding::Identity { "bytes" } else { "encoded bytes" };
        match self.source.in_memory() {
            Some(body) => Ok(Hasher::new(domain).stream(body).finish()),
            None => Ok(digest_of(domain, &mut self.source.open())?),
        }
    }
}

/// `None` if the body is compressed or over `limit`, and so needs [`parse_large`].
pub fn parse_small<T>(
    body: &Buffered,
    (coding, limit): (Coding, u64),
    parse: impl FnOnce(&Input<'_>) -> Result<T, ReadError>,
) -> Option<T> {
    // How long inflating takes shows neither in its input nor in its output.
    let is_inflated = matches!(coding, Coding::Gzip | Coding::Deflate);
    body.in_memory().filter(|it| it.len() as u64 <= limit && !is_inflated)?;
    parse(&Input::new(body, coding, limit)).ok()
}

/// Parses a body that decodes to at most `limit` bytes on another thread, once there is memory.
pub async fn parse_large<T: Send + 'static>(
    memory: &Memory,
    body: &Buffered,
    (coding, limit): (Coding, u64),
    parse: impl Fn(&Input<'_>) -> Result<T, ReadError> + Send + Sync + 'static,
) -> Result<T, ReadError> {
    let parse = Arc::new(parse);
    let within = |size| {
        let (body, parse) = (body.clone(), parse.clone());
        async move {
            let reservation = memory.for_work(size, PARSING_COPIES).await;
            let reservation = reservation.map_err(io::Error::other)?;
            let parsing = offload(size.max(body.size()), move || {
                let parsed = parse(&Input::new(&body, coding, size));
                // The allocator would keep this body's pages for a while, on top of the next one's.
                if size > PURGE_ABOVE {
                    mimalloc::collect(true);
                }
                drop(reservation);
                parsed
            });
            parsing.await?
        }
    };
    if !matches!(coding, Coding::Gzip | Coding::Deflate) {
        return within(body.size()).await;
    }
    match within(limit.min(LIKELY_DECODED)).await {
        Err(ReadError::TooLarge) if limit > LIKELY_DECODED => within(limit).await,
        parsed => parsed,
    }
}

fn digest_of(domain: &str, input: &mut dyn BufRead) -> io::Result<Digest> {
    let mut hasher = Hasher::new(domain);
    while let chunk @ [_, ..] = input.fill_buf()? {
        let length = chunk.len();
        hasher.stream(chunk);
        input.consume(length);
    }
    Ok(hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_body_waits_a_minute_for_memory_and_is_then_not_parsed() {
        let (memory, started) = (Memory::new(16 << 20), tokio::time::Instant::now());
        let _all = memory.for_work(1 << 20, 16).await;
        let body = bytes::Bytes::from("{}").into();
        let parsed = parse_large(&memory, &body, (Coding::Identity, 2), |_| Ok(())).await;
        assert!(matches!(parsed, Err(ReadError::Io(_))) && started.elapsed().as_secs() == 60);
    }
}
