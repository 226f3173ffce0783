//! Lets a backend save a paid call's result in its write's record, and get it back on a resend.

use std::{fmt, str::FromStr};

use bytes::Bytes;

use super::{Found, Guard, MAX_ROUNDS, Objection, address, contended};
use crate::{
    digest::{RecordId, Token},
    record::Record,
    store::Store,
    upstream::Upstream,
};

/// The value of `X-Idempotency-Attempt`. It carries the record's address, so any replica can
/// serve it.
#[derive(Clone, Copy)]
pub struct AttemptToken(pub(super) RecordId, pub(super) Token);

impl<S: Store, U: Upstream> Guard<S, U> {
    pub async fn save_checkpoint(
        &self,
        token: AttemptToken,
        content: &[u8],
    ) -> Result<(), Objection> {
        let id = token.0;
        let sealed = (self.sealer).seal(id, content.len(), |out| out.extend_from_slice(content));
        for _ in 0..MAX_ROUNDS {
            let found = self.open_record(token).await?;
            let next =
                (found.value).with_attempt(|attempt| attempt.checkpoint = Some(sealed.clone()));
            // Keeping what is left of its life neither renews the lease nor revives it.
            if let Some(stamp) = self.replace(id, found.stamp, &next, found.life).await?
                && self.store.replicate(address(id), stamp).await?
            {
                return Ok(());
            }
        }
        Err(contended().into())
    }

    pub async fn checkpoint(&self, token: AttemptToken) -> Result<Bytes, Objection> {
        let found = self.open_record(token).await?;
        let sealed = found.value.attempt().and_then(|it| it.checkpoint.as_ref());
        let content = self.sealer.open(token.0, sealed.ok_or(Objection::NotFound)?);
        content.map_err(|error| Objection::Store(error.into()))
    }

    async fn open_record(
        &self,
        AttemptToken(id, token): AttemptToken,
    ) -> Result<Found<Record>, Objection> {
        let found = self.load::<Record>(id).await?;
        let found = found.filter(|found| found.value.is_open_under(token));
        found.ok_or(Objection::Conflict("this attempt is over"))
    }
}

impl fmt::Display for AttemptToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0, self.1)
    }
}

impl FromStr for AttemptToken {
    type Err = Objection;

    fn from_str(text: &str) -> Result<Self, Objection> {
        let parse = |(id, token): (&str, &str)| Some(Self(id.parse().ok()?, token.parse().ok()?));
        let token = text.split_at_checked(32).and_then(parse);
        token.ok_or(Objection::Conflict("this is not the token of an attempt"))
    }
}
