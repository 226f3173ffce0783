//! Serves a request that may have to be guarded: reads it, classifies it, and acts on its class.

use std::ops::ControlFlow;

use http::{HeaderMap, Request, request::Parts};
use tokio::{
    sync::{Semaphore, oneshot},
    task::spawn_blocking,
};

use super::{
    call::{Call, Rejection},
    context::Proxy,
    intake::Intake,
    pass,
    recent::Hint,
    refusal,
    tap::Routing,
};
use crate::{
    base::{
        body::{self, Body},
        memory::FREE,
        outcome::{Code, Outcome},
    },
    guard::{self, Client, ReadRecord, Reply},
    policy::Mode,
    request::{
        Caller, Class, Classified, Dialect, Guarded, Head, Matched, Unguarded, UnreadWrite, Write,
        protocol, refuse_by_head,
    },
    telemetry::Gap,
};

/// About a hundred calls, which are made into a write in well under a millisecond.
const QUICK_MESSAGE: u64 = 64 << 10;

/// What is to be done with a request.
enum Plan {
    Replied,
    Pass(Unguarded),
    Guard(Box<Write>),
    Reject(Rejection),
    /// Its route is not known, since its body could not be read.
    Unread(Rejection),
}

pub async fn serve(
    mut call: Box<Call>,
    mut intake: Intake,
    matched: Matched,
    tap: Option<Routing>,
) {
    let proxy = call.proxy.clone();
    let plan = plan(&proxy, &mut call, &mut intake, &matched).await;
    if let Some(tap) = tap.filter(|_| !matches!(plan, Plan::Unread(_))) {
        tap.decide(&call.route);
    }
    let observed = match plan {
        Plan::Unread(_) => Unguarded::unread(&matched),
        _ => Unguarded::observed(&call.route),
    };
    match (plan, observed) {
        (Plan::Replied, _) => {}
        (Plan::Pass(permission), _) => Box::pin(pass(call, intake, permission)).await,
        (Plan::Unread(Rejection::Broken), _) => call.reject(Rejection::Broken),
        (plan, Some(permission)) => Box::pin(observe(call, intake, plan, permission)).await,
        (Plan::Reject(rejection) | Plan::Unread(rejection), None) => {
            call.reject(rejection);
            // HTTP/2 can end an upload and still deliver the answer.
            if call.seat.is_none() {
                intake.discard();
            }
        }
        (Plan::Guard(mut write), None) if call.ticket.is_none() => {
            let reply =
                Box::pin(proxy.guard.replay_only(&mut write, &intake.into_buffered())).await;
            Box::pin(call.reply(reply)).await;
        }
        (Plan::Guard(mut write), None) => {
            proxy.guard.run(&mut write, intake.into_buffered(), call).await
        }
    }
}

async fn plan(proxy: &Proxy, call: &mut Box<Call>, intake: &mut Intake, matched: &Matched) -> Plan {
    if let Some(refusal) = refuse_by_head(matched) {
        return Plan::Reject(refusal.into());
    }
    let arriving = proxy.in_flight.enter();
    if let Err(rejection) = intake.receive(proxy, &matched.first.route.policy).await {
        return Plan::Unread(rejection);
    }
    call.ticket = arriving.with_place();
    let mut record = None;
    if is_likely_retry(call, intake, matched) {
        match Box::pin(replay_unread(proxy, call, intake, matched)).await {
            ControlFlow::Break(plan) => return plan,
            ControlFlow::Continue(read) => record = read,
        }
    }
    let request = match intake.classify(proxy, matched).await.map(|it| take_over(call, intake, it))
    {
        Ok(Class::Guard(request)) => request,
        Ok(Class::Pass(permission)) => return Plan::Pass(permission),
        Ok(Class::Refuse(refusal)) => return Plan::Reject(refusal.into()),
        Err(rejection) => return Plan::Unread(rejection),
    };
    let caller = match intake.identify(proxy, &call.route.policy).await {
        Ok(caller) => caller,
        Err(rejection) => return Plan::Reject(rejection),
    };
    let is_large = call.room.is_some() && request.message.size() as u64 > QUICK_MESSAGE;
    let write = match is_large {
        false => Box::new(Write::new(
            &proxy.options.space,
            *request,
            Head::from(&intake.head),
            caller,
            call.id,
        )),
        true => match Box::pin(large_write(call, intake.head.clone(), request, caller)).await {
            Some(write) => write,
            None => return Plan::Reject(Code::Overloaded.into()),
        },
    };
    if let Some(room) = &mut call.room {
        let size = write.size() as u64;
        room.iter_mut().for_each(|it| it.shrink_to(size));
    }
    call.is_for(&write);
    report_gaps(proxy, &write);
    match record {
        Some(it) if Box::pin(replay(proxy, call, &it, &write, &intake.head.headers)).await => {
            Plan::Replied
        }
        _ => Plan::Guard(write),
    }
}

