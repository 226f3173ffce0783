//! `unique`: one business reference is sent once, under whatever keys.

use std::time::{Duration, Instant};

use crate::support::*;

/// `more` goes inside the `unique` table.
fn policy(more: &str) -> String {
    format!("key.required = true\nunique = {{ name = 'orders', field = 'ref', id = 'id'{more} }}\n")
}

fn order(proxy: &Proxy, key: impl ToString) -> Request {
    proxy.post(key).json(json!({"ref": "PO-1"}))
}

#[track_caller]
fn assert_duplicate(request: Request, id: Value) -> Answer {
    let answer = request.send().assert_error(409, "duplicate_reference");
    assert_eq!(answer.json().get("id"), Some(&id));
    answer
}

on_both_stores! {
    fn another_key_gets_the_id_and_the_first_key_its_replay(scene) {
        let proxy = guard(scene, &policy(""));
        let first = order(&proxy, "a").send().assert_fresh(201);
        assert_duplicate(order(&proxy, "b"), json!(1));
        order(&proxy, "a").send().assert_replays(&first);
        scene.assert_runs(1);
        // The refusal was not stored under its key.
        proxy.post("b").json(json!({"ref": "PO-2"})).send().assert_fresh(201);
    }

    fn of_many_keys_at_once_on_two_replicas_one_is_sent(scene) {
        let proxies = replicas(scene, &policy(""));
        let answers = at_once(16, |key| order(&proxies[key % 2], key).past(&["in_progress"]));
        assert_eq!((count_fresh(&answers), count_errors(&answers, "duplicate_reference")), (1, 15));
        assert!(answers.iter().all(|answer| answer.json()["id"] == 1));
        scene.assert_runs(1);
    }

    fn another_key_shares_the_state_of_an_undecided_first(scene) {
        let proxy = guard(scene, &policy(""));
        scene.upstream.on(|_| Reply::hang_up());
        scene.upstream.hold();
        let first = scene.in_flight(order(&proxy, "a"));
        let running = order(&proxy, "b").send().assert_error(409, "in_progress");
        scene.upstream.release();
        let first = first.join().unwrap().unwrap();
        let unknown = assert_unknown(&order(&proxy, "b"));
        assert_eq!([running.record(), unknown.record()], [first.record(); 2]);
        scene.assert_runs(1);
    }

    fn a_write_that_fails_frees_the_value(scene) {
        let proxy = guard(scene, &policy(""));
        scene.upstream.stop();
        order(&proxy, "unsent").send().assert_error(502, "upstream_unreachable");
        scene.upstream.listen();
        for status in [503, 422, 303, 200] {
            answer_all(scene, status, json!({"id": status}));
            order(&proxy, status).send().assert_fresh(status);
        }
        assert_duplicate(order(&proxy, "last"), json!(200));
    }

    fn a_reference_outlives_its_record(scene) {
        let proxy = guard(scene, &(policy("") + "ttl = '100ms'"));
        order(&proxy, "a").send().assert_fresh(201);
        until("the record to expire", || !order(&proxy, "a").send().is_replay());
        assert_duplicate(order(&proxy, "a"), json!(1));
        scene.assert_runs(1);
    }

    fn a_reference_with_a_ttl_expires(scene) {
        let proxy = guard(scene, &policy(", ttl = '500ms'"));
        let started = Instant::now();
        order(&proxy, "a").send().assert_fresh(201);
        order(&proxy, "b").past(&["duplicate_reference"]).assert_fresh(201);
        assert!(started.elapsed() >= Duration::from_millis(490));
    }

    fn an_undecided_reference_is_free_once_its_record_expires(scene) {
        let proxy = guard(scene, &(policy("") + "ttl = '200ms'"));
        lose(scene, &order(&proxy, "a"));
        order(&proxy, "b").past(&["outcome_unknown"]).assert_fresh(201);
    }

    fn an_operator_frees_an_undecided_or_a_decided_reference(scene) {
        let proxy = guard(scene, &policy(""));
        let release = |cause: Answer| {
            proxy.admin(&format!("DELETE /records/{}", cause.record())).send()
        };
        release(lose(scene, &order(&proxy, "a"))).assert_fresh(204);
        order(&proxy, "b").send().assert_fresh(201);
        release(assert_duplicate(order(&proxy, "c"), json!(2))).assert_fresh(204);
        order(&proxy, "c").send().assert_fresh(201);
    }

    fn an_operators_answer_decides_the_reference(scene) {
        let proxy = guard(scene, &policy(""));
        for (key, status) in [("failed", 422), ("succeeded", 201)] {
            let lost = lose(scene, &order(&proxy, key));
            let resolve = proxy.admin(&format!("PUT /records/{}/response", lost.record()));
            let answer = json!({"status": status, "headers": {}, "body": r#"{"id": "R-7"}"#});
            resolve.json(answer).send().assert_fresh(204);
        }
        assert_duplicate(order(&proxy, "another"), json!("R-7"));
        scene.assert_runs(2);
    }

    fn a_recovered_answer_decides_the_reference(scene) {
        let proxy = guard(scene, &(policy("") + "recovery.lookup.get = '/orders/{body.ref}'"));
        lose(scene, &order(&proxy, "a"));
        answer_reads(scene, 200, json!({"id": 7}));
        assert_recovered(&order(&proxy, "a").send(), 200, json!({"id": 7}));
        assert_duplicate(order(&proxy, "b"), json!(7));
    }

    fn a_404_from_exists_frees_the_value_once_resend_after_has_passed(scene) {
        let exists = policy(", exists = '/orders/{id}'");
        let proxy = guard(scene, &(exists + "recovery.resend_after = '500ms'"));
        answer_reads(scene, 404, "");
        let started = Instant::now();
        order(&proxy, "a").bearer("ann").send().assert_fresh(201);
        order(&proxy, "b").bearer("ann").past(&["duplicate_reference"]).assert_fresh(201);
        assert!(started.elapsed() >= Duration::from_millis(490));
        let asked = &reads(scene)[0];
        assert_eq!(asked.target, "/orders/1");
        assert_eq!(asked.header("Authorization"), Some("Bearer ann"));
        answer_reads(scene, 200, "{}");
        assert_duplicate(order(&proxy, "c").bearer("ann"), json!(2));
    }
}

#[test]
fn nothing_but_a_404_from_exists_frees_the_value() {
    let scene = &Scene::embedded();
    let exists = policy(", exists = '/orders/{id}'");
    let proxy = guard(scene, &(exists + "recovery.resend_after = '0s'"));
    order(&proxy, "a").send().assert_fresh(201);
    for status in [200, 302, 401, 500] {
        answer_reads(scene, status, "null");
        assert_duplicate(order(&proxy, "b"), json!(1));
    }
    on_reads(scene, |_| Reply::hang_up());
    assert_duplicate(order(&proxy, "b"), json!(1));
    // The last is asked twice if it met a reused connection.
    assert!((5..=6).contains(&reads(scene).len()));
}

#[test]
fn a_value_is_kept_per_caller_and_name() {
    let scene = &Scene::embedded();
    let routes = "[[route]]\nmatch = 'POST /imports'
        [[route]]\nmatch = 'POST /quotes'\nunique = { name = 'quotes', field = 'ref' }";
    let proxy = guard(scene, &(policy("") + routes));
    order(&proxy, "a").send().assert_fresh(201);
    assert_duplicate(order(&proxy, "b").to("POST /imports"), json!(1));
    order(&proxy, "b").to("POST /quotes").send().assert_fresh(201);
    order(&proxy, "b").bearer("bob").send().assert_fresh(201);
}

#[test]
fn a_number_is_its_string_and_no_value_is_no_reference() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy(""));
    proxy.post("a").json(json!({"ref": 123})).send().assert_fresh(201);
    assert_duplicate(proxy.post("b").json(json!({"ref": "123"})), json!(1));
    let bodies = [json!({}), json!({"ref": null}), json!({"ref": ""})];
    for (key, body) in bodies.iter().chain(&bodies).enumerate() {
        proxy.post(key).json(body).send().assert_fresh(201);
    }
}

