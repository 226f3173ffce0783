//! One attempt at a claimed write. The order is: claim the record, take the reference, count the
//! key, send, decide the reference, finish the record, answer the client.

use std::{pin::pin, time::Duration};

use http::{HeaderValue, Request, Response};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::{
    AttemptToken, Client, Guard, Reply, Write,
    admit::Unclaimed,
    claim::{Change, Claim, RETRY_INTERVALS},
    reference::Holder,
    verdict::Verdict,
};
use crate::{
    body::{Body, spool::Buffered},
    config::OnStoreError,
    headers,
    outcome::{Code, Outcome, Refusal},
    record::{Ending, Facts, ReferenceLink},
    store::{Store, StoreError},
    telemetry::warn_throttled,
    upstream::{Upstream, UpstreamError},
};

/// Why an attempt has no status.
enum Failure {
    NotSent(Refusal),
    MaybeSent,
}

impl From<UpstreamError> for Failure {
    fn from(error: UpstreamError) -> Self {
        warn_throttled!(%error, "a guarded write failed at the upstream");
        match error {
            UpstreamError::NotSent(_) => Self::NotSent(Code::UpstreamUnreachable.into()),
            UpstreamError::MaybeSent(_) => Self::MaybeSent,
        }
    }
}

impl<S: Store, U: Upstream> Guard<S, U> {
    pub(super) async fn attempt(
        &self,
        mut claim: Claim<'_, S, U>,
        write: &Write,
        request: Request<Buffered>,
        mut client: impl Client,
    ) {
        let (verdict, reply) = match self.send(&mut claim, write, request, &mut client).await {
            Ok((response, deadline)) => self.judge(&mut claim, write, response, deadline).await,
            Err(Failure::MaybeSent) => (Verdict::Unknown, None),
            // Freeing the key is likely to fail as well, and the client should not wait for that.
            Err(Failure::NotSent(refusal)) if refusal.code == Code::StoreUnavailable => {
                client.reply(Reply::Refused(refusal));
                (Verdict::NotSent, None)
            }
            Err(Failure::NotSent(refusal)) => (Verdict::NotSent, Some(Reply::Refused(refusal))),
        };
        let concluded = self.conclude(&mut claim, write, &verdict).await;
        client.reply(match (&concluded, &verdict, reply) {
            // Every client of a write must get the one answer that is stored.
            (Ok(Change::Taken(record)), Verdict::Keep { .. }, _) => {
                let reply = self.settled_reply(write, record).ok().flatten();
                reply.unwrap_or(Reply::Refused(Code::InProgress.about(write.id)))
            }
            (Ok(Change::Gone { .. }), Verdict::Keep { .. }, Some(Reply::Forwarded(_, answer))) => {
                Reply::Forwarded(Outcome::Passed, answer)
            }
            (_, _, Some(reply)) => reply,
            (_, _, None) => Reply::Refused(self.just_became_unknown(write, &claim.record)),
        });
        if concluded.is_err() {
            Box::pin(self.conclude_later(claim, write, &verdict)).await;
        }
    }

    /// Returns the upstream's answer, and the time by which its body is due.
    async fn send(
        &self,
        claim: &mut Claim<'_, S, U>,
        write: &Write,
        request: Request<Buffered>,
        client: &mut impl Client,
    ) -> Result<(Response<Body>, Instant), Failure> {
        let stopping = || Failure::NotSent(Code::Overloaded.into());
        let mut is_protected = true;
        if let Some(refusal) = self.tolerate(self.prepare(claim, write).await, claim, write) {
            refusal.map_err(Failure::NotSent)?;
        } else {
            is_protected = false;
        }
        let mut request = request.map(Buffered::into_body);
        if write.policy().recovery.checkpoints {
            mark_attempt(&mut request, claim);
        }

        let started = Instant::now();
        let connection = claim.keep(pin!(self.upstream.connect())).await;
        let connection = connection.ok_or_else(stopping)??;
        if is_protected {
            let held = claim.is_held().await;
            let held = held.map(|held| held.then_some(()).ok_or(Code::StoreUnavailable.into()));
            (self.tolerate(held, claim, write).transpose()).map_err(Failure::NotSent)?;
        }
        if self.abandoned.is_cancelled() {
            return Err(stopping());
        }

        let deadline = Instant::now() + self.late_timeout;
        let status = pin!(async {
            let mut sending = pin!(self.upstream.send(connection, request));
            let patience = deadline.min(started + self.timeout);
            if let Ok(response) = timeout_at(patience, &mut sending).await {
                return Some(response);
            }
            if patience < deadline {
                client.reply(Reply::Refused(Code::UpstreamTimeout.about(write.id)));
            }
            timeout_at(deadline, sending).await.ok()
        });
        let response = claim.keep(status).await.flatten();
        Ok((response.ok_or(Failure::MaybeSent)??, deadline))
    }

