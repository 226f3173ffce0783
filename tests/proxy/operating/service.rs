//! What the admin port says is true of the whole service, and of the attempt at hand.

use crate::support::*;

const OBSERVE: &str = "defaults.mode = 'observe'";

fn get(proxy: &Proxy, path: &str) -> Value {
    proxy.admin(&format!("GET {path}")).send().json()
}

/// Each as its route, outcome and count.
fn totals(proxy: &Proxy) -> Value {
    let all = get(proxy, "/totals")["totals"].as_array().cloned().unwrap_or_default();
    all.iter().map(|it| json!([it["route"], it["outcome"], it["count"]])).collect()
}

/// Waits until the report has this many writes.
fn report(proxy: &Proxy, writes: u64) -> Value {
    until_some("the report", || {
        let report = get(proxy, "/report");
        let counts = report["endpoints"].as_array()?.iter().filter_map(|it| it["writes"].as_u64());
        (counts.sum::<u64>() == writes).then_some(report)
    })
}

fn stop(proxy: &Proxy) {
    proxy.signal("TERM");
    assert!(proxy.wait().success());
}

fn keys(redis: &Redis, pattern: &str) -> Vec<String> {
    redis.run(&["KEYS", pattern])
}

/// The value of a key, decompressed if it can be.
fn unpacked(redis: &Redis, key: &str) -> Vec<u8> {
    const TABLES: &[u8] = include_bytes!("../../../src/record/dictionary.tables");
    const TEXT: &[u8] = include_bytes!("../../../src/record/dictionary.txt");
    let value = redis.run::<Option<Vec<u8>>>(&["GET", key]).unwrap_or_default();
    let Some(frame) = memchr::memmem::find(&value, b"\x28\xb5\x2f\xfd") else { return value };
    let mut reader = zstd::bulk::Decompressor::with_dictionary(&[TABLES, TEXT].concat()).unwrap();
    reader.decompress(&value[frame..], 1 << 20).unwrap()
}

