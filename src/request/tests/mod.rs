mod golden;
mod graphql;
mod limits;
mod outline;
mod properties;
mod wrapped;
mod xml;

use http::Request;

use super::{body::fields, *};
use crate::{
    base::{
        body::{coding::Coding, input::Input},
        digest::CallId,
        headers::from_pairs,
    },
    config::test_routes,
    internals,
};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const UPLOAD: &str = "multipart/form-data; boundary=b";

/// The write that a guarded request makes. With no `caller`, its credentials name one.
pub fn write_of(
    routes: &Routes,
    space: &AddressSpace,
    request: &Request<&[u8]>,
    caller: Option<Caller>,
    call: CallId,
) -> Write {
    let matched = routes.select(request.method().clone(), request.into()).unwrap();
    let classified = classify(&matched, request.into(), &input_of(request)).unwrap();
    let Class::Guard(guarded) = classified.class else { panic!("it is not guarded") };
    let policy = &classified.route.policy.caller;
    let caller = caller.unwrap_or_else(|| Caller::by_credentials(policy, request.into()));
    Write::new(space, *guarded, request.into(), caller, call)
}

fn input_of<'a>(request: &'a Request<&[u8]>) -> Input<'a> {
    Input::new(request.body(), Coding::Identity, 1 << 20)
}

fn post<'a>(
    target: &str,
    headers: &[(&str, &str)],
    media_type: &str,
    body: &'a [u8],
) -> Request<&'a [u8]> {
    let mut request = Request::post(target).body(body).unwrap();
    *request.headers_mut() = from_pairs(&[headers, &[("content-type", media_type)]].concat());
    request
}

/// In the namespace `shop`.
fn write(file: &str, request: &Request<&[u8]>) -> Write {
    let space = AddressSpace { namespace: "shop".into(), ..AddressSpace::default() };
    write_of(&test_routes(file), &space, request, None, CallId([0; 16]))
}

/// `policy` is the content of `[defaults]`.
fn reader(policy: &str, media_type: &str) -> impl Fn(&[u8]) -> ParsedBody + use<> {
    let routes = test_routes(&format!("[defaults]\n{policy}"));
    let headers = from_pairs(&[("content-type", media_type)]);
    move |body| Sample(&headers, body).read(&routes.default).unwrap()
}

/// `policy` is the content of `[defaults]`.
fn message(policy: &str, media_type: &str, body: &[u8]) -> Message {
    let (routes, request) =
        (test_routes(&format!("[defaults]\n{policy}")), post("/", &[], media_type, body));
    routes.default.read((&request).into(), &input_of(&request)).unwrap()
}

/// Asserts that two bodies have one fingerprint exactly when they are in one group.
#[track_caller]
fn assert_groups(policy: &str, media_type: &str, groups: &[&[&str]]) {
    let read = reader(policy, media_type);
    let numbered =
        groups.iter().enumerate().flat_map(|(n, group)| group.iter().map(move |it| (n, it)));
    let digests: Vec<_> =
        numbered.map(|(n, body)| (n, body, read(body.as_bytes()).digest)).collect();
    for (group, body, digest) in &digests {
        for (other_group, other, other_digest) in &digests {
            assert_eq!(digest == other_digest, group == other_group, "{body:?} and {other:?}");
        }
    }
}

fn upload(parts: &[(&str, &str)]) -> String {
    let part = |(head, content): &(_, _)| {
        format!("--b\r\nContent-Disposition: form-data; {head}\r\n\r\n{content}\r\n")
    };
    parts.iter().map(part).collect::<String>() + "--b--\r\n"
}

