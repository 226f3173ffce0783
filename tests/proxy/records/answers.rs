//! Which answers are stored, and what their replays look like.

use crate::support::*;

/// Makes the upstream answer each status once, and gives the answer to its retry.
fn retried(proxy: &Proxy, status: u16) -> (Answer, Answer) {
    let write = proxy.post("k").to(&format!("POST /{status}"));
    (write.send().assert_fresh(status), write.send())
}

#[track_caller]
fn assert_statuses(scene: &Scene, config: &str, [stored, released, unknown]: [&[u16]; 3]) {
    let proxy = scene.patient(config);
    scene.upstream.on(status_in_path);
    for &status in stored {
        let (first, again) = retried(&proxy, status);
        again.assert_replays(&first);
    }
    for &status in released {
        retried(&proxy, status).1.assert_fresh(status);
    }
    for &status in unknown {
        retried(&proxy, status).1.assert_error(502, "outcome_unknown");
    }
    scene.assert_runs(stored.len() + 2 * released.len() + unknown.len());
}

on_both_stores! {
    fn the_status_decides_whether_an_answer_is_stored_released_or_unknown(scene) {
        let stored = [200, 201, 202, 204, 302, 303, 400, 402, 404, 409, 410, 422];
        let released = [301, 307, 308, 401, 403, 405, 408, 412, 413, 415, 425, 429, 500, 503, 599];
        assert_statuses(scene, "", [&stored, &released, &[502, 504]]);
    }

    fn a_released_key_runs_again_with_any_body(scene) {
        let proxy = scene.patient("");
        scene.upstream.on(|_| Reply::bytes(500, ""));
        proxy.post("k").send().assert_fresh(500);
        scene.upstream.on(created);
        assert_eq!(as_keyed(proxy.post("k").json("[2]"), proxy.post("k").json("[2]")), Replayed);
    }

    fn a_replay_has_the_end_to_end_headers_but_no_cookie_and_a_fresh_date(scene) {
        const OLD: &str = "Mon, 01 Jan 2001 00:00:00 GMT";
        let proxy = scene.patient("");
        scene.upstream.on(|call| {
            let reply = created(call).header("Link", "<b>").header("Link", "<a>");
            let reply = reply.header("Date", OLD).header("Set-Cookie", "s=1");
            reply.header("Connection", "X-Hop").header("X-Hop", 1)
        });
        let first = proxy.post("k").send().assert_fresh(201);
        let again = proxy.post("k").send().assert_replays(&first);
        for name in ["ETag", "Location", "Content-Type", "Content-Length"] {
            assert_eq!(again.headers.all(name), [first.header(name).unwrap()]);
        }
        assert_eq!(again.headers.all("Link"), ["<b>", "<a>"]);
        assert_eq!((first.header("Set-Cookie"), again.header("Set-Cookie")), (Some("s=1"), None));
        assert!(matches!(again.headers.all("Date")[..], [date] if date != OLD));
        assert_eq!((again.header("X-Hop"), again.is_omitted()), (None, false));
    }

    fn an_answer_over_the_limit_is_stored_as_its_status_and_location(scene) {
        const LIMIT: usize = 256 << 10;
        let proxy = scene.patient("");
        for size in [LIMIT, LIMIT + 1, 8 * LIMIT] {
            scene.upstream.on(move |_| {
                Reply::bytes(201, vec![0xfe; size]).header("Location", "/1").header("ETag", "v")
            });
            let first = proxy.post(size).send().assert_fresh(201);
            assert_eq!((first.body.len(), first.is_omitted()), (size, false));
            match proxy.post(size).send() {
                again if size == LIMIT => assert!(!again.assert_replays(&first).is_omitted()),
                again => assert_status_only(&again),
            }
        }
        scene.assert_runs(3);
    }

    fn an_answer_that_is_cut_off_is_never_shown_as_whole(scene) {
        let proxy = scene.patient("");
        let endings =
            ["Content-Length: 9\r\n\r\nhalf", "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"];
        for (key, ending) in endings.into_iter().enumerate() {
            let wire = format!("HTTP/1.1 201 \r\nLocation: /1\r\n{ending}");
            scene.upstream.on(move |_| Reply::raw(&*wire));
            assert!(proxy.post(key).try_send().is_err(), "{ending:?} looked whole");
            assert_status_only(&proxy.post(key).send());
        }
        scene.assert_runs(2);
    }
}

