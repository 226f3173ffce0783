//! Which queries and bodies are the same request.

use crate::support::*;

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";

type Pair<'a> = (&'a str, &'a str, Retry);

#[track_caller]
fn assert_bodies(config: &str, media_type: &str, pairs: &[Pair]) {
    let scene = Scene::embedded();
    let proxy = scene.patient(config);
    let with = |body: &str| proxy.keyless().body(media_type, body);
    for &(first, second, expected) in pairs {
        assert_eq!(retry(with(first), with(second)), expected, "{first}, then {second}");
        assert_eq!(scene.upstream.writes().last().unwrap().body, first.as_bytes());
    }
    scene.assert_runs(pairs.len());
}

#[track_caller]
fn assert_queries(config: &str, pairs: &[Pair]) {
    let scene = Scene::embedded();
    let proxy = scene.patient(config);
    let with = |query| proxy.keyless().to(&format!("POST /orders?{query}"));
    for &(first, second, expected) in pairs {
        assert_eq!(retry(with(first), with(second)), expected, "{first}, then {second}");
    }
}

#[test]
fn the_spelling_of_json_does_not_matter() {
    let pairs = [
        (r#"{"a":1,"b":{"c":[2],"d":3}}"#, " {\r\n\t\"b\": {\"d\":3, \"c\":[ 2 ]}, \"a\": 1}\n"),
        ("\u{feff}{\"a\":1}", r#"{"a":1}"#),
        (r#"{"é":"a/b😀\n"}"#, r#"{"\u00e9":"\u0061\/b\ud83d\uDE00\u000A"}"#),
        ("[5000, 5000, 5000, 0.5]", "[5000.0, 5e3, 0.5E+4, 50e-2]"),
        ("[-0, 0.0]", "[0, -0e7]"),
        ("1e400", "10e399"),
    ];
    assert_bodies("", JSON, &pairs.map(|(first, second)| (first, second, Replayed)));
}

#[test]
fn every_json_value_matters() {
    let pairs = [
        ("9007199254740992", "9007199254740993"),
        (
            "123456789012345678901234567890123456789012",
            "123456789012345678901234567890123456789013",
        ),
        ("0.1", "0.10000000000000000000000001"),
        ("1e400", "1e401"),
        ("-1", "1"),
        ("[1,2]", "[2,1]"),
        (r#"{"a":null}"#, "{}"),
        (r#"{"a":1}"#, r#"{"a":"1"}"#),
        (r#"{"a":1}"#, r#"{"A":1}"#),
        (r#"["x"]"#, r#"["X"]"#),
        (r#"["ab","c"]"#, r#"["a","bc"]"#),
        ("[]", "{}"),
    ];
    assert_bodies("", JSON, &pairs.map(|(first, second)| (first, second, Reused)));
}

#[test]
fn the_media_type_decides_whether_a_body_is_read_as_json() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for (media_type, expected) in [
        ("Application/JSON; charset=utf-8", Replayed),
        ("application/merge-patch+json", Replayed),
        ("text/plain", Reused),
        ("application/octet-stream", Reused),
    ] {
        let with = |body| proxy.keyless().body(media_type, body);
        assert_eq!(retry(with("[1]"), with("[ 1 ]")), expected, "{media_type}");
        assert_eq!(retry(with("[1]"), with("[1]")), Replayed, "{media_type}");
    }
}

#[test]
fn json_that_is_broken_ambiguous_or_too_deep_is_compared_by_its_bytes_and_forwarded() {
    let nested = |depth, core| format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth));
    assert_bodies(
        "",
        JSON,
        &[
            (r#"{"a":1"#, r#"{"a":1"#, Replayed),
            (r#"{"a":1"#, r#"{"a": 1"#, Reused),
            (r#"{"a":1,"a":2}"#, r#"{"a":1,"a":2}"#, Replayed),
            (r#"{"a":1,"a":2}"#, r#"{"a":1, "a":2}"#, Reused),
            (r#"{"a":1,"\u0061":2}"#, r#"{"a":2}"#, Reused),
            (&nested(128, "1"), &nested(128, " 1"), Replayed),
            (&nested(129, "1"), &nested(129, " 1"), Reused),
            (&nested(50_000, "1"), &nested(50_000, "1"), Replayed),
        ],
    );
}

const PARAMETERS: &[Pair] = &[
    ("a=1&b=2", "b=2&a=1", Replayed),
    ("a=x+y&%62=%c3%a9", "%61=x%20y&b=%C3%A9", Replayed),
    ("a=1&b=0&a=2", "b=0&a=1&a=2", Replayed),
    ("a=1&a=2", "a=2&a=1", Reused),
    ("a=1", "a=2", Reused),
    ("a=1", "A=1", Reused),
    ("a=1", "a=1&b=", Reused),
    ("a=1&b=2", "a=1%26b%3D2", Reused),
    ("a=x+y", "a=x%2By", Reused),
    ("a=%FE", "a=%FF", Reused),
];

#[test]
fn a_query_is_compared_by_its_names_and_values() {
    assert_queries("", PARAMETERS);
}

#[test]
fn a_form_is_compared_like_a_query() {
    assert_bodies("", FORM, PARAMETERS);
}

#[test]
fn a_compressed_body_is_compared_decoded_and_forwarded_as_sent() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for (coding, encode) in [("gzip", gzip as fn(&'static str) -> _), ("deflate", deflate)] {
        let packed =
            |body| proxy.keyless().body(JSON, encode(body)).header("Content-Encoding", coding);
        assert_eq!(retry(packed("[1]"), proxy.keyless().json("[ 1.0 ]")), Replayed, "{coding}");
        assert_eq!(retry(packed("[1]"), packed("[2]")), Reused, "{coding}");
        let call = scene.upstream.writes().pop().unwrap();
        assert_eq!((call.header("Content-Encoding"), &call.body), (Some(coding), &encode("[1]")));
    }
}

#[test]
fn how_a_body_is_framed_does_not_matter() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let chunked = proxy.keyless().chunked("2\r\n[1\r\n3\r\n,2]\r\n0\r\n\r\n");
    assert_eq!(retry(chunked, proxy.keyless().json("[1,2]")), Replayed);
    assert_eq!(scene.upstream.writes()[0].body, b"[1,2]");
}

#[test]
fn an_exact_comparison_takes_the_bytes() {
    let pairs = [("[1]", "[1]", Replayed), ("[1]", "[ 1]", Reused)];
    assert_bodies("defaults.compare.body = 'exact'", JSON, &pairs);
}

#[test]
fn the_case_of_names_can_be_ignored_except_below_chosen_paths() {
    let config = "defaults.compare = { ignore_name_case = true, keep_name_case = ['metadata'] }";
    assert_bodies(
        config,
        JSON,
        &[
            (r#"{"Ship":[{"City":"x"}]}"#, r#"{"ship":[{"CITY":"x"}]}"#, Replayed),
            (r#"{"a":"x"}"#, r#"{"A":"X"}"#, Reused),
            (r#"{"Metadata":{"k":1}}"#, r#"{"metadata":{"k":1}}"#, Replayed),
            (r#"{"Metadata":{"k":{"n":1}}}"#, r#"{"Metadata":{"k":{"N":1}}}"#, Reused),
            // One name twice, as names are compared here, so the bytes decide.
            (r#"{"a":1,"A":2}"#, r#"{"A":2,"a":1}"#, Reused),
        ],
    );
    assert_bodies(config, FORM, &[("City=x", "city=x", Replayed), ("city=x", "city=X", Reused)]);
    assert_queries(config, &[("City=x", "city=x", Reused)]);
}

#[test]
fn the_case_of_chosen_values_can_be_ignored() {
    let config = "defaults.compare.ignore_value_case = ['kind', 'items.*.unit']";
    assert_bodies(
        config,
        JSON,
        &[
            (r#"{"kind":"Box"}"#, r#"{"kind":"BOX"}"#, Replayed),
            (r#"{"items":[{"unit":"kg"}]}"#, r#"{"items":[{"unit":"KG"}]}"#, Replayed),
            (r#"{"kind":"Box"}"#, r#"{"kind":"Bag"}"#, Reused),
            (r#"{"name":"Box"}"#, r#"{"name":"BOX"}"#, Reused),
        ],
    );
    assert_bodies(config, FORM, &[("kind=Box", "kind=BOX", Replayed), ("n=a", "n=A", Reused)]);
}

#[test]
fn chosen_fields_can_be_ignored() {
    let config = "defaults.compare.ignore = ['at', 'items.*.trace', 'hops.0']";
    assert_bodies(
        config,
        JSON,
        &[
            (r#"{"at":1,"n":1}"#, r#"{"at":{"s":2},"n":1}"#, Replayed),
            (r#"{"at":1,"n":1}"#, r#"{"n":1}"#, Replayed),
            (r#"{"at":1,"n":1}"#, r#"{"at":1,"n":2}"#, Reused),
            (r#"{"AT":1}"#, r#"{"AT":2}"#, Reused),
            (r#"{"x":{"at":1}}"#, r#"{"x":{"at":2}}"#, Reused),
            (r#"{"items":[{},{"trace":1}]}"#, r#"{"items":[{},{"trace":2}]}"#, Replayed),
            (r#"{"hops":[1,5]}"#, r#"{"hops":[2,5]}"#, Replayed),
            (r#"{"hops":[1,5]}"#, r#"{"hops":[1,6]}"#, Reused),
        ],
    );
    assert_bodies(config, FORM, &[("at=1&n=1", "n=1&at=2", Replayed), ("n=1", "n=2", Reused)]);
}

#[test]
fn field_paths_follow_the_case_of_names() {
    let config = "defaults.compare = { ignore_name_case = true, ignore = ['sentAt'] }";
    assert_bodies(config, JSON, &[(r#"{"SentAt":1}"#, r#"{"sentat":2}"#, Replayed)]);
}

#[test]
fn some_or_all_of_the_query_can_be_ignored() {
    let some = [("ts=1&a=1", "a=1&%74s=2", Replayed), ("ts=1&a=1", "ts=1&a=2", Reused)];
    assert_queries("defaults.compare.ignore_query = ['ts']", &some);
    assert_queries("defaults.compare.ignore_query = ['*']", &[("a=1", "b=2", Replayed)]);
}

#[test]
fn only_the_listed_headers_must_match() {
    let scene = Scene::embedded();
    let proxy = scene.patient("defaults.compare.headers = ['Stripe-Account']");
    let with = |name, value| proxy.keyless().header(name, value);
    assert_eq!(retry(with("Stripe-Account", "a"), with("stripe-account", "a")), Replayed);
    assert_eq!(retry(with("Stripe-Account", "a"), with("Stripe-Account", "b")), Reused);
    assert_eq!(retry(with("Stripe-Account", "a"), proxy.keyless()), Reused);
    assert_eq!(retry(with("User-Agent", "a"), with("User-Agent", "b")), Replayed);
}
