//! The call log and the metrics.

use std::process::Stdio;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::*;

#[test]
fn the_call_log_ties_a_replay_to_its_original_and_keeps_secrets() {
    let scene = Scene::embedded();
    let proxy = scene
        .patient("log.format = 'json'\n[[route]]\nmatch = 'POST /orders'\nkey.required = true");
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let request = proxy.post("the-key").bearer("hunter2").json(r#"{"card": "4242424242"}"#);
    let request = request.header("traceparent", trace).header("X-Request-Id", "r\" 1");
    for request in [&request, &request, &proxy.request("GET /orders"), &proxy.keyless()] {
        request.send();
    }
    proxy.logs("key_required");

    let log = proxy.log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let calls: Vec<_> = lines.filter(|line| line.get("outcome").is_some()).collect();
    let [stored, replayed, refused] = &calls[..] else { panic!("{calls:?}") };
    assert_eq!(
        [&stored["outcome"], &replayed["outcome"], &stored["route"]],
        ["stored", "replayed", "POST /orders"]
    );
    assert_eq!(
        (&replayed["original_call_id"], &replayed["record"]),
        (&stored["call_id"], &stored["record"])
    );
    assert_eq!(stored["key_digest"], hex::encode(Sha256::digest("the-key")));
    assert_eq!([&stored["traceparent"], &stored["request_id"]], [trace, "r\" 1"]);
    assert_eq!(stored["caller_digest"], proxy.records("")[0]["caller_digest"]);
    assert_eq!((&refused["status"], &refused["record"]), (&400.into(), &Value::Null));
    assert!(["the-key", "hunter2", "4242424242"].iter().all(|secret| !log.contains(secret)));
    assert_eq!(scene.upstream.writes()[0].header("traceparent"), Some(trace));
}

#[test]
fn the_text_log_quotes_what_clients_chose_and_can_be_turned_off() {
    let scene = Scene::embedded();
    let (loud, quiet) = (scene.patient(""), scene.patient("log.calls = false"));
    loud.post("k").header("X-Request-Id", "x\" outcome=forged").send();
    loud.logs(r#"call outcome=stored route="default" status=201 record="#);
    loud.logs(r#"request_id="x\" outcome=forged""#);
    quiet.post("k").send();
    quiet.signal("TERM");
    assert!(quiet.wait().success() && !quiet.log().contains("outcome"));
}

#[test]
fn a_request_id_that_is_the_key_and_the_query_of_a_lookup_stay_out_of_the_log() {
    let scene = Scene::embedded();
    let proxy = scene.patient(
        "defaults.key.headers = ['X-Request-Id']\n\
         [[route]]\nmatch = 'POST /asked'\ncaller.lookup = { get = '/me?api_key=hunter2' }",
    );
    scene.upstream.on(|_| Reply::bytes(500, ""));
    let request = proxy.keyless().header("X-Request-Id", "the-key");
    request.send().assert_fresh(500);
    request.to("POST /asked").send().assert_error(502, "upstream_unreachable");
    proxy.logs("outcome=upstream_unreachable");
    assert!(["the-key", "hunter2"].iter().all(|secret| !proxy.log().contains(secret)));
}

#[test]
fn only_a_refusal_that_names_a_record_counts_as_held() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    scene.upstream.on(|_| Reply::hang_up());
    proxy.request("GET /orders").send().assert_error(502, "outcome_unknown");
    assert_eq!(proxy.metric("idemproxy_writes_held_total"), 0.0);
    proxy.post("k").send().assert_error(502, "outcome_unknown");
    assert_eq!(proxy.metric("idemproxy_writes_held_total"), 1.0);
}

#[test]
fn a_log_that_nobody_reads_stalls_no_request() {
    let scene = Scene::embedded();
    let route = format!("POST /{}", "long".repeat(4000));
    let proxy = Proxy::new(&scene, &format!("[[route]]\nmatch = '{route}'\nkey.required = true"));
    proxy.command.lock().unwrap().stderr(Stdio::piped());
    proxy.start();
    for _ in 0..1200 {
        proxy.keyless().to(&route).send().assert_error(400, "key_required");
    }
    // 8 MiB wait, behind those that are being written.
    let kept = 1200.0 - proxy.metric("idemproxy_log_lines_dropped_total");
    assert!((500.0..1050.0).contains(&kept), "{kept}");
    proxy.signal("TERM");
    assert!(proxy.wait().success());
}

on_both_stores! {
    fn metrics_follow_the_life_of_records(scene) {
        let config = "[[route]]\nmatch = 'POST /{any}'\nrecovery = { on_unknown = 'resend', resend_after = '0s' }";
        let proxy = scene.patient(config);
        make_unknown(scene, proxy.post("k").to("POST /a"));
        scene.upstream.hold();
        let resend = scene.in_flight(proxy.post("k").to("POST /a"));
        assert_eq!(proxy.metric("idemproxy_writes_in_flight"), 1.0);
        scene.upstream.release();
        resend.join().unwrap().unwrap();
        proxy.post("k").to("POST /a").send();
        proxy.request("GET /b").send();
        until("the writes to end", || proxy.metric("idemproxy_writes_in_flight") == 0.0);
        for (series, value) in [
            (r#"requests_total{outcome="outcome_unknown",route="POST /{any}"}"#, 1.0),
            (r#"requests_total{outcome="stored",route="POST /{any}"}"#, 1.0),
            (r#"requests_total{outcome="replayed",route="POST /{any}"}"#, 1.0),
            (r#"requests_total{outcome="passed",route="default"}"#, 1.0),
            (r#"request_duration_seconds_count{guarded="true"}"#, 3.0),
            ("upstream_duration_seconds_count", 2.0),
            ("records_unknown_total", 1.0),
            (r#"recoveries_total{by="resend"}"#, 1.0),
        ] {
            assert_eq!(proxy.metric(&format!("idemproxy_{series}")), value, "{series}");
        }
        assert!(proxy.metric("idemproxy_store_duration_seconds_count") >= 5.0);
        until("the store to be up", || proxy.metric("idemproxy_store_up") == 1.0);
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn metrics_show_an_answer_that_waits_for_the_store() {
    let scene = Scene::redis();
    let (proxy, redis) = (scene.patient(""), scene.redis.as_ref().unwrap());
    scene.upstream.hold();
    let first = scene.in_flight(proxy.post("k"));
    redis.kill();
    scene.upstream.release();
    first.join().unwrap().unwrap().assert_fresh(201);
    let gauges =
        || ["answers_unstored", "store_up"].map(|name| proxy.metric(&format!("idemproxy_{name}")));
    until("the outage to show", || gauges() == [1.0, 0.0]);
    redis.restart();
    until("the recovery to show", || gauges() == [0.0, 1.0]);
    assert!(proxy.metric("idemproxy_store_errors_total") > 0.0);
}
