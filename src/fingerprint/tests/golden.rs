//! Stored records hold these digests. If one changes, a retry across an upgrade misses its record
//! and runs twice. They are never to be updated.

use http::Request;

use super::{FORM, JSON, UPLOAD, reader, upload};
use crate::{
    caller::Caller,
    config::test_routes,
    digest::CallId,
    fingerprint::{Format, Key, read_body},
    guard::Write,
};

#[test]
fn body_digests_are_pinned() {
    let large = format!(
        r#"{{"z": [1.50, -2e30, 0], "é": "{}", "a": {{"c": null, "b": true}}}}"#,
        "x".repeat(300)
    );
    let ruled =
        "compare = { ignore_name_case = true, ignore = ['a.0', 'b'], ignore_value_case = ['c'] }";
    let file =
        upload(&[("name=f; filename=a.csv\r\nContent-Type: text/csv", "1,2"), ("name=a", "x")]);
    let digests = [
        ("", JSON, r#"{"b": "\ud83d", "a": [false, 5e3]}"#),
        ("", JSON, &large),
        (ruled, JSON, r#"{"A": [1, 2], "b": 3, "C": "ÉΣ"}"#),
        ("", FORM, "b=2&a=x+y&a"),
        ("", UPLOAD, &file),
        ("", "text/plain", "hello"),
        ("", JSON, ""),
    ]
    .map(|(policy, media_type, body)| {
        reader(policy, media_type)(body.as_bytes()).digest.to_string()
    });
    assert_eq!(digests, [""; 7]);
}

#[test]
fn addresses_and_fingerprints_are_pinned() {
    let routes = test_routes(
        r#"[[route]]
        match = "POST /Orders/{id}"
        caller.cookies = ["session"]
        compare.headers = ["Account"]
        dedupe_by = ["to", ["order.id", "order.number"]]
        unique = { name = "orders", field = "order.number" }"#,
    );
    let digests = |headers: &[(&str, &str)], caller: Option<Caller>, body: &str| {
        let (mut head, ()) = Request::post("/orders/%41b/?b=2&a=1").body(()).unwrap().into_parts();
        head.headers = crate::headers::from_pairs(&[headers, &[("content-type", JSON)]].concat());
        let route = routes.find(&head.method, head.uri.path());
        let body = read_body(route, &Format::of(&head.headers), &body.as_bytes(), 1024).unwrap();
        let key = Key::from_headers(&head.headers, &route.policy.key).unwrap();
        let caller = caller.unwrap_or(Caller::by_credentials(&route.policy.caller, &head.headers));
        let write = Write::new("shop", route, CallId([0; 16]), &head, &body, caller, key.as_ref());
        write.unwrap().digests()
    };
    let body = r#"{"to": {"city": "Haifa"}, "order": {"number": 17}}"#;
    let credentials =
        [("authorization", "Bearer t"), ("cookie", "x=1; session=s"), ("account", "7")];
    let all = [
        digests(&[&credentials[..], &[("idempotency-key", "k")]].concat(), None, body),
        digests(&[("cookie", "x=1")], None, body),
        digests(&[], Some(Caller::named("https://issuer.test", "client")), "{}"),
    ];
    assert_eq!(all, [""; 3]);
}