/// Makes the call that of the route which the body has chosen.
fn take_over(call: &mut Call, intake: &Intake, classified: Classified) -> Class {
    let format = classified.route.policy.error_format;
    let has_key = if let Class::Guard(it) = &classified.class {
        it.key.is_some()
    } else {
        call.dialect.has_key
    };
    call.dialect = Dialect {
        has_key,
        ..protocol::dialect(format, &intake.head.headers, classified.message())
    };
    for (route, gap) in &classified.gaps {
        call.proxy.metrics.gap(&route.counters, *gap, call.id);
    }
    call.route = classified.route;
    keep(call, classified.class)
}

/// Finds room for what the call keeps of its message until it ends.
fn keep(call: &mut Call, class: Class) -> Class {
    let (size, is_guarded) = match &class {
        Class::Guard(request) => (request.message.size() as u64, true),
        Class::Pass(_) => (call.dialect.calls.size() as u64, false),
        Class::Refuse(_) => return class,
    };
    if size > FREE {
        let is_needed = is_guarded && call.route.policy.mode == Mode::Enforce;
        call.room = call.proxy.seats.for_message(size, is_needed);
        match call.room {
            Some(_) => {}
            None if is_needed => {
                return Class::Refuse(
                    Code::Overloaded.because("There is no room for this message now.".into()),
                );
            }
            // It goes on without its calls, which only a refusal would use.
            None => {
                call.dialect.calls = Default::default();
                return Unguarded::observed(&call.route).map_or(class, Class::Pass);
            }
        }
    }
    class
}

/// Each call of a batch is gone through again, which must hold up no other request.
async fn large_write(
    call: &mut Call,
    head: Parts,
    request: Box<Guarded>,
    caller: Caller,
) -> Option<Box<Write>> {
    // Not the parsers' turns, behind which it would keep its room. The other threads are the spool's.
    static TURNS: Semaphore = Semaphore::const_new(2);
    let (_turn, proxy, id) = (TURNS.acquire().await, call.proxy.clone(), call.id);
    let make =
        move || Write::new(&proxy.options.space, *request, Head::from(&head), caller, id).into();
    spawn_blocking(make).await.ok()
}

fn report_gaps(proxy: &Proxy, write: &Write) {
    let counters = &write.route.counters;
    if write.origin.caller.is_unstable {
        proxy.metrics.gap(counters, Gap::SignedCaller, write.call);
    }
    if !write.has_key()
        && let Some(field) = write.route.never_seen(write.body())
    {
        proxy.metrics.gap(counters, Gap::MissingField, field);
    }
}

fn is_likely_retry(call: &mut Call, intake: &Intake, matched: &Matched) -> bool {
    let policy = &matched.first.route.policy;
    let Ok(Some(key)) = &matched.first.key else { return false };
    if policy.mode == Mode::Enforce && UnreadWrite::is_possible(matched) {
        call.hint = Some(Hint::new(key, &intake.head, &policy.caller));
    }
    call.hint.is_some_and(|hint| call.proxy.recent.has(hint))
}

