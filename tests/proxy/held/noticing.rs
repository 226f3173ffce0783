//! What a held record says of itself, and how it comes to be known.

use super::*;
use crate::stores::upgrade;

on_both_stores! {
    fn a_note_is_kept_while_the_record_is_open(scene) {
        let proxy = guard(scene, "note = ['key', 'body.reference', 'body.amount', 'query.missing']");
        let body = json!({ "reference": "é".repeat(300), "amount": 17 });
        let id = make_unknown(scene, proxy.post("plain-key").json(body));
        let note = json!({ "key": "plain-key", "body.reference": "é".repeat(256), "body.amount": "17" });
        assert_eq!(show(&proxy, &id)["note"], note);
        proxy.logs("plain-key");
        assert!(is_stored(scene, "plain-key"));

        proxy.admin(&format!("PUT /records/{id}/response")).json(json!({ "status": 201 })).send();
        assert_eq!(show(&proxy, &id)["note"], json!({}));
        assert_eq!(await_history(&proxy, &id, &["resolved", "held"])[0]["note"], note);
    }

    fn a_note_is_sealed_and_by_default_never_a_credential(scene) {
        let proxy = start(scene, &format!("{SEALED}defaults.caller.headers = ['traceparent']"));
        let id = make_unknown(scene, noted(&proxy, "invoice-17").header("traceparent", "s3cret"));
        assert_eq!(show(&proxy, &id)["note"], json!({ "header.X-Request-Id": "invoice-17" }));
        await_history(&proxy, &id, &["held"]);
        assert!(!is_stored(scene, "invoice-17") && !proxy.log().contains("s3cret"));
    }

    fn each_cause_is_named(scene) {
        let config = "upstream.timeout = '1s'\nupstream.late_timeout = '2s'";
        let (proxy, leaving) = (start(scene, config), start(scene, "server.drain_timeout = '100ms'"));
        make_unknown(scene, proxy.post("connection_lost"));
        answer_all(scene, 504, "{}");
        proxy.post("status").send();
        scene.upstream.hold();
        let _sending = [scene.in_flight(proxy.post("timeout")), scene.in_flight(leaving.post("shutdown"))];
        leaving.signal("TERM");
        for cause in ["connection_lost", "status", "timeout", "shutdown"] {
            let record = until_some(cause, || proxy.records(&format!("state=unknown&key={cause}")).pop());
            assert_eq!((&record["cause"], &record["may_still_run"]), (&json!(cause), &json!(true)));
            assert!(record["held_since"].as_str().unwrap() < record["expires_at"].as_str().unwrap());
        }
    }

    fn a_hold_lasts_hold_ttl_and_its_answer_ttl(scene) {
        let proxy = guard(scene, "ttl = '1h'\nhold_ttl = '100h'");
        let id = make_unknown(scene, proxy.post("k"));
        let hours = || show(&proxy, &id)["expires_in"].as_u64().unwrap().div_ceil(3600);
        assert_eq!(hours(), 100);
        proxy.admin(&format!("PUT /records/{id}/response")).json(json!({ "status": 201 })).send();
        assert_eq!(hours(), 1);
    }

    fn a_crash_is_counted_and_logged_with_no_retry(scene) {
        let config = "store.lease = '1s'\n[[route]]\nmatch = 'POST /orders'";
        let [doomed, living] = [(); 2].map(|()| scene.patient(config));
        scene.upstream.hold();
        let _sending = ["invoice-1", "invoice-2"].map(|it| scene.in_flight(noted(&doomed, it)));
        doomed.kill();
        await_metric(&living, "records_held{route=\"POST /orders\"}", 2);
        until("an age", || living.metric("idemproxy_oldest_held_seconds") >= 1.0);
        for note in ["invoice-1", "invoice-2"] {
            until("its line", || living.log().lines().any(|it| it.contains(note) && it.contains("proxy_lost")));
        }
        for record in living.records("state=unknown") {
            assert_eq!(record["cause"], "proxy_lost");
            living.admin(&format!("DELETE /records/{}", record["id"].as_str().unwrap())).send();
        }
        await_metric(&living, "records_held", 0);
        await_metric(&living, "oldest_held_seconds", 0);
        scene.assert_runs(2);
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_crash_is_noticed_while_new_writes_are_refused() {
    for (settings, is_full) in [("store.wait_replicas = 1", false), ("", true)] {
        let scene = &Scene::redis();
        let redis = scene.redis.as_ref().unwrap();
        let (doomed, living) = (scene.patient("store.lease = '1s'"), scene.proxy(settings));
        scene.upstream.hold();
        let _sending = scene.in_flight(noted(&doomed, "invoice-1"));
        if is_full {
            redis.set("maxmemory", "1");
        }
        doomed.kill();
        // Only a store that takes some writes can have the record marked.
        until("the count", || {
            living.post("new").send();
            living.metric("idemproxy_records_held") == 1.0
                && (is_full || living.metric("idemproxy_records_unknown_total") == 1.0)
        });
        living.logs("invoice-1");
    }
}

#[test]
fn a_credential_cannot_be_noted() {
    let scene = Scene::embedded();
    for name in ["header.authorization", "header.X-API-Key", "header.Cookie"] {
        let (is_valid, said) = check(&scene, &format!("defaults.note = ['{name}']"));
        assert!(!is_valid && said.contains("is a credential"), "{name}: {said}");
    }
}

fn assert_finds_format_1(scene: &Scene) {
    upgrade::load_fixture(scene);
    let proxy = scene.proxy(upgrade::CONFIG);
    await_metric(&proxy, "records_held", 3);
    assert_eq!(proxy.records("state=unknown").len(), 3);
    let [resumed] = &proxy.records("state=unknown&route=POST+/resumed")[..] else { panic!() };
    assert_eq!((&resumed["has_checkpoint"], &resumed["note"]), (&json!(true), &json!({})));
}

#[test]
fn held_records_of_format_1_are_found_in_the_embedded_store() {
    assert_finds_format_1(&Scene::embedded());
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn held_records_of_format_1_are_found_in_redis() {
    assert_finds_format_1(&Scene::redis());
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_later_release_s_record_keeps_its_place_in_the_index() {
    let scene = Scene::redis();
    let (redis, proxy) = (scene.redis.as_ref().unwrap(), guard(&scene, ""));
    let id = make_unknown(&scene, proxy.post("later"));
    proxy.kill();
    redis.run::<()>(&["SETRANGE", &format!("idemproxy:r:{id}"), "0", "\x7f"]);
    proxy.start();
    make_unknown(&scene, proxy.post("k"));
    await_metric(&proxy, "records_held", 1);
    let index: Vec<String> = redis.run(&["KEYS", "*:i:r:*"]);
    assert_eq!(redis.run::<usize>(&["ZCARD", &index[0]]), 2);
}
