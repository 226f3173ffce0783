//! `errors.CODE`: an API keeps its own error format.

use crate::support::*;

fn reuse(request: Request) -> Answer {
    request.send().assert_fresh(201);
    request.json("{}").send()
}

#[test]
fn a_configured_status_and_body_keep_the_proxys_headers() {
    let scene = &Scene::embedded();
    let body = "{ error = { code = 'conflict', hints = [1, true, 'é\"'] } }";
    let proxy = guard(scene, &format!("errors.key_reused = {{ status = 409, body = {body} }}"));
    let answer = reuse(proxy.post("k")).assert_error(409, "key_reused");
    assert_eq!(answer.json(), json!({"error": {"code": "conflict", "hints": [1, true, "é\""]}}));
    assert_eq!(answer.header("Content-Type"), Some("application/json"));
    assert_eq!(proxy.records("")[0]["id"], answer.record());
}

#[test]
fn a_status_alone_keeps_the_problem_body() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "errors.key_reused.status = 400");
    let answer = reuse(proxy.post("k")).assert_error(400, "key_reused");
    assert_eq!(answer.header("Content-Type"), Some("application/problem+json"));
    let problem = answer.json();
    assert_eq!((&problem["status"], &problem["code"]), (&json!(400), &json!("key_reused")));
}

#[test]
fn a_route_replaces_one_code_whole_and_inherits_the_others() {
    let scene = &Scene::embedded();
    let proxy = guard(
        scene,
        "key.required = true
        errors.key_required = { status = 428 }
        errors.key_reused = { status = 409, body = { from = 'defaults' } }
        [[route]]
        match = 'POST /orders'
        errors.key_reused = { body = { own = true } }",
    );
    assert_eq!(reuse(proxy.post("k")).assert_error(422, "key_reused").json(), json!({"own": true}));
    proxy.keyless().send().assert_error(428, "key_required");
    reuse(proxy.post("k").to("POST /other")).assert_error(409, "key_reused");
}

#[test]
fn the_record_and_retry_after_are_filled_in() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "errors.in_progress.body = { a = ['{record} in {retry_after}s'] }");
    scene.upstream.hold();
    scene.in_flight(proxy.post("k"));
    let answer = proxy.post("k").send().assert_error(409, "in_progress");
    assert_eq!(answer.json(), json!({"a": [format!("{} in 1s", answer.record())]}));
    assert_eq!(retry_after(&answer), Some(1));
}

#[test]
fn a_lone_id_keeps_its_json_type() {
    let scene = &Scene::embedded();
    let proxy = guard(
        scene,
        "key.required = true
        unique = { name = 'orders', field = 'ref', id = 'id' }
        errors.duplicate_reference.body = { id = '{id}', see = '/orders/{id}' }",
    );
    for (id, see) in
        [(json!(7), "/orders/7"), (json!("8"), "/orders/8"), (json!("\""), "/orders/\"")]
    {
        answer_all(scene, 201, json!({"id": id}));
        let order = |key| proxy.post(format!("{key}{see}")).json(json!({"ref": see})).send();
        order("a").assert_fresh(201);
        let answer = order("b").assert_error(409, "duplicate_reference");
        assert_eq!(answer.json(), json!({"id": id, "see": see}));
    }
}

#[test]
fn an_error_with_a_success_status_is_still_not_stored() {
    let scene = &Scene::embedded();
    let proxy =
        guard(scene, "errors.upstream_unreachable = { status = 200, body = { ok = false } }");
    scene.upstream.stop();
    proxy.post("k").send().assert_error(200, "upstream_unreachable");
    scene.upstream.listen();
    proxy.post("k").send().assert_fresh(201);
}
