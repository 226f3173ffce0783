//! Which upstream connection a request gets, and what is made of a backend's bad manners.

use std::{
    collections::HashSet,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixListener,
    sync::{Mutex, mpsc},
    thread,
};

use crate::support::*;

/// Starts a proxy, and returns once it has seen that the upstream keeps its connections.
pub fn reusing(scene: &Scene, policy: &str) -> Proxy {
    let proxy = start(scene, &format!("upstream.idle_timeout = '10m'\n[defaults]\n{policy}"));
    let mut ports = HashSet::new();
    until("a connection to be reused", || {
        proxy.request("GET /warm").send();
        !ports.insert(last_port(scene))
    });
    proxy
}

fn last_port(scene: &Scene) -> u16 {
    scene.upstream.calls().pop().unwrap().peer_port
}

/// Has the upstream take all that follows credentials on a connection for Ann's.
fn sign_in_by_connection(scene: &Scene) {
    let signed_in = Mutex::new(HashSet::new());
    scene.upstream.on(move |call| {
        let mut signed_in = signed_in.lock().unwrap();
        signed_in.extend(call.header("Authorization").map(|_| call.peer_port));
        Reply::bytes(201, if signed_in.contains(&call.peer_port) { "ann" } else { "guest" })
    });
}

fn sign_in(proxy: &Proxy, scheme: &str) -> BufReader<TcpStream> {
    let request = proxy.request("GET /me").header("Authorization", format!("{scheme} abc"));
    let mut connection = request.send_head().unwrap();
    assert_eq!(Answer::read(&mut connection).unwrap().text(), "ann");
    connection
}

fn post_on(connection: &mut BufReader<TcpStream>, key: &str) -> Answer {
    connection
        .say(&format!("POST /a HTTP/1.1\r\nHost: api.test\r\nIdempotency-Key: {key}\r\n\r\n"));
    Answer::read(connection).unwrap()
}

#[test]
fn a_signed_in_connection_serves_only_its_own_client() {
    for (mode, scheme) in
        [("enforce", "NTLM"), ("enforce", "Negotiate"), ("observe", "NTLM"), ("off", "ntlm")]
    {
        let scene = &Scene::embedded();
        let proxy = reusing(scene, &format!("mode = '{mode}'"));
        sign_in_by_connection(scene);
        let assert_guests = |key| {
            for request in [proxy.request("GET /me"), proxy.post(key)] {
                assert_eq!(request.send().text(), "guest", "{scheme} in mode {mode}");
            }
        };
        let mut ann = sign_in(&proxy, scheme);
        assert_guests("during");
        assert_eq!(post_on(&mut ann, "k").text(), "ann", "{scheme} in mode {mode}");
        drop(ann);
        assert_guests("after");
    }
}

#[test]
fn a_signed_in_connections_write_is_replayed_on_no_other() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    sign_in_by_connection(scene);
    let mut ann = sign_in(&proxy, "NTLM");
    let first = post_on(&mut ann, "k").assert_fresh(201);
    post_on(&mut ann, "k").assert_replays(&first);
    post_on(&mut sign_in(&proxy, "NTLM"), "k").assert_error(422, "key_reused");
    let guest = proxy.request("POST /a").header("Idempotency-Key", "k");
    guest.send().assert_error(422, "key_reused");
}