#[test]
fn json_values_are_told_apart() {
    let groups: &[&[&str]] = &[
        &["1", "1.0", "\u{feff} 10e-1\r\n"],
        &[r#""1""#, r#""\u0031""#],
        &["9007199254740993"],
        &["9007199254740992"],
        &["0.1"],
        &["0.1000000000000000000000000000000000001"],
        &[r#""😀""#, r#""\ud83d\uDE00""#],
        &[r#""\ud83d""#, r#" "\uD83D""#],
        &[r#""\ud83e""#],
        &[r#""\ud83d\u0041""#, r#""\ud83dA""#],
        &["{}"],
        &["[]"],
        &[r#"{"a":null}"#],
        &[r#"["a","b"]"#],
        &[r#"["ab"]"#],
        &["[[1],2]"],
        &["[[1,2]]"],
        &[r#"{"longer name 1":1,"longer name 2":2}"#, r#"{"longer name 2":2,"longer name 1":1}"#],
        &[r#"{"a":1,"a\u0000":2}"#, r#"{"a\u0000":2,"a":1}"#],
    ];
    assert_groups("", JSON, groups);
}

#[test]
fn ambiguous_json_is_compared_as_bytes_but_is_well_formed() {
    let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    let read = reader("compare.ignore_name_case = true\ncompare.ignore = ['x']", JSON);
    for (body, by_meaning, well_formed) in [
        (nested(128), true, true),
        (nested(129), false, true),
        (nested(100_000), false, true),
        ("[".repeat(100_000), false, false),
        (r#"{"a":1,"\u0061":1}"#.into(), false, true),
        (r#"{"a":1,"A":1}"#.into(), false, true),
        (r#"{"x":1,"x":1}"#.into(), false, true),
        (r#"{"a":1,}"#.into(), false, false),
        ("\"a\tb\"".into(), false, false),
        ("1 2".into(), false, false),
    ] {
        let (plain, padded) = (read(body.as_bytes()), read(format!("{body} ").as_bytes()));
        assert_eq!(
            (plain.digest == padded.digest, plain.shape.is_well_formed),
            (by_meaning, well_formed),
            "{body:.20}"
        );
    }
}

#[test]
fn wildcards_and_names_combine() {
    let policy = "compare.ignore = ['*.t', 'a.u', 'list.1']\ncompare.ignore_value_case = ['a']";
    let groups: &[&[&str]] = &[
        &[r#"{"a":{"v":"x"}}"#, r#"{"a":{"v":"X","t":1,"u":2}}"#],
        &[r#"{"b":{"v":"x"}}"#, r#"{"b":{"v":"x","t":1}}"#],
        &[r#"{"b":{"v":"x","u":2}}"#],
        &[r#"{"b":{"v":"X"}}"#],
        &[r#"{"list":[0]}"#, r#"{"list":[0,1]}"#],
        &[r#"{"list":[0,1,2]}"#, r#"{"list":[0,9,2]}"#],
    ];
    assert_groups(policy, JSON, groups);
}

#[test]
fn form_names_follow_the_case_rules_and_bytes_stay_bytes() {
    let policy = "compare.ignore_name_case = true\ncompare.keep_name_case = ['Meta']";
    let groups: &[&[&str]] = &[
        &["a[b]=1&c=x+y", "C=x%20y&&A%5BB%5D=%31"],
        &["meta[K]=1", "META[K]=1"],
        &["meta[k]=1"],
        &["meta.K=1", "Meta.K=1"],
        &["meta.k=1"],
        &["a=1&a=2&b", "b=&a=1&A=2"],
        &["a=2&a=1&b"],
        &["a=%FE"],
        &["a=%FF"],
        &["a=%2B"],
        &["a=+"],
    ];
    assert_groups(policy, FORM, groups);
}

#[test]
fn an_uploads_names_are_read_in_every_spelling() {
    let groups: &[&[&str]] = &[
        &[
            &upload(&[(r#"name="f"; filename="é%22.txt""#, "x")]),
            &upload(&[(r#"FILENAME="é\".txt" ;name = f;"#, "x")]),
            &upload(&[("name=f; filename=other; filename*=UTF-8''%C3%A9%22.txt", "x")]),
            &upload(&[(
                "name=f; filename*=iso-8859-1'fr'%E9%22.txt\r\nContent-Type: TEXT/plain; a=b",
                "x",
            )]),
        ],
        &[
            &upload(&[("name=f", "x")]),
            &format!("preamble\r\n{}epilogue", upload(&[("name=f", "x")])),
        ],
        &[&upload(&[(r#"name=f; filename="""#, "x")])],
        &[&upload(&[(r#"name=f; filename="a\b""#, "x")])],
        &[&upload(&[(r#"name=f; filename="ab""#, "x")])],
        &[
            &upload(&[("name=f", "x\r\n")]),
            &upload(&[("name=f\r\nContent-Transfer-Encoding: Binary", "x\r\n")]),
        ],
        &[&upload(&[("name=f\r\nContent-Transfer-Encoding: quoted-printable", "x")])],
        &[&upload(&[("name=f", "1"), ("name=f", "2")])],
        &[&upload(&[("name=f", "2"), ("name=f", "1")])],
    ];
    assert_groups("", UPLOAD, groups);
}

#[test]
fn a_part_without_a_body_does_not_swallow_the_next() {
    let empty = |amount| upload(&[("name=note", ""), ("name=amount", amount)]);
    let bare = |amount| empty(amount).replace("\r\n\r\n\r\n", "\r\n\r\n");
    let groups: &[&[&str]] = &[&[&empty("1"), &bare("1")], &[&empty("2"), &bare("2")]];
    assert_groups("compare.ignore = ['note']", UPLOAD, groups);

    let body = reader("key.field = 'note'", UPLOAD)(bare("1").as_bytes());
    assert!(body.field(&"note".parse().unwrap()).is_none());
}

#[test]
fn an_upload_that_parsers_could_disagree_on_is_malformed() {
    let (read, good) = (reader("", UPLOAD), upload(&[("name=f", "x")]));
    assert!(read(good.as_bytes()).shape.is_well_formed);
    for body in [
        good.replace("--b--\r\n", ""),
        good.replace("--b--", "--b--more"),
        good.repeat(2),
        upload(&[("name=f", "x\r\n--bx")]),
        upload(&[("name=f; name=g", "x")]),
        upload(&[("filename=f", "x")]),
        upload(&[("name=\"f", "x")]),
        upload(&[("name=f;\r\n filename=\"c:x\"", "x")]),
        upload(&[("name=f\r\nContent-Type: a/b\r\nContent-Type: c/d", "x")]),
        upload(&[(&format!("name={}", "f".repeat(20_000)), "x")]),
    ] {
        assert!(!read(body.as_bytes()).shape.is_well_formed, "{body:.200}");
        internals::check_multipart(body.as_bytes());
    }
}

#[test]
fn a_field_has_one_value_in_any_syntax() {
    let path = "order.id".parse().unwrap();
    let value = |media_type, body: &str| {
        let read = reader("key.field = 'order.id'\ncompare.ignore = ['order']", media_type);
        read(body.as_bytes())
            .fields
            .get(&path)
            .map(|it| fields::Value { literal: None, ..it.clone() })
    };
    let in_json = |id: &str| value(JSON, &format!(r#"{{"order": {{"id": {id}}}}}"#));
    let expected = in_json("123");
    assert_eq!(expected.as_ref().unwrap().text.as_deref(), Some("123"));
    for id in [r#""123""#, "1.23e2", r#"123, "id": "123""#, r#"123, "x": 1, "x": 2"#] {
        assert_eq!(in_json(id), expected, "{id}");
    }
    assert_eq!(value(FORM, "order.id=123"), expected);
    assert_eq!(value(UPLOAD, &upload(&[("name=order.id", "123")])), expected);
    assert_eq!([in_json("null"), in_json(r#""""#), in_json("123,")], [None, None, None]);
    assert_eq!(in_json(r#"123, "id": 124"#).unwrap().text, None);
    assert_eq!(in_json(&"1".repeat(5000)).unwrap().text, None);
}

#[test]
fn a_repeated_field_is_not_the_same_write_as_a_single_one() {
    let routes = test_routes("defaults.dedupe_by = ['item']");
    for (media_type, first, second, is_same) in [
        (FORM, "item=a", "item=a&other=b", true),
        (FORM, "item=a", "item=a&item=a", false),
        (FORM, "item=a&item=a&item=b", "item=a&item=b&item=b", false),
        (JSON, r#"{"item":"a"}"#, r#"{"item":"a","item":null}"#, false),
    ] {
        let headers = from_pairs(&[("content-type", media_type)]);
        let bodies = [first, second].map(|body| Sample(&headers, body.as_bytes()));
        assert_eq!(share_a_keyless_record(&routes.default, bodies), is_same, "{second}");
    }
}
