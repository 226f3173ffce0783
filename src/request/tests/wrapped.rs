//! A message means the same in any wrapping.

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::{JSON, UPLOAD, assert_groups, input_of, message, post, upload, write};
use crate::{base::xmlrpc, internals};

const RELATED: &str = "multipart/related; boundary=b; start=\"<root>\"";

fn related(parts: &[(&str, &str)]) -> String {
    let part = |(id, content): &(_, _)| {
        format!("--b\r\nContent-ID: <{id}>\r\nContent-Type: text/xml\r\n\r\n{content}\r\n")
    };
    parts.iter().map(part).collect::<String>() + "--b--\r\n"
}

fn call(params: &str) -> String {
    format!(
        "<methodCall><methodName>pay</methodName><params><param>{params}</param></params></methodCall>"
    )
}

#[test]
fn an_attachment_counts_by_its_content_and_its_place() {
    let root = |a: &str, b: &str| {
        format!("<Envelope><Body><Op><a href='cid:{a}'/><b>cid:{b}</b></Op></Body></Envelope>")
    };
    let groups: &[&[&str]] = &[
        &[
            &related(&[("root", &root("1", "2")), ("1", "x"), ("2", "y")]),
            &related(&[("q", "y"), ("root", &root("p%40h", "q")), ("p@h", "x")]),
        ],
        &[&related(&[("root", &root("2", "1")), ("1", "x"), ("2", "y")])],
        &[
            &related(&[("root", &root("1", "2")), ("1", "x"), ("2", "y"), ("3", "loose")]),
            &related(&[("root", &root("1", "2")), ("4", "loose"), ("1", "x"), ("2", "y")]),
        ],
        &[&related(&[("root", &root("1", "2")), ("1", "x"), ("2", "y"), ("3", "other")])],
    ];
    assert_groups("preset = 'soap'", RELATED, groups);
    let digest = |label, body: &str| message("preset = 'soap'", label, body.as_bytes()).body.digest;
    assert_eq!(
        digest(RELATED, &related(&[("root", &root("", ""))])),
        digest("text/xml", &root("", ""))
    );
}

