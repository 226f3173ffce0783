//! Checkpoints: a backend saves a paid call's result, and gets it back on a resend.

use std::sync::Arc;

use crate::support::*;

fn policy(resend_after: &str) -> String {
    format!("recovery.checkpoints = true\nrecovery.resend_after = '{resend_after}'\n")
}

/// A backend that saves `result` and then ends as `end` says. A resumed attempt answers 201 with
/// the checkpoint that it gets back.
pub fn pay_then(scene: &Scene, proxy: &Proxy, result: impl Into<Vec<u8>>, end: fn() -> Reply) {
    let (admin, result) = (proxy.admin_port, result.into());
    scene.upstream.on(move |call| match call.header(RESUMED) {
        Some("true") => Reply::bytes(201, checkpoint(admin, "GET", call).send().body),
        _ => {
            checkpoint(admin, "PUT", call).body("x/y", &*result).send().assert_fresh(204);
            end()
        }
    });
}

fn save(proxy: &Proxy, call: &Call, content: &str) -> u16 {
    checkpoint(proxy.admin_port, "PUT", call).json(content).send().status
}

fn load(proxy: &Proxy, call: &Call) -> Answer {
    checkpoint(proxy.admin_port, "GET", call).send()
}

/// Returns the call of a write that the upstream is holding.
fn held(scene: &Scene, request: Request) -> Arc<Call> {
    scene.upstream.hold();
    scene.in_flight(request);
    last_write(scene)
}

on_both_stores! {
    fn a_backend_that_died_after_paying_resumes_with_its_bytes(scene) {
        let proxy = guard(scene, &policy("100ms"));
        let result: Vec<u8> = (0..=255).cycle().take(256 << 10).collect();
        pay_then(scene, &proxy, result.clone(), Reply::hang_up);
        assert!(retry_after(&assert_unknown(&proxy.post("k"))).is_some());
        let resumed = proxy.post("k").past(&["outcome_unknown"]).assert_fresh(201);
        assert!(resumed.body == result);
        proxy.post("k").send().assert_replays(&resumed);
        scene.assert_runs(2);
    }

    fn after_a_checkpoint_a_release_status_keeps_the_record_and_is_quiet_at_once(scene) {
        let proxy = guard(scene, &policy("1h"));
        pay_then(scene, &proxy, "paid", || Reply::bytes(500, ""));
        proxy.post("k").send().assert_fresh(500);
        proxy.post("k").json("{}").send().assert_error(422, "key_reused");
        // A resumed attempt that fails too keeps the checkpoint.
        answer_all(scene, 503, "{}");
        proxy.post("k").send().assert_fresh(503);
        pay_then(scene, &proxy, "paid again", Reply::hang_up);
        assert_eq!(proxy.post("k").send().assert_fresh(201).text(), "paid");
    }

    fn a_token_works_on_any_replica_and_across_a_restart(scene) {
        let [owner, other] = replicas(scene, &policy("1h"));
        let call = held(scene, owner.post("k"));
        assert_eq!(load(&other, &call).status, 404);
        assert_eq!(save(&other, &call, "1"), 204);
        owner.kill();
        owner.start();
        assert_eq!(load(&owner, &call).text(), "1");
        assert_eq!(save(&owner, &call, "2"), 204);
        assert_eq!(load(&other, &call).text(), "2");
    }

    fn a_token_works_while_its_record_is_unknown_and_until_another_attempt_takes_it(scene) {
        let proxy = guard(scene, &policy("0s"));
        lose(scene, &proxy.post("k"));
        let first = last_write(scene);
        assert_eq!(save(&proxy, &first, "late"), 204);
        let second = held(scene, proxy.post("k"));
        assert_eq!((first.header(RESUMED), second.header(RESUMED)), (None, Some("true")));
        assert_eq!((save(&proxy, &first, "stale"), load(&proxy, &first).status), (409, 409));
        assert_eq!(load(&proxy, &second).text(), "late");
    }
}

