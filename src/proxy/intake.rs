//! A request on its way in. None of its body is lost, so it can still be passed through.

use std::{sync::Arc, time::Duration};

use http::{
    Request,
    header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING},
    request::Parts,
};
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::{call::Rejection, context::Proxy, forwarding::CHUNKED};
use crate::{
    base::{
        body::{
            self, Body, Source,
            coding::Coding,
            input::{Input, ReadError, parse_large, parse_small},
            spool::{Buffered, ReceiveError},
        },
        digest::Digest,
        offload::take_turn,
        outcome::Code,
    },
    caller::CallerError,
    policy::Policy,
    request::{Caller, Classified, Head, Matched, classify, too_large},
    telemetry::warn_throttled,
    upstream::PrivateConnection,
};

/// Closing a connection with an upload unread resets it, and the client may never see its refusal.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

const QUICK_TO_DIGEST: u64 = 64 << 10;

/// Its methods take `&mut`, because a body that is still arriving cannot be shared between threads.
pub struct Intake {
    pub head: Parts,
    buffered: Buffered,
    unread: Option<Body>,
}

impl Intake {
    pub fn new(request: Request<Body>) -> Self {
        let (head, body) = request.into_parts();
        Self { head, buffered: Buffered::default(), unread: Some(body) }
    }

    pub async fn receive(&mut self, proxy: &Proxy, policy: &Policy) -> Result<(), Rejection> {
        let Some(body) = &mut self.unread else { return Ok(()) };
        let mut receiver = proxy.spool.for_upload();
        let received = receiver.receive(body, policy.max_body.0, proxy.options.body_timeout).await;
        self.buffered = receiver.finish();
        received.map_err(|error| match error {
            ReceiveError::TooLarge => too_large(policy).into(),
            ReceiveError::Silent => Code::BodyTimeout.into(),
            ReceiveError::Broken => Rejection::Broken,
            ReceiveError::NoRoom(error) => no_room(&error),
        })?;
        self.unread = None;

        // The length is known now, and many older backends cannot read a chunked request.
        let fields = &mut self.head.headers;
        if self.buffered.has_trailers() {
            fields.remove(CONTENT_LENGTH);
            fields.entry(TRANSFER_ENCODING).or_insert(CHUNKED);
        } else if fields.get(TRANSFER_ENCODING) == Some(&CHUNKED) {
            fields.remove(TRANSFER_ENCODING);
            fields.insert(CONTENT_LENGTH, self.buffered.size().into());
        }
        Ok(())
    }

    pub async fn classify(
        &mut self,
        proxy: &Proxy,
        matched: &Matched,
    ) -> Result<Classified, Rejection> {
        let quick = matched.quick_size();
        if (quick / 8..=quick).contains(&self.buffered.size()) {
            Box::pin(take_turn()).await;
        }
        let (head, coding) = (Head::from(&self.head), Coding::of(&self.head.headers));
        if let Some(classified) =
            parse_small(&self.buffered, (coding, quick), |it| classify(matched, head, it))
        {
            return Ok(classified);
        }
        let (policy, all) = (&matched.first.route.policy, (matched.clone(), self.head.clone()));
        let classify = move |input: &Input<'_>| classify(&all.0, Head::from(&all.1), input);
        let parsing =
            parse_large(&proxy.spool.memory, &self.buffered, (coding, policy.max_body.0), classify);
        Box::pin(parsing).await.map_err(|error| match error {
            ReadError::TooLarge => too_large(policy).into(),
            ReadError::BatchTooLarge => {
                Code::BodyTooLarge.because(format!("It is too large: {error}.")).into()
            }
            ReadError::Io(error) => no_room(&error),
        })
    }

    /// `None` for a large body, and for one that must be decoded to be held to `max_body`.
    pub fn quick_digest(&self) -> Option<Digest> {
        let coding = Some(Coding::of(&self.head.headers)).filter(|it| *it == Coding::Identity)?;
        parse_small(&self.buffered, (coding, QUICK_TO_DIGEST), |input| input.digest_as_sent())
    }

    pub async fn identify(&mut self, proxy: &Proxy, policy: &Policy) -> Result<Caller, Rejection> {
        let caller = proxy.callers.identify(policy, Head::from(&self.head)).await;
        let signed_in = self.head.extensions.get::<Arc<PrivateConnection>>().map(|it| it.id);
        Ok(caller.map_err(unidentified)?.on_connection(signed_in))
    }

    pub fn into_buffered(self) -> Request<Buffered> {
        Request::from_parts(self.head, self.buffered)
    }

    pub fn into_streaming(self) -> Request<Body> {
        let body = match (self.buffered.size(), self.unread) {
            (0, Some(unread)) => unread,
            (_, Some(unread)) => body::chain(self.buffered.into_body(), unread),
            (_, None) => self.buffered.into_body(),
        };
        Request::from_parts(self.head, body)
    }

    /// Reads and drops what the client is still sending, for a short while.
    pub fn discard(self) {
        let awaits_consent = self.head.headers.contains_key(EXPECT) && self.buffered.size() == 0;
        if let Some(mut body) = self.unread.filter(|body| !body.is_end_stream() && !awaits_consent)
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, discard));
        }
    }
}

fn no_room(error: &std::io::Error) -> Rejection {
    warn_throttled!(%error, "no room for a large body in memory or in server.spool_dir");
    let cause = "There is no room for this body now.";
    Code::Overloaded.because(cause.into()).into()
}

fn unidentified(error: CallerError) -> Rejection {
    match error {
        CallerError::Denied(response) => Rejection::Denied(response),
        CallerError::Invalid(cause) => Code::CallerInvalid.because(cause.into()).into(),
        CallerError::Unavailable(cause) => {
            warn_throttled!(cause, "cannot find out who a caller is");
            Code::UpstreamUnreachable.into()
        }
    }
}
