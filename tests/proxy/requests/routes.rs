//! Which requests are guarded, by which policy, and under which key.

use crate::support::*;

#[test]
fn with_no_settings_every_write_with_a_key_is_guarded_and_nothing_else() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let twice = |method| {
        let request = proxy.request(&format!("{method} /anything"));
        retry(request.clone(), request)
    };
    assert_eq!(["POST", "PUT", "PATCH", "DELETE", "PURGE"].map(twice), [Replayed; 5]);
    assert_eq!(["GET", "OPTIONS"].map(twice), [Ran; 2]);
    assert_eq!(as_keyed(proxy.keyless(), proxy.keyless()), Ran);
}

#[test]
fn a_route_overrides_the_defaults_setting_by_setting_and_a_list_whole() {
    let scene = Scene::embedded();
    let proxy = scene.patient(
        "[defaults]\nkey.required = true\nkey.max_length = 3\nkey.headers = ['A', 'B']
        [[route]]\nmatch = ['POST /one', 'PUT /two']\nkey.headers = ['C']",
    );
    for line in ["POST /one", "PUT /two"] {
        proxy.request(line).header("C", "abc").send().assert_fresh(201);
        proxy.request(line).header("C", "abcd").send().assert_error(400, "key_invalid");
        proxy.request(line).header("A", "abc").send().assert_error(400, "key_required");
    }
    proxy.request("PUT /one").header("A", "abc").send().assert_fresh(201);
    proxy.request("PUT /one").header("C", "abc").send().assert_error(400, "key_required");
}

#[test]
fn the_most_specific_route_wins_in_whatever_order_they_are_written() {
    // Each route answers to a key header of its own.
    let mut routes = [("/a/{*rest}", "Tail"), ("/a/{id}", "Parameter"), ("/a/new", "Literal")];
    for _ in 0..2 {
        let route =
            |(path, key)| format!("[[route]]\nmatch = 'POST {path}'\nkey.headers = ['{key}']\n");
        let scene = Scene::embedded();
        let proxy = scene.patient(&routes.map(route).concat());
        for (path, key) in [("/a/new", "Literal"), ("/a/7", "Parameter"), ("/a/new/7", "Tail")] {
            let write = proxy.request(&format!("POST {path}")).header(key, "k");
            assert_eq!(as_keyed(write.clone(), write), Replayed, "{path}");
        }
        routes.reverse();
    }
}

#[test]
fn what_is_off_passes_through_whatever_its_key_and_size() {
    let scene = Scene::embedded();
    let proxy = scene.patient(
        "[defaults]\nmode = 'off'\nmax_body = '1B'\nkey.required = true
        [[route]]\nmatch = 'POST /on'\nmode = 'enforce'",
    );
    assert_eq!(retry(proxy.keyless(), proxy.keyless()), Ran);
    proxy.keyless().send().assert_fresh(201);
    assert_eq!(retry(proxy.request("POST /on"), proxy.request("POST /on")), Replayed);
}

#[test]
fn no_spelling_of_a_path_escapes_its_route_or_makes_a_second_record() {
    let scene = Scene::embedded();
    let proxy = scene.patient(
        "defaults.mode = 'off'\n[[route]]\nmatch = 'POST /deals/{id}/docs'\nmode = 'enforce'",
    );
    for path in [
        "/DEALS/a1/Docs",
        "/deals/a1/docs/",
        "//deals///a1/docs",
        "/deals/./a1/x/../docs",
        "/../deals/a1/%2e/docs",
        "/deals;/a1/docs;jsessionid=9",
        "/%64eals/%61%31/d%6Fcs",
    ] {
        let odd = proxy.request(&format!("POST {path}"));
        assert_eq!(retry(odd, proxy.request("POST /deals/a1/docs")), Replayed, "{path}");
        assert_eq!(scene.upstream.writes().last().unwrap().target, path);
    }
    let to = |path| proxy.request(&format!("POST {path}"));
    assert_eq!(retry(to("/deals;v=1/a1;x/docs"), to("/deals/a1/docs")), Reused);
}

#[test]
fn a_record_belongs_to_one_method_and_one_concrete_path() {
    let scene = Scene::embedded();
    let proxy = scene.patient("[[route]]\nmatch = ['POST /deals/{id}', 'POST /files/{*rest}']");
    for (first, second, expected) in [
        ("POST /deals/1", "POST /deals/2", Ran),
        ("POST /deals/ab", "POST /deals/AB", Ran),
        ("POST /files/a/b", "POST /files/a/B", Ran),
        ("POST /files/a/b", "POST /files/a%2Fb", Ran),
        ("POST /unrouted", "POST /Unrouted", Ran),
        ("POST /unrouted", "PUT /unrouted", Ran),
        ("POST /unrouted", "POST //unr%6futed/", Replayed),
    ] {
        assert_eq!(retry(proxy.request(first), proxy.request(second)), expected, "{second}");
    }
}

#[test]
fn a_key_is_the_same_bare_or_quoted_and_in_either_header() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let other_header = |key| proxy.keyless().header("x-idempotency-key", key);
    assert_eq!(as_keyed(proxy.post("a"), proxy.post("\"a\"")), Replayed);
    assert_eq!(as_keyed(proxy.post(r#"b"\c"#), proxy.post(r#""b\"\\c""#)), Replayed);
    assert_eq!(as_keyed(proxy.post("d"), other_header("d")), Replayed);
    assert_eq!(
        as_keyed(proxy.post("e"), other_header("\"e\"").header("Idempotency-Key", "e")),
        Replayed
    );
    assert_eq!(as_keyed(proxy.post("f"), proxy.post("F")), Ran);
}

#[test]
fn an_empty_header_is_no_key() {
    let scene = Scene::embedded();
    let proxy = scene.patient("[[route]]\nmatch = 'POST /strict'\nkey.required = true");
    assert_eq!(as_keyed(proxy.post(""), proxy.post("")), Ran);
    assert_eq!(
        as_keyed(proxy.post("").header("X-Idempotency-Key", "k"), proxy.post("k")),
        Replayed
    );
    proxy.post("").to("POST /strict").send().assert_error(400, "key_required");
}

#[test]
fn two_keys_that_differ_are_refused() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for name in ["Idempotency-Key", "X-Idempotency-Key"] {
        proxy.post("a").another(name, "b").send().assert_error(400, "key_invalid");
    }
    scene.assert_runs(0);
}

#[test]
fn the_length_of_a_key_is_counted_in_characters() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for letter in ["a", "é", "🔑"] {
        proxy.post(letter.repeat(255)).send().assert_fresh(201);
        proxy.post(letter.repeat(256)).send().assert_error(400, "key_invalid");
    }
}