#[test]
fn a_record_is_held_with_no_checkpoint_or_before_it_is_quiet() {
    let scene = &Scene::embedded();
    let (eager, patient) = (guard(scene, &policy("0s")), guard(scene, &policy("1h")));
    lose(scene, &eager.post("no checkpoint"));
    assert_unknown(&eager.post("no checkpoint"));
    pay_then(scene, &patient, "paid", || Reply::bytes(502, ""));
    patient.post("k").send().assert_fresh(502);
    assert_unknown(&patient.post("k"));
    scene.assert_runs(2);
}

#[test]
fn the_token_of_a_finished_or_released_write_gets_409() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("0s"));
    for status in [503, 201] {
        answer_all(scene, status, "{}");
        proxy.post("k").send().assert_fresh(status);
        assert_eq!(save(&proxy, &last_write(scene), "1"), 409);
    }
}

#[test]
fn a_wrong_token_and_an_oversize_checkpoint_store_nothing() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("0s"));
    let call = held(scene, proxy.post("k"));
    let mut near_miss = call.header(ATTEMPT).unwrap().to_owned();
    let other_digit = if near_miss.pop() == Some('0') { '1' } else { '0' };
    near_miss.push(other_digit);
    for token in [&*near_miss, "nonsense"] {
        proxy.admin("PUT /checkpoint").header(ATTEMPT, token).json("1").send().assert_fresh(409);
    }
    assert_eq!(save(&proxy, &call, &"1".repeat((256 << 10) + 1)), 413);
    assert_eq!(load(&proxy, &call).status, 404);
}

#[test]
fn the_attempts_token_is_all_that_a_backend_needs() {
    let scene = &Scene::embedded();
    let proxy = start(scene, &format!("admin.token = 'secret'\n[defaults]\n{}", policy("0s")));
    assert_eq!(save(&proxy, &held(scene, proxy.post("k")), "1"), 204);
}

#[test]
fn a_client_cannot_send_either_header() {
    let scene = &Scene::embedded();
    let proxy = start(scene, &format!("[[route]]\nmatch = 'POST /paid'\n{}", policy("0s")));
    for (request, token_count) in [
        (proxy.post("k").to("POST /paid"), 1),
        (proxy.post("k"), 0),
        (proxy.keyless(), 0),
        (proxy.request("GET /paid"), 0),
    ] {
        request.header(ATTEMPT, "mine").header(RESUMED, "true").send().assert_fresh(201);
        let call = scene.upstream.calls().pop().unwrap();
        let tokens = call.headers.all(ATTEMPT);
        assert_eq!((tokens.len(), call.header(RESUMED)), (token_count, None));
        assert!(!tokens.contains(&"mine"));
    }
}

#[test]
fn a_lookup_reads_a_json_checkpoint_and_is_skipped_for_any_other() {
    let scene = &Scene::embedded();
    let lookup = "recovery.lookup = { get = '/labels/{checkpoint.label.code}' }";
    let proxy = guard(scene, &(policy("0s") + lookup));
    pay_then(scene, &proxy, "not JSON", Reply::hang_up);
    assert_unknown(&proxy.post("a"));
    proxy.post("a").send().assert_fresh(201);
    pay_then(scene, &proxy, r#"{"label": {"code": "T/1"}}"#, Reply::hang_up);
    assert_unknown(&proxy.post("b"));
    answer_reads(scene, 200, json!({"id": 7}));
    assert_recovered(&proxy.post("b").send(), 200, json!({"id": 7}));
    assert_eq!(read_targets(scene), ["/labels/T%2F1"]);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_checkpoint_that_is_not_stored_gets_no_204() {
    let scene = &Scene::redis();
    let proxy = scene.proxy(&format!("store.timeout = '5s'\n[defaults]\n{}", policy("0s")));
    let call = held(scene, proxy.post("k"));
    scene.redis.as_ref().unwrap().kill();
    assert_eq!(save(&proxy, &call, "1"), 503);
}
