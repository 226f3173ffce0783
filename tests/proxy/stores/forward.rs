//! `on_store_error`: what a write gets while the store is down.

use crate::support::*;

const UNPROTECTED: &str = "idemproxy_unprotected_writes_total";

/// A scene whose store is a Redis that nobody has started.
pub fn without_a_store() -> Scene {
    let mut scene = Scene::embedded();
    scene.store = Some(format!("redis://127.0.0.1:{}", free_port()));
    scene
}

/// Each try has a new key, since one that was forwarded while its claim was in doubt stays held.
fn until_guarded(proxy: &Proxy) {
    until("a replay", || {
        let write = proxy.post(rand::random::<u64>());
        write.send();
        write.send().is_replay()
    });
}

#[test]
fn only_a_route_that_forwards_goes_on_and_it_is_logged_and_counted() {
    let scene = &without_a_store();
    let proxy = scene.proxy("[[route]]\nmatch = 'POST /likes'\non_store_error = 'forward'");
    proxy.post("k").send().assert_error(503, "store_unavailable");
    scene.assert_runs(0);
    proxy.post("k").to("POST /likes").send().assert_fresh(201);
    proxy.post("k").to("POST /likes").send().assert_fresh(201);
    assert_eq!(last_write(scene).json(), json!({"amount": 1}));
    assert_eq!(proxy.metric(UNPROTECTED), 2.0);
    proxy.logs("unprotected");
}

#[test]
fn forwarding_waives_no_rule_that_needs_no_store() {
    let scene = &without_a_store();
    let proxy = scene.proxy("[defaults]\non_store_error = 'forward'\nkey.required = true");
    proxy.keyless().send().assert_error(400, "key_required");
    scene.assert_runs(0);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn protection_returns_with_the_store() {
    let scene = &Scene::redis();
    let redis = scene.redis.as_ref().unwrap();
    let proxy = scene.proxy("store.timeout = '5s'\ndefaults.on_store_error = 'forward'");
    redis.kill();
    proxy.post("during").send().assert_fresh(201);
    assert_eq!(proxy.metric(UNPROTECTED), 1.0);
    redis.restart();
    until_guarded(&proxy);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_claim_that_lands_late_is_removed_if_its_forwarded_write_was_released() {
    let scene = &Scene::redis();
    let redis = scene.redis.as_ref().unwrap();
    let proxy = scene.proxy("store.lease = '1h'\ndefaults.on_store_error = 'forward'");
    until_guarded(&proxy);
    scene.upstream.on(|_| Reply::bytes(429, ""));
    redis.signal("STOP");
    proxy.post("k").send().assert_fresh(429);
    redis.signal("CONT");
    proxy.post("k").past(&["in_progress"]).assert_fresh(429);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_write_whose_record_was_seen_but_not_fetched_is_not_forwarded() {
    let scene = &Scene::redis();
    let proxy = guard(scene, "on_store_error = 'forward'\nresponse.max_size = '1MiB'");
    let large: Vec<u8> = (0..512 << 10).map(|_| rand::random()).collect();
    scene.upstream.on(move |_| Reply::bytes(201, large.clone()));
    proxy.post("k").send().assert_fresh(201);
    // A claim does without this command, and the read of a large value does not.
    scene.redis.as_ref().unwrap().run::<()>(&["ACL", "SETUSER", "default", "-pttl"]);
    proxy.post("k").send().assert_error(503, "store_unavailable");
    scene.assert_runs(1);
}
