//! `when` narrows a route.

use super::{assert_gaps, envelope};
use crate::support::*;

#[test]
fn routes_are_tried_in_order_and_then_the_less_specific() {
    let route = |pattern, when, status| {
        format!(
            "[[route]]\nmatch = 'POST {pattern}'\n{when}\n\
             key.required = true\nerrors.key_required.status = {status}\n"
        )
    };
    let file = [
        route("/a/b", "", 460),
        route("/a/b", "when = { 'body.op' = ['add', 'pay'], 'header.X-V' = '2' }", 461),
        route("/a/b", "when = { query.do = true }", 462),
        route("/a/c", "when = { 'body.op' = 'add' }", 463),
        route("/a/{x}", "when = { 'cookie.c' = '1' }", 464),
    ];
    let scene = &Scene::embedded();
    let proxy = start(scene, &file.concat());
    for (target, op, header, status) in [
        ("/a/b?do=x", "pay", ("X-V", "\"2\""), 461),
        ("/a/b?do=x", "list", ("X-V", "2"), 462),
        ("/a/b?do=", "add", ("X-V", "3"), 460),
        ("/a/c", "add", ("Cookie", "c=1"), 463),
        ("/a/c", "list", ("Cookie", "c=1"), 464),
        ("/a/c", "list", ("Cookie", "c=2"), 201),
    ] {
        let request = proxy.request(&format!("POST {target}")).header(header.0, header.1);
        assert_eq!(request.json(json!({ "op": op })).send().status, status, "{target} {op}");
    }
    assert_eq!(last_write(scene).json(), json!({"op": "list"}));
}

#[test]
fn a_listed_value_joins_the_address_and_true_does_not() {
    for (wanted, expected) in [("['add', 'pay']", Ran), ("true", Reused)] {
        let scene = &Scene::embedded();
        let file = format!("[[route]]\nmatch = 'POST /orders'\nwhen = {{ 'body.op' = {wanted} }}");
        let proxy = start(scene, &file);
        let call = |op| proxy.keyless().json(json!({ "op": op }));
        assert_eq!(retry(call("add"), call("add")), Replayed);
        assert_eq!(retry(call("add"), call("pay")), expected);
    }
}

#[test]
fn a_when_on_the_body_limits_every_body_and_counts_what_it_cannot_read() {
    let scene = &Scene::embedded();
    let file = "[[route]]\nmatch = 'POST /orders'\nwhen = { 'body.op' = 'add' }\n\
                dedupe_by = 'request'\nmax_body = '1KiB'";
    let proxy = start(scene, file);
    let large = json!({"op": "list", "pad": "x".repeat(2000)});
    proxy.keyless().json(large).send().assert_error(413, "body_too_large");
    let (batch, text) =
        (proxy.keyless().json(json!([{"op": "add"}])), proxy.keyless().body("text/plain", "add"));
    assert_eq!([batch, text].map(|it| as_keyed(it.clone(), it)), [Ran, Ran]);
    assert_gaps(&proxy, "unread_operation", 2);
    assert_gaps(&proxy, "unparsed_body", 2);
}

#[test]
fn a_new_order_of_routes_is_not_taken_up_unasked() {
    let scene = &Scene::embedded();
    let route =
        |name| format!("[[route]]\nmatch = 'POST /orders'\nwhen = {{ 'header.{name}' = '1' }}\n");
    let proxy = scene.patient(&(route("A") + &route("B")));
    let both = proxy.post("k").header("A", "1").header("B", "1");
    let first = both.send().assert_fresh(201);
    std::fs::write(&proxy.file, patiently(&(route("B") + &route("A")))).unwrap();
    proxy.logs("waits for SIGHUP");
    both.send().assert_replays(&first);
}

#[test]
fn a_route_that_observes_lets_no_write_past_one_that_enforces() {
    let scene = &Scene::embedded();
    let file = "[[route]]\nmatch = 'POST /orders'\nwhen = { 'body.op' = 'log' }\n\
                mode = 'observe'\nmax_body = '1KiB'";
    let proxy = start(scene, file);
    let large = json!({"op": "pay", "pad": "x".repeat(2000)});
    proxy.post("k").json(&large).send().assert_error(413, "body_too_large");
    proxy.keyless().json(&large).send().assert_fresh(201);
}

