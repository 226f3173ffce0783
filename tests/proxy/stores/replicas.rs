//! `store.wait_replicas`.

use std::thread;

use crate::support::*;

const WAITING: &str = "store.wait_replicas = 1\nstore.lease = '1h'\n";

fn start(config: &str) -> (Scene, Redis, Proxy) {
    let scene = Scene::redis();
    let replica = scene.redis.as_ref().unwrap().replica();
    let proxy = scene.proxy(&[WAITING, config].concat());
    (scene, replica, proxy)
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_stopped_replica_holds_up_new_writes_and_no_replay() {
    let (scene, replica, proxy) = start(PATIENT);
    let primary = scene.redis.as_ref().unwrap();
    let first = assert_guards(&proxy, "earlier");
    replica.signal("STOP");
    let request = proxy.post("k");
    let sending = thread::spawn(move || request.send());
    until("the claim to wait", || primary.info("blocked_clients") == "1");
    at_once(10, |_| proxy.post("earlier").send().assert_replays(&first));
    assert!(!sending.is_finished());
    scene.assert_runs(1);

    replica.signal("CONT");
    sending.join().unwrap().assert_fresh(201);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_claim_that_no_replica_takes_is_refused_and_freed() {
    let (scene, replica, proxy) = start("store.timeout = '500ms'");
    replica.signal("STOP");
    assert_unavailable(&proxy, "k");
    scene.assert_runs(0);

    replica.signal("CONT");
    assert_guards(&proxy, "k");
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_claim_and_its_reference_survive_the_primary() {
    let route = "[[route]]\nmatch = 'POST /orders'\nkey.required = true\n\
                 unique = { name = 'orders', field = 'amount', id = 'id' }";
    let (mut scene, replica, proxy) = start(&[PATIENT, route].concat());
    scene.upstream.hold();
    let _sending = scene.in_flight(proxy.post("k"));
    scene.redis.take().unwrap().kill();

    replica.run::<()>(&["REPLICAOF", "NO", "ONE"]);
    scene.store = Some(replica.url());
    let survivor = scene.proxy(&[PATIENT, route].concat());
    for key in ["k", "another key with the same reference"] {
        survivor.post(key).send().assert_error(409, "in_progress");
    }
    scene.assert_runs(1);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn connections_that_redis_closed_while_idle_cost_no_request() {
    let (scene, _replica, proxy) = start(PATIENT);
    assert_guards(&proxy, "earlier");
    scene.redis.as_ref().unwrap().run::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    proxy.post("k").send().assert_fresh(201);
}