#[track_caller]
pub fn assert_status_only(replay: &Answer) {
    assert_eq!((replay.status, replay.is_replay(), replay.is_omitted()), (201, true, true));
    assert_eq!((replay.header("Location"), replay.header("ETag")), (Some("/1"), None));
    assert_eq!(replay.text(), "");
}

#[test]
fn the_lists_of_statuses_can_be_replaced_and_unknown_wins() {
    let config = "defaults.response = { release = ['4xx', 503], unknown = [409, 500] }";
    assert_statuses(&Scene::embedded(), config, [&[307, 502], &[404, 503], &[409, 500]]);
}

#[test]
fn a_4xx_answer_to_a_malformed_body_is_released() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    scene.upstream.on(status_in_path);
    let cases = [
        ("application/json", "{\"a\":", 400, false),
        ("multipart/form-data; boundary=b", "--b\r\nbroken", 422, false),
        ("text/plain", "neither JSON nor a form", 400, false),
        ("application/json", "{\"a\":", 200, true),
        ("application/json", "{}", 400, true),
        ("application/json", "", 400, true),
        ("application/x-www-form-urlencoded", "a=1", 400, true),
    ];
    for (key, (media_type, body, status, is_stored)) in cases.into_iter().enumerate() {
        let write = proxy.post(key).to(&format!("POST /{status}")).body(media_type, body);
        write.send().assert_fresh(status);
        assert_eq!(write.send().is_replay(), is_stored, "{status} to {media_type} {body:?}");
    }
}

#[test]
fn cookies_are_replayed_on_request() {
    let scene = Scene::embedded();
    let proxy = scene.patient("defaults.response.replay_cookies = true");
    scene.upstream.on(|call| created(call).header("Set-Cookie", "a=1").header("Set-Cookie", "b=2"));
    let first = proxy.post("k").send();
    let again = proxy.post("k").send().assert_replays(&first);
    assert_eq!(again.headers.all("Set-Cookie"), ["a=1", "b=2"]);
}

#[test]
fn a_replay_is_decoded_for_a_client_that_does_not_ask_for_its_encoding() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    // The last two hold their content uncompressed, which both formats allow.
    let brotli = b"\x0b\x01\x80[1]\x03".to_vec();
    let zstd = b"\x28\xb5\x2f\xfd\x20\x03\x19\x00\x00[1]".to_vec();
    for (coding, packed) in
        [("gzip", gzip("[1]")), ("deflate", deflate("[1]")), ("br", brotli), ("zstd", zstd)]
    {
        scene.upstream.on(move |_| Reply::bytes(201, &*packed).header("Content-Encoding", coding));
        let accepting = |codings: &str| proxy.post(coding).header("Accept-Encoding", codings);
        let first = accepting(coding).send().assert_fresh(201);
        let again = accepting(&format!("compress, {coding};q=0.5")).send().assert_replays(&first);
        assert_eq!(again.header("Content-Encoding"), Some(coding));
        for plain in
            [proxy.post(coding), accepting("identity"), accepting(&format!("{coding};q=0"))]
        {
            let again = plain.send();
            assert_eq!(
                (&*again.text(), again.header("Content-Encoding")),
                ("[1]", None),
                "{coding}"
            );
        }
    }
    scene.assert_runs(4);
}

#[test]
fn a_chunked_answer_is_held_to_the_configured_limit() {
    let scene = Scene::embedded();
    let proxy = scene.patient("defaults.response.max_size = '4B'\nupstream.idle_timeout = '0s'");
    scene.upstream.on(|call| {
        let head = "HTTP/1.1 201 \r\nLocation: /1\r\nTransfer-Encoding: chunked\r\n\r\n";
        Reply::raw(format!("{head}{}0\r\n\r\n", "3\r\nabc\r\n".repeat(call.number)))
    });
    assert_eq!(retry(proxy.keyless(), proxy.keyless()), Replayed);
    assert_eq!(proxy.post("long").send().assert_fresh(201).text(), "abcabc");
    assert_status_only(&proxy.post("long").send());
}

