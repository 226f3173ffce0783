//! `dedupe_by`: fields stand in for a key.

use crate::support::*;

const FIELDS: &str = "dedupe_by = ['type', ['order.id', 'order.number']]";

/// Sends each pair to a path of its own, and checks whether the second is the first's duplicate.
#[track_caller]
fn assert_pairs(policy: &str, pairs: &[(&str, &str, bool)]) {
    let scene = &Scene::embedded();
    let proxy = guard(scene, policy);
    for (index, (first, second, is_same)) in pairs.iter().enumerate() {
        let request = proxy.request(&format!("POST /orders/{index}"));
        request.clone().json(first).send().assert_fresh(201);
        let answer = request.json(second).send();
        assert_eq!((answer.status, answer.is_replay()), (201, *is_same), "{first} and {second}");
    }
}

#[test]
fn only_the_listed_fields_count() {
    assert_pairs(
        FIELDS,
        &[
            (r#"{"type": "a", "note": 1}"#, r#"{"note": 2, "type": "a"}"#, true),
            (r#"{"type": "a"}"#, r#"{"type": "b"}"#, false),
            (r#"{"type": 123}"#, r#"{"type": "123"}"#, true),
            (r#"{"type": {"a": 1, "b": [2]}}"#, r#"{"type": {"b": [2.0], "a": 1}}"#, true),
            (r#"{"type": [1, 2]}"#, r#"{"type": [2, 1]}"#, false),
            (r#"{"type": "a"}"#, r#"{"type": "a", "order": {"id": null, "number": ""}}"#, true),
            (r#"{"type": "a"}"#, r#"{"order": {"id": "a"}}"#, false),
            (
                r#"{"type": "a", "order": {"id": 12}}"#,
                r#"{"type": "a1", "order": {"id": 2}}"#,
                false,
            ),
        ],
    );
}

#[test]
fn a_fallback_is_its_first_field_that_has_a_value() {
    assert_pairs(
        FIELDS,
        &[
            (r#"{"order": {"id": 1, "number": 1}}"#, r#"{"order": {"id": 1, "number": 2}}"#, true),
            (r#"{"order": {"id": 1, "number": 1}}"#, r#"{"order": {"id": 2, "number": 1}}"#, false),
            (r#"{"order": {"id": "", "number": 1}}"#, r#"{"order": {"number": 1}}"#, true),
            (r#"{"order": {"id": null, "number": 1}}"#, r#"{"order": {"number": 2}}"#, false),
        ],
    );
}

#[test]
fn the_whole_request_stands_in_when_no_field_can_be_read() {
    assert_pairs(
        FIELDS,
        &[
            (r#"{"note": 1}"#, r#"{ "note": 1.0 }"#, true),
            (r#"{"note": 1}"#, r#"{"note": 2}"#, false),
            (r#"{"type": "a", "#, r#"{"type": "a", "#, true),
            (r#"{"type": "a", 1"#, r#"{"type": "a", 2"#, false),
        ],
    );
}

#[test]
fn request_means_the_whole_compared_request() {
    assert_pairs(
        "dedupe_by = 'request'\ncompare.ignore = ['sent_at']",
        &[
            (r#"{"a": 1, "sent_at": 1}"#, r#"{"sent_at": 2, "a": 1}"#, true),
            (r#"{"a": 1}"#, r#"{"a": 2}"#, false),
        ],
    );
}

#[test]
fn what_is_compared_outside_the_body_joins_the_fields() {
    let scene = &Scene::embedded();
    let compare = "compare = { headers = ['Account'], ignore_query = ['ts'] }";
    let proxy = guard(scene, &format!("{FIELDS}\n{compare}"));
    let order = || proxy.keyless().json(json!({"type": "a"}));
    let first = order().send().assert_fresh(201);
    order().to("POST /orders?ts=1").header("Trace", "1").send().assert_replays(&first);
    for other in [
        order().to("POST /orders?express=1"),
        order().to("PUT /orders"),
        order().header("Account", "2"),
        order().header("Cookie", "session=2"),
        order().bearer("someone"),
    ] {
        let first = other.send().assert_fresh(201);
        other.send().assert_replays(&first);
    }
}

#[test]
fn the_fields_of_a_form_are_its_names() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, FIELDS);
    let first = proxy.keyless().body(FORM, "order.id=1&note=a").send().assert_fresh(201);
    proxy.keyless().body(FORM, "note=b&order.id=%31").send().assert_replays(&first);
    proxy.keyless().body(FORM, "order.id=2&note=a").send().assert_fresh(201);
}

#[test]
fn every_4xx_is_released_so_that_another_field_can_be_fixed() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, FIELDS);
    for status in [400, 404, 409, 422, 201] {
        answer_all(scene, status, "{}");
        proxy.keyless().json(json!({"type": "a", "try": status})).send().assert_fresh(status);
    }
}

#[test]
fn a_request_with_a_key_ignores_the_fields() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, FIELDS);
    let body = json!({"type": "a"});
    proxy.keyless().json(&body).send().assert_fresh(201);
    answer_all(scene, 422, "{}");
    let refused = proxy.post("k").json(&body).send().assert_fresh(422);
    proxy.post("k").json(&body).send().assert_replays(&refused);
    proxy.post("k").json(json!({"type": "a", "note": 1})).send().assert_error(422, "key_reused");
}

on_both_stores! {
    fn of_many_keyless_duplicates_at_once_one_runs(scene) {
        let proxies = replicas(scene, FIELDS);
        let order = |n: usize| proxies[n % 2].keyless().json(json!({"type": "a", "note": n}));
        let answers = at_once(16, |n| order(n).past(&["in_progress"]));
        assert!(answers.iter().all(|answer| answer.json() == json!({"id": 1})));
        scene.assert_runs(1);
    }
}