#[test]
fn a_signed_in_connection_ends_with_its_client() {
    let (scene, upstream) = (&Scene::embedded(), Socket::new());
    let proxy = start(scene, &format!("upstream.url = 'http://127.0.0.1:{}'", upstream.port));
    let request = proxy.request("GET /me").header("Authorization", "NTLM abc");
    let (mut client, mut backend) = (request.send_head().unwrap(), upstream.accept());
    backend.head();
    backend.say("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    Answer::read(&mut client).unwrap();
    drop(client);
    assert_eq!(backend.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_backend_that_closes_unannounced_fails_no_write() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    scene.upstream.on(|_| Reply::raw("HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n"));
    at_once(4, |client| {
        for write in 0..25 {
            proxy.post(format!("{client}-{write}")).send().assert_fresh(201);
        }
    });
}

#[test]
fn only_an_unguarded_read_without_a_body_is_sent_again() {
    for (line, body, status, calls) in [
        ("GET /a", "", 201, 2),
        ("GET /a", "x", 502, 1),
        ("DELETE /a", "", 502, 1),
        ("GET /guarded", "", 502, 1),
    ] {
        let scene = &Scene::embedded();
        let proxy = reusing(scene, "[[route]]\nmatch = 'GET /guarded'\ndedupe_by = 'request'");
        let (pooled, before) = (last_port(scene), scene.upstream.calls().len());
        scene
            .upstream
            .on(move |it| if it.peer_port == pooled { Reply::hang_up() } else { created(it) });
        let answer = proxy.request(line).body("text/plain", body).send();
        let sent = scene.upstream.calls().len() - before;
        assert_eq!((answer.status, sent), (status, calls), "{line} with {body:?}");
    }
}

#[test]
fn a_connection_whose_framing_is_in_doubt_is_closed() {
    for rest in [
        "204 No Content\r\nContent-Length: 2\r\n\r\n",
        "204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n",
    ] {
        let scene = &Scene::embedded();
        let proxy = reusing(scene, "");
        let (heard, on_hearing) = mpsc::channel();
        scene.upstream.on(move |_| {
            let heard = heard.clone();
            Reply::script(move |connection| {
                connection.say(&format!("HTTP/1.1 {rest}"));
                heard.send(connection.read(&mut [0])?).map_err(std::io::Error::other)
            })
        });
        let first = proxy.post("k").send();
        proxy.post("k").send().assert_replays(&first);
        assert_eq!(on_hearing.recv_timeout(PATIENCE), Ok(0), "{rest:?}");
    }
}

#[test]
fn an_answer_survives_a_malformed_line_and_may_have_1000() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    let cases =
        [("junk\r\nLink: <a>\r\nBad Name: 1\r\n".into(), 1), ("Link: <a>\r\n".repeat(999), 999)];
    for (lines, links) in cases {
        let answer = format!("HTTP/1.1 201 Created\r\n{lines}Content-Length: 2\r\n\r\nok");
        scene.upstream.on(move |_| Reply::raw(answer.clone()));
        let first = proxy.post(links).send().assert_fresh(201);
        let replay = proxy.post(links).send().assert_replays(&first);
        assert_eq!([first, replay].map(|it| it.headers.all("Link").len()), [links; 2]);
    }
}

#[test]
fn a_guarded_stream_is_read_on_after_its_client_has_gone() {
    let (scene, upstream) = (&Scene::embedded(), Socket::new());
    let url = format!("upstream.url = 'http://127.0.0.1:{}'", upstream.port);
    let proxy = start(scene, &format!("{url}\nserver.max_in_flight = 1"));
    let request = proxy.request("POST /jobs").header("Idempotency-Key", "k");
    let (mut client, mut backend) = (request.send_head().unwrap(), upstream.accept());
    backend.head();
    backend.say("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n");
    client.hear("data: 1");
    drop(client);
    // More than the sockets' buffers hold, so this fails unless the proxy reads it.
    backend.get_mut().set_write_timeout(Some(PATIENCE)).unwrap();
    backend.say(&"data: more\n\n".repeat(2 << 20));
    drop(backend);
    until_in_flight(&proxy, 0);
    assert!(request.send().is_omitted());
}

#[test]
fn the_upstream_may_be_a_unix_socket() {
    let scene = &Scene::embedded();
    let listener = UnixListener::bind(scene.folder().join("app.sock")).unwrap();
    let backend = thread::spawn(move || {
        loop {
            let (mut connection, mut line) = (BufReader::new(listener.accept()?.0), String::new());
            // A readiness check connects and sends nothing.
            if connection.read_line(&mut line)? > 0 {
                let headers = Headers::read(&mut connection)?;
                connection.get_mut().write_all(b"HTTP/1.1 201 \r\nContent-Length: 0\r\n\r\n")?;
                return std::io::Result::Ok(headers);
            }
        }
    });
    let proxy = start(scene, "upstream.url = 'unix:app.sock'");
    proxy.admin("GET /ready").send().assert_fresh(200);
    assert_eq!(retry(proxy.request("POST /a"), proxy.request("POST /a")), Replayed);
    assert_eq!(backend.join().unwrap().unwrap().get("Host"), Some("api.test"));
    until("a refusal", || proxy.post(unix_time()).send().error() == Some("upstream_unreachable"));
}

#[test]
fn a_route_has_its_own_timeout() {
    let scene = &Scene::embedded();
    let proxy = start(
        scene,
        "upstream.timeout = '10m'\n[[route]]\nmatch = 'POST /orders'\ntimeout = '50ms'",
    );
    scene.upstream.hold();
    let patient = scene.in_flight(proxy.post("k").to("POST /reports"));
    for request in [proxy.post("k"), proxy.keyless()] {
        request.send().assert_error(504, "upstream_timeout");
    }
    scene.upstream.release();
    patient.join().unwrap().unwrap().assert_fresh(201);
    assert!(proxy.post("k").past(&["in_progress"]).is_replay());
}

#[test]
fn a_head_that_cannot_be_read_is_counted_with_its_cause() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    let get = || proxy.request("GET /");
    let with_lines = |count| (1..count).fold(get(), |request, line| request.another("X", line));
    for (request, status, cause, count) in [
        (proxy.request("GET /a?b=\"c\""), 400, "malformed", 1),
        (get().header("Bad Name", 1), 400, "malformed", 2),
        (get().header("X", "x".repeat(64 << 10)), 431, "too_large", 1),
        (get().header("X", "x".repeat(100_000)), 431, "too_large", 2),
        (with_lines(101), 431, "too_large", 3),
    ] {
        // Closing with some of the head unread may reset the connection before the answer is read.
        assert!(request.try_send().ok().is_none_or(|it| it.status == status), "{cause} {count}");
        await_metric(&proxy, &format!(r#"requests_rejected_total{{cause="{cause}"}}"#), count);
    }
    proxy.logs("malformed");
    assert!(scene.upstream.calls().is_empty());
    get().header("X", "x".repeat(63 << 10)).send().assert_fresh(201);
    with_lines(100).send().assert_fresh(201);
}
