//! `caller.lookup`: the upstream says whom a credential belongs to.

use std::{
    sync::{Arc, RwLock},
    thread,
    time::{Duration, Instant},
};

use crate::support::*;

fn policy(cache: &str) -> String {
    format!("caller.lookup = {{ get = '/me', select = 'licence.id', cache = '{cache}' }}\n")
}

/// The token `ann.1` belongs to the licence `ann`.
pub fn me(call: &Call) -> Reply {
    let token = call.header("Authorization").unwrap().trim_start_matches("Bearer ");
    Reply::json(200, json!({"licence": {"id": token.split('.').next()}}))
}

#[test]
fn a_key_belongs_to_the_licence_and_not_to_the_token() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    on_reads(scene, me);
    let first = proxy.post("k").bearer("ann.1").send().assert_fresh(201);
    proxy.post("k").bearer("ann.2").send().assert_replays(&first);
    proxy.post("k").bearer("bob.1").send().assert_fresh(201);
}

#[test]
fn a_reply_is_remembered_per_credential_and_unguarded_requests_ask_nothing() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    on_reads(scene, me);
    for (key, token) in ["ann.1", "ann.2", "ann.1", "ann.2"].into_iter().enumerate() {
        proxy.post(key).bearer(token).send().assert_fresh(201);
    }
    proxy.keyless().bearer("ann.3").send().assert_fresh(201);
    assert_eq!(read_targets(scene), ["/me", "/me"]);
}

#[test]
fn a_revoked_token_gets_no_replay_once_the_cache_has_expired() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("300ms"));
    on_reads(scene, me);
    let (request, started) = (proxy.post("k").bearer("ann.1"), Instant::now());
    request.send().assert_fresh(201);
    answer_reads(scene, 401, "{}");
    until("the token to be refused", || request.send().status == 401);
    assert!(started.elapsed() >= Duration::from_millis(300));
    scene.assert_runs(1);
}

#[test]
fn one_credential_has_one_lookup_at_a_time_and_holds_up_no_other() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    let gate = Arc::new(RwLock::new(()));
    let (closed, passage) = (gate.write().unwrap(), gate.clone());
    on_reads(scene, move |call| {
        let is_slow = call.header("Authorization") == Some("Bearer ann.1");
        drop(is_slow.then(|| passage.read()));
        me(call)
    });
    let requests: Vec<_> = (0..10).map(|key| proxy.post(key).bearer("ann.1")).collect();
    let waiting = thread::spawn(move || at_once(10, |index| requests[index].send()));
    until_in_flight(&proxy, 10);
    proxy.post("k").bearer("bob.1").send().assert_fresh(201);
    drop(closed);
    assert_eq!(count_fresh(&waiting.join().unwrap()), 10);
    assert_eq!(reads(scene).len(), 2);
}

#[test]
fn a_401_or_403_is_relayed_and_not_remembered() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    let request = proxy.post("k").bearer("ann.1");
    for status in [401, 403] {
        on_reads(scene, move |_| Reply::bytes(status, "no").header("WWW-Authenticate", "Bearer"));
        let answer = request.send().assert_fresh(status);
        assert_eq!((&*answer.text(), answer.header("WWW-Authenticate")), ("no", Some("Bearer")));
    }
    scene.assert_runs(0);
    on_reads(scene, me);
    request.send().assert_fresh(201);
}

#[test]
fn any_other_failure_is_upstream_unreachable() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    let licence = |id: Value| json!({"licence": {"id": id}}).to_string();
    let failures = [302, 404, 500].map(|status| (status, licence(json!("ann"))));
    let no_names = [json!(""), json!(null), json!(true), json!({"a": 1}), json!([1])].map(licence);
    let unusable = no_names.into_iter().chain(["{}".into(), "<html>".into()]);
    for (status, body) in failures.into_iter().chain(unusable.map(|body| (200, body))) {
        answer_reads(scene, status, body);
        proxy.post("k").bearer("t").send().assert_error(502, "upstream_unreachable");
    }
    on_reads(scene, |_| Reply::hang_up());
    proxy.post("k").bearer("t").send().assert_error(502, "upstream_unreachable");
    scene.assert_runs(0);
}

#[test]
fn a_numeric_name_counts_to_its_last_digit() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    for id in ["12345678901234567890123", "12345678901234567890124"] {
        answer_reads(scene, 200, format!(r#"{{"licence": {{"id": {id}}}}}"#));
        proxy.post("k").bearer(id).send().assert_fresh(201);
    }
}

#[test]
fn a_lookup_carries_the_host_cookies_and_listed_headers_and_no_others() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &(policy("1h") + "compare.headers = ['Account']"));
    on_reads(scene, me);
    let carried = [
        ("Host", "shop.test"),
        ("Cookie", "a=1; b=2"),
        ("Authorization", "Bearer ann.1"),
        ("X-API-Key", "secret"),
        ("Account", "7"),
    ];
    let request = proxy.post("k").header("Trace", "1");
    let request =
        carried.iter().fold(request, |request, (name, value)| request.header(name, value));
    request.send().assert_fresh(201);
    let lookup = &reads(scene)[0];
    assert_eq!((&*lookup.method, &*lookup.target, lookup.body.len()), ("GET", "/me", 0));
    carried.iter().for_each(|&(name, value)| assert_eq!(lookup.headers.all(name), [value]));
    for name in ["Trace", "Idempotency-Key", "Content-Type"] {
        assert_eq!(lookup.header(name), None, "{name}");
    }
}

#[test]
fn one_token_is_looked_up_for_each_host() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy("1h"));
    on_reads(scene, |call| Reply::json(200, json!({"licence": {"id": call.header("Host")}})));
    for host in ["a.test", "b.test"] {
        proxy.post("k").bearer("t").header("Host", host).send().assert_fresh(201);
    }
}
