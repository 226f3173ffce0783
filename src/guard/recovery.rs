//! What a retry does about an unknown record: look it up, send it again, or leave it held.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE, uri::PathAndQuery};
use tracing::warn;

use super::{
    Found, Guard, Replay, Reply, Write, address, admit::Admission, claim::Claim, reference::Holder,
    verdict::id_in,
};
use crate::{
    config::RecoveryLookup,
    digest::{RecordId, Token},
    field::{Selected, select},
    outcome::{Code, Outcome, Refusal},
    record::{Answer, Attempt, Phase, Record},
    store::{Stamp, Store, StoreError},
    telemetry::warn_throttled,
    upstream::{self, Upstream},
};

const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// A lease that lapsed during an outage of the store says nothing about its owner, which gets this
/// long after it to renew the lease or store its answer. It tries at least once a second.
const OUTAGE_GRACE: Duration = Duration::from_secs(3);

enum Finding {
    Present(Bytes),
    Absent,
    Unclear,
}

impl<S: Store, U: Upstream> Guard<S, U> {
    /// `attempt` and `age` are those of `found`. `None` if the record has changed since.
    pub(super) async fn recover(
        &self,
        write: &Write,
        found: &Found<Record>,
        attempt: &Attempt,
        age: Duration,
    ) -> Result<Option<Admission<'_, S, U>>, StoreError> {
        let (record, recovery) = (&found.value, &write.policy().recovery);
        let held = |retry_after| Ok(Some(Admission::refused(unknown(write.id, retry_after))));
        let is_just_back = self.store.last_failure().is_some_and(|at| at.elapsed() < OUTAGE_GRACE);
        if attempt.phase == Phase::Running && is_just_back {
            return held(Some(LOOK_AGAIN));
        }
        let Some(stamp) = self.note_lapse(write.id, found, attempt).await else {
            return Ok(None);
        };
        if !write.is_about_the_same(attempt) {
            return held(None);
        }
        // An owner that died early never took its reference, and never sent anything. What a
        // lookup finds would then be another write's work.
        if let Some(link) = &attempt.reference
            && let Holder::Other(refusal) =
                self.take_reference(write, link, record.facts.claim).await?
        {
            return Ok(Some(Admission::refused(refusal)));
        }

