//! What the upstream and the client see of each other's messages.

use std::{
    collections::HashSet,
    io::{BufRead, Write},
};

use crate::support::*;

/// Sends `change`d requests down the unguarded and the guarded path, which must behave alike.
fn both_ways(
    scene: &Scene,
    config: &str,
    change: impl Fn(Request) -> Request,
    check: impl Fn(&Call, Answer),
) {
    let proxy = scene.patient(config);
    for request in [proxy.keyless(), proxy.post(proxy.port)] {
        let answer = change(request).send();
        check(scene.upstream.calls().last().unwrap(), answer);
    }
}

fn starting_with(prefix: &str, headers: &Headers) -> Vec<String> {
    let lines = headers.0.iter().map(|(name, value)| format!("{name}: {value}"));
    lines.filter(|line| line.to_lowercase().starts_with(prefix)).collect()
}

#[test]
fn the_target_the_host_and_the_body_pass_byte_for_byte() {
    const TARGET: &str = "//A/./b/../%7e%2F;p=1/?z=%20+&a&z=%c3";
    const BODY: &str = "\u{feff}{ \"b\": 1.0,\r\n\"a\": \"\\u0041\" }";
    let change =
        |it: Request| it.to(&format!("PATCH {TARGET}")).header("Host", "Shop.test:81").json(BODY);
    both_ways(&Scene::embedded(), "", change, |call, _| {
        assert_eq!((&*call.method, &*call.target, &*call.body), ("PATCH", TARGET, BODY.as_bytes()));
        assert_eq!(call.headers.all("Host"), ["Shop.test:81"]);
    });
}

#[test]
fn a_target_in_absolute_form_is_forwarded_with_one_host() {
    let scene = Scene::embedded();
    let authority = format!("127.0.0.1:{}", scene.upstream.port);
    let change = |it: Request| it.to(&format!("POST http://{authority}/orders?a=1"));
    both_ways(&scene, "", change, |call, _| {
        assert_eq!((&*call.target, call.headers.all("Host")), ("/orders?a=1", vec![&*authority]));
    });
}

#[test]
fn the_upstream_gets_the_key_and_the_credentials() {
    let scene = Scene::embedded();
    scene.patient("").post("\"k\"").bearer("t").send().assert_fresh(201);
    let call = &scene.upstream.writes()[0];
    assert_eq!(call.header("Idempotency-Key"), Some("\"k\""));
    assert_eq!(call.header("Authorization"), Some("Bearer t"));
}

#[test]
fn repeated_headers_and_the_case_of_their_names_pass_both_ways() {
    let scene = Scene::embedded();
    scene.upstream.on(|call| created(call).header("x-ODD", 2).header("X-oDd", 1));
    let change = |it: Request| it.another("X-odD", "b").another("x-Odd", "a");
    both_ways(&scene, "", change, |call, answer| {
        assert_eq!(starting_with("x-odd", &call.headers), ["X-odD: b", "x-Odd: a"]);
        assert_eq!(starting_with("x-odd", &answer.headers), ["x-ODD: 2", "X-oDd: 1"]);
    });
}

#[test]
fn hop_by_hop_headers_are_removed_both_ways() {
    const HOPS: [(&str, &str); 5] = [
        ("Connection", "X-Hop"),
        ("X-Hop", "1"),
        ("Keep-Alive", "timeout=5"),
        ("Proxy-Connection", "keep-alive"),
        ("Upgrade", "other"),
    ];
    let scene = Scene::embedded();
    scene.upstream.on(|call| HOPS.iter().fold(created(call), |it, hop| it.header(hop.0, hop.1)));
    let change = |it| HOPS.iter().fold(it, |it: Request, hop| it.header(hop.0, hop.1));
    both_ways(&scene, "", change, |call, answer| {
        for (name, _) in HOPS {
            assert_eq!((call.header(name), answer.header(name)), (None, None), "{name}");
        }
    });
}

#[test]
fn trailers_pass_both_ways() {
    let scene = Scene::embedded();
    scene.upstream.on(|_| {
        let head =
            "HTTP/1.1 201 \r\nConnection: close\r\nTransfer-Encoding: chunked\r\nTrailer: X-Sum";
        Reply::raw(format!("{head}\r\n\r\n2\r\nok\r\n0\r\nX-Sum: down\r\n\r\n"))
    });
    let change = |it: Request| {
        let request = it.header("TE", "trailers").header("Trailer", "X-Sum");
        request.chunked("2\r\n{}\r\n0\r\nX-Sum: up\r\n\r\n")
    };
    both_ways(&scene, "", change, |call, answer| {
        assert_eq!((&*call.body, call.trailers.get("X-Sum")), (&b"{}"[..], Some("up")));
        assert_eq!((&*answer.text(), answer.trailers.get("X-Sum")), ("ok", Some("down")));
    });
}