#[test]
fn a_decoded_replay_has_every_frame_and_no_digest_of_the_encoded_body() {
    const DIGESTS: [&str; 4] = ["Content-Digest", "Repr-Digest", "Digest", "Content-MD5"];
    // One frame of one uncompressed block.
    let zstd = |text: &str| {
        let size = text.len() as u8;
        [&[0x28, 0xb5, 0x2f, 0xfd, 0x20, size, size << 3 | 1, 0, 0], text.as_bytes()].concat()
    };
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 0];
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    for (coding, body) in [
        ("gzip", [gzip("one "), gzip("two")].concat()),
        ("zstd", [zstd("one "), skippable, zstd("two")].concat()),
    ] {
        scene.upstream.on(move |_| {
            let reply = Reply::bytes(201, body.clone()).header("Content-Encoding", coding);
            DIGESTS.iter().fold(reply, |reply, name| reply.header(name, "x"))
        });
        let accepting = proxy.post(coding).header("Accept-Encoding", coding);
        let first = accepting.send().assert_fresh(201);
        assert_eq!(accepting.send().assert_replays(&first).header("Digest"), Some("x"));
        let decoded = proxy.post(coding).send();
        assert_eq!(decoded.text(), "one two", "{coding}");
        assert_eq!(DIGESTS.map(|name| decoded.header(name)), [None; 4]);
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_recent_retry_only_reads_and_is_still_compared() {
    let scene = Scene::redis();
    let proxy = scene.patient("");
    let pay = |body: &str| proxy.post("k").body("application/json", body);
    let first = pay(r#"{"a":1}"#).send().assert_fresh(201);
    let redis = scene.redis.as_ref().unwrap();
    redis.run::<()>(&["ACL", "SETUSER", "default", "-evalsha"]);
    pay(r#"{"a":1}"#).send().assert_replays(&first);
    pay(r#"{ "a": 1.0 }"#).send().assert_replays(&first);

    redis.run::<()>(&["ACL", "SETUSER", "default", "+evalsha"]);
    pay(r#"{"a":2}"#).send().assert_error(422, "key_reused");
    pay(r#"{"a":1}"#).header("Cookie", "s=2").send().assert_error(422, "key_reused");
    pay(r#"{"a":1}"#).bearer("other").send().assert_fresh(201);
}

#[test]
fn a_replay_costs_one_operation_and_a_first_write_two() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let operations = || proxy.metric("idemproxy_store_duration_seconds_count");
    // The sweeper reads the store now and then, so this takes the cheapest of several tries.
    let cost = |send: &dyn Fn(usize) -> Answer| {
        let costs = (0..10).map(|key| {
            let before = operations();
            assert_eq!(send(key).status, 201);
            operations() - before
        });
        costs.fold(f64::MAX, f64::min)
    };
    assert_eq!(cost(&|key| proxy.post(key).send()), 2.0);
    assert_eq!(cost(&|key| proxy.post(key).send()), 1.0);
    assert_eq!(
        cost(&|key| proxy.post(key).body("application/json", r#"{"amount":1.0}"#).send()),
        1.0
    );
    assert_eq!(cost(&|key| proxy.post(key).bearer("other").send()), 2.0);
}

#[test]
fn a_retry_is_held_to_max_body_once_decoded() {
    let scene = Scene::embedded();
    let proxy = scene.patient("defaults = { max_body = '1KiB', compare.body = 'ignore' }");
    proxy.post("k").send().assert_fresh(201);
    let retry = proxy.post("k").body("application/json", gzip(vec![b' '; 2048]));
    retry.header("Content-Encoding", "gzip").send().assert_error(413, "body_too_large");
}

#[test]
fn each_retry_of_a_body_without_fields_counts_as_a_gap() {
    let scene = Scene::embedded();
    let proxy = scene.patient("defaults.compare.ignore = ['sent_at']");
    (0..3).for_each(|_| _ = proxy.post("k").body("text/plain", "hello").send());
    assert_eq!(proxy.metric("idemproxy_guard_gaps_total"), 3.0);
}
