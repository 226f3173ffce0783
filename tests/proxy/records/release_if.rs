//! `response.release_if`: an API that reports failures in a 200.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use crate::support::*;

const POLICY: &str = "response.release_if = { field = 'errors' }\nresponse.max_size = '1KiB'";

#[test]
fn an_answer_is_released_only_if_the_field_is_set() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, POLICY);
    let large = json!({"padding": "x".repeat(5000), "errors": ["late"]}).to_string();
    let cases = [
        (r#"{"errors": [{"message": "no"}]}"#, true),
        (r#"{"errors": {"a": 1}}"#, true),
        (r#"{"errors": "no"}"#, true),
        (r#"{"errors": true}"#, true),
        (r#"{"errors": 0}"#, true),
        (&large, true),
        (r#"{"errors": false}"#, false),
        (r#"{"errors": [ ]}"#, false),
        (r#"{"errors": { }}"#, false),
        (r#"{"errors": null}"#, false),
        (r#"{"errors": ""}"#, false),
        (r#"{"data": {"errors": true}}"#, false),
        ("errors", false),
    ];
    for (key, (body, is_released)) in cases.into_iter().enumerate() {
        answer_all(scene, 200, body);
        assert_eq!(proxy.post(key).send().assert_fresh(200).text(), body);
        assert_eq!(proxy.post(key).send().is_replay(), !is_released, "{body}");
    }
}

#[test]
fn a_compressed_answer_releases_its_key_for_any_body() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, POLICY);
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(br#"{"errors": ["no"]}"#).unwrap();
    let gzip = encoder.finish().unwrap();
    scene.upstream.on(move |_| Reply::bytes(200, gzip.clone()).header("Content-Encoding", "gzip"));
    proxy.post("k").header("Accept-Encoding", "gzip").send().assert_fresh(200);
    scene.upstream.on(created);
    proxy.post("k").json(json!({"corrected": true})).send().assert_fresh(201);
}
