//! `recovery.lookup`: the upstream's read API says whether a lost write ran.

use crate::support::*;

const SEARCH: &str = "get = '/orders?key={key}', select = 'data.items.0', status = 201";
const FETCH: &str = "get = '/orders/{key}'";

/// Resends as soon as a lookup says absent.
const EAGER: &str = "recovery.on_unknown = 'resend_if_absent'\nrecovery.resend_after = '0s'";

fn eager(scene: &Scene, lookup: &str) -> Proxy {
    guard(scene, &format!("{EAGER}\nrecovery.lookup = {{ {lookup} }}"))
}

on_both_stores! {
    fn what_the_lookup_finds_becomes_the_stored_answer(scene) {
        let proxy = eager(scene, SEARCH);
        assert!(retry_after(&lose(scene, &proxy.post("k"))).is_some());
        answer_reads(scene, 200, json!({"data": {"items": [{"id": 7}, {"id": 8}]}}));
        let recovered = proxy.post("k").send();
        assert_recovered(&recovered, 201, json!({"id": 7}));
        assert_eq!(recovered.header("Content-Type"), Some("application/json"));
        proxy.post("k").send().assert_replays(&recovered);
        assert_eq!(read_targets(scene), ["/orders?key=k"]);
        scene.assert_runs(1);
    }

    fn retries_that_find_different_things_at_once_all_get_one_answer(scene) {
        let proxies = [eager(scene, FETCH), eager(scene, FETCH)];
        lose(scene, &proxies[0].post("k"));
        on_reads(scene, |_| Reply::json(200, rand::random::<u32>()));
        let answers = at_once(12, |index| proxies[index % 2].post("k").send());
        assert!(answers.iter().all(|answer| answer.is_replay() && answer.body == answers[0].body));
        scene.assert_runs(1);
    }
}

#[test]
fn by_default_the_whole_body_is_the_answer_with_status_200_and_every_digit() {
    let scene = &Scene::embedded();
    let proxy = eager(scene, FETCH);
    lose(scene, &proxy.post("k"));
    let body = r#"{"id":123456789012345678901234567890}"#;
    answer_reads(scene, 203, body);
    let answer = proxy.post("k").send();
    assert_eq!((answer.status, answer.is_replay(), &*answer.text()), (200, true, body));
}

