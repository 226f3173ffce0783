//! The limits that the manual states for headers, fields and answers: at each one, and past it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{requests::issuer::*, support::*};

const MIB: usize = 1 << 20;

/// Spaces make it this long.
fn padded(json: impl ToString, size: usize) -> String {
    let json = json.to_string();
    " ".repeat(size - json.len()) + &json
}

#[test]
fn an_answer_has_128_kib_and_a_thousand_lines_of_headers() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    let answer_with = |lines: String| {
        let answer = format!("HTTP/1.1 201 Created\r\n{lines}Content-Length: 2\r\n\r\nok");
        scene.upstream.on(move |_| Reply::raw(answer.clone()));
    };
    let kib = |count| format!("Link: {}\r\n", "x".repeat(1016)).repeat(count);
    answer_with(kib(127));
    let first = proxy.post("large").send().assert_fresh(201);
    let replay = proxy.post("large").send().assert_replays(&first);
    assert_eq!(replay.headers.all("Link").len(), 127);

    for (key, lines) in [kib(128), "Link: <a>\r\n".repeat(1000)].into_iter().enumerate() {
        answer_with(lines);
        (0..2).for_each(|_| _ = assert_unknown(&proxy.post(key)));
    }
    scene.assert_runs(3);
}

#[test]
fn a_field_of_4_kib_is_a_key_or_a_placeholder() {
    let scene = &Scene::embedded();
    let keyed = guard(scene, "key = { field = 'ref', max_length = 5000 }");
    let body = |size| json!({ "ref": "r".repeat(size) });
    keyed.keyless().json(body(4096)).send().assert_fresh(201);
    keyed.keyless().json(body(4097)).send().assert_error(400, "key_invalid");

    let looking = guard(scene, "recovery.lookup = { get = '/orders/{body.ref}' }");
    for (size, is_found) in [(4096, true), (4097, false)] {
        let request = looking.post(size).json(body(size));
        lose(scene, &request);
        assert_eq!(request.send().is_replay(), is_found);
    }
    assert_eq!(reads(scene).len(), 1);
}

#[test]
fn headers_past_the_first_32_and_names_past_80_bytes_still_tell_senders_apart() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "");
    let tenant = |number: usize| format!("x-tenant-{number:02}");
    let many = (1..=33).fold(proxy.post("many"), |request, n| request.header(&tenant(n), "a"));
    let first = many.send().assert_fresh(201);
    many.send().assert_replays(&first);
    for (number, named) in [(32, "header.x-tenant-32"), (33, "headers")] {
        let other = many.clone().header(&tenant(number), "b").send();
        assert_eq!(other.assert_error(422, "key_reused").json()["differs"], json!([named]));
    }

    let long = |end| proxy.keyless().header(&format!("x-tenant-{}{end}", "x".repeat(80)), "a");
    assert_eq!([retry(long(1), long(1)), retry(long(1), long(2))], [Replayed, Reused]);
}

#[test]
fn a_condition_is_looked_for_in_4_mib() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "response.release_if = { field = 'errors' }");
    for (size, is_freed) in [(4 * MIB, true), (4 * MIB + 1, false)] {
        answer_all(scene, 200, padded(json!({ "errors": true }), size));
        assert_eq!(proxy.post(size).send().assert_fresh(200).body.len(), size);
        assert_eq!(proxy.post(size).send().is_replay(), !is_freed);
    }
}

#[test]
fn an_answer_with_more_items_than_are_read_frees_nothing_that_may_be_in_doubt() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "response.unknown_if = { field = 'r.i.*.state', equals = 'pending' }");
    let json = |count| json!({ "r": { "i": vec![json!({ "state": "no" }); count] } }).to_string();
    let xml = |count| format!("<r>{}</r>", "<i><state>no</state></i>".repeat(count));
    let attributes = |count| format!("<r>{}</r>", "<i a='' b='' c='' d='' e=''/>".repeat(count));
    for (key, (body, is_held)) in [
        (json(10_000), false),
        (json(10_001), true),
        (xml(10_000), false),
        (xml(10_001), true),
        (attributes(9000), true),
        ("<html>Try again".into(), false),
    ]
    .into_iter()
    .enumerate()
    {
        answer_all(scene, 503, body);
        proxy.post(key).send().assert_fresh(503);
        assert_eq!(proxy.post(key).send().error(), is_held.then_some("outcome_unknown"), "{key}");
    }

    let graphql = guard(scene, "preset = 'graphql'");
    answer_all(scene, 200, json!({ "errors": vec![json!({ "path": ["pay"] }); 10_001] }));
    let mutation = graphql.post("k").json(json!({ "query": "mutation { pay }" }));
    mutation.send().assert_fresh(200);
    assert_unknown(&mutation);
}

