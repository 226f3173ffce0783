//! Failures that could be taken for something that they are not.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use crate::support::*;

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_lease_that_lapses_in_an_outage_does_not_let_a_running_write_be_resent() {
    let scene = Scene::redis();
    let redis = scene.redis.as_ref().unwrap();
    let config =
        "store.lease = '2s'\ndefaults.recovery = { on_unknown = 'resend', resend_after = '0s' }";
    let (owner, other) = (scene.proxy(config), scene.proxy(config));
    scene.upstream.hold();
    let first = scene.in_flight(owner.post("k"));
    redis.kill();
    // A tenth of the lease passes between one failed renewal and the next.
    until("the lease to lapse", || owner.metric("idemproxy_store_errors_total") > 12.0);
    // The owner is as slow to come back as it can be.
    owner.signal("STOP");
    redis.restart();
    let early = other.post("k").past(&["store_unavailable"]).assert_error(502, "outcome_unknown");
    assert_eq!(early.header("Retry-After"), Some("1"));
    owner.signal("CONT");
    scene.upstream.release();
    first.join().unwrap().unwrap().assert_fresh(201);
    scene.assert_runs(1);
}

#[test]
fn an_upload_that_is_refused_unread_is_released_and_not_held() {
    let (scene, upstream) = (Scene::embedded(), TcpListener::bind("127.0.0.1:0").unwrap());
    let proxy = scene.proxy(&format!(
        "upstream.url = 'http://{}'\nstore.timeout = '30s'",
        upstream.local_addr().unwrap()
    ));
    thread::spawn(move || {
        for socket in upstream.incoming().take(20) {
            let mut socket = BufReader::new(socket.unwrap());
            socket.read_line(&mut String::new()).unwrap();
            _ = socket
                .get_mut()
                .write_all(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
    });
    let upload = proxy.post("k").body("application/pdf", vec![0; 3 << 20]);
    for _ in 0..20 {
        upload.send().assert_fresh(401);
    }
}

#[test]
fn an_answer_that_is_cut_off_does_not_look_whole_over_http_1_0() {
    let scene = Scene::embedded();
    let proxy = scene.proxy("");
    scene.upstream.on(|_| {
        Reply::raw("HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n")
    });
    let (mut client, mut answer) =
        (TcpStream::connect(("127.0.0.1", proxy.port)).unwrap(), String::new());
    client.write_all(b"POST /orders HTTP/1.0\r\nIdempotency-Key: k\r\n\r\n").unwrap();
    _ = client.read_to_string(&mut answer);
    assert!(
        answer.contains("Content-Length: 6\r\n") && answer.ends_with("\r\n\r\nhello"),
        "{answer}"
    );
}