        // Judged before the lookup: "absent" proves nothing while the upstream may be working.
        let quiet_in = attempt.quiet_in(age, recovery);
        let mut is_absent = false;
        if let Some((lookup, target)) = self.lookup_for(write, attempt)? {
            match self.look_up(write, lookup, target).await {
                Finding::Present(json) => {
                    let reply = self.adopt(write, record, stamp, lookup, json).await?;
                    return Ok(reply.map(Admission::Answered));
                }
                Finding::Absent => is_absent = true,
                Finding::Unclear => return held(Some(LOOK_AGAIN)),
            }
        }
        match attempt.may_resend(recovery, is_absent) {
            true if quiet_in.is_zero() => self.take_over(write, record, stamp).await,
            true => held(Some(quiet_in)),
            false => held(is_absent.then_some(LOOK_AGAIN)),
        }
    }

    /// The refusal for the client of an attempt that ended with no status.
    pub(super) fn just_became_unknown(&self, write: &Write, record: &Record) -> Refusal {
        let recovery = &write.policy().recovery;
        let retry_after =
            record.attempt().and_then(|attempt| match self.lookup_for(write, attempt) {
                Ok(Some(_)) => Some(LOOK_AGAIN),
                _ => (attempt.may_resend(recovery, false)).then_some(recovery.resend_after.0),
            });
        unknown(write.id, retry_after)
    }

    pub(super) fn became_unknown(&self, id: RecordId) {
        self.metrics.unknown.inc();
        warn!(record = %id, "a write may or may not have run; its record is unknown");
    }

    /// Writes down that a lease has lapsed, so that it is reported once. Returns the record's
    /// stamp, or `None` if it has changed.
    async fn note_lapse(
        &self,
        id: RecordId,
        found: &Found<Record>,
        attempt: &Attempt,
    ) -> Option<Stamp> {
        if attempt.phase != Phase::Running {
            return Some(found.stamp);
        }
        let unknown = found.value.in_phase(Phase::Unknown);
        match self.replace(id, found.stamp, &unknown, found.life).await {
            Ok(stamp) => stamp.inspect(|_| self.became_unknown(id)),
            Err(_) => Some(found.stamp),
        }
    }

    fn lookup_for<'w>(
        &self,
        write: &'w Write,
        attempt: &Attempt,
    ) -> Result<Option<(&'w RecoveryLookup, PathAndQuery)>, StoreError> {
        let open = |checkpoint| self.sealer.open(write.id, checkpoint);
        let checkpoint = attempt.checkpoint.as_ref().map(open).transpose()?;
        let lookup = write.policy().recovery.lookup.as_ref();
        Ok(lookup.and_then(|it| Some((it, write.lookup_target(&it.get, checkpoint.as_deref())?))))
    }

    async fn look_up(
        &self,
        write: &Write,
        lookup: &RecoveryLookup,
        target: PathAndQuery,
    ) -> Finding {
        let headers = write.lookup_headers.clone();
        let cause = match upstream::lookup(&self.upstream, target, headers, self.timeout).await {
            Ok(reply) if reply.status().is_success() => {
                match select(reply.body(), lookup.select.as_ref()) {
                    Selected::Found(value) => {
                        return Finding::Present(value.get().to_owned().into());
                    }
                    Selected::Absent => return Finding::Absent,
                    Selected::Unclear => "its reply is not JSON with the `select` path".into(),
                }
            }
            // With a `select`, the target is a search, and a 404 says that it is the wrong one.
            Ok(reply) if reply.status() == StatusCode::NOT_FOUND && lookup.select.is_none() => {
                return Finding::Absent;
            }
            Ok(reply) => format!("it answered {}", reply.status()),
            Err(error) => error.to_string(),
        };
        warn_throttled!(record = %write.id, cause, "a recovery lookup proved nothing");
        Finding::Unclear
    }

    /// Makes what a lookup found the record's answer.
    async fn adopt(
        &self,
        write: &Write,
        record: &Record,
        stamp: Stamp,
        lookup: &RecoveryLookup,
        json: Bytes,
    ) -> Result<Option<Reply>, StoreError> {
        if let Some(link) = &write.reference {
            let id = id_in(&json, link);
            self.decide_reference(link, write.id, record.facts.claim, &id).await?;
        }
        let fits = json.len() as u64 <= write.policy().response.max_size.0;
        let media_type = HeaderValue::from_static("application/json");
        let answer = Answer {
            status: StatusCode::from_u16(lookup.status).unwrap_or_default(),
            headers: HeaderMap::from_iter([(CONTENT_TYPE, media_type)]),
            body: Some(json),
        };
        let kept = if fits { &answer } else { &answer.without_body() };
        let mut done = kept.to_done(false, &self.sealer, write.id);
        done.recovered = true;
        let (done, life) = (record.done(record.call, done), Some(record.facts.ttl));
        let stored = self.replace(write.id, stamp, &done, life).await?;
        Ok(stored.map(|_| {
            self.metrics.recovered("lookup");
            let (recovered, original) = (true, record.call);
            Reply::Replay(Outcome::Recovered, Replay { answer, recovered, original })
        }))
    }

    /// Starts a new attempt. Of the retries that saw one stamp, only one can.
    async fn take_over(
        &self,
        write: &Write,
        record: &Record,
        stamp: Stamp,
    ) -> Result<Option<Admission<'_, S, U>>, StoreError> {
        let token = Token(self.ambient.random());
        let mut next = record.with_attempt(|attempt| {
            (attempt.phase, attempt.token, attempt.resent) = (Phase::Running, token, true);
            (attempt.subject, attempt.reference) = (write.subject(), write.reference.clone());
        });
        (next.call, next.facts.ttl) = (write.call, write.policy().ttl.0);
        let (claim, put) = Claim::propose(self, write.id, token, next);
        let is_ours = |found: Found<Record>| found.value.is_open_under(token);
        let taken = match self.store.swap(address(write.id), stamp, Some(put)).await {
            // A swap that the store repeated fails against its own first run.
            Ok(swapped) => swapped || self.load(write.id).await?.is_some_and(is_ours),
            Err(error) => return Ok(Some(Admission::unclaimed(claim, &error, true))),
        };
        Ok(taken.then(|| {
            self.metrics.recovered("resend");
            Admission::Claimed(claim)
        }))
    }
}

fn unknown(id: RecordId, retry_after: Option<Duration>) -> Refusal {
    Refusal { retry_after, ..Code::OutcomeUnknown.about(id) }
}