/// Most retries have the first request's very bytes, and so need no parsing. The record that is read
/// for them also serves one that has only its meaning.
async fn replay_unread(
    proxy: &Proxy,
    call: &mut Box<Call>,
    intake: &mut Intake,
    matched: &Matched,
) -> ControlFlow<Plan, Option<ReadRecord>> {
    let caller = intake.identify(proxy, &call.route.policy).await.ok().filter(|it| !it.is_unstable);
    let write = caller.zip(intake.quick_digest()).and_then(|(caller, bytes)| {
        let sent = (Head::from(&intake.head), bytes);
        UnreadWrite::new(&proxy.options.space, matched, sent, caller, call.id)
    });
    let Some(write) = write else { return ControlFlow::Continue(None) };
    call.is_for(write.for_replay());
    match proxy.guard.read_record(&write).await {
        Err(refusal) => ControlFlow::Break(Plan::Reject(refusal.into())),
        Ok(Some(it))
            if replay(proxy, call, &it, write.for_replay(), &intake.head.headers).await =>
        {
            ControlFlow::Break(Plan::Replied)
        }
        Ok(record) => ControlFlow::Continue(record),
    }
}

/// Whether the record has this write's answer, which its client then has too.
async fn replay(
    proxy: &Proxy,
    call: &mut Box<Call>,
    record: &ReadRecord,
    write: &Write,
    request: &HeaderMap,
) -> bool {
    let Some(reply) = proxy.guard.replay_from(record, write, request).await else { return false };
    call.reply(reply).await;
    true
}

/// For a request that its body has shown to need no guarding.
async fn pass(mut call: Box<Call>, intake: Intake, permission: Unguarded) {
    call.ticket = None;
    let (proxy, route, (request, sent)) =
        (call.proxy.clone(), call.route.clone(), noting_end(intake));
    let forwarding = pass::forward(&proxy, &route, request, None, permission);
    let Some(forwarded) = until_hang_up(&mut call, sent, forwarding).await else { return };
    let forwarded = forwarded.map(|response| (permission, response));
    let response = pass::conclude(&proxy, &route, &call.dialect, forwarded, call.started);
    call.send(response);
}

/// The request, and what ends once all of it has been sent.
fn noting_end(intake: Intake) -> (Request<Body>, oneshot::Receiver<()>) {
    let (dropped_with_body, sent) = oneshot::channel();
    (intake.into_streaming().map(|it| body::holding(it, dropped_with_body)), sent)
}

/// Without the proxy, the upstream would get all of the request and then the client's hang-up.
async fn until_hang_up<T>(
    call: &mut Call,
    sent: oneshot::Receiver<()>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let hung_up = async {
        _ = sent.await;
        call.hung_up().await;
    };
    tokio::select! {
        biased;
        output = work => Some(output),
        () = hung_up => None,
    }
}

async fn observe(mut call: Box<Call>, intake: Intake, plan: Plan, permission: Unguarded) {
    let (proxy, route, (request, sent)) =
        (call.proxy.clone(), call.route.clone(), noting_end(intake));
    let (headers, has_place) = (request.headers().clone(), call.ticket.is_some());
    let forward = pass::forward(&proxy, &route, request, None, permission);
    let observing = async {
        match plan {
            Plan::Guard(write) if has_place => {
                guard::observe(&proxy.guard, &write, &headers, forward).await
            }
            Plan::Reject(Rejection::Refused(it)) if it.code == Code::KeyRequired => {
                (Some(Outcome::WouldKeyRequired), forward.await)
            }
            _ => (None, forward.await),
        }
    };
    let Some((caught, forwarded)) = until_hang_up(&mut call, sent, observing).await else { return };
    let reply = match (caught, forwarded) {
        (caught, Ok(response)) => Reply::Forwarded(caught.unwrap_or(Outcome::Passed), response),
        (Some(caught), Err(it)) => Reply::Forwarded(
            caught,
            refusal::respond(&it, &route.policy, &call.dialect, &proxy.spool),
        ),
        (None, Err(refusal)) => Reply::Refused(refusal),
    };
    call.reply(reply).await;
}
