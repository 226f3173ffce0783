//! `recovery.on_unknown`: when a lost write is sent again.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use crate::support::*;

const LOOKUP: &str = "recovery.lookup = { get = '/orders/{key}' }\n";

fn policy(on_unknown: &str, resend_after: &str) -> String {
    format!("recovery.on_unknown = '{on_unknown}'\nrecovery.resend_after = '{resend_after}'\n")
}

on_both_stores! {
    fn hold_never_resends_even_what_is_absent(scene) {
        let plain = guard(scene, &policy("hold", "0s"));
        let looking = guard(scene, &(policy("hold", "0s") + LOOKUP));
        assert_eq!(retry_after(&lose(scene, &plain.post("k"))), None);
        assert_eq!(retry_after(&assert_unknown(&plain.post("k"))), None);
        answer_reads(scene, 404, "");
        assert_unknown(&looking.post("k"));
        assert_eq!(reads(scene).len(), 1);
        scene.assert_runs(1);
    }

    fn resend_sends_the_retry_once_the_record_is_quiet(scene) {
        let proxy = guard(scene, &policy("resend", "500ms"));
        let started = Instant::now();
        lose(scene, &proxy.post("k"));
        let resent = proxy.post("k").past(&["outcome_unknown"]).assert_fresh(201);
        assert!(started.elapsed() >= Duration::from_millis(490));
        proxy.post("k").send().assert_replays(&resent);
        scene.assert_runs(2);
    }

    fn of_many_retries_at_once_on_two_replicas_one_sends(scene) {
        let proxies = replicas(scene, &(policy("resend_if_absent", "0s") + LOOKUP));
        lose(scene, &proxies[0].post("k"));
        answer_reads(scene, 404, "");
        let answers = at_once(16, |index| proxies[index % 2].post("k").past(&["in_progress"]));
        assert!(answers.iter().all(|answer| answer.json() == json!({"id": 2})));
        scene.assert_runs(2);
    }

    fn a_resend_that_is_not_sent_or_is_released_keeps_the_record_and_its_reference(scene) {
        let unique = "key.required = true\nunique = { name = 'orders', field = 'amount' }";
        let proxy = guard(scene, &(policy("resend", "0s") + unique));
        let assert_kept = || {
            proxy.post("k").json("{}").send().assert_error(422, "key_reused");
            assert_unknown(&proxy.post("another"));
        };
        lose(scene, &proxy.post("k"));
        scene.upstream.stop();
        proxy.post("k").send().assert_error(502, "upstream_unreachable");
        assert_kept();
        scene.upstream.listen();
        answer_all(scene, 503, "{}");
        proxy.post("k").send().assert_fresh(503);
        assert_kept();
        scene.upstream.on(created);
        proxy.post("k").send().assert_fresh(201);
        proxy.post("another").send().assert_error(409, "duplicate_reference");
    }

    fn the_write_of_a_proxy_that_died_is_resent_by_another(scene) {
        let doomed = scene.proxy("store = { lease = '3s', timeout = '30s' }");
        let survivor = guard(scene, &policy("resend", "200ms"));
        scene.upstream.hold();
        scene.in_flight(doomed.post("k"));
        doomed.kill();
        scene.upstream.release();
        let resent = survivor.post("k").past(&["in_progress", "outcome_unknown"]).assert_fresh(201);
        survivor.post("k").send().assert_replays(&resent);
        scene.assert_runs(2);
    }
}

#[test]
fn before_the_record_is_quiet_a_retry_is_told_when_to_come_back() {
    let scene = &Scene::embedded();
    for on_unknown in ["resend", "resend_if_absent"] {
        let proxy = guard(scene, &(policy(on_unknown, "1h") + LOOKUP));
        lose(scene, &proxy.post(on_unknown));
        answer_reads(scene, 404, "");
        let seconds = retry_after(&assert_unknown(&proxy.post(on_unknown))).unwrap();
        assert!((1..=3600).contains(&seconds), "{seconds}");
        // Finding it needs no quiet.
        answer_reads(scene, 200, "7");
        assert_recovered(&proxy.post(on_unknown).send(), 200, json!(7));
    }
    scene.assert_runs(2);
}

