//! Steps that many scenarios take.

use std::sync::Arc;

pub use serde_json::{Value, json};

use super::*;

pub const FORM: &str = "application/x-www-form-urlencoded";
pub const ATTEMPT: &str = "X-Idempotency-Attempt";
pub const RESUMED: &str = "X-Idempotency-Resumed";

/// Starts a proxy with this file, and with a store that a busy machine cannot time out.
pub fn start(scene: &Scene, file: &str) -> Proxy {
    scene.proxy(&match file.contains("[store]\n") {
        true => file.replace("[store]\n", "[store]\ntimeout = '30s'\nlease = '2m'\n"),
        false => format!("store.timeout = '30s'\nstore.lease = '2m'\n{file}"),
    })
}

/// Starts a proxy with this policy for every write.
pub fn guard(scene: &Scene, policy: &str) -> Proxy {
    start(scene, &format!("[defaults]\n{policy}"))
}

/// Two of them, on one store.
pub fn replicas(scene: &Scene, policy: &str) -> [Proxy; 2] {
    [guard(scene, policy), guard(scene, policy)]
}

/// Has the upstream answer every call alike.
pub fn answer_all(scene: &Scene, status: u16, body: impl ToString) {
    let body = body.to_string();
    scene.upstream.on(move |_| Reply::json(status, &body));
}

/// Has the upstream answer reads with `read`, and accept writes.
pub fn on_reads(scene: &Scene, read: impl Fn(&Call) -> Reply + Send + Sync + 'static) {
    scene.upstream.on(move |call| if call.is_write() { created(call) } else { read(call) });
}

pub fn answer_reads(scene: &Scene, status: u16, body: impl ToString) {
    let body = body.to_string();
    on_reads(scene, move |_| Reply::json(status, &body));
}

pub fn reads(scene: &Scene) -> Vec<Arc<Call>> {
    scene.upstream.calls().into_iter().filter(|call| !call.is_write()).collect()
}

pub fn read_targets(scene: &Scene) -> Vec<String> {
    reads(scene).iter().map(|call| call.target.clone()).collect()
}

pub fn last_write(scene: &Scene) -> Arc<Call> {
    scene.upstream.writes().pop().unwrap()
}

/// Leaves a write's record unknown: the upstream takes it and hangs up, and then works again.
#[track_caller]
pub fn lose(scene: &Scene, request: &Request) -> Answer {
    scene.upstream.on(|_| Reply::hang_up());
    let answer = assert_unknown(request);
    scene.upstream.on(created);
    answer
}

#[track_caller]
pub fn assert_unknown(request: &Request) -> Answer {
    request.send().assert_error(502, "outcome_unknown")
}

#[track_caller]
pub fn assert_recovered(answer: &Answer, status: u16, body: Value) {
    let recovered = answer.header("X-Idempotency-Recovered");
    assert_eq!((answer.status, answer.is_replay(), recovered), (status, true, Some("true")));
    assert_eq!(answer.json(), body);
}

/// How many of the answers are the upstream's own.
pub fn count_fresh(answers: &[Answer]) -> usize {
    answers.iter().filter(|answer| answer.error().is_none() && !answer.is_replay()).count()
}

pub fn count_errors(answers: &[Answer], code: &str) -> usize {
    answers.iter().filter(|answer| answer.error() == Some(code)).count()
}

#[track_caller]
pub fn retry_after(answer: &Answer) -> Option<u64> {
    answer.header("Retry-After").map(|seconds| seconds.parse().unwrap())
}

/// Waits until the proxy is working on this many guarded writes.
pub fn until_in_flight(proxy: &Proxy, count: usize) {
    until("writes in flight", || proxy.metric("idemproxy_writes_in_flight") == count as f64);
}

/// `METHOD /checkpoint`, as the backend that is serving `call` sends it.
pub fn checkpoint(admin_port: u16, method: &str, call: &Call) -> Request {
    let request = Request::new(admin_port, &format!("{method} /checkpoint"));
    request.header(ATTEMPT, call.header(ATTEMPT).unwrap())
}

/// Leaves the record of `request` unknown, and returns its id.
pub fn make_unknown(scene: &Scene, request: Request) -> String {
    scene.upstream.on(|_| Reply::hang_up());
    let id = request.send().assert_error(502, "outcome_unknown").record().to_owned();
    scene.upstream.on(created);
    id
}
