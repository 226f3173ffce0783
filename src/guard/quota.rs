//! Daily quotas. A claim's share of a tally is held in its name, so counting twice counts once.

use std::time::Duration;

use super::{Guard, Write};
use crate::{
    digest::{Hasher, RecordId},
    outcome::{Code, Refusal},
    record::{Answer, DAY, Done, Facts},
    store::{Address, Space, Store, StoreError},
    upstream::Upstream,
};

const KEYS: &str = "keys";
const BYTES: &str = "bytes";

impl<S: Store, U: Upstream> Guard<S, U> {
    /// A resend finds its key already counted, unless the first attempt died before this step.
    pub(super) async fn count_key(
        &self,
        write: &Write,
        facts: &Facts,
    ) -> Result<Result<(), Refusal>, StoreError> {
        let Some(limit) = write.policy().quota.keys_per_day else {
            return Ok(Ok(()));
        };
        let count = |day| (self.store).add_share(tally(KEYS, facts, day), facts.claim, 1, limit);
        let now = self.ambient.now();
        let today = now.as_secs() / DAY;
        if count(facts.day()).await? || (today > facts.day() && count(today).await?) {
            return Ok(Ok(()));
        }
        let mut refusal = Refusal::from(Code::QuotaExceeded);
        refusal.retry_after = Some(Duration::from_secs((today + 1) * DAY) - now);
        Ok(Err(refusal))
    }

    pub(super) async fn uncount_key(&self, facts: &Facts) -> Result<(), StoreError> {
        (self.store.remove_share(tally(KEYS, facts, facts.day()), facts.claim)).await
    }

    pub(super) async fn uncount_bytes(&self, facts: &Facts) -> Result<(), StoreError> {
        (self.store.remove_share(tally(BYTES, facts, facts.day()), facts.claim)).await
    }

    /// The answer as it is stored: without its body, if that is past the day's quota.
    pub(super) async fn within_quota(
        &self,
        write: &Write,
        facts: &Facts,
        answer: &Answer,
    ) -> Result<Done, StoreError> {
        let policy = write.policy();
        let store = |answer: &Answer| {
            answer.to_done(policy.response.replay_cookies, &self.sealer, write.id)
        };
        let size = answer.body.as_ref().map_or(0, |body| body.len() as u64);
        if let Some(limit) = policy.quota.bytes_per_day.filter(|_| size > 0) {
            let tally = tally(BYTES, facts, self.ambient.now().as_secs() / DAY);
            if !Box::pin(self.store.add_share(tally, facts.claim, size, limit.0)).await? {
                return Ok(store(&answer.without_body()));
            }
        }
        Ok(store(answer))
    }
}

pub(super) fn tally(kind: &str, facts: &Facts, day: u64) -> Address {
    let mut hasher = Hasher::new(kind);
    hasher.field(facts.caller.0).field(day.to_be_bytes());
    Address(Space::Tallies, RecordId(hasher.finish().short()))
}
