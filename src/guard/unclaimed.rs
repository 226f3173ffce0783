//! A write whose claim the store did not confirm.

use http::Request;
use tokio::time::timeout;

use super::{
    claim::{Change, Claim, SendError},
    context::Guard,
    reply::{Client, Reply, Streaming},
};
use crate::{
    base::{
        body::spool::Buffered,
        outcome::{Code, Outcome, Refusal},
    },
    record::{AttemptOutcome, Unprotected, may_go_unprotected, outcome_of_answer},
    request::Write,
    store::{Store, StoreError},
    upstream::{Purpose, Upstream},
};

pub struct Unclaimed<'g, S, U> {
    /// The claim, if it may have landed or may land yet.
    in_doubt: Option<Claim<'g, S, U>>,
    /// Whether the key is known to have had a record.
    had_record: bool,
}

impl<'g, S: Store, U: Upstream> Unclaimed<'g, S, U> {
    pub fn new(claim: Claim<'g, S, U>, error: &StoreError, had_record: bool) -> Self {
        let had_record = had_record || matches!(error, StoreError::Occupied(_));
        Self { in_doubt: matches!(error, StoreError::MaybeApplied(_)).then_some(claim), had_record }
    }

    /// Gives back the error of a record that cannot be read, since that is no outage.
    pub fn before_claim(error: StoreError, had_record: bool) -> Result<Self, StoreError> {
        match error {
            StoreError::Unreadable => Err(error),
            StoreError::Occupied(_) => Ok(Self { in_doubt: None, had_record: true }),
            _ => Ok(Self { in_doubt: None, had_record }),
        }
    }

    /// Refuses the write, or forwards it unprotected where its route says so.
    pub async fn run(
        self,
        guard: &Guard<S, U>,
        write: &Write,
        request: Request<Buffered>,
        mut client: impl Client,
    ) {
        // A request that is refused is dropped here, and not after the minutes of a watch.
        let reply = match may_go_unprotected(write, self.had_record).zip(Some(request)) {
            Some((permission, request)) => forward(guard, write, request, permission).await,
            None if self.had_record => Reply::Refused(Code::StoreUnavailable.about(write.id)),
            None => Reply::Refused(Code::StoreUnavailable.into()),
        };
        let did_nothing = match &reply {
            Reply::Forwarded(_, it) => {
                outcome_of_answer::<()>(write, it.status(), it.headers(), None)
                    == Some(AttemptOutcome::Released)
            }
            Reply::Refused(it) => {
                matches!(it.code, Code::StoreUnavailable | Code::UpstreamUnreachable)
            }
            Reply::Replay(..) => false,
        };
        client.reply(reply).await;
        // If the write may have run, a claim that lands after all becomes unknown, which is true.
        if let Some(mut claim) = self.in_doubt.filter(|_| did_nothing) {
            let ended = claim.end(&AttemptOutcome::NotSent).await;
            if !matches!(ended, Ok(Change::Written | Change::Freed)) {
                drop(client);
                claim.end_if_it_lands().await;
            }
        }
    }
}

async fn forward(
    guard: &Guard<impl Store, impl Upstream>,
    write: &Write,
    request: Request<Buffered>,
    permission: Unprotected,
) -> Reply {
    guard.report_unprotected(write, &permission);
    let exchange = async {
        let connection = guard.upstream.connect(Purpose::guarded(&request)).await?;
        let sending = guard.upstream.send(connection, request.map(Buffered::into_body));
        timeout(guard.options_for(write).timeout, sending).await.ok().transpose()
    };
    match exchange.await.map_err(SendError::from) {
        Ok(Some(mut response)) => {
            response.extensions_mut().insert(Streaming(guard.options_for(write).late_timeout));
            Reply::Forwarded(Outcome::Unprotected, response)
        }
        Ok(None) => Reply::Refused(Refusal::from(Code::UpstreamTimeout).retry_after(None)),
        Err(SendError::Refused(refusal)) => Reply::Refused(refusal),
        Err(SendError::Store(_)) => Reply::Refused(Code::StoreUnavailable.into()),
        Err(SendError::MaybeSent(_)) => Reply::Refused(Code::OutcomeUnknown.into()),
    }
}
