//! `mode = "observe"`: notes what enforcing would have caught, in records of its own.

use http::Response;
use tokio::time::timeout;

use super::{
    Guard, Write,
    verdict::{Verdict, decoded, is_event_stream},
};
use crate::{
    body::{Body, Collector},
    digest::Token,
    outcome::{Code, Outcome, Refusal},
    record::{Record, Stored},
    store::{Address, Space, Store, stamp_of},
    upstream::{MAX_JSON, Upstream},
};

type Forwarded = Result<Response<Body>, Refusal>;

impl<S: Store, U: Upstream> Guard<S, U> {
    /// Runs `forward` at once and whatever the store says or does.
    pub async fn observe(
        &self,
        write: &Write,
        forward: impl Future<Output = Forwarded>,
    ) -> (Option<Outcome>, Forwarded) {
        let at = Address(Space::Observed, write.id);
        let record = write.first_record(Token([0; 16]), self.ambient.now().as_secs());
        let (stamp, put) = self.encode(&record, Some(record.facts.ttl));
        let (found, mut forwarded) = tokio::join!(biased; self.store.insert(at, put), forward);
        match found {
            Err(_) => {}
            Ok(Some(found)) if stamp_of(&found) != stamp => {
                let outcome = Record::decode(found).ok().map(|first| {
                    match first.facts.fingerprint == write.fingerprint {
                        true => Outcome::WouldReplay,
                        false => Outcome::WouldKeyReused,
                    }
                });
                return (outcome, forwarded);
            }
            Ok(_) => {
                let is_released = match &mut forwarded {
                    Ok(response) => self.would_release(write, response).await,
                    Err(refusal) => refusal.code == Code::UpstreamUnreachable,
                };
                if is_released {
                    _ = self.store.swap(at, stamp, None).await;
                }
            }
        }
        (None, forwarded)
    }

    async fn would_release(&self, write: &Write, response: &mut Response<Body>) -> bool {
        if let Some(verdict) = write.verdict_on(response.status()) {
            return matches!(verdict, Verdict::Released);
        }
        if write.policy().response.release_if.is_none() || is_event_stream(response.headers()) {
            return false;
        }
        let mut collector = Collector::new(std::mem::take(response.body_mut()));
        _ = timeout(self.timeout, collector.read(MAX_JSON)).await;
        let content;
        (content, *response.body_mut()) = collector.finish();
        write.is_released_by(&decoded(response.headers(), content.as_ref()))
    }
}