#[test]
fn a_graphql_file_counts_by_its_content_and_its_place() {
    let form = |map: &str, files: [(&str, &str); 2]| {
        let operations = r#"{"query": "mutation { a }", "variables": {"files": [null, null]}}"#;
        upload(&[("name=operations", operations), ("name=map", map), files[0], files[1]])
    };
    let [both, swapped] = [[0, 1], [1, 0]]
        .map(|[a, b]| format!(r#"{{"a": ["variables.files.{a}"], "b": ["variables.files.{b}"]}}"#));
    let groups: &[&[&str]] = &[
        &[
            &form(&both, [("name=a", "x"), ("name=b", "y")]),
            &form(&swapped, [("name=b", "x"), ("name=a", "y")]),
        ],
        &[&form(&swapped, [("name=a", "x"), ("name=b", "y")])],
        &[&form(r#"{"a": ["nowhere"]}"#, [("name=a", "x"), ("name=b", "y")])],
        &[&form(r#"{"a": ["nowhere"]}"#, [("name=a", "z"), ("name=b", "y")])],
        &[&form(r#"{"a": ["nowhere"]}"#, [("name=a", "x"), ("name=b", "z")])],
        &[&form(r#"{"a": ["elsewhere"]}"#, [("name=a", "x"), ("name=b", "y")])],
    ];
    assert_groups("preset = 'graphql'", UPLOAD, groups);
}

#[test]
fn xml_rpc_is_compared_as_its_twin() {
    let member =
        |name, value| format!("<member><name>{name}</name><value>{value}</value></member>");
    let of = |members: [String; 2]| {
        call(&format!("<value>\r\n<struct>{}</struct></value>", members.concat()))
    };
    let groups: &[&[&str]] = &[
        &[
            &of([member("a", "x"), member("b", "<i4>+1</i4>")]),
            &of([member("b", "<int> 1 </int>"), member("a", "<string>x</string>")]),
        ],
        &[&of([member("a", "x"), member("b", "1")])],
        &[&of([member("a", " x"), member("b", "1")])],
        &[&of([member("a", "x"), member("b", "<boolean>1</boolean>")])],
        &[&of([member("a", "1"), member("a", "2")])],
        &[&of([member("a", "2"), member("a", "1")])],
        &[
            &call("<value><base64>YW\nJj</base64></value>"),
            &call("<value><base64>YWJj</base64></value>"),
        ],
    ];
    assert_groups("preset = 'xmlrpc'", "text/xml", groups);
}

/// Each was guarded by its key, as one body with no operation.
#[test]
fn a_wrapped_write_is_also_looked_for_where_its_whole_body_put_it() {
    let envelope = related(&[("root", "<Envelope><Body><Op/></Body></Envelope>")]);
    for (preset, label, body, unread) in [
        ("soap", RELATED, &*envelope, "no envelope"),
        ("jsonrpc", JSON, r#"[{"id": 1, "method": "pay"}]"#, "{}"),
        ("graphql", JSON, r#"{"query": "\"Pays\" mutation { pay }"}"#, "{}"),
    ] {
        let file = format!("defaults.preset = '{preset}'");
        let [request, unread] =
            [body, unread].map(|it| post("/", &[("idempotency-key", "k")], label, it.as_bytes()));
        let (today, then) = (write(&file, &request), write(&file, &unread).id);
        assert!(today.id != then && today.origin.may_have_moved((&request).into()), "{preset}");
        let former = today.origin.addresses((&request).into(), &input_of(&request)).unwrap();
        assert!(former.records.iter().any(|it| it.id == then), "{preset}");
    }
}

#[test]
fn an_event_is_also_looked_for_with_its_count_of_deliveries() {
    let request =
        post("/", &[("stripe-signature", "t=1")], JSON, br#"{"id": 1, "pending_webhooks": 2}"#);
    let [today, then] = ["", "compare.ignore = []"]
        .map(|it| write(&format!("[defaults]\npreset = 'webhook'\n{it}"), &request));
    assert!(today.id != then.id && today.origin.may_have_moved((&request).into()));
    let former = today.origin.addresses((&request).into(), &input_of(&request)).unwrap();
    assert!(former.records.iter().any(|it| it.id == then.id));
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "[ -~é\n]{0,9}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            btree_map("[a-c<\"]{0,2}", inner, 0..4).prop_map(Value::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(20), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_value_comes_back_from_xml_rpc(value in value()) {
        let twin: Value = serde_json::from_str(&xmlrpc::to_json(&call(&xmlrpc::value(value.to_string().as_bytes()).unwrap())).unwrap()).unwrap();
        prop_assert_eq!(twin, json!({ "methodName": "pay", "params": [value] }));
    }

    #[test]
    fn a_batch_is_its_calls_in_order_whatever_their_ids(params in vec(value(), 2..5), first_id in 0..100_usize) {
        let digest = |params: &[Value], first_id: usize| {
            let calls = Value::from_iter(params.iter().zip(first_id..).map(|(it, id)| json!({ "id": id, "method": "m", "params": it })));
            message("preset = 'jsonrpc'", JSON, calls.to_string().as_bytes()).body.digest
        };
        let reversed = Vec::from_iter(params.iter().rev().cloned());
        prop_assert_eq!(digest(&params, first_id), digest(&params, 0));
        prop_assert_eq!(digest(&reversed, 0) == digest(&params, 0), reversed == params);
    }

    #[test]
    fn any_pieces_of_messages_break_no_rule(
        body in r#"(</?(methodCall|params|param|value|struct|member|name|int)>|--b\r\n|--b--|Content-Type: text/xml\r\n|\r\n|cid:é|data:|"(id|method|result|query)":|[\[\]{},1"]){0,14}"#
    ) {
        internals::check_wrapped(body.as_bytes());
    }
}
