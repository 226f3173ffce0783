//! Hands a batch of spans to the collector, by OTLP's rules for HTTP.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, header::RETRY_AFTER, uri::PathAndQuery};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    base::body,
    upstream::{self, Origin, Pool},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// OTLP forbids a retry after any other status.
const RETRIED: [u16; 4] = [429, 502, 503, 504];
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// How long one batch is tried.
const PATIENCE: Duration = Duration::from_secs(60);
/// In characters, of what the collector says.
const MAX_MESSAGE: usize = 200;

pub struct Collector {
    pool: Pool,
    target: PathAndQuery,
    headers: HeaderMap,
}

/// The spans of a batch that the collector did not take. With none, it only warns.
pub struct Rejected {
    pub count: u64,
    pub cause: String,
}

impl Collector {
    pub fn new(origin: Origin, target: PathAndQuery, headers: HeaderMap) -> Result<Self, String> {
        let options = upstream::Options {
            idle_timeout: IDLE_TIMEOUT,
            ..upstream::Options::occasional(TIMEOUT)
        };
        Ok(Self { pool: Pool::new(origin, options, None)?, target, headers })
    }

    /// `export` is a whole request's body, with `count` spans.
    pub async fn send(&self, export: Bytes, count: u64) -> Result<(), Rejected> {
        let (started, mut backoff) = (Instant::now(), FIRST_BACKOFF);
        loop {
            let mut request = Request::new(body::full(export.clone()));
            (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
                (Method::POST, self.target.clone().into(), self.headers.clone());
            let (cause, asked) = match upstream::fetch(&self.pool, request, TIMEOUT).await {
                Ok(reply) if reply.status().is_success() => return accepted(reply.body(), count),
                Ok(reply) => {
                    let cause = format!("it answered {}", reply.status());
                    if !RETRIED.contains(&reply.status().as_u16()) {
                        return Err(Rejected { count, cause });
                    }
                    (cause, retry_after(reply.headers()))
                }
                Err(error) => (error.to_string(), None),
            };
            // At random, or all replicas would come back at once.
            let pause =
                backoff.mul_f64(rand::random_range(0.5..1.0)).max(asked.unwrap_or_default());
            let left = PATIENCE.saturating_sub(started.elapsed());
            if pause > left {
                // The next batch must not come straight away either.
                sleep(left).await;
                return Err(Rejected { count, cause });
            }
            sleep(pause).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }
}

/// A success may be partial, and is not retried even then.
fn accepted(reply: &[u8], sent: u64) -> Result<(), Rejected> {
    let reply: Value = serde_json::from_slice(reply).unwrap_or_default();
    let partial = &reply["partialSuccess"];
    // Protobuf's JSON writes such a number as a string, and reads both.
    let count = &partial["rejectedSpans"];
    let count = count.as_u64().or_else(|| count.as_str()?.parse().ok()).unwrap_or(0);
    match (count.min(sent), partial["errorMessage"].as_str().unwrap_or_default()) {
        (0, "") => Ok(()),
        (count, message) => {
            Err(Rejected { count, cause: message.chars().take(MAX_MESSAGE).collect() })
        }
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_batch_is_tried_for_a_minute() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", silent.local_addr().unwrap());
        let (origin, target) = Origin::split(&url).unwrap();
        let (collector, started) =
            (Collector::new(origin, target, HeaderMap::new()), Instant::now());
        let result = collector.unwrap().send(Bytes::new(), 7).await;
        assert!(matches!(result, Err(Rejected { count: 7, .. })));
        // The last try may begin at the minute's end.
        assert!((60..=70).contains(&started.elapsed().as_secs()));
    }
}
