//! `idemproxy explain`.

use super::*;

const ROUTES: &str = "
[defaults]
max_body = '1KiB'
[[route]]
match = 'POST /orders'
dedupe_by = ['ref']
unique = { name = 'orders', field = 'ref' }
recovery.lookup = { get = '/orders?ref={body.ref}', select = '0' }
[[route]]
match = 'POST /orders'
when = { 'body.kind' = 'quote' }
mode = 'off'
[[route]]
match = 'POST /pay'
key.required = true
compare.body = 'ignore'
[[route]]
match = 'POST /api'
when = { 'body.action' = 'order' }
";

fn explain(scene: &Scene, line: &str, body: impl ToString, more: &[&str]) -> String {
    scene.file("proxy.toml", format!("upstream.url = '{}'{ROUTES}", scene.upstream.url()));
    scene.file("body", body.to_string());
    let arguments = ["explain", "--config", "proxy.toml", "--route", line, "body"];
    run(scene, &[&arguments, more].concat()).0
}

#[test]
fn it_gives_the_result_and_its_cause_and_sends_nothing() {
    let scene = Scene::embedded();
    let (key, large) = (["-H", "Idempotency-Key: k"], "x".repeat(2000));
    for (line, body, more, expected) in [
        ("POST /orders", r#"{"ref": "A 1"}"#, &[][..], "Lookup      GET /orders?ref=A%201"),
        ("POST /orders", "ref=A", &[], "another write with this ref gets duplicate_reference"),
        ("POST /orders", "{}", &[], "ref has no value"),
        ("POST /orders", "{}", &[], "since its `when` does not hold"),
        ("POST /orders", r#"{"kind": "quote"}"#, &[], "the route is off"),
        ("POST /pay", "{}", &[], "refused with key_required"),
        ("post /pay", "{}", &key, "It is sent once"),
        ("POST /pay", "{}", &key, "not compared"),
        ("POST /api", "action=none&action=order", &[], "repeats a name"),
        ("POST /other", &large, &key, "body_too_large"),
        ("POST /other", &large, &[], "passes through unguarded"),
        ("GET /orders", "", &[], "it is no write"),
    ] {
        assert_says(&explain(&scene, line, body, more), &[expected]);
    }
    assert!(scene.upstream.calls().is_empty());
}

#[test]
fn the_lookup_is_asked_with_the_callers_credentials_which_are_not_printed() {
    let scene = Scene::embedded();
    let more = ["--lookup", "-H", "Authorization: Bearer hush"];
    for (reply, expected) in [(r#"[{"id":7}]"#, r#"would get {"id":7}"#), ("[]", "absent")] {
        answer_reads(&scene, 200, reply);
        let said = explain(&scene, "POST /orders", r#"{"ref": "A"}"#, &more);
        assert!(said.contains(expected) && !said.contains("hush"), "{said}");
    }
    assert_eq!(read_targets(&scene), ["/orders?ref=A"; 2]);
    assert_eq!(reads(&scene)[0].header("Authorization"), Some("Bearer hush"));
    scene.assert_runs(0);
}
