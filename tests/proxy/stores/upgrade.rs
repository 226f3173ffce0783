//! What the first release stored, and that release's binary beside this one.
//!
//! `tests/fixtures/format-1` holds an embedded store and a Redis log that commit 90f5d19 wrote in
//! [`fill`]. `tests/run --all` builds that commit, and names its binary in `RELEASED_BINARY`.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    path::PathBuf,
};

use crate::support::*;

/// The long `ttl` keeps the fixtures from expiring.
pub const CONFIG: &str = "
    store.timeout = '30s'
    store.lease = '2s'
    store.encryption_keys = ['AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=']
    [defaults]
    ttl = '90years'
    dedupe_by = ['ref']
    [[route]]
    match = 'POST /unique'
    unique = { name = 'orders', field = 'ref', id = 'id' }
    [[route]]
    match = 'POST /resumed'
    recovery = { checkpoints = true, resend_after = '0s' }
    [[route]]
    match = 'POST /small'
    response.max_size = '1B'";

/// Writes that end with an answer. The upstream numbers them from 1.
fn finished(proxy: &Proxy) -> Vec<Request> {
    let upload = "--b\nContent-Disposition: form-data; name=f\n\nx\n--b--\n";
    vec![
        proxy.post("json").to("POST /orders?b=2&a=1").bearer("t"),
        proxy.keyless().json(r#"{"ref": "keyless"}"#).header("Cookie", "guest=1"),
        proxy.post("unique").to("POST /unique").json(r#"{"ref": "R"}"#).bearer("t"),
        proxy.post("form").body(FORM, "rows[][b]=1&rows[][a]=2"),
        proxy.post("upload").body("multipart/form-data; boundary=b", upload.replace('\n', "\r\n")),
        proxy.post("bare line feeds").body("multipart/form-data; boundary=b", upload),
        proxy.keyless().body("application/json; charset=iso-8859-1", b"{\"ref\": \"K\xf6ln\"}"),
        proxy.keyless().to("POST /files/a;1").header("X-HTTP-Method-Override", "PUT"),
    ]
}

/// Leaves a record of every kind, and kills the proxy.
fn fill(scene: &Scene, proxy: &Proxy) {
    finished(proxy).iter().for_each(|request| _ = request.send().assert_fresh(201));
    proxy.post("omitted").to("POST /small").send().assert_fresh(201);
    lose(scene, &proxy.post("lost").to("POST /unique").json(r#"{"ref": "U"}"#).bearer("t"));
    let admin_port = proxy.admin_port;
    scene.upstream.on(move |call| {
        checkpoint(admin_port, "PUT", call).json("paid").send().assert_fresh(204);
        Reply::json(500, "{}")
    });
    proxy.post("checkpoint").to("POST /resumed").send().assert_fresh(500);
    scene.upstream.on(created);
    scene.upstream.hold();
    let _in_flight = scene.in_flight(proxy.post("crashed"));
    proxy.kill();
}

fn assert_opens_whole(scene: &Scene) {
    let proxy = scene.proxy(CONFIG);
    for (index, request) in finished(&proxy).iter().enumerate() {
        let (answer, number) = (request.send(), index + 1);
        assert_eq!((answer.status, answer.is_replay()), (201, true), "write {number}");
        assert_eq!(answer.json(), json!({ "id": number }));
        assert_eq!(answer.header("ETag"), Some(&*format!("\"v{number}\"")));
    }
    proxy.post("json").bearer("t").json("{}").send().assert_error(422, "key_reused");
    assert!(proxy.post("omitted").to("POST /small").send().is_omitted());
    proxy.post("crashed").past(&["in_progress"]).assert_error(502, "outcome_unknown");
    let unique =
        |key, value| proxy.post(key).to("POST /unique").json(json!({ "ref": value })).bearer("t");
    assert_eq!(unique("new", "R").send().assert_error(409, "duplicate_reference").json()["id"], 3);
    assert_unknown(&unique("lost", "U"));
    assert_unknown(&unique("new", "U"));
    let counts =
        ["done", "unknown", "reference"].map(|it| proxy.records(&format!("state={it}")).len());
    assert_eq!(counts, [9, 3, 2]);
    scene.assert_runs(0);

    let admin_port = proxy.admin_port;
    scene
        .upstream
        .on(move |call| Reply::bytes(201, checkpoint(admin_port, "GET", call).send().body));
    let resumed = proxy.post("checkpoint").to("POST /resumed");
    let first = resumed.send().assert_fresh(201);
    assert_eq!(resumed.send().assert_replays(&first).text(), "paid");
}

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/fixtures/format-1", name].iter().collect()
}

pub fn load_fixture(scene: &Scene) {
    let Some(redis) = &scene.redis else {
        std::fs::copy(fixture("records.db"), scene.store.as_ref().unwrap()).unwrap();
        return;
    };
    let mut socket = TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    socket.write_all(&std::fs::read(fixture("redis.aof")).unwrap()).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
}

fn released() -> String {
    std::env::var("RELEASED_BINARY").expect("RELEASED_BINARY, which `tests/run --all` sets")
}

#[test]
fn an_embedded_store_of_format_1_opens_whole() {
    let scene = Scene::embedded();
    load_fixture(&scene);
    assert_opens_whole(&scene);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_redis_of_format_1_opens_whole() {
    let scene = Scene::redis();
    load_fixture(&scene);
    assert_opens_whole(&scene);
}

/// With `WRITE_FIXTURES` set, this is also what makes the fixtures.
#[test]
#[ignore = "needs the released binary; tests/run --all builds it"]
fn heavy_what_the_released_binary_writes_opens_whole() {
    for mut scene in [Scene::embedded(), Scene::redis()] {
        let old = Proxy::of(&released(), &scene, CONFIG, [free_port(), free_port()]);
        old.start();
        fill(&scene, &old);
        // A clean stop leaves the embedded store as one file.
        old.start();
        old.signal("TERM");
        old.wait();
        if std::env::var_os("WRITE_FIXTURES").is_some() {
            let (from, name) = match &scene.redis {
                Some(it) => {
                    (it.folder().join("appendonlydir/appendonly.aof.1.incr.aof"), "redis.aof")
                }
                None => (scene.store.as_ref().unwrap().into(), "records.db"),
            };
            std::fs::copy(from, fixture(name)).unwrap();
        }
        scene.upstream = Upstream::start();
        assert_opens_whole(&scene);
    }
}

#[test]
#[ignore = "needs the released binary; tests/run --all builds it"]
fn heavy_rolling_forward_and_back_under_load_runs_nothing_twice() {
    let _alone = heavy();
    let (scene, sink, old) = (Scene::redis(), Sink::start(), released());
    let config = patiently(&format!("log.calls = false\n{}", sink.config()));
    let start = |program: &str, ports| {
        let proxy = Proxy::of(program, &scene, &config, ports);
        proxy.start();
        proxy
    };
    // The last stays new, since only it can answer for the keys of format 2 after the rollback.
    let proxies = [&old, &old, CURRENT].map(|program| start(program, [free_port(), free_port()]));
    let mut successors = Vec::<Proxy>::new();
    let report = under_load(&proxies, &sink, |load| {
        for (step, program) in [CURRENT, CURRENT, &old, &old].into_iter().enumerate() {
            load.advance(2_000);
            let leaving = if step < 2 { &proxies[step] } else { &successors[step - 2] };
            leaving.signal("TERM");
            assert!(leaving.wait().success());
            successors.push(start(program, [leaving.port, leaving.admin_port]));
        }
        load.advance(2_000);
    });
    println!("{report}");
    assert_eq!((report.run_twice, report.lost, report.unknown), (0, 0, 0), "{report}");
}
