//! Conditions on answers, `echo`, and the formats of errors.

use super::{Fate::*, assert_fates, envelope};
use crate::support::*;

#[test]
fn conditions_release_or_hold() {
    let scene = &Scene::embedded();
    let policy = "response.release_if = [{ contains = 'database busy' }, { field = 'retry' }, \
                  { field = 'r.@code', equals = 7, status = '2xx' }]\n\
                  response.unknown_if = { field = 'state', matches = '^pend', not = { status = 202 } }";
    let cases = [
        (200, "<html><p>database busy", Released),
        (502, "database busy", Released),
        (200, r#"{"retry": true}"#, Released),
        (502, r#"{"retry": true}"#, Held),
        (200, "<r code='7'/>", Released),
        (409, "<r code='7'/>", Stored),
        (200, "<r code='70'/>", Stored),
        (200, r#"{"state": "pending", "why": "database busy"}"#, Held),
        (503, r#"{"state": "pending"}"#, Held),
        (202, r#"{"state": "pending"}"#, Stored),
        (500, "{}", Released),
    ];
    assert_fates(scene, &guard(scene, policy).keyless(), &cases);
}

#[test]
fn an_echo_changes_one_field_of_json_even_if_compressed() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "compare.ignore = ['n']\nresponse.echo = { 'to.n' = 'n' }");
    let answer = |n: &str| format!(r#"{{ "n": 1.50, "to": {{"n" : {n} }} }}"#);
    let zipped = gzip(answer("1"));
    scene
        .upstream
        .on(move |_| Reply::bytes(200, zipped.clone()).header("Content-Encoding", "gzip"));
    for (index, n) in ["1", "12345678901234567890123", r#""a\"b""#, r#""2""#].iter().enumerate() {
        let request = proxy.post("k").header("Accept-Encoding", "gzip");
        let got = request.json(format!(r#"{{"n": {n}}}"#)).send();
        if index > 0 {
            assert_eq!((got.text(), got.header("Content-Encoding")), (answer(n), None));
        }
    }
    scene.assert_runs(1);
}

#[test]
fn an_echo_into_xml_is_escaped() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "preset = 'soap'");
    let answer = |id: &str| envelope(&format!("<RelatesTo>{id}</RelatesTo>"), "<Done>é</Done>");
    scene.upstream.on(move |_| Reply::bytes(200, answer("1")).header("Content-Type", "text/xml"));
    let send = |id: &str| {
        let body = envelope(&format!("<MessageID>{id}</MessageID>"), "<Ship/>");
        proxy.post("k").body("text/xml", body).send()
    };
    send("1").assert_fresh(200);
    assert_eq!(send("&lt;2").text(), answer("&#60;2"));
}

#[test]
fn errors_take_each_format() {
    const SOAP_12: &str = "application/soap+xml";
    let cases = [
        ("problem", "text/xml", 400, "application/problem+json", r#""code":"key_required""#),
        ("soap11", SOAP_12, 500, "text/xml", "<faultcode>s:Client</faultcode>"),
        ("soap12", "text/xml", 400, SOAP_12, "<s:Value>s:Sender</s:Value>"),
        ("soap", "text/xml", 500, "text/xml", "<faultstring>key_required"),
        ("soap", SOAP_12, 400, SOAP_12, "<s:Value>i:key_required</s:Value>"),
        ("graphql", "text/xml", 400, "application/json", r#""extensions":{"code":"key_required"}"#),
        (
            "jsonrpc",
            "application/json",
            200,
            "application/json",
            r#""id":7,"error":{"code":-32000"#,
        ),
        ("html", FORM, 400, "text/html", "<small>key_required"),
    ];
    let route = |(index, case): (usize, &(&str, _, _, _, _))| {
        format!("[[route]]\nmatch = 'POST /{index}'\nerror_format = '{}'\n", case.0)
    };
    let routes: String = cases.iter().enumerate().map(route).collect();
    let scene = &Scene::embedded();
    let proxy = guard(scene, &format!("key.required = true\n{routes}"));
    for (index, (_, sent, status, media_type, text)) in cases.into_iter().enumerate() {
        let request = proxy.request(&format!("POST /{index}")).body(sent, r#"{"id": 7}"#);
        let answer = request.send().assert_error(status, "key_required");
        assert!(answer.header("Content-Type").unwrap().starts_with(media_type), "{answer:?}");
        assert!(answer.text().contains(text), "{}", answer.text());
    }
}

#[test]
fn an_error_with_a_content_type_is_sent_as_it_is() {
    let scene = &Scene::embedded();
    let policy = "errors.key_reused = { content_type = 'text/plain', body = 'ERR \"{record}\"' }";
    let proxy = guard(scene, policy);
    proxy.post("k").send().assert_fresh(201);
    let answer = proxy.post("k").json("2").send().assert_error(422, "key_reused");
    assert_eq!(answer.text(), format!("ERR \"{}\"", answer.record()));
    assert_eq!(answer.header("Content-Type"), Some("text/plain"));
}
