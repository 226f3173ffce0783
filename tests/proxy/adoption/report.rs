//! The report of observe mode.

use super::*;

#[track_caller]
fn assert_endpoint(report: &Value, name: &str, expected: Value) {
    let found = report["endpoints"].as_array().unwrap().iter().find(|it| it["endpoint"] == name);
    let found = found.unwrap_or_else(|| panic!("no {name} in {report}"));
    for (member, value) in expected.as_object().unwrap() {
        assert_eq!(&found[member], value, "{member} of {found}");
    }
}

#[test]
fn ids_are_folded_and_a_repeat_is_the_same_callers_same_request() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    let pay = |id: &str| proxy.keyless().to(&format!("POST /orders/{id}/pay")).bearer("ann");
    for request in [
        pay("17"),
        pay("17").json(r#"{ "amount": 1.0 }"#),
        pay("17").json(r#"{"amount": 2}"#),
        pay("17").bearer("bob"),
        pay("17").header("X-Shop-Token", "cy"),
        pay("0f8fad5b-d9cb-469f-a165-70867728950e"),
    ] {
        request.send().assert_fresh(201);
    }
    proxy.request("GET /orders").send();
    let report = report(&scene, &proxy);
    assert_eq!(report["endpoints"].as_array().unwrap().len(), 1);
    let expected = json!({ "writes": 6, "keyed": 0, "repeats": 1, "differs": {} });
    assert_endpoint(&report, "POST /orders/{id}/pay", expected);
}

#[test]
fn one_url_is_split_by_its_operation() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    let post = || proxy.request("POST /api");
    for try_number in 0..2 {
        post().body("text/xml", soap("PlaceOrder")).send();
        post().json(rpc("order.cancel", try_number)).send();
        post().json(json!({ "query": "mutation { pay(id: 1) { ok } }" })).send();
        post().json(json!({ "query": "{ orders { id } }" })).send();
        post().json(json!({ "query": "red mugs" })).send();
    }
    let report = report(&scene, &proxy);
    for operation in [" PlaceOrder", " order.cancel", " pay", " query", ""] {
        let name = format!("POST /api{operation}");
        assert_endpoint(&report, &name, json!({ "writes": 2, "repeats": 1 }));
    }
    assert_endpoint(&report, "POST /api query", json!({ "verdict": "read" }));
}

#[test]
fn a_write_is_judged_by_the_route_that_its_body_chooses() {
    let scene = Scene::embedded();
    let route = |method, policy| {
        format!(
            "[[route]]\nmatch = 'POST /rpc'\nwhen = {{ 'body.method' = '{method}' }}\n{policy}\n"
        )
    };
    let file = route("pay", "key.required = true") + &route("refund", "mode = 'observe'");
    let proxy = start(&scene, &file);
    proxy.request("POST /rpc").json(rpc("pay", 1)).send().assert_error(400, "key_required");
    (0..2).for_each(|_| _ = proxy.request("POST /rpc").json(rpc("refund", 1)).send());
    let endpoints = &report(&scene, &proxy)["endpoints"];
    assert_eq!((endpoints.as_array().unwrap().len(), &endpoints[0]["repeats"]), (1, &json!(1)));
    assert_eq!(endpoints[0]["would_refuse"], json!({}));
}

#[test]
fn only_good_evidence_makes_a_retry() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    let to = |line: &str| proxy.keyless().to(line);
    for line in ["POST /orders", "POST /getaways", "PUT /settings", "POST /orders/search"] {
        retry_after_failure(&scene, &to(line), &to(line));
    }
    let vote = |agent| to("POST /votes").header("User-Agent", agent);
    retry_after_failure(&scene, &vote("one browser"), &vote("another"));
    (0..10).for_each(|_| _ = to("POST /jobs/7/status").send());
    for job in 0..4 {
        (0..3).for_each(|_| _ = to(&format!("POST /exports/{job}/check")).send());
    }
    let report = report(&scene, &proxy);
    for (name, verdict) in [
        ("POST /orders", "retries"),
        ("POST /getaways", "retries"),
        ("PUT /settings", "unclear"),
        ("POST /orders/search", "read"),
        ("POST /votes", "unclear"),
        ("POST /jobs/{id}/status", "polling"),
        ("POST /exports/{id}/check", "unclear"),
    ] {
        assert_endpoint(&report, name, json!({ "verdict": verdict }));
    }
    assert_eq!(report["endpoints"][0]["verdict"], "retries", "polling must not bury them");
}

