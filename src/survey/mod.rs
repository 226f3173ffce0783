//! The report of observe mode: which endpoints get repeats, and of what kind. It keeps digests and
//! names, never values. With a shared store, `fleet` compares the writes and takes the counts away.

mod advice;
pub mod draft;
mod effect;
mod endpoint;
mod findings;
mod operation;
mod paths;
mod references;
mod repeat;
mod sighting;
mod traits;
mod usage;

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use hashlink::LruCache;
use tokio::{sync::Notify, time::Instant};

pub use self::{
    advice::Verdict,
    effect::Effect,
    endpoint::Endpoint,
    findings::{Findings, Report},
    references::rank as rank_as_reference,
    repeat::Earlier,
    sighting::{Content, Observed, Sighting},
    usage::{Usage, names_a_key},
};
use crate::{
    base::{digest::Digest, sync::lock},
    request::{AddressSpace, Routes},
};

const MAX_ENDPOINTS: usize = 1000;
/// The most recent writes that a repeat is recognised of.
pub const MAX_REMEMBERED: usize = 50_000;
/// Writes that wait to be compared in the store. Further ones are compared in this process.
const MAX_WAITING: usize = 2048;

pub struct Survey {
    probes: Routes,
    /// The same on every replica. Only `store.digest_key` makes it secret.
    salt: [u8; 16],
    is_salt_secret: bool,
    pub is_shared: bool,
    pub has_waiting: Notify,
    /// The same moment by both clocks.
    started: (Instant, Duration),
    state: Mutex<State>,
}

struct State {
    findings: Findings,
    recent: LruCache<[u8; 16], Earlier>,
    values: usage::Recent,
    waiting: Vec<Sighting>,
}

impl Survey {
    pub fn new(probes: Routes, space: &AddressSpace, is_shared: bool) -> Self {
        let state = State {
            findings: Findings::default(),
            recent: LruCache::new(MAX_REMEMBERED),
            values: Default::default(),
            waiting: Vec::new(),
        };
        Self {
            probes,
            salt: space.key.apply(Digest::of(space.namespace.as_bytes())).short(),
            is_salt_secret: space.key.is_set(),
            is_shared,
            has_waiting: Notify::new(),
            started: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            state: state.into(),
        }
    }

    pub fn note(&self, observed: &Observed) {
        let times = [observed.started, observed.ended].map(|it| self.since_epoch(it));
        let (mut sighting, watched) = Sighting::new(observed, times, &self.probes, self.salt);
        // Whoever reads the store could test guesses against its digest.
        let may_share = self.is_shared && (self.is_salt_secret || !observed.may_have_a_password());
        let mut state = lock(&self.state);
        if let Some(identity) = sighting.identity {
            for watched in &watched {
                let usage = state.values.note(watched, &identity.0, &sighting.caller.0);
                sighting.endpoint.add_usage(&watched.name, &usage);
            }
            if may_share && state.waiting.len() < MAX_WAITING {
                state.waiting.push(sighting);
                return self.has_waiting.notify_one();
            }
        }
        drop(state);
        self.compare_and_count(sighting);
    }

    /// Compares it with the writes that this process remembers.
    pub fn compare_and_count(&self, mut sighting: Sighting) {
        if let Some(identity) = sighting.identity {
            let recent = &mut lock(&self.state).recent;
            let mut earlier = recent.remove(&identity.short());
            let is_repeat = sighting.follow(identity, &mut earlier);
            earlier.into_iter().for_each(|it| _ = recent.insert(identity.short(), it));
            if let Some(identity) = sighting.across_callers.filter(|_| !is_repeat) {
                let mut earlier = recent.remove(&identity.short());
                sighting.follow_another_caller(identity, &mut earlier);
                earlier.into_iter().for_each(|it| _ = recent.insert(identity.short(), it));
            }
        }
        self.count(sighting);
    }

    pub fn count(&self, sighting: Sighting) {
        lock(&self.state).findings.count(&sighting.endpoint, sighting.started);
    }

    pub fn take_waiting(&self) -> Vec<Sighting> {
        std::mem::take(&mut lock(&self.state).waiting)
    }

    /// What has been counted since the last time, if the counts belong in the store.
    pub fn take_findings(&self) -> Option<Findings> {
        self.is_shared
            .then(|| std::mem::take(&mut lock(&self.state).findings))
            .filter(|it| !it.is_empty())
    }

    /// Of this process alone.
    pub fn report(&self) -> Report {
        let findings = lock(&self.state).findings.clone();
        findings.report(self.since_epoch(Instant::now()))
    }

    fn since_epoch(&self, at: Instant) -> Duration {
        self.started.1 + at.saturating_duration_since(self.started.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, test_routes};

    /// Notes writes to `/orders`, each as its body, the second in which it came and its status.
    fn survey(is_shared: bool, writes: impl IntoIterator<Item = (usize, u64, u16)>) -> Survey {
        let survey = Survey::new(Config::probes().unwrap(), &AddressSpace::default(), is_shared);
        let routes = test_routes("");
        for (body, second, status) in writes {
            let started = survey.started.0 + Duration::from_secs(second);
            let (head, ()) = http::Request::post("/orders").body(()).unwrap().into_parts();
            survey.note(&Observed {
                matched: routes.select(head.method.clone(), (&head).into()).unwrap(),
                route: routes.default.clone(),
                head,
                content: Content::Whole(body.to_string().into()),
                size: 1,
                started,
                ended: started + Duration::from_millis(1),
                status: status.try_into().ok(),
            });
        }
        survey
    }

    #[test]
    fn a_retry_may_be_noted_before_the_try_that_it_follows() {
        for writes in [[(1, 0, 500), (1, 5, 201)], [(1, 5, 201), (1, 0, 500)]] {
            let it = &survey(false, writes).report().endpoints[0];
            assert_eq!((it.after_failure, it.while_running, it.median_gap_ms), (1, 0, Some(5000)));
        }
    }

    #[test]
    fn a_keyless_repeat_comes_within_ten_minutes_and_a_slow_one_may_be_meant() {
        let writes = (0..3).flat_map(|body| [0, 600, 1201].map(|second| (body, second, 201)));
        let it = &survey(false, writes).report().endpoints[0];
        assert_eq!((it.repeats, it.verdict), (3, Verdict::Unclear));
    }

    #[test]
    fn only_the_latest_writes_are_remembered() {
        let survey = survey(false, (0..=50_000).chain([1, 0]).map(|body| (body, 0, 201)));
        assert_eq!(lock(&survey.state).recent.len(), 50_000);
        assert_eq!(survey.report().endpoints[0].repeats, 1);
    }

    #[test]
    fn behind_2048_writes_that_wait_for_the_store_this_replica_compares_them() {
        let survey = survey(true, (0..=2048).chain([2048]).map(|body| (body, 0, 201)));
        let it = &survey.report().endpoints[0];
        assert_eq!((survey.take_waiting().len(), it.writes, it.repeats), (2048, 2, 1));
    }
}