#[test]
fn what_lies_behind_a_soap_pointer_matches_nothing_and_is_a_gap() {
    for (when, status, gaps) in [
        ("'body.Envelope.Body.Ship' = true", 460, 0),
        ("'body.Envelope.Body.Ship.order' = true", 460, 0),
        ("'body.Envelope.Body.Ship.order' = 'express'", 201, 1),
        ("'body.Envelope.Body.Ship.order.dryRun' = true", 201, 1),
    ] {
        let scene = &Scene::embedded();
        let route = format!(
            "[[route]]\nmatch = 'POST /orders'\nwhen = {{ {when} }}\n\
             key.required = true\nerrors.key_required.status = 460"
        );
        let proxy = start(scene, &route);
        let body = envelope("", "<Ship><order href='#id0'/></Ship><r id='id0'>express</r>");
        assert_eq!(proxy.keyless().body("text/xml", body).send().status, status, "{when}");
        assert_gaps(&proxy, "unparsed_body", gaps);
    }
}

#[test]
fn a_write_that_may_have_missed_its_route_is_a_gap() {
    let scene = &Scene::embedded();
    let proxy = start(
        scene,
        "[[route]]\nmatch = 'POST /orders'\nwhen = { 'body.action' = 'order' }\ndedupe_by = ['ref']\n\
         [[route]]\nmatch = 'POST /orders'\nwhen = { 'body.ref' = 'later' }",
    );
    for (label, body, gaps) in [
        (FORM, "action=none&action=none&ref=A", 0),
        (FORM, r#"{"action": "order", "ref": "A"}"#, 1),
        (FORM, "action=none&action=order&ref=A", 2),
        ("application/json", r#"{"action": "x", "action": "order", "ref": "A"}"#, 3),
        (FORM, "action=none&action=order&ref=later", 4),
    ] {
        proxy.keyless().body(label, body).send().assert_fresh(201);
        assert_gaps(&proxy, "unparsed_body", gaps);
    }
}

#[test]
fn a_route_that_does_not_enforce_takes_no_write_that_also_names_another_operation() {
    let scene = &Scene::embedded();
    let proxy = start(
        scene,
        "[[route]]\nmatch = 'POST /api'\nwhen = { 'query.op' = ['list', 'find'] }\nmode = 'off'\n\
         [[route]]\nmatch = 'POST /api'\nwhen = { 'graphql.mutation' = 'like' }\nmode = 'observe'\n\
         [[route]]\nmatch = 'POST /api'\ndedupe_by = 'request'",
    );
    for (line, query, is_guarded) in [
        ("POST /api?op=list&op=find", "mutation { pay }", false),
        ("POST /api?op=list&op=pay", "mutation { pay }", true),
        ("POST /api", "mutation { a: like b: like }", false),
        ("POST /api", "mutation { like pay }", true),
    ] {
        let request = proxy.request(line).json(json!({ "query": query }));
        request.send().assert_fresh(201);
        assert_eq!(request.send().is_replay(), is_guarded, "{line} {query}");
    }
}

#[test]
fn a_path_parameter_or_mtom_s_media_type_takes_no_write_past_its_route() {
    let scene = &Scene::embedded();
    let proxy = start(
        scene,
        "[[route]]\nmatch = 'POST /api/{op}'\nwhen = { 'path.op' = 'order' }\ndedupe_by = 'request'\n\
         [[route]]\nmatch = 'POST /orders'\nwhen = { 'header.SOAPAction' = 'urn:Ship' }\n\
         dedupe_by = 'request'",
    );
    let mtom =
        r#"multipart/related; boundary=b; start-info="application/soap+xml; action=\"urn:Ship\"""#;
    for request in [
        proxy.request("POST /api/order;v=1").json("{}"),
        proxy.keyless().body(mtom, "--b\r\n\r\n<a/>\r\n--b--\r\n"),
    ] {
        let first = request.send().assert_fresh(201);
        request.send().assert_replays(&first);
    }
    let listed = proxy.admin("GET /records").send().text();
    assert!(listed.contains("when path.op=order") && !listed.contains("default"), "{listed}");
}

#[test]
fn a_key_that_a_wrong_label_hides_from_when_is_a_gap() {
    let scene = &Scene::embedded();
    let proxy =
        start(scene, "[[route]]\nmatch = 'POST /orders'\nwhen = { key = true }\nkey.field = 'o.k'");
    proxy.keyless().body("text/plain", r#"{"o": {"k": "a"}}"#).send().assert_fresh(201);
    proxy.keyless().body(FORM, "<o><k>a</k></o>").send().assert_fresh(201);
    assert_gaps(&proxy, "unparsed_body", 2);
}