on_both_stores! {
    fn a_revision_changes_with_the_attempt_the_state_and_the_checkpoint(scene) {
        let proxy = guard(scene, "recovery.checkpoints = true");
        let path = format!("/records/{}", make_unknown(scene, proxy.post("k")));
        let revision = || get(&proxy, &path)["revision"].as_str().unwrap().to_owned();
        let release = |seen: &str| proxy.admin(&format!("DELETE {path}?revision={seen}")).send().status;
        let resolve = |seen: &str| {
            proxy.admin(&format!("PUT {path}/response?revision={seen}")).json(r#"{"status": 201}"#).send().status
        };
        let mut stale = vec![String::new(), revision()];
        assert_eq!(release(&stale[1]), 204);
        make_unknown(scene, proxy.post("k"));
        // They differ only beyond what a listing reads.
        for end in ["a", "b"] {
            stale.push(revision());
            let saved = checkpoint(proxy.admin_port, "PUT", &last_write(scene));
            assert_eq!(saved.body("text/plain", "x".repeat(100_000) + end).send().status, 204);
        }
        for seen in &stale {
            assert_eq!([release(seen), resolve(seen)], [409, 409], "{seen}");
            let looked = proxy.admin(&format!("POST {path}/lookup?revision={seen}")).send();
            assert_eq!(looked.json(), proxy.admin(&format!("DELETE {path}?revision={seen}")).send().json());
        }
        let id = path.rsplit('/').next().unwrap();
        let line = json!({ "id": id, "revision": stale[3], "status": 201 });
        let file = scene.file("decisions", line.to_string());
        for arguments in [&["resolve", "--from", file.to_str().unwrap()][..], &["release", id, "--revision", &stale[3]]] {
            assert_eq!(proxy.cli(&[&["records"], arguments].concat()).status.code(), Some(1));
        }

        let seen = revision();
        ["", "state=unknown"].iter().for_each(|it| assert_eq!(proxy.records(it)[0]["revision"], seen));
        assert_eq!([resolve(&seen), release(&seen), release(&revision())], [204, 409, 204]);
    }

    fn totals_span_replicas_and_outlast_them(scene) {
        stay_clear_of_midnight();
        let [one, two] = replicas(scene, "");
        for proxy in [&one, &one, &two, &two] {
            proxy.post("k").send();
        }
        two.keyless().send();
        two.request("GET /orders").send();
        let expected = [("keyless", 1), ("passed", 1), ("replayed", 3), ("stored", 1)];
        let expected = json!(expected.map(|(outcome, count)| ("default", outcome, count)));
        until("the other's counts", || totals(&one) == expected);
        two.post("k").send();
        [&one, &two].into_iter().for_each(stop);
        one.start();
        assert_eq!(totals(&one)[2], json!(["default", "replayed", 4]));
        let now = get(&one, "/routes")["status"]["now"].take();
        assert_eq!(get(&one, "/totals")["totals"][0]["day"], now.as_str().unwrap()[..10]);
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn totals_are_counted_once_when_a_reply_is_lost_and_not_written_while_idle() {
    stay_clear_of_midnight();
    let redis = Redis::start(&[]);
    let relay = Relay::start(redis.port);
    let scene = Scene::on(format!("redis://127.0.0.1:{}", relay.port));
    let proxy = scene.patient("");
    for count in 1..=3 {
        relay.lose_reply_to("batches");
        proxy.keyless().send();
        until("the count", || totals(&proxy) == json!([["default", "keyless", count]]));
    }
    let stored = || {
        let values = keys(&redis, "*:c:*")
            .into_iter()
            .filter_map(|it| redis.run::<Option<Vec<u8>>>(&["GET", &it]));
        Vec::from_iter(values.filter(|it| contains(it, "batches")))
    };
    // Reading them flushes whatever there is to flush.
    let before = stored();
    assert_eq!(totals(&proxy), json!([["default", "keyless", 3]]));
    assert_eq!((before.len(), stored()), (1, before));
}

fn shares_the_report(scene: &Scene) {
    let [one, two] = [(); 2].map(|()| scene.patient(OBSERVE));
    let to = |proxy: &Proxy, path: &str| proxy.post("k").to(&format!("POST /{path}")).bearer("ann");
    answer_all(scene, 500, "{}");
    [one.keyless(), to(&one, "reused"), to(&one, "refreshed")].iter().for_each(|it| _ = it.send());
    scene.upstream.on(created);
    report(&one, 3);
    for request in [
        two.keyless(),
        to(&two, "reused").json(r#"{"amount": 2}"#),
        to(&two, "refreshed").bearer("new"),
    ] {
        request.send();
    }
    stop(&two);
    stop(&one);
    [&one, &two].into_iter().for_each(Proxy::start);

    let endpoints = report(&two, 6)["endpoints"].take();
    let names = ["endpoint", "repeats", "after_failure", "with_new_credentials", "differs"];
    let seen = Vec::from_iter(
        endpoints.as_array().unwrap().iter().map(|it| json!(names.map(|name| &it[name]))),
    );
    let expected = [
        json!(["POST /orders", 1, 1, 0, {}]),
        json!(["POST /reused", 1, 1, 0, { "body.amount": 1 }]),
        json!(["POST /refreshed", 1, 1, 1, {}]),
    ];
    assert_eq!(seen, expected);
    let both = one.cli(&["report", "--admin", &format!("127.0.0.1:{}", two.admin_port)]).stdout;
    assert!(
        contains(&both, "6 writes in") && !contains(&both, "share one store"),
        "{}",
        both.escape_ascii()
    );
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn the_report_spans_replicas_and_restarts_on_redis() {
    shares_the_report(&Scene::redis());
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn the_report_spans_replicas_and_restarts_on_postgres() {
    shares_the_report(&Scene::postgres());
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn the_stored_report_expires_has_no_values_and_obeys_both_keys() {
    let scene = Scene::redis();
    let redis = scene.redis.as_ref().unwrap();
    let sealed = "store.encryption_keys = ['AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=']";
    let mut addresses = Vec::new();
    for (settings, is_readable) in [
        ("", true),
        (sealed, false),
        ("store.digest_key = 'a secret of thirty-two characters'", true),
    ] {
        redis.run::<()>(&["FLUSHALL"]);
        let proxy = scene.patient(&format!("{OBSERVE}\n{settings}"));
        let request =
            proxy.keyless().to("POST /cards?pin=hush").bearer("hush").header("X-Zone", "hush");
        request.json(r#"{"reference": "hush"}"#).send();
        report(&proxy, 1);
        addresses.push(keys(redis, "*:o:*"));
        let all = [keys(redis, "*:o:*"), keys(redis, "*:c:*")].concat();
        let values = Vec::from_iter(all.iter().map(|it| (it, unpacked(redis, it))));
        let with =
            |text| Vec::from_iter(values.iter().filter(|it| contains(&it.1, text)).map(|it| it.0));
        assert_eq!(
            (with("hush").len(), with("/cards").len(), with("series").len()),
            (0, is_readable.into(), is_readable.into())
        );
        [with("/cards"), with("series")]
            .concat()
            .iter()
            .for_each(|it| assert!((1..=7 * 86_400).contains(&redis.run::<i64>(&["TTL", it]))));
        assert!(with("/cards").iter().all(|it| redis.run::<i64>(&["TTL", it]) > 6 * 86_400 - 60));
    }
    assert!(
        addresses[0].len() == 1 && addresses[0] == addresses[1] && addresses[0] != addresses[2]
    );
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn the_store_lets_nobody_test_guesses_at_an_observed_password() {
    let scene = Scene::redis();
    let proxy = scene.patient(OBSERVE);
    let (login, body) = (proxy.request("POST /login"), r#"{"user": "ann", "Password": "hush"}"#);
    let encoded =
        login.clone().body("application/json", gzip(body)).header("Content-Encoding", "gzip");
    for request in [login.json(body), encoded.to("POST /session")] {
        (0..2).for_each(|_| _ = request.send());
    }
    let endpoints = &report(&proxy, 4)["endpoints"];
    assert_eq!([&endpoints[0]["repeats"], &endpoints[1]["repeats"]], [1, 1]);
    assert!(keys(scene.redis.as_ref().unwrap(), "*:o:*").is_empty());
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn observing_waits_for_no_store_and_its_counts_outlast_an_outage() {
    let scene = Scene::redis();
    let (redis, proxy) =
        (scene.redis.as_ref().unwrap(), scene.proxy(&format!("store.timeout = '10m'\n{OBSERVE}")));
    report(&proxy, 0);
    redis.signal("STOP");
    (0..2).for_each(|_| _ = proxy.keyless().send().assert_fresh(201));
    redis.signal("CONT");
    assert_eq!(report(&proxy, 2)["endpoints"][0]["repeats"], 1);

    redis.set("maxmemory", "1");
    (0..2).for_each(|_| _ = proxy.keyless().to("POST /full").send().assert_fresh(201));
    report(&proxy, 2);
    redis.set("maxmemory", "0");
    assert_eq!(report(&proxy, 4)["endpoints"][1]["repeats"], 1);
}
