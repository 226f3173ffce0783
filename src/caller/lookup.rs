//! `caller.lookup`: asks the upstream whom a credential belongs to.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use hashlink::LruCache;
use http::{HeaderMap, StatusCode};
use tokio::time::Instant;

use super::CallerError;
use crate::{
    base::{
        digest::{Digest, Hasher},
        offload::offload_if_large,
        sync::{SingleFlight, lock},
    },
    policy::{CallerLookup, FieldPath, Policy, scalar_text, select},
    request::lookup_headers,
    upstream::{self, Pool},
};

/// The most credentials that are remembered. The least recently used make way.
const CAPACITY: usize = 10_000;

pub struct CallerCache {
    upstream: Pool,
    timeout: Duration,
    /// Refusals are not kept, so a credential works as soon as the upstream accepts it.
    known: Mutex<LruCache<Digest, (Instant, Arc<str>)>>,
    asking: SingleFlight<Digest, Result<Arc<str>, CallerError>>,
}

impl CallerCache {
    pub fn new(upstream: Pool, timeout: Duration) -> Self {
        Self {
            upstream,
            timeout,
            known: Mutex::new(LruCache::new(CAPACITY)),
            asking: SingleFlight::new(),
        }
    }

    pub async fn name(
        &self,
        policy: &Policy,
        lookup: &CallerLookup,
        request: &HeaderMap,
    ) -> Result<Arc<str>, CallerError> {
        let headers = lookup_headers(policy, request);
        // The reply may depend on anything that is sent.
        let mut question = Hasher::new("question");
        question.field(lookup.get.to_string());
        question.field(lookup.select.as_ref().map_or("", FieldPath::as_str));
        for (name, value) in &headers {
            question.field(name).field(value);
        }
        let question = question.finish();

        let remembered = || {
            let (asked, name) = lock(&self.known).get(&question)?.clone();
            (asked.elapsed() < lookup.cache).then_some(name)
        };
        if let Some(name) = remembered() {
            return Ok(name);
        }
        let ask = async {
            // Another thread's lookup may have ended since.
            if let Some(name) = remembered() {
                return Ok(name);
            }
            let name = self.ask(lookup, crate::request::with_trace(headers, request)).await?;
            lock(&self.known).insert(question, (Instant::now(), name.clone()));
            Ok(name)
        };
        self.asking.run(question, ask).await
    }

    async fn ask(
        &self,
        lookup: &CallerLookup,
        headers: HeaderMap,
    ) -> Result<Arc<str>, CallerError> {
        let failed =
            |cause: String| CallerError::Unavailable(format!("{}: {cause}", lookup.get.path()));
        let target = lookup.get.fill(|_| None).map_err(failed)?;
        let reply = upstream::lookup(&self.upstream, target, headers, self.timeout).await;
        let reply = reply.map_err(|error| failed(error.to_string()))?;
        match reply.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(CallerError::Denied(Box::new(reply)))
            }
            status if !status.is_success() => Err(failed(format!("it answered {status}"))),
            _ => {
                let (body, path) = (reply.into_body(), lookup.select.clone());
                let reading = offload_if_large(body.len(), move || {
                    scalar_text(&select(&body, path.as_ref()).found()?).map(Arc::from)
                });
                (reading.await.map_err(|error| failed(error.to_string()))?)
                    .ok_or_else(|| failed("`select` finds no string or number in its reply".into()))
            }
        }
    }
}
