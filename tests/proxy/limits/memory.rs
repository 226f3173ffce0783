//! `server.max_memory`.

use std::{io::Write, sync::Barrier};

use super::uploads::peak_memory;
use crate::support::*;

const MIB: usize = 1 << 20;
pub const BUDGET: &str = "server.max_memory = '16MiB'\nlog.calls = false\n";

#[track_caller]
pub fn assert_within_budget(proxy: &Proxy, connections: usize) {
    let peak = peak_memory(proxy);
    let limit = (16 + 32) * MIB + connections * (24 << 10);
    println!("{} MiB at the peak", peak / MIB);
    assert!(peak < limit, "{} MiB, over {}", peak / MIB, limit / MIB);
}

on_both_stores! {
    fn heavy_many_answers_and_their_replays_stay_within_the_budget(scene) {
        let _alone = heavy();
        let (proxy, body): (_, Vec<u8>) = (scene.patient(BUDGET), (0..250 << 10).map(|_| rand::random()).collect());
        let answer = body.clone();
        scene.upstream.on(move |_| Reply::bytes(201, answer.clone()));
        scene.upstream.hold();
        std::thread::scope(|scope| {
            scope.spawn(|| at_once(400, |key| assert!(proxy.post(key).send().body == body)));
            until("all writes to arrive", || scene.upstream.writes().len() == 400);
            scene.upstream.release();
        });
        at_once(400, |key| assert!(proxy.post(key).send().body == body));
        scene.assert_runs(400);
        assert_within_budget(&proxy, 800);
    }
}

#[test]
fn more_checkpoints_than_the_budget_holds_are_listed_and_resumed_at_once() {
    const WRITES: usize = 16;
    let scene = Scene::embedded();
    let policy = "defaults.recovery = { checkpoints = true, resend_after = '1h' }";
    let proxy = scene.patient(&format!("{BUDGET}{policy}"));
    let admin = proxy.admin_port;
    scene.upstream.on(move |call| {
        checkpoint(admin, "PUT", call).body("x/y", vec![7; 256 << 10]).send().assert_fresh(204);
        Reply::bytes(500, "")
    });
    (0..WRITES).for_each(|key| _ = proxy.post(key).send().assert_fresh(500));
    let listing = proxy.admin("GET /records?state=unknown").send().json();
    assert_eq!(listing["records"].as_array().unwrap().len(), WRITES);

    let all_running = Barrier::new(WRITES);
    scene.upstream.on(move |call| {
        all_running.wait();
        Reply::bytes(201, checkpoint(admin, "GET", call).send().body)
    });
    at_once(WRITES, |key| assert_eq!(proxy.post(key).send().body.len(), 256 << 10));
}

#[test]
fn decoded_replays_stay_within_the_budget() {
    let scene = Scene::embedded();
    let (proxy, packed) = (scene.patient(BUDGET), gzip(vec![b'x'; 12 * MIB]));
    scene
        .upstream
        .on(move |_| Reply::bytes(201, packed.clone()).header("Content-Encoding", "gzip"));
    proxy.post("k").send().assert_fresh(201);
    at_once(12, |_| assert_eq!(proxy.post("k").send().body.len(), 12 * MIB));
    assert_within_budget(&proxy, 12);
}

#[test]
fn an_answer_of_many_xml_elements_stays_within_the_budget() {
    let scene = &Scene::embedded();
    let proxy =
        start(scene, &format!("{BUDGET}defaults.response.release_if = {{ field = 'r.e' }}"));
    let body = format!("<r>{}</r>", "<e a=''/>".repeat(460_000));
    scene.upstream.on(move |_| Reply::bytes(200, &*body).header("Content-Type", "text/xml"));
    proxy.post("k").send().assert_fresh(200);
    assert_within_budget(&proxy, 1);
    assert!(proxy.post("k").send().is_replay());
}

#[test]
fn heavy_many_large_replies_to_lookups_stay_within_the_budget() {
    let (_alone, scene) = (heavy(), &Scene::embedded());
    let lookup = "defaults.recovery.lookup = { get = '/orders/{key}', select = 'id' }";
    let proxy = start(scene, &format!("{BUDGET}upstream.timeout = '5m'\n{lookup}"));
    (0..40).for_each(|key| _ = lose(scene, &proxy.post(key)));
    answer_reads(scene, 200, json!({ "id": 7, "more": "x".repeat(3 * MIB) }));
    at_once(40, |key| assert_recovered(&proxy.post(key).send(), 200, json!(7)));
    assert_within_budget(&proxy, 40);
}

