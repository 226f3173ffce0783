//! Probes, and stopping without losing a write.

use std::{io::Read, net::TcpStream};

use crate::support::*;

fn probe(proxy: &Proxy, path: &str) -> u16 {
    proxy.admin(&format!("GET {path}")).send().status
}

#[test]
fn the_proxy_is_live_at_once_and_ready_when_the_upstream_accepts_connections() {
    let scene = Scene::embedded();
    scene.upstream.stop();
    let proxy = scene.patient("");
    assert_eq!((probe(&proxy, "/live"), probe(&proxy, "/ready")), (200, 503));
    scene.upstream.listen();
    until("readiness", || probe(&proxy, "/ready") == 200);
}

#[test]
fn the_paths_of_the_probes_belong_to_the_upstream_on_the_main_port() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    proxy.request("GET /live").send().assert_fresh(201);
    proxy.request("GET /ready").send().assert_fresh(201);
}

#[test]
fn a_drain_closes_idle_connections_and_serves_new_ones() {
    let scene = Scene::embedded();
    let proxy = scene.patient("server.header_timeout = '1h'");
    let mut idle = proxy.request("GET /orders").send_head().unwrap();
    Answer::read(&mut idle).unwrap().assert_fresh(201);
    proxy.admin("POST /drain").send();
    assert_eq!(idle.read_to_end(&mut Vec::new()).unwrap(), 0);
    assert_eq!(proxy.post("k").send().assert_fresh(201).header("Connection"), Some("close"));
}

#[test]
fn a_stopping_proxy_refuses_connections_while_a_slow_write_still_has_time() {
    let scene = Scene::embedded();
    let proxy = scene.patient("server.drain_timeout = '18s'");
    scene.upstream.hold();
    let sending = scene.in_flight(proxy.post("k"));
    proxy.signal("TERM");
    until("the port to close", || TcpStream::connect(("127.0.0.1", proxy.port)).is_err());
    scene.upstream.release();
    sending.join().unwrap().unwrap().assert_fresh(201);
}

#[test]
fn sigint_drains_and_a_second_one_stops_waiting() {
    let scene = Scene::embedded();
    let proxy = scene.patient("server.drain_timeout = '1h'");
    scene.upstream.hold();
    let sending = scene.in_flight(proxy.post("k"));
    proxy.signal("INT");
    proxy.logs("draining");
    proxy.signal("INT");
    sending.join().unwrap().unwrap().assert_error(502, "outcome_unknown");
    assert_eq!(proxy.wait().code(), Some(0));
}

on_both_stores! {
    fn sigterm_finishes_the_writes_in_flight(scene) {
        let proxy = scene.patient("");
        until("readiness", || probe(&proxy, "/ready") == 200);
        scene.upstream.hold();
        let sending = scene.in_flight(proxy.post("k"));
        proxy.signal("TERM");
        until("the drain to begin", || probe(&proxy, "/ready") == 503);
        assert_eq!(probe(&proxy, "/live"), 200);
        scene.upstream.release();
        let first = sending.join().unwrap().unwrap().assert_fresh(201);
        assert_eq!(proxy.wait().code(), Some(0));
        proxy.start();
        proxy.post("k").send().assert_replays(&first);
    }

    fn sigterm_waits_for_a_late_answer_that_no_client_awaits(scene) {
        let proxy = scene.patient("upstream.timeout = '1s'");
        scene.upstream.hold();
        proxy.post("k").past(&["upstream_unreachable"]).assert_error(504, "upstream_timeout");
        proxy.signal("TERM");
        proxy.logs("draining");
        scene.upstream.release();
        assert_eq!(proxy.wait().code(), Some(0));
        proxy.start();
        assert!(proxy.post("k").send().is_replay());
    }

    fn a_write_still_open_at_the_drain_timeout_is_marked_unknown(scene) {
        // The lease outlasts the test, so only the stopping proxy can have marked the record.
        let proxy = scene.patient("server.drain_timeout = '200ms'");
        scene.upstream.hold();
        scene.in_flight(proxy.post("k"));
        proxy.signal("TERM");
        assert_eq!(proxy.wait().code(), Some(0));
        proxy.start();
        proxy.post("k").send().assert_error(502, "outcome_unknown");
        scene.assert_runs(1);
    }
}
