//! Daily quotas of keys and of stored bytes.

use crate::support::*;

fn limited(scene: &Scene, policy: &str) -> Proxy {
    stay_clear_of_midnight();
    guard(scene, policy)
}

/// Checks that exactly one more key can be used.
#[track_caller]
fn assert_one_key_left(scene: &Scene, proxy: &Proxy) {
    scene.upstream.on(created);
    proxy.post("last").json("{}").send().assert_fresh(201);
    proxy.post("over").json("{}").send().assert_error(429, "quota_exceeded");
}

on_both_stores! {
    fn a_new_key_past_the_limit_is_refused_until_midnight(scene) {
        let proxy = limited(scene, "quota.keys_per_day = 1");
        let first = proxy.post("a").send().assert_fresh(201);
        let latest = seconds_to_midnight();
        let refused = proxy.post("b").send().assert_error(429, "quota_exceeded");
        assert!((seconds_to_midnight()..=latest).contains(&retry_after(&refused).unwrap()));
        proxy.post("a").send().assert_replays(&first);
        scene.assert_runs(1);
        // The refusal left nothing behind that would stand in the key's way.
        guard(scene, "quota.keys_per_day = 2").post("b").json("{}").send().assert_fresh(201);
    }

    fn the_limit_is_per_caller_and_spans_routes(scene) {
        let proxy = limited(scene, "quota.keys_per_day = 1\n[[route]]\nmatch = 'POST /refunds'");
        proxy.post("a").bearer("ann").send().assert_fresh(201);
        let refund = |caller| proxy.post("b").bearer(caller).to("POST /refunds").send();
        refund("ann").assert_error(429, "quota_exceeded");
        refund("bob").assert_fresh(201);
        proxy.keyless().bearer("ann").send().assert_fresh(201);
    }

    fn replicas_together_never_exceed_the_keys(scene) {
        stay_clear_of_midnight();
        let proxies = replicas(scene, "quota.keys_per_day = 7");
        let answers = at_once(24, |key| proxies[key % 2].post(key).send());
        assert_eq!((count_fresh(&answers), count_errors(&answers, "quota_exceeded")), (7, 17));
        scene.assert_runs(7);
    }

    fn replays_and_refusals_use_no_key(scene) {
        let unique = "key.required = true\nunique = { name = 'orders', field = 'amount' }";
        let proxy = limited(scene, &format!("quota.keys_per_day = 2\n{unique}"));
        let first = proxy.post("a").send().assert_fresh(201);
        proxy.post("a").send().assert_replays(&first);
        proxy.post("a").json("{}").send().assert_error(422, "key_reused");
        proxy.post("b").send().assert_error(409, "duplicate_reference");
        assert_one_key_left(scene, &proxy);
    }

    fn released_and_unsent_writes_give_their_key_back(scene) {
        let proxy = limited(scene, "quota.keys_per_day = 1");
        scene.upstream.stop();
        proxy.post("a").send().assert_error(502, "upstream_unreachable");
        scene.upstream.listen();
        answer_all(scene, 503, "{}");
        proxy.post("b").send().assert_fresh(503);
        assert_one_key_left(scene, &proxy);
    }

    fn recoveries_use_no_further_key(scene) {
        let proxy = limited(scene, "quota.keys_per_day = 3
            recovery = { on_unknown = 'resend', resend_after = '1ms', lookup.get = '/o/{key}' }");
        lose(scene, &proxy.post("found"));
        lose(scene, &proxy.post("absent"));
        answer_reads(scene, 200, "1");
        assert_recovered(&proxy.post("found").send(), 200, json!(1));
        answer_reads(scene, 404, "");
        proxy.post("absent").past(&["outcome_unknown"]).assert_fresh(201);
        assert_one_key_left(scene, &proxy);
    }

    fn an_answer_past_the_bytes_is_sent_whole_and_stored_without_its_body(scene) {
        let proxy = limited(scene, "quota.bytes_per_day = '250B'");
        scene.upstream.on(|call| Reply::bytes(201, call.body.clone()).header("Location", "/o/1"));
        let cases = [("ann", 200, true), ("ann", 51, false), ("ann", 50, true), ("bob", 250, true)];
        for (caller, size, is_kept) in cases {
            let request = proxy.post(size).bearer(caller).body("text/plain", vec![b'x'; size]);
            assert_eq!(request.send().assert_fresh(201).body.len(), size);
            let replay = request.send();
            assert_eq!((replay.status, replay.header("Location")), (201, Some("/o/1")));
            let expected = if is_kept { (size, false) } else { (0, true) };
            assert_eq!((replay.body.len(), replay.is_omitted()), expected);
        }
    }

    fn replicas_together_never_exceed_the_bytes(scene) {
        stay_clear_of_midnight();
        let proxies = replicas(scene, "quota.bytes_per_day = '550B'");
        answer_all(scene, 201, "1".repeat(100));
        at_once(16, |key| proxies[key % 2].post(key).send().assert_fresh(201));
        let stored: usize = (0..16).map(|key| proxies[0].post(key).send().body.len()).sum();
        assert_eq!(stored, 500);
    }
}

#[test]
fn released_and_recovered_answers_use_no_bytes() {
    let scene = &Scene::embedded();
    let proxy = limited(scene, "quota.bytes_per_day = '5B'\nrecovery.lookup.get = '/o/{key}'");
    lose(scene, &proxy.post("lost"));
    answer_all(scene, 503, 12345);
    proxy.post("k").send().assert_fresh(503);
    answer_all(scene, 200, 12345);
    for key in ["lost", "k"] {
        let first = proxy.post(key).send();
        assert_eq!(proxy.post(key).send().assert_replays(&first).text(), "12345");
    }
}
