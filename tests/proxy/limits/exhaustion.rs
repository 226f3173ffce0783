//! A proxy that runs out of file descriptors or disk, and then gets them back.

use std::{io::Write, thread};

use rlimit::Resource;

use crate::support::*;

/// Runs `work` while the proxy has the soft limit that `ulimit` would give it.
fn limited<T>(proxy: &Proxy, resource: Resource, limit: u64, work: impl FnOnce() -> T) -> T {
    let (id, mut soft, mut hard) = (proxy.id() as i32, 0, 0);
    rlimit::prlimit(id, resource, None, Some((&mut soft, &mut hard))).unwrap();
    rlimit::prlimit(id, resource, Some((limit, hard)), None).unwrap();
    let output = work();
    rlimit::prlimit(id, resource, Some((soft, hard)), None).unwrap();
    output
}

on_both_stores! {
    fn without_file_descriptors_writes_are_refused_or_wait(scene) {
        let proxy = scene.proxy(&format!("{PATIENT}upstream.idle_timeout = '0s'"));
        let (small, large) = (vec![b'x'; 10], vec![b'x'; 2 << 20]);
        let request = |key, body: &[u8]| proxy.post(key).body("text/plain", body);
        let first = request("earlier", &small).past(OUTAGE).assert_fresh(201);
        await_metric(&proxy, "writes_in_flight", 0);
        let accepted = [("earlier", &small), ("small", &small), ("large", &large)]
            .map(|(key, body)| (request(key, body).send_head().unwrap(), body));
        await_metric(&proxy, "writes_in_flight", 3);

        let waiting = limited(&proxy, Resource::NOFILE, 3, || {
            let [replay, small, large] = accepted.map(|(mut connection, body)| {
                _ = connection.get_mut().write_all(body);
                Answer::read(&mut connection).unwrap()
            });
            replay.assert_replays(&first);
            small.assert_error(502, "upstream_unreachable");
            large.assert_error(503, "overloaded");
            let request = proxy.post("waiting");
            let waiting = thread::spawn(move || request.send());
            proxy.logs("cannot accept a connection");
            scene.assert_runs(1);
            waiting
        });
        waiting.join().unwrap().assert_fresh(201);
        request("small", &small).send().assert_fresh(201);
        request("large", &large).send().assert_fresh(201);
    }
}

#[test]
fn a_body_that_the_disk_will_not_take_is_refused() {
    let scene = Scene::embedded();
    let proxy = scene.proxy(PATIENT);
    let upload = proxy.post("k").body("text/plain", vec![b'x'; 3 << 20]);
    limited(&proxy, Resource::FSIZE, 1 << 20, || {
        upload.send().assert_error(503, "overloaded");
        assert_guards(&proxy, "small");
    });
    scene.assert_runs(1);
    upload.send().assert_fresh(201);
}

#[test]
fn a_full_embedded_store_replays_sends_nothing_new_and_loses_nothing() {
    let scene = Scene::embedded();
    let proxy = scene.proxy(&format!("{PATIENT}log.calls = false\nstore.lease = '1h'"));
    let answers = limited(&proxy, Resource::FSIZE, 256 << 10, || {
        let answers = (0..10_000).map(|key| proxy.post(key).send());
        let answers: Vec<_> = answers.take_while(|answer| answer.status == 201).collect();
        assert_unavailable(&proxy, "refused");
        proxy.post(0).send().assert_replays(&answers[0]);
        scene.assert_runs(answers.len());
        answers
    });
    for (key, first) in answers.iter().enumerate() {
        proxy.post(key).past(OUTAGE).assert_replays(first);
    }
    assert_guards(&proxy, "refused");
}