#[test]
fn null_an_empty_array_and_a_plain_404_are_absent() {
    let scene = &Scene::embedded();
    let (search, fetch) = (eager(scene, SEARCH), eager(scene, FETCH));
    let cases = [
        (&search, 200, r#"{"data": {"items": []}}"#),
        (&search, 200, r#"{"data": {"items": [null]}}"#),
        (&search, 200, r#"{"data": null}"#),
        (&search, 200, "[]"),
        (&fetch, 200, "null"),
        (&fetch, 200, "[]"),
        (&fetch, 404, "<html>"),
    ];
    for (key, (proxy, status, body)) in cases.into_iter().enumerate() {
        lose(scene, &proxy.post(key));
        answer_reads(scene, status, body);
        let answer = proxy.post(key).send();
        assert_eq!((answer.status, answer.is_replay()), (201, false), "{status} {body}");
    }
}

#[test]
fn anything_else_proves_nothing() {
    let scene = &Scene::embedded();
    let proxy = eager(scene, SEARCH);
    lose(scene, &proxy.post("k"));
    for (status, body) in [
        (200, r#"{"data": {"results": []}}"#),
        (200, r#"{"data": {"items": "none"}}"#),
        (200, "{}"),
        (200, "<html>"),
        (200, ""),
        (404, r#"{"data": {"items": []}}"#),
        (302, "null"),
        (401, "null"),
        (500, r#"{"data": {"items": [{"id": 7}]}}"#),
    ] {
        answer_reads(scene, status, body);
        assert_eq!(proxy.post("k").send().error(), Some("outcome_unknown"), "{status} {body}");
    }
    on_reads(scene, |_| Reply::hang_up());
    assert!(retry_after(&assert_unknown(&proxy.post("k"))).is_some());
    scene.assert_runs(1);
}

#[test]
fn xml_proves_nothing_to_a_lookup_that_names_no_field() {
    let scene = &Scene::embedded();
    let proxy = eager(scene, FETCH);
    lose(scene, &proxy.post("k"));
    for body in ["<orders/>", "<html><body>Maintenance</body></html>"] {
        answer_reads(scene, 200, body);
        assert_unknown(&proxy.post("k"));
    }
    proxy.logs("needs `select` or `verify`");
    scene.assert_runs(1);
}

#[test]
fn placeholders_are_percent_encoded_and_the_lookup_is_made_as_the_caller() {
    let scene = &Scene::embedded();
    let route = "[[route]]\nmatch = 'POST /shops/{shop}/orders'\ncompare.headers = ['Account']
        recovery.lookup = { get = '/shops/{path.shop}/{body.a.0}?n={body.n}&key={key}' }";
    let proxy = start(scene, route);
    let request = proxy.post("a&b=c").to("POST /shops/Big%20One/orders").bearer("ann");
    let request = request.header("Cookie", "s=1").header("Account", "7");
    let request = request.json(json!({"a": ["../é?#"], "n": 12}));
    lose(scene, &request);
    answer_reads(scene, 404, "");
    assert_unknown(&request);
    assert_eq!(read_targets(scene), ["/shops/Big%20One/..%2F%C3%A9%3F%23?n=12&key=a%26b%3Dc"]);
    let lookup = &reads(scene)[0];
    let carried = ["Host", "Authorization", "Cookie", "Account"].map(|name| lookup.header(name));
    assert_eq!(carried, ["api.test", "Bearer ann", "s=1", "7"].map(Some));
}

#[test]
fn a_placeholder_with_no_value_means_no_lookup_and_so_no_resend() {
    let scene = &Scene::embedded();
    let proxy = eager(scene, "get = '/orders/{body.ref}'");
    let bodies = [json!(null), json!(""), json!("."), json!("..")].map(|it| json!({"ref": it}));
    for (key, body) in bodies.iter().chain([&json!({})]).enumerate() {
        lose(scene, &proxy.post(key).json(body));
        assert_eq!(retry_after(&assert_unknown(&proxy.post(key).json(body))), None, "{body}");
    }
    assert_eq!(reads(scene).len(), 0);
    scene.assert_runs(5);
}

#[test]
fn a_different_request_recovers_nothing() {
    let scene = &Scene::embedded();
    let proxy = eager(scene, FETCH);
    lose(scene, &proxy.post("k"));
    proxy.post("k").json("{}").send().assert_error(422, "key_reused");
    assert_eq!(scene.upstream.calls().len(), 1);
}

#[test]
fn absent_is_not_believed_of_another_value_than_the_first_attempt_sent() {
    let scene = &Scene::embedded();
    let proxy = guard(
        scene,
        &format!("{EAGER}\ncompare.ignore = ['ref']\nrecovery.lookup.get = '/o/{{body.ref}}'"),
    );
    lose(scene, &proxy.post("k").json(json!({"ref": 1})));
    answer_reads(scene, 404, "");
    assert_unknown(&proxy.post("k").json(json!({"ref": 2})));
    scene.assert_runs(1);
}

#[test]
fn a_found_value_over_max_size_is_sent_whole_once() {
    let scene = &Scene::embedded();
    let proxy = eager(scene, FETCH);
    lose(scene, &proxy.post("k"));
    let large = json!("x".repeat(300 << 10));
    answer_reads(scene, 200, &large);
    assert_recovered(&proxy.post("k").send(), 200, large);
    assert!(proxy.post("k").send().is_omitted());
}

#[test]
fn a_finding_that_fails_verify_proves_nothing() {
    let scene = &Scene::embedded();
    let lookup = "get = '/orders?rfe={body.ref}', select = '0', verify.order.ref = '{body.ref}'";
    let resend = "recovery.on_unknown = 'resend_if_absent'\nrecovery.resend_after = '1ms'";
    let proxy = guard(scene, &format!("ttl = '1h'\n{resend}\nrecovery.lookup = {{ {lookup} }}"));
    let request = proxy.post("k").json(json!({"ref": 17}));
    lose(scene, &request);
    for order in [json!({"ref": 18}), json!({"ref": null}), json!({})] {
        answer_reads(scene, 200, json!([{"order": order}]));
        assert_unknown(&request);
    }
    proxy.logs("fails `verify`");
    answer_reads(scene, 200, json!([{"order": {"ref": "17"}}]));
    assert_recovered(&request.send(), 200, json!({"order": {"ref": "17"}}));
    scene.assert_runs(1);
}

#[test]
fn headers_cookies_and_the_host_can_be_placeholders() {
    let scene = &Scene::embedded();
    let proxy =
        guard(scene, "recovery.lookup.get = '/{host}/{header.Shop}/{cookie.cart}/{query.n}'");
    let request = proxy.post("k").to("POST /orders?n=a+b").header("Host", "API.test:80");
    let request = request.header("Shop", "s/1").header("Cookie", "x=1; cart=c");
    lose(scene, &request);
    request.send();
    assert_eq!(read_targets(scene), ["/api.test/s%2F1/c/a%20b"]);
}

#[test]
fn a_misspelt_placeholder_or_select_is_named_in_the_log() {
    for (lookup, cause) in [
        ("get = '/orders/{body.amuont}'", "{body.amuont} has no value"),
        ("get = '/orders/{key}', select = 'itmes.0'", "itmes.0"),
    ] {
        let scene = &Scene::embedded();
        let proxy = guard(scene, &format!("recovery.lookup = {{ {lookup} }}"));
        lose(scene, &proxy.post("k"));
        answer_reads(scene, 200, json!({"items": [{"id": 1}]}));
        assert_unknown(&proxy.post("k"));
        proxy.logs(cause);
    }
}
