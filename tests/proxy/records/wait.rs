//! `wait`: a duplicate waits for the first call's answer.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::support::*;

const WAIT: &str = "wait = '50s'";

/// Sends `count` copies of a request while the upstream holds the first, and lets it go once
/// `meanwhile` returns.
fn duplicates(
    scene: &Scene,
    request: Request,
    count: usize,
    meanwhile: impl FnOnce(),
) -> Vec<Answer> {
    let waiting = thread::spawn(move || at_once(count, |_| request.send()));
    meanwhile();
    scene.upstream.release();
    waiting.join().unwrap()
}

on_both_stores! {
    fn duplicates_on_another_replica_get_the_first_answer(scene) {
        let [owner, other] = replicas(scene, WAIT);
        scene.upstream.hold();
        let first = scene.in_flight(owner.post("k"));
        let answers = duplicates(scene, other.post("k"), 5, || until_in_flight(&other, 5));
        let first = first.join().unwrap().unwrap().assert_fresh(201);
        answers.into_iter().for_each(|answer| _ = answer.assert_replays(&first));
        scene.assert_runs(1);
    }

    fn one_waiter_runs_when_the_first_call_is_released(scene) {
        let proxy = guard(scene, WAIT);
        scene.upstream.on(|call| match call.number {
            1 => Reply::bytes(503, ""),
            _ => created(call),
        });
        scene.upstream.hold();
        let first = scene.in_flight(proxy.post("k"));
        let answers = duplicates(scene, proxy.post("k"), 5, || until_in_flight(&proxy, 6));
        first.join().unwrap().unwrap().assert_fresh(503);
        assert!(answers.iter().all(|answer| answer.json() == json!({"id": 2})));
        assert_eq!(count_fresh(&answers), 1);
        scene.assert_runs(2);
    }

    fn no_waiter_runs_when_the_first_call_is_lost(scene) {
        let proxy = guard(scene, WAIT);
        scene.upstream.on(|_| Reply::hang_up());
        scene.upstream.hold();
        scene.in_flight(proxy.post("k"));
        let answers = duplicates(scene, proxy.post("k"), 5, || until_in_flight(&proxy, 6));
        assert_eq!(count_errors(&answers, "outcome_unknown"), 5);
        scene.assert_runs(1);
    }
}

#[test]
fn a_duplicate_is_in_progress_once_its_wait_is_over() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "wait = '300ms'");
    scene.upstream.hold();
    scene.in_flight(proxy.post("k"));
    let started = Instant::now();
    proxy.post("k").send().assert_error(409, "in_progress");
    assert!(started.elapsed() >= Duration::from_millis(300));
    scene.assert_runs(1);
}

#[test]
fn a_different_request_does_not_wait() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, WAIT);
    scene.upstream.hold();
    let first = scene.in_flight(proxy.post("k"));
    proxy.post("k").json("{}").send().assert_error(422, "key_reused");
    assert!(!first.is_finished());
}