#[test]
fn it_says_what_enforcing_would_do_and_no_more() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    let keyed = |path: &str| proxy.post("k").to(&format!("POST /{path}"));
    retry_after_failure(&scene, &keyed("failed"), &keyed("failed"));
    for request in [
        keyed("refreshed").bearer("old"),
        keyed("refreshed").bearer("new"),
        keyed("shared").bearer("ann"),
        keyed("shared").bearer("bob").json("{}"),
        keyed("reused?ts=1"),
        keyed("reused?ts=2"),
        proxy.post("k".repeat(300)).to("POST /long"),
    ] {
        request.send().assert_fresh(201);
    }
    scene.upstream.hold();
    let slow = [keyed("slow"), keyed("slow"), proxy.keyless(), proxy.keyless()];
    let slow = slow.map(|it| scene.in_flight(it));
    scene.upstream.release();
    slow.into_iter().for_each(|it| _ = it.join().unwrap().unwrap().assert_fresh(201));
    answer_all(&scene, 502, "{}");
    for request in [keyed("lost"), keyed("lost"), proxy.keyless().to("POST /bare")] {
        request.send().assert_fresh(502);
    }

    let report = report(&scene, &proxy);
    for (path, expected) in [
        ("failed", json!({ "after_failure": 1, "would_run_twice": 1, "would_refuse": {} })),
        ("refreshed", json!({ "with_new_credentials": 1, "would_run_twice": 1 })),
        ("shared", json!({ "would_run_twice": 0, "differs": {}, "would_refuse": {} })),
        ("reused", json!({ "differs": { "query.ts": 1 }, "would_refuse": { "key_reused": 1 } })),
        ("long", json!({ "would_refuse": { "key_invalid": 1 } })),
        ("slow", json!({ "while_running": 1, "would_refuse": { "in_progress": 1 } })),
        ("orders", json!({ "while_running": 1, "would_refuse": {} })),
        ("lost", json!({ "would_run_twice": 0, "would_refuse": { "outcome_unknown": 1 } })),
        ("bare", json!({ "would_hold": 0 })),
    ] {
        assert_endpoint(&report, &format!("POST /{path}"), expected);
    }
}

#[test]
fn a_write_that_was_never_sent_is_not_in_doubt() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    scene.upstream.stop();
    proxy.post("k").send().assert_error(502, "upstream_unreachable");
    let report = until_some("the write", || {
        Some(proxy.admin("GET /report").send().json()).filter(|it| it["endpoints"] != json!([]))
    });
    assert_endpoint(&report, "POST /orders", json!({ "writes": 1, "would_hold": 0 }));
}

#[test]
fn a_write_whose_body_never_came_is_counted_apart() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    let chunked = proxy.keyless().chunked("1\r\nx\r\n0\r\n\r\n");
    for request in [proxy.keyless(), chunked.clone()] {
        (0..2).for_each(|_| drop(request.send_head().unwrap()));
    }
    (0..2).for_each(|_| _ = chunked.send().assert_fresh(201));
    let report = until_some("the writes", || {
        Some(proxy.admin("GET /report").send().json())
            .filter(|it| it["endpoints"][0]["writes"] == 6)
    });
    assert_endpoint(&report, "POST /orders", json!({ "repeats": 1, "not_compared": 4 }));
}

#[test]
fn ws_security_users_are_different_callers() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    for (user, sku) in [("ann", "mug"), ("bob", "cup")] {
        let header = format!(
            "<s:Header><Security><UsernameToken><Username>{user}</Username></UsernameToken>\
             </Security></s:Header><s:Body>"
        );
        let body = soap("Ship").replace("<s:Body>", &header).replace("mug", sku);
        proxy.post("1").body("text/xml", body).send().assert_fresh(201);
    }
    assert_endpoint(&report(&scene, &proxy), "POST /orders Ship", json!({ "would_refuse": {} }));
}