    /// Does all that must be in the store before a write is sent.
    async fn prepare(
        &self,
        claim: &mut Claim<'_, S, U>,
        write: &Write,
    ) -> Result<Result<(), Refusal>, StoreError> {
        if !claim.replicate().await? {
            return Ok(Err(Code::StoreUnavailable.into()));
        }
        if write.reference.is_none() && write.policy().quota.keys_per_day.is_none() {
            return Ok(Ok(()));
        }
        let facts = claim.record.facts.clone();
        let reserved = claim.keep(Box::pin(self.reserve(write, &facts)).as_mut()).await;
        reserved.unwrap_or(Ok(Err(Code::Overloaded.into())))
    }

    /// The reference comes first, so that a duplicate never holds a unit that another write needs.
    async fn reserve(
        &self,
        write: &Write,
        facts: &Facts,
    ) -> Result<Result<(), Refusal>, StoreError> {
        if let Some(link) = &write.reference
            && let Holder::Succeeded(refusal) | Holder::Other(refusal) =
                self.take_reference(write, link, facts.claim).await?
        {
            return Ok(Err(refusal));
        }
        self.count_key(write, facts).await
    }

    /// Turns a store failure into a refusal, or into `None` if the write goes ahead unprotected.
    fn tolerate(
        &self,
        result: Result<Result<(), Refusal>, StoreError>,
        claim: &Claim<'_, S, U>,
        write: &Write,
    ) -> Option<Result<(), Refusal>> {
        let is_first = claim.record.attempt().is_some_and(|open| !open.resent);
        match result {
            Ok(decision) => Some(decision),
            Err(StoreError::NotApplied(_) | StoreError::MaybeApplied(_))
                if is_first && self.goes_unprotected(write) =>
            {
                None
            }
            Err(_) => Some(Err(Code::StoreUnavailable.into())),
        }
    }

    fn goes_unprotected(&self, write: &Write) -> bool {
        let forwards = write.policy().on_store_error == OnStoreError::Forward;
        if forwards {
            self.metrics.unprotected.inc();
            warn!(route = write.route.label, call_id = %write.call, "the store failed; forwarding a write unprotected");
        }
        forwards
    }

    pub(super) async fn without_claim(
        &self,
        unclaimed: Unclaimed<'_, S, U>,
        write: &Write,
        request: Request<Buffered>,
        mut client: impl Client,
    ) {
        let reply = match !unclaimed.had_record && self.goes_unprotected(write) {
            true => self.forward(request).await,
            false => Reply::Refused(Code::StoreUnavailable.into()),
        };
        let did_nothing = match &reply {
            Reply::Forwarded(_, it) => {
                matches!(write.verdict_on(it.status()), Some(Verdict::Released))
            }
            Reply::Refused(it) => {
                matches!(it.code, Code::StoreUnavailable | Code::UpstreamUnreachable)
            }
            Reply::Replay(..) => false,
        };
        client.reply(reply);
        // Otherwise a claim that lands after all is left to become unknown, which is then the truth.
        if let Some(mut claim) = unclaimed.in_doubt.filter(|_| did_nothing)
            && !matches!(claim.end(&Ending::NotSent).await, Ok(Change::Written | Change::Freed))
        {
            drop(client);
            claim.sweep().await;
        }
    }