#[test]
fn a_reply_of_unknown_size_is_read_up_to_4_mib() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "caller.lookup = { get = '/me' }");
    for size in [16 << 10, (16 << 10) + 1, (256 << 10) + 1, 4 * MIB, 4 * MIB + 1] {
        let json = " ".repeat(size - 1) + "7";
        for (coding, body) in [("gzip", gzip(&json)), ("identity", json.into_bytes())] {
            let head = format!(
                "HTTP/1.1 200 OK\r\nContent-Encoding: {coding}\r\nConnection: close\r\n\r\n"
            );
            on_reads(scene, move |_| Reply::raw([head.as_bytes(), &body].concat()));
            let answer = proxy.post("k").bearer(&format!("{size}-{coding}")).send();
            assert_eq!(
                answer.error(),
                (size > 4 * MIB).then_some("upstream_unreachable"),
                "{size}"
            );
        }
    }
}

#[test]
fn what_a_lookup_finds_becomes_a_call_s_result_within_the_budget() {
    let tool =
        json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "pay" } });
    let method = "<methodCall><methodName>pay</methodName></methodCall>";
    for (preset, media_type, call, item) in [
        ("mcp", "application/json", &*tool.to_string(), r#"{"a":0}"#),
        ("xmlrpc", "text/xml", method, "<name>a</name>"),
    ] {
        let scene = &Scene::embedded();
        let policy =
            format!("preset = '{preset}'\nrecovery.lookup = {{ get = '/orders/{{key}}' }}");
        let proxy = start(scene, &format!("{BUDGET}[defaults]\n{policy}"));
        let request = proxy.post("k").body(media_type, call);
        scene.upstream.on(|_| Reply::hang_up());
        request.send().assert_error(200, "outcome_unknown");
        answer_reads(scene, 200, json!(vec![json!({ "a": 0 }); 80_000]));
        assert_eq!(request.send().text().matches(item).count(), 80_000);
        assert_within_budget(&proxy, 1);
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn heavy_decoded_results_that_wait_for_the_store_stay_within_the_budget() {
    let (_alone, scene) = (heavy(), &Scene::redis());
    let proxy = start(scene, &format!("{BUDGET}upstream.timeout = '5m'\ndefaults.preset = 'mcp'"));
    let call =
        json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "pay" } });
    let result = gzip(json!({ "id": 1, "result": "x".repeat(250 << 10) }).to_string());
    scene.upstream.on(move |_| Reply::bytes(200, &*result).header("Content-Encoding", "gzip"));
    scene.upstream.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| at_once(300, |key| proxy.post(key).json(&call).send().assert_fresh(200)));
        until("all writes to arrive", || scene.upstream.writes().len() == 300);
        scene.redis.as_ref().unwrap().kill();
        scene.upstream.release();
    });
    await_metric(&proxy, "answers_unstored", 300);
    assert_within_budget(&proxy, 300);
}

#[test]
fn heavy_idle_connections_forget_what_they_carried() {
    let _alone = heavy();
    rlimit::increase_nofile_limit(8192).unwrap();
    let scene = Scene::embedded();
    let (proxy, body) = (scene.patient(BUDGET), vec![b'x'; 60_000]);
    let request =
        proxy.post("k").body("text/plain", body.clone()).header("Connection", "keep-alive");
    let carry = |_| {
        let mut connection = request.send_head().unwrap();
        connection.get_mut().write_all(&body).unwrap();
        assert_eq!(Answer::read(&mut connection).unwrap().status, 201);
        connection
    };
    let idle: Vec<_> = (0..3000).map(carry).collect();
    assert_within_budget(&proxy, idle.len());
}

on_both_stores! {
    fn replays_are_served_at_max_in_flight(scene) {
        let proxy = scene.patient("server.max_in_flight = 1");
        let first = proxy.post("done").send().assert_fresh(201);
        until_in_flight(&proxy, 0);
        scene.upstream.hold();
        let _running = scene.in_flight(proxy.post("running"));
        proxy.post("new").send().assert_error(503, "overloaded");
        proxy.post("done").send().assert_replays(&first);
    }
}