fn forwarded(call: &Call) -> [String; 3] {
    ["For", "Proto", "Host"].map(|name| call.headers.all(&format!("X-Forwarded-{name}")).join("|"))
}

#[test]
fn the_first_proxy_says_who_called_and_how() {
    let check = |call: &Call, _| assert_eq!(forwarded(call), ["127.0.0.1", "http", "api.test"]);
    both_ways(&Scene::embedded(), "", |it| it, check);
}

#[test]
fn behind_another_proxy_only_the_peer_is_added() {
    let change = |it: Request| {
        let request =
            it.header("X-Forwarded-For", "192.0.2.1").another("X-Forwarded-For", "192.0.2.2");
        request.header("X-Forwarded-Proto", "https").header("X-Forwarded-Host", "shop.test")
    };
    both_ways(&Scene::embedded(), "", change, |call, _| {
        assert_eq!(forwarded(call), ["192.0.2.1, 192.0.2.2, 127.0.0.1", "https", "shop.test"]);
    });
}

#[test]
fn the_upstream_can_be_sent_its_own_host() {
    let scene = Scene::embedded();
    let check = |call: &Call, _| {
        assert_eq!(call.headers.all("Host"), [format!("127.0.0.1:{}", scene.upstream.port)]);
        assert_eq!(call.header("X-Forwarded-Host"), Some("api.test"));
    };
    both_ways(&scene, "upstream.host = 'upstream'", |it| it, check);
}

#[test]
fn redirects_are_passed_on_and_not_followed() {
    let scene = Scene::embedded();
    for status in [302, 307] {
        scene.upstream.on(move |_| Reply::bytes(status, "").header("Location", "/moved"));
        let check = |call: &Call, answer: Answer| {
            assert_eq!(answer.assert_fresh(status).header("Location"), Some("/moved"));
            assert_eq!(call.target, "/orders");
        };
        both_ways(&scene, "", |it| it, check);
    }
}

#[test]
fn a_client_that_expects_100_continue_gets_it() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for request in [proxy.keyless(), proxy.post("k")] {
        let mut client = request.json("[1]").header("Expect", "100-continue").send_head().unwrap();
        assert_eq!(client.head().0, "HTTP/1.1 100 Continue");
        client.say("[1]");
        Answer::read(&mut client).unwrap().assert_fresh(201);
        assert_eq!(scene.upstream.writes().last().unwrap().body, b"[1]");
    }
}

#[test]
fn a_client_that_expects_100_continue_is_spared_an_upload_that_is_too_large() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let request = proxy.post("k").header("Content-Length", (32 << 20) + 1);
    let mut client = request.header("Expect", "100-continue").send_head().unwrap();
    Answer::read(&mut client).unwrap().assert_error(413, "body_too_large");
}

fn connections(scene: &Scene) -> usize {
    scene.upstream.calls().iter().map(|call| call.peer_port).collect::<HashSet<_>>().len()
}

#[test]
fn an_idle_connection_is_reused() {
    let scene = Scene::embedded();
    let proxy = scene.patient("upstream.idle_timeout = '10m'");
    let mut writes = 0;
    until("a connection to be reused", || {
        writes += 1;
        proxy.post(writes).send().assert_fresh(201);
        connections(&scene) < writes
    });
}

#[test]
fn a_connection_is_not_reused_past_the_idle_timeout() {
    let scene = Scene::embedded();
    let proxy = scene.patient("upstream.idle_timeout = '100ms'");
    // The first connection only shows that the upstream keeps them.
    for key in 0..3 {
        proxy.post(key).send().assert_fresh(201);
        outlast("300ms");
    }
    assert_eq!(connections(&scene), 3);
}

#[test]
fn idle_time_counts_from_the_status_and_not_from_the_end_of_the_body() {
    let scene = Scene::embedded();
    let proxy = scene.patient("upstream.idle_timeout = '500ms'");
    scene.upstream.on(|call| match call.number {
        1 => Reply::script(|connection| {
            connection.get_mut().write_all(b"HTTP/1.1 201 \r\nContent-Length: 1\r\n\r\n")?;
            outlast("1s");
            connection.get_mut().write_all(b"1")?;
            // Closes under the next request, as a keep-alive timeout can.
            connection.fill_buf().map(drop)
        }),
        _ => created(call),
    });
    proxy.post(1).send().assert_fresh(201);
    proxy.post(2).send().assert_fresh(201);
}

#[test]
fn an_idle_timeout_of_zero_opens_a_connection_each_time() {
    let scene = Scene::embedded();
    let proxy = scene.patient("upstream.idle_timeout = '0s'");
    for key in 0..3 {
        proxy.post(key).send().assert_fresh(201);
    }
    assert_eq!(connections(&scene), 3);
}