    async fn forward(&self, request: Request<Buffered>) -> Reply {
        let exchange = async {
            let connection = self.upstream.connect().await?;
            let sending = (self.upstream).send(connection, request.map(Buffered::into_body));
            timeout(self.timeout, sending).await.ok().transpose()
        };
        match exchange.await.map_err(Failure::from) {
            Ok(Some(response)) => Reply::Forwarded(Outcome::Passed, response),
            Ok(None) => Reply::Refused(Code::UpstreamTimeout.into()),
            Err(Failure::NotSent(refusal)) => Reply::Refused(refusal),
            Err(Failure::MaybeSent) => Reply::Refused(Code::OutcomeUnknown.into()),
        }
    }

    /// Stores what became of the attempt. Safe to repeat after a failure at any point.
    async fn conclude(
        &self,
        claim: &mut Claim<'_, S, U>,
        write: &Write,
        verdict: &Verdict,
    ) -> Result<Change, StoreError> {
        let link = write.reference.as_ref();
        let ending = match verdict {
            Verdict::NotSent => Ending::NotSent,
            Verdict::Released => Ending::Released,
            Verdict::Unknown => Ending::Unknown,
            Verdict::Keep { answer, id } => {
                let facts = &claim.record.facts;
                if let Some(link) = link.filter(|_| answer.status.is_success()) {
                    Box::pin(self.decide_reference(link, write.id, facts.claim, id)).await?;
                }
                Ending::Answered(self.within_quota(write, facts, answer).await?)
            }
        };
        let change = claim.end(&ending).await?;
        let facts = &claim.record.facts;
        let is_freed = match change {
            Change::Freed => true,
            // A removal whose reply was lost finds the record gone when it is repeated.
            Change::Gone { .. } => {
                claim.record.ended(&ending).is_none() && !claim.may_have_expired()
            }
            Change::Written | Change::Taken(_) => false,
        };
        match (&change, &ending) {
            _ if is_freed => {
                let is_counted = write.policy().quota.keys_per_day.is_some();
                Box::pin(self.give_back(facts, link, is_counted)).await;
            }
            (Change::Gone { .. }, Ending::Answered(_) | Ending::Unknown) => {
                warn!(record = %write.id, "a write's record has vanished; a retry will run again");
            }
            (Change::Written, Ending::Answered(done)) if !done.status.is_success() => {
                Box::pin(self.give_back(facts, link, false)).await;
            }
            (Change::Written, Ending::Unknown | Ending::Released) => self.became_unknown(write.id),
            _ => {}
        }
        Ok(change)
    }

    /// Tidies up after a write that failed. If this fails too, the reference is free all the
    /// same, and a unit of the quota is wasted.
    pub(super) async fn give_back(&self, facts: &Facts, link: Option<&ReferenceLink>, key: bool) {
        if let Some(link) = link {
            _ = self.drop_reference(link.address, facts.claim).await;
        }
        if key {
            _ = self.uncount_key(facts).await;
        }
    }

    /// Keeps trying until the store takes the verdict, or the record must have expired.
    async fn conclude_later(&self, mut claim: Claim<'_, S, U>, write: &Write, verdict: &Verdict) {
        let has_answer = matches!(verdict, Verdict::Keep { .. });
        self.metrics.unstored.add(has_answer.into());
        let give_up = Instant::now() + claim.record.life(self.lease);
        let [mut pause, longest] = RETRY_INTERVALS;
        let is_stored = loop {
            let is_last =
                claim.keep(pin!(sleep(pause))).await.is_none() || Instant::now() > give_up;
            match self.conclude(&mut claim, write, verdict).await {
                Ok(_) => break true,
                Err(StoreError::Unreadable) => break false,
                Err(_) if is_last => break false,
                Err(_) => pause = Duration::min(pause * 2, longest),
            }
        };
        self.metrics.unstored.sub(has_answer.into());
        match is_stored {
            true => info!(record = %write.id, "settled a record that the store had not taken"),
            false => warn!(record = %write.id, "gave up on settling a record; it will be unknown"),
        }
    }
}

fn mark_attempt<S, U>(request: &mut Request<Body>, claim: &Claim<'_, S, U>) {
    let token = AttemptToken(claim.id, claim.token).to_string();
    let fields = request.headers_mut();
    fields.extend(token.parse().ok().map(|token| (headers::ATTEMPT, token)));
    if (claim.record.attempt()).is_some_and(|attempt| attempt.checkpoint.is_some()) {
        fields.insert(headers::RESUMED, HeaderValue::from_static("true"));
    }
}