#[test]
fn resend_still_looks_first_and_holds_while_the_lookup_fails() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &(policy("resend", "0s") + LOOKUP));
    lose(scene, &proxy.post("k"));
    answer_reads(scene, 500, "");
    assert_unknown(&proxy.post("k"));
    answer_reads(scene, 200, "7");
    assert_recovered(&proxy.post("k").send(), 200, json!(7));
    scene.assert_runs(1);
}

#[test]
fn a_status_in_unknown_is_not_quiet_although_release_has_it_too() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("resend", "1h"));
    answer_all(scene, 504, "{}");
    proxy.post("k").send().assert_fresh(504);
    assert_unknown(&proxy.post("k"));
    scene.assert_runs(1);
}

#[test]
fn absent_does_not_count_if_the_lookup_began_before_the_record_was_quiet() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &(policy("resend_if_absent", "2s") + LOOKUP));
    let started = Instant::now();
    lose(scene, &proxy.post("k"));
    let quiet = Instant::now() + Duration::from_millis(2100);
    on_reads(scene, move |_| {
        // On a machine too slow to ask in time, a failed lookup stands in.
        let is_early = started.elapsed() < Duration::from_millis(1900);
        thread::sleep(quiet.saturating_duration_since(Instant::now()));
        Reply::bytes(if is_early { 404 } else { 500 }, "")
    });
    assert_unknown(&proxy.post("k"));
    answer_reads(scene, 404, "");
    proxy.post("k").send().assert_fresh(201);
}

#[test]
fn absent_does_not_count_if_the_record_changed_during_the_lookup() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &(policy("resend_if_absent", "0s") + LOOKUP));
    lose(scene, &proxy.post("k"));
    let (overtaking, has_overtaken) = (proxy.post("k"), AtomicBool::new(false));
    // While the first lookup is out, another retry resends and is lost too, but takes effect.
    scene.upstream.on(move |call| match (call.is_write(), call.number) {
        (true, _) => Reply::hang_up(),
        (false, 3..) => Reply::json(200, 7),
        (false, _) => {
            if !has_overtaken.swap(true, Ordering::SeqCst) {
                overtaking.send();
            }
            Reply::bytes(404, "")
        }
    });
    assert_recovered(&proxy.post("k").send(), 200, json!(7));
    scene.assert_runs(2);
}

#[test]
fn a_held_record_outlasts_resend_after_and_an_answer_does_not() {
    let scene = &Scene::embedded();
    let recovery = "recovery = { on_unknown = 'resend', resend_after = '1h' }";
    let proxy = guard(scene, &format!("ttl = '100ms'\n{recovery}"));
    lose(scene, &proxy.post("lost"));
    proxy.post("done").send().assert_fresh(201);
    until("the answer to expire", || !proxy.post("done").send().is_replay());
    assert_unknown(&proxy.post("lost"));
}

#[test]
fn a_failed_resend_does_not_say_that_nothing_was_sent() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "recovery = { on_unknown = 'resend', resend_after = '1ms' }");
    lose(scene, &proxy.post("k"));
    scene.upstream.stop();
    let resend = proxy.post("k").past(&["outcome_unknown"]);
    let detail = resend.assert_error(502, "upstream_unreachable").text();
    assert!(detail.contains("An earlier attempt may have run"), "{detail}");
    assert!(proxy.post("new").send().text().contains("Nothing was sent"));
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn an_owner_that_cannot_renew_its_lease_hangs_up_on_the_upstream() {
    let scene = &Scene::redis();
    let proxy = scene.proxy("store.lease = '1s'\ndefaults.recovery.on_unknown = 'resend'");
    let (closed, on_close) = std::sync::mpsc::channel();
    scene.upstream.on(move |_| {
        let closed = closed.clone();
        Reply::script(move |connection| {
            _ = std::io::copy(connection, &mut std::io::sink());
            closed.send(()).map_err(std::io::Error::other)
        })
    });
    let client = scene.in_flight(proxy.post("k"));
    scene.redis.as_ref().unwrap().kill();
    on_close.recv_timeout(PATIENCE).unwrap();
    client.join().unwrap().unwrap().assert_error(502, "outcome_unknown");
}
