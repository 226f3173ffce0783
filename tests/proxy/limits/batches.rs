//! Batches, which leave much more than their size in memory while they wait.

use std::io::Write;

use super::memory::{BUDGET, assert_within_budget};
use crate::support::*;

fn calls(count: usize, id_length: usize) -> Vec<u8> {
    let call = |id| json!({ "jsonrpc": "2.0", "method": "pay", "id": format!("{id:0id_length$}") });
    gzip(Value::from_iter((0..count).map(call)).to_string())
}

fn post(proxy: &Proxy, key: usize, packed: &[u8]) -> Request {
    proxy.post(key).body("application/json", packed).header("Content-Encoding", "gzip")
}

#[test]
fn a_batch_has_4_mib_of_ids_and_operations() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "preset = 'jsonrpc'");
    // An id is kept as a field and for its reply.
    post(&proxy, 0, &calls(500, 4000)).send().assert_fresh(201);
    post(&proxy, 1, &calls(530, 4000)).send().assert_error(200, "body_too_large");

    let proxy = guard(scene, "preset = 'graphql'");
    let call = json!({ "query": format!("mutation{{{}}}", "a ".repeat(24_000)) });
    let batch = |count| gzip(json!(vec![&call; count]).to_string());
    post(&proxy, 2, &batch(6)).send().assert_fresh(201);
    post(&proxy, 3, &batch(8)).send().assert_error(413, "body_too_large");
    scene.assert_runs(2);
}

#[test]
fn heavy_batches_in_flight_stay_within_the_budget_and_hold_up_no_single_call() {
    let (_alone, scene) = (heavy(), &Scene::embedded());
    let proxy =
        start(scene, &format!("{BUDGET}upstream.timeout = '5m'\ndefaults.preset = 'jsonrpc'"));
    let batch = calls(200, 4000);
    scene.upstream.hold();
    let mut writes = Vec::new();
    for key in 0..40 {
        let (request, before) = (post(&proxy, key, &batch), scene.upstream.writes().len());
        let write = std::thread::spawn(move || request.send());
        until("its fate", || write.is_finished() || scene.upstream.writes().len() > before);
        writes.push(write);
    }
    let single = scene.in_flight(post(&proxy, 40, &calls(1, 1)));
    scene.upstream.release();
    single.join().unwrap().unwrap().assert_fresh(201);
    let answers = Vec::from_iter(writes.into_iter().map(|write| write.join().unwrap()));
    assert_eq!([count_fresh(&answers), count_errors(&answers, "overloaded")], [1, 39]);
    assert_within_budget(&proxy, 40);
    until("room for one that was refused", || post(&proxy, 39, &batch).send().status == 201);
    scene.assert_runs(3);
}

#[test]
fn heavy_fifty_thousand_calls_may_be_in_flight() {
    let (_alone, scene) = (heavy(), &Scene::embedded());
    let (proxy, batch) =
        (start(scene, "upstream.timeout = '5m'\ndefaults.preset = 'jsonrpc'"), calls(1000, 8));
    scene.upstream.hold();
    let writes = Vec::from_iter((0..50).map(|key| scene.in_flight(post(&proxy, key, &batch))));
    scene.upstream.release();
    writes.into_iter().for_each(|write| _ = write.join().unwrap().unwrap().assert_fresh(201));
}

#[test]
fn heavy_refusals_that_are_not_read_stay_within_the_budget() {
    let (_alone, scene) = (heavy(), &Scene::embedded());
    let proxy =
        start(scene, &format!("{BUDGET}[defaults]\npreset = 'jsonrpc'\nkey.required = true"));
    let batch = format!("{:?}", vec![0; 10_000]);
    let request = proxy.keyless().json(&batch);
    assert_eq!(request.send().json().as_array().unwrap().len(), 10_000);
    let unread = |_| {
        let mut connection = request.send_head().unwrap();
        connection.get_mut().write_all(batch.as_bytes()).unwrap();
        connection.hear("key_required");
        connection
    };
    let connections = Vec::from_iter((0..100).map(unread));
    assert_within_budget(&proxy, connections.len());
    assert_eq!(request.send().json()["error"]["data"]["code"], "key_required");
}
