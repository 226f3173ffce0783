//! Traffic that must flow before it has ended. Each side sends a piece only once the other has
//! the one before, so a proxy that buffered would stall these tests.

use std::io::Read;

use crate::{records::answers::assert_status_only, support::*};

fn in_front_of(scene: &Scene, upstream: &Socket) -> Proxy {
    let url = format!("upstream.url = 'http://127.0.0.1:{}'", upstream.port);
    scene.patient(&format!("{url}\ndefaults.response.max_size = '8B'"))
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

#[test]
fn an_unguarded_request_streams_both_ways_at_once() {
    let (scene, socket) = (Scene::embedded(), Socket::new());
    let proxy = in_front_of(&scene, &socket);
    let mut client = proxy.keyless().chunked("").send_head().unwrap();
    client.say(&chunk("<opening>"));
    let mut upstream = socket.accept();
    upstream.hear("<opening>");
    upstream.say("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    // The empty chunk ends each body.
    for (sent, heard) in [("<one>", "<one>"), ("<two>", "<two>"), ("", "0\r\n\r\n")] {
        client.say(&chunk(sent));
        upstream.hear(heard);
        upstream.say(&chunk(sent));
        client.hear(heard);
    }
}

#[test]
fn no_size_limit_applies_to_an_unguarded_request() {
    let scene = Scene::embedded();
    let proxy = scene.patient("defaults.max_body = '1KiB'");
    scene.upstream.on(|call| Reply::bytes(200, &*call.body));
    let body: Vec<u8> = (0..=250).cycle().take(4 << 20).collect();
    let echo = proxy.keyless().body("application/octet-stream", &*body).send().assert_fresh(200);
    assert!(echo.body == body);
}

#[test]
fn events_and_large_answers_arrive_as_they_are_sent() {
    let (scene, socket) = (Scene::embedded(), Socket::new());
    let proxy = in_front_of(&scene, &socket);
    let write = |key| proxy.request("POST /jobs").header("Idempotency-Key", key);
    for (request, media_type, first) in [
        (proxy.request("GET /events"), "text/event-stream", "data:1\n\n"),
        (write("events"), "text/event-stream; charset=utf-8", "data:1\n\n"),
        (write("large"), "text/plain", "more than max_size"),
    ] {
        let mut client = request.send_head().unwrap();
        let mut upstream = socket.accept();
        upstream.head();
        upstream.say(&format!("HTTP/1.1 201 \r\nContent-Type: {media_type}\r\nLocation: /1\r\n"));
        upstream.say("Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n");
        for piece in [first, "data:2\n\n"] {
            upstream.say(&chunk(piece));
            client.hear(piece);
        }
        upstream.say(&chunk(""));
        client.hear("0\r\n\r\n");
    }
    assert_status_only(&write("events").send());
    assert_status_only(&write("large").send());
}

#[test]
fn a_websocket_is_tunnelled_until_one_side_closes() {
    const UPGRADE: &str =
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: proof";
    let (scene, socket) = (Scene::embedded(), Socket::new());
    let proxy = in_front_of(&scene, &socket);
    let request = proxy.request("GET /chat").header("Connection", "keep-alive, Upgrade");
    let request = request.header("Upgrade", "websocket").header("Sec-WebSocket-Key", "nonce");
    let (mut client, mut upstream) = (request.send_head().unwrap(), socket.accept());
    let (_, asked) = upstream.head();
    let names = ["Connection", "Upgrade", "Sec-WebSocket-Key"];
    assert_eq!(names.map(|name| asked.get(name)), ["Upgrade", "websocket", "nonce"].map(Some));

    // A server may speak first, in the packet that carries its status.
    upstream.say(&format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n\r\n\x01\x02hi"));
    let (status, agreed) = client.head();
    assert_eq!(status, "HTTP/1.1 101 Switching Protocols");
    assert_eq!(agreed.get("Connection").map(str::to_lowercase).as_deref(), Some("upgrade"));
    assert_eq!(
        (agreed.get("Upgrade"), agreed.get("Sec-WebSocket-Accept")),
        (Some("websocket"), Some("proof"))
    );
    client.hear("\x01\x02hi");
    client.say("\x01\x05hello");
    upstream.hear("\x01\x05hello");
    drop(upstream);
    assert_eq!(client.read_to_end(&mut Vec::new()).unwrap(), 0);
}

#[test]
fn asking_for_an_upgrade_does_not_take_a_write_past_the_guard() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let write = proxy.keyless().header("Connection", "Upgrade").header("Upgrade", "websocket");
    assert_eq!(retry(write.clone(), write), Replayed);
}

#[test]
fn no_tunnel_opens_through_which_writes_could_pass_unguarded() {
    let scene = Scene::embedded();
    let proxy = scene.proxy("");
    assert_eq!(proxy.request("CONNECT api.test:80").send().status, 501);
    let request = proxy.request("GET /orders").header("Connection", "Upgrade, HTTP2-Settings");
    request.header("Upgrade", "h2c").header("HTTP2-Settings", "").send().assert_fresh(201);
    let [call] = &scene.upstream.calls()[..] else { panic!("one call was expected") };
    assert_eq!([call.header("Upgrade"), call.header("HTTP2-Settings")], [None, None]);
}