#[test]
fn a_route_s_own_rules_read_a_body_that_looks_like_rpc() {
    let scene = Scene::embedded();
    let proxy = start(&scene, "[defaults]\nmode = 'observe'\nkey.field = 'params.0'");
    proxy.keyless().json(rpc("pay", 1)).send().assert_fresh(201);
    let advice = "Every write has a key. Enforce. Its route needs preset = \"jsonrpc\".";
    let expected = json!({ "keyed": 1, "advice": advice });
    assert_endpoint(&report(&scene, &proxy), "POST /orders pay", expected);
}

#[test]
fn no_value_is_kept() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    for number in 0..2 {
        let secret = format!("hush{number}");
        let request = proxy.post("hush").bearer("hush").header("X-Shop-Token", "hush");
        let request = request.header("Cookie", "sessionid=hush");
        let target = format!("POST /users/hush%40example.test/cards?pin={secret}&{secret}");
        request.clone().to(&target).json(json!({ "reference": secret })).send();
        request.to("POST /cards").body(FORM, json!({ "card": secret }).to_string()).send();
    }
    let report = report(&scene, &proxy);
    let differs = json!({ "body.reference": 1, "query": 1, "query.pin": 1 });
    assert_endpoint(&report, "POST /users/{id}/cards", json!({ "differs": differs }));
    assert!(!report.to_string().contains("hush"), "{report}");
}

fn to_endpoint(proxy: &Proxy, number: usize) -> Request {
    let letters = [1, 26, 676].map(|it| char::from(b'a' + (number / it % 26) as u8));
    proxy.keyless().to(&format!("POST /{}", String::from_iter(letters)))
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_shared_store_takes_the_most_endpoints_with_a_browser_s_cookies() {
    let scene = Scene::redis();
    let proxy = observing(&scene);
    let cookies = String::from_iter((0..16).map(|number| format!("shop_setting_{number}=1; ")));
    (0..1000).for_each(|number| _ = to_endpoint(&proxy, number).header("Cookie", &cookies).send());
    let report = report(&scene, &proxy);
    assert_eq!(report["endpoints"].as_array().unwrap().len(), 1000);
    assert!(report.to_string().len() > 2 << 20);
}

#[test]
fn the_number_of_endpoints_is_bounded() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    (0..1100).for_each(|number| _ = to_endpoint(&proxy, number).send());
    (0..2).for_each(|_| _ = proxy.keyless().send());
    let report = report(&scene, &proxy);
    assert_eq!(report["endpoints"].as_array().unwrap().len(), 1000);
    assert_endpoint(&report, "POST /orders", json!({ "repeats": 1 }));
    let (table, _) = succeeded(proxy.cli(&["report"]));
    assert_says(&table, &["984 more endpoints had no repeats", "101 writes to further endpoints"]);
}

#[test]
fn a_body_is_compared_by_meaning_up_to_256_kib() {
    let scene = Scene::embedded();
    let proxy = observing(&scene);
    for (path, size) in [("/small", 256 << 10), ("/large", (256 << 10) + 1)] {
        let spaces = " ".repeat(size - 2);
        for body in [spaces.clone() + "{}", "{}".to_owned() + &spaces, "{}".to_owned() + &spaces] {
            proxy.request(&format!("POST {path}")).json(body).send().assert_fresh(201);
        }
    }
    let report = report(&scene, &proxy);
    assert_endpoint(&report, "POST /small", json!({ "repeats": 2 }));
    assert_endpoint(&report, "POST /large", json!({ "repeats": 1 }));
}

#[test]
fn a_keyless_write_streams_through_whatever_its_size() {
    let scene = Scene::embedded();
    let proxy = guard(&scene, "mode = 'observe'\nmax_body = '1KiB'");
    for filler in ["a", "a", "b"] {
        proxy.keyless().body("text/plain", filler.repeat(1 << 20)).send().assert_fresh(201);
        assert_eq!(last_write(&scene).body.len(), 1 << 20);
    }
    let expected = json!({ "repeats": 1, "would_refuse": {} });
    assert_endpoint(&report(&scene, &proxy), "POST /orders", expected);
}