#[test]
fn a_lookup_s_reply_has_4_mib() {
    let scene = &Scene::embedded();
    let recovering = guard(scene, "recovery.lookup = { get = '/orders/{key}', select = 'id' }");
    let naming = guard(scene, "caller.lookup = { get = '/me', select = 'id' }");
    for (size, is_read) in [(4 * MIB, true), (4 * MIB + 1, false)] {
        lose(scene, &recovering.post(size));
        answer_reads(scene, 200, padded(json!({ "id": 7 }), size));
        let (retry, write) = (recovering.post(size), naming.post(0).bearer(&size.to_string()));
        assert_eq!(retry.send().error(), (!is_read).then_some("outcome_unknown"));
        assert_eq!(write.send().error(), (!is_read).then_some("upstream_unreachable"));
    }
}

#[test]
fn a_jwks_is_fetched_once_a_second_and_one_past_4_mib_leaves_the_old_keys() {
    let (scene, issuer) = (&Scene::embedded(), Upstream::start());
    let ([old, new], fetches) = (["old", "new"].map(Signer::ec), Arc::new(Mutex::new(Vec::new())));
    let publish = |signer, size| {
        let (keys, fetches) = (padded(jwks(&[signer]), size), fetches.clone());
        issuer.on(move |_| {
            fetches.lock().unwrap().push(Instant::now());
            Reply::json(200, &keys)
        });
    };
    publish(&old, 4 * MIB);
    let names = format!("issuer = '{ISSUER}', audience = '{AUDIENCE}', claim = 'client_id'");
    let proxy =
        guard(scene, &format!("caller.jwt = {{ jwks = '{}/keys', {names} }}", issuer.url()));
    let by = |signer: &Signer| proxy.post("k").bearer(&signer.token("ann")).send();
    let first = by(&old).assert_fresh(201);

    publish(&new, 4 * MIB + 1);
    until("two more fetches", || {
        by(&new).assert_error(502, "upstream_unreachable");
        fetches.lock().unwrap().len() >= 3
    });
    by(&old).assert_replays(&first);
    let fetches = fetches.lock().unwrap();
    assert!(fetches.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(1)));
}

#[test]
fn a_replay_is_decoded_up_to_32_mib() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "response.max_size = '1MiB'");
    for (size, is_decoded) in [(32 * MIB, true), (32 * MIB + 1, false)] {
        let packed = gzip(vec![b'x'; size]);
        let expected = if is_decoded { (size, None) } else { (packed.len(), Some("gzip")) };
        scene.upstream.on(move |_| Reply::bytes(201, &*packed).header("Content-Encoding", "gzip"));
        proxy.post(size).send().assert_fresh(201);
        let replay = proxy.post(size).send();
        assert_eq!((replay.body.len(), replay.header("Content-Encoding")), expected);
    }
}

#[test]
fn heavy_the_last_ten_thousand_callers_are_remembered() {
    let (_alone, scene) = (heavy(), &Scene::embedded());
    let proxy = guard(scene, "caller.lookup = { get = '/me', cache = '1h' }");
    answer_reads(scene, 200, 7);
    proxy.post("k").bearer("oldest").send().assert_fresh(201);
    let retry = |token: &str| assert!(proxy.post("k").bearer(token).send().is_replay());
    retry("next");
    at_once(9, |first| (first..9999).step_by(9).for_each(|token| retry(&token.to_string())));
    for (token, lookups) in [("next", 10_001), ("oldest", 10_002)] {
        retry(token);
        assert_eq!(reads(scene).len(), lookups);
    }
}
