//! The legal bodies that take the most memory or time to read.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::uploads::peak_memory;
use crate::support::*;

/// Just under the default `max_body`.
fn filled(start: &str, piece: impl Fn(usize) -> String, end: &str) -> Vec<u8> {
    let mut body = Vec::from(start);
    (0..)
        .map(piece)
        .take_while(|piece| {
            body.extend(piece.bytes());
            body.len() < 31 << 20
        })
        .count();
    [&body, end.as_bytes()].concat()
}

#[test]
fn heavy_no_shape_of_body_takes_the_process_past_its_budget() {
    let _alone = heavy();
    let (scene, sink) = (Scene::embedded(), Sink::start());
    let routes = ["soap", "xmlrpc", "graphql"]
        .map(|it| format!("[[route]]\nmatch = 'POST /{it}'\npreset = '{it}'\n"))
        .concat();
    let proxy = scene.patient(&format!("{}upstream.timeout = '5m'\n{routes}", sink.config()));
    let lines = |_| "x".repeat(1000) + "\r\n";
    let call = "<methodCall><methodName>a</methodName><params><param><value>";
    for (key, (path, media_type, body)) in [
        ("/", "text/xml", filled("<r", |n| format!(" a{n:x}=''"), "/>")),
        (
            "/soap",
            "text/xml",
            filled("<Envelope><Header>", |n| format!("<a{n:x}/>"), "</Header></Envelope>"),
        ),
        ("/", "text/xml", filled("<r>", lines, "</r>")),
        ("/", "text/xml; charset=windows-1252", filled("<r>", |_| "€".repeat(1000), "</r>")),
        ("/xmlrpc", "text/xml", filled(call, lines, "</value></param></params></methodCall>")),
        ("/", FORM, filled("", |_| "a&".repeat(1000), "")),
        ("/", FORM, filled("a=", |_| "x+".repeat(1000), "")),
        ("/", "application/json", filled("{", |_| r#""":1,"#.repeat(1000), r#""":1}"#)),
        ("/", "application/json", filled("[", |_| "1,".repeat(1000), "1]")),
        (
            "/graphql",
            "application/json",
            filled(r#"{"query":"mutation{a(b:\""#, |_| "x".repeat(1000), r#"\")}"}"#),
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let request =
            proxy.post(key).to(&format!("POST {path}")).header("Content-Encoding", "gzip");
        request.body(media_type, gzip(body)).send().assert_fresh(201);
        let peak = peak_memory(&proxy) >> 20;
        println!("{peak} MiB after body {key}");
        assert!(peak <= 160, "{peak} MiB after body {key}");
    }
}

#[test]
fn heavy_no_wrapping_takes_the_process_past_its_budget() {
    let _alone = heavy();
    let (scene, sink) = (Scene::embedded(), Sink::start());
    let proxy = scene.patient(&format!("{}defaults.preset = 'graphql'", sink.config()));
    let call = format!(r#"{{"query":"mutation{{{}}}"}},"#, "a ".repeat(24_000));
    let members = String::from_iter((0..999_000).map(|n| format!(r#""{n}":1,"#)));
    let hashed = format!(r#"{{{members}"extensions":{{"persistedQuery":{{"sha256Hash":"ab"}}}}}}"#);
    for (key, (body, status)) in
        [(filled("[", |_| call.clone(), "0]"), 413), (hashed.into(), 201)].into_iter().enumerate()
    {
        let request = proxy.post(key).header("Content-Encoding", "gzip");
        assert_eq!(request.body("application/json", gzip(body)).send().status, status);
        let peak = peak_memory(&proxy) >> 20;
        println!("{peak} MiB after body {key}");
        assert!(peak <= 160, "{peak} MiB after body {key}");
    }
}

#[test]
fn heavy_a_burst_of_large_queries_lapses_no_lease() {
    let (_alone, scene) = (heavy(), Scene::embedded());
    let limits =
        "server.threads = 1\nstore = { lease = '5s', timeout = '5s' }\nupstream.timeout = '5m'";
    let proxy =
        scene.proxy(&format!("{limits}\n[[route]]\nmatch = 'POST /graphql'\npreset = 'graphql'"));
    let is_over = std::sync::Arc::new(AtomicBool::new(false));
    let seen = is_over.clone();
    scene.upstream.on(move |call| {
        while call.target == "/orders" && !seen.load(Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        created(call)
    });
    let payment = scene.in_flight(proxy.post("payment"));
    let fields = String::from_iter((0..1600).map(|n| format!("f{n}: node(id: {n}) {{ id }} ")));
    let query = proxy.request("POST /graphql").json(json!({ "query": format!("{{ {fields} }}") }));
    at_once(200, |_| query.send().assert_fresh(201));
    is_over.store(true, Relaxed);
    payment.join().unwrap().unwrap().assert_fresh(201);
    assert_eq!(proxy.metric("idemproxy_records_unknown_total"), 0.0);
}