#[test]
fn the_id_is_found_in_an_answer_too_large_to_store_up_to_4_mib() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &policy(""));
    for (size, id) in [(300 << 10, json!("R-7")), ((4 << 20) + 1, json!(null))] {
        let body = format!(r#"{{"padding": "{}", "id": "R-7"}}"#, "x".repeat(size));
        answer_all(scene, 201, &body);
        let order = |key| proxy.post(format!("{key}{size}")).json(json!({"ref": size}));
        assert!(order("a").send().assert_fresh(201).body == body.as_bytes());
        assert!(order("a").send().is_omitted());
        assert_duplicate(order("b"), id);
    }
}

#[test]
fn a_keyless_route_can_have_references() {
    let scene = &Scene::embedded();
    let proxy =
        guard(scene, "dedupe_by = 'request'\nunique = { name = 'o', field = 'ref', id = 'id' }");
    let order = |note: u8| proxy.keyless().json(json!({"ref": "PO-1", "note": note}));
    let first = order(1).send().assert_fresh(201);
    order(1).send().assert_replays(&first);
    assert_duplicate(order(2), json!(1));
}

#[test]
fn a_duplicate_is_shown_the_id_only_if_it_could_be_shown_the_answer() {
    let scene = &Scene::embedded();
    let unique = "unique = { name = 'orders', field = 'ref', id = 'id' }";
    let proxy =
        guard(scene, &format!("key.required = true\ncompare.headers = ['Tenant']\n{unique}"));
    for (index, header) in ["Tenant", "Cookie"].into_iter().enumerate() {
        let send = |key, value| {
            let request = proxy.post(format!("{header}-{key}")).json(json!({"ref": index}));
            request.header(header, value).send()
        };
        let id = send(1, "who=ann").assert_fresh(201).json()["id"].clone();
        for (key, value, shown) in [(2, "who=ann", id), (3, "who=bob", Value::Null)] {
            let refusal = send(key, value).assert_error(409, "duplicate_reference");
            assert_eq!(refusal.json()["id"], shown, "{header}: {value}");
        }
    }
}

#[test]
fn listed_statuses_take_a_reference_and_separate_hosts_have_their_own() {
    let scene = &Scene::embedded();
    let unique = "unique = { name = 'orders', field = 'ref', success = [303] }";
    let proxy = guard(scene, &format!("key.required = true\ncompare.host = 'separate'\n{unique}"));
    scene.upstream.on(status_in_path);
    let to = |status| proxy.post("k").to(&format!("POST /{status}")).json(json!({"ref": "A"}));
    to(302).send().assert_fresh(302);
    to(303).send().assert_fresh(303);
    to(201).send().assert_error(409, "duplicate_reference");
    to(201).header("Host", "other.test").send().assert_fresh(201);
}