#[test]
fn the_reports_of_several_replicas_are_added_up() {
    let scenes = [Scene::embedded(), Scene::embedded()];
    let proxies = scenes.each_ref().map(observing);
    for (scene, proxy) in scenes.iter().zip(&proxies) {
        retry_after_failure(scene, &proxy.keyless(), &proxy.keyless());
        report(scene, proxy);
    }
    let [a, b] = proxies.each_ref().map(|it| format!("127.0.0.1:{}", it.admin_port));
    for admins in [&["--admin", &a, "--admin", &b][..], &["--admin", &a, &b, &a]] {
        let (json, _) = run(&scenes[0], &[&["report", "--json"], admins].concat());
        let expected = json!({ "writes": 4, "repeats": 2 });
        assert_endpoint(&serde_json::from_str(&json).unwrap(), "POST /orders", expected);
    }
    let (table, _) = run(&scenes[0], &["report", "--admin", &a, "--admin", &b]);
    assert_says(&table, &["4 writes in", "2 followed a failure", "These look like retries"]);

    proxies[1].kill();
    let failed = idemproxy().args(["report", "--admin", &a, &b]).output().unwrap();
    assert_eq!(failed.status.code(), Some(1));
    assert_says(&String::from_utf8_lossy(&failed.stderr), &[&b]);
}

#[test]
fn it_needs_the_admin_token() {
    let scene = Scene::embedded();
    let proxy = scene.patient("admin.token = 'open-sesame-open-sesame'");
    assert_eq!(proxy.admin("GET /report").send().status, 401);
    let (table, _) = succeeded(proxy.cli(&["report", "--token", "open-sesame-open-sesame"]));
    assert_says(&table, &["No writes have been observed"]);
}

#[test]
#[ignore = "needs chromium; tests/run installs it"]
fn the_console_shows_it_with_the_lines_to_copy_until_it_is_enforced() {
    let scene = Scene::embedded();
    let (proxy, browser) = (guard(&scene, "mode = 'observe'"), Browser::start());
    browser.open(&format!("http://127.0.0.1:{}/#/report", proxy.admin_port));
    browser.shows(&format!(
        "is observing. Send your clients' writes to http://127.0.0.1:{}.",
        proxy.port
    ));
    retry_after_failure(&scene, &proxy.keyless(), &proxy.keyless());
    proxy.request("POST /rpc").json(rpc("<img src=x>", 1)).send();
    proxy.post("k").to("POST /subscriptions/7/cancellations/confirmations").send();
    let settings = report(&scene, &proxy)["endpoints"][0]["settings"].take();
    browser.shows("Every write has a key");
    assert_says(
        &browser.text(),
        &["These look like retries", "1 followed a failure", "<img src=x>", "ttl = \"10s\""],
    );
    browser.run("navigator.clipboard.writeText = async (text) => { window.copied = text; }");
    browser.choose("Copy these lines");
    assert_eq!(browser.run("return copied"), settings);

    browser.resize(360, 700);
    let broken =
        "const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
        for (let text; (text = texts.nextNode()); ) {
            for (const { 0: word, index } of text.data.matchAll(/[a-z]+/gi)) {
                const range = new Range();
                range.setStart(text, index);
                range.setEnd(text, index + word.length);
                if (range.getClientRects().length > 1) broken.push(word);
            }
        }
        return [broken, document.documentElement.scrollWidth <= innerWidth]";
    assert_eq!(browser.run(broken), json!([[], true]));

    let observed = "[[route]]\nmatch = 'POST /rpc'\nmode = 'observe'";
    let file = std::fs::read_to_string(&proxy.file).unwrap().replace("mode = 'observe'", observed);
    std::fs::write(&proxy.file, file).unwrap();
    proxy.signal("HUP");
    browser.drops("These look like retries");
    assert_eq!(browser.text().matches("It is no longer observed").count(), 2);
    assert_says(&succeeded(proxy.cli(&["report"])).0, &["It is no longer observed"]);
}
