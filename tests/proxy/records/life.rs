//! The life of a record.

use std::net::Shutdown;

use crate::support::*;

on_both_stores! {
    fn a_retry_gets_the_first_answer(scene) {
        let proxy = scene.patient("");
        let first = proxy.post("k").send().assert_fresh(201);
        let again = proxy.post("k").send().assert_replays(&first);
        assert_eq!(again.header("ETag"), Some("\"v1\""));
        scene.assert_runs(1);
    }

    fn of_many_duplicates_at_once_one_runs(scene) {
        let proxy = scene.patient("");
        let answers = at_once(30, |_| proxy.post("k").send());
        let is_first = |answer: &&Answer| answer.status == 201 && !answer.is_replay();
        assert_eq!(answers.iter().filter(is_first).count(), 1);
        assert!(answers.iter().all(|it| it.status == 201 || it.error() == Some("in_progress")));
        scene.assert_runs(1);
    }

    fn a_different_request_is_refused_in_every_state(scene) {
        let proxy = scene.patient("");
        let assert_refused =
            |key| proxy.post(key).json("[2]").send().assert_error(422, "key_reused");
        scene.upstream.hold();
        let sending = scene.in_flight(proxy.post("k"));
        assert_refused("k");
        scene.upstream.release();
        let first = sending.join().unwrap().unwrap();
        assert_refused("k");
        scene.upstream.on(|_| Reply::hang_up());
        proxy.post("lost").send().assert_error(502, "outcome_unknown");
        assert_refused("lost");
        proxy.post("k").send().assert_replays(&first);
        scene.assert_runs(2);
    }

    fn a_running_record_outlives_its_lease_and_its_ttl(scene) {
        let proxy = scene.patient("store.lease = '10s'\ndefaults.ttl = '100ms'\nupstream.timeout = '5m'");
        scene.upstream.hold();
        let sending = scene.in_flight(proxy.post("k"));
        outlast("11s");
        proxy.post("k").send().assert_error(409, "in_progress");
        scene.upstream.release();
        sending.join().unwrap().unwrap().assert_fresh(201);
        scene.assert_runs(1);
    }

    fn a_client_that_hangs_up_cancels_nothing(scene) {
        let proxy = scene.patient("");
        let write = proxy.post("k").json("[1]");
        scene.upstream.hold();
        let mut client = write.send_head().unwrap();
        client.say("[1]");
        until("the write to arrive", || scene.upstream.writes().len() == 1);
        drop(client);
        write.send().assert_error(409, "in_progress");
        scene.upstream.release();
        assert!(write.past(&["in_progress"]).is_replay());
        scene.assert_runs(1);
    }

    fn a_late_answer_is_stored_for_the_retry(scene) {
        let proxy = scene.patient("upstream.timeout = '1s'");
        scene.upstream.hold();
        // The short timeout also limits connecting.
        proxy.post("k").past(&["upstream_unreachable"]).assert_error(504, "upstream_timeout");
        proxy.post("k").send().assert_error(409, "in_progress");
        scene.upstream.release();
        let late = proxy.post("k").past(&["in_progress"]);
        assert_eq!((late.status, late.is_replay()), (201, true));
        scene.assert_runs(1);
    }

    fn an_answer_that_never_comes_leaves_the_outcome_unknown(scene) {
        let proxy = scene.patient("upstream.timeout = '1s'\nupstream.late_timeout = '3s'");
        scene.upstream.hold();
        let passing = ["upstream_unreachable", "upstream_timeout", "in_progress"];
        proxy.post("k").past(&passing).assert_error(502, "outcome_unknown");
        until("the write to arrive", || !scene.upstream.writes().is_empty());
        scene.assert_runs(1);
    }

    fn a_write_that_got_no_status_is_never_sent_again(scene) {
        let proxy = scene.patient("");
        // So that the first failure is on a reused connection, where clients are tempted to resend.
        proxy.post("warm").send().assert_fresh(201);
        for (key, wire) in ["", "HTTP/1.1 20", "not HTTP\r\n\r\n"].into_iter().enumerate() {
            scene.upstream.on(move |_| Reply::raw(wire));
            proxy.post(key).send().assert_error(502, "outcome_unknown");
            scene.upstream.on(created);
            proxy.post(key).send().assert_error(502, "outcome_unknown");
        }
        scene.assert_runs(4);
    }

    fn a_write_that_was_certainly_not_sent_frees_its_key(scene) {
        let proxy = scene.patient("");
        scene.upstream.stop();
        proxy.post("k").send().assert_error(502, "upstream_unreachable");
        scene.upstream.listen();
        proxy.post("k").json("[2]").send().assert_fresh(201);
    }

    fn an_answer_that_a_client_has_seen_survives_kill_9(scene) {
        let proxy = scene.patient("");
        let first = proxy.post("k").send().assert_fresh(201);
        proxy.kill();
        proxy.start();
        proxy.post("k").send().assert_replays(&first);
    }

    fn a_write_in_flight_at_kill_9_becomes_unknown_and_not_free(scene) {
        let proxy = scene.patient("store.lease = '3s'");
        scene.upstream.hold();
        let sending = scene.in_flight(proxy.post("k"));
        proxy.kill();
        assert!(sending.join().unwrap().is_err());
        scene.upstream.release();
        proxy.start();
        proxy.post("k").past(&["in_progress"]).assert_error(502, "outcome_unknown");
        scene.assert_runs(1);
    }

    fn a_done_record_expires_however_often_it_is_replayed(scene) {
        let proxy = scene.patient("defaults.ttl = '1s'");
        proxy.post("k").send().assert_fresh(201);
        until("the record to expire", || !proxy.post("k").send().is_replay());
        scene.assert_runs(2);
    }

    fn an_unknown_record_expires(scene) {
        let proxy = scene.patient("defaults.ttl = '1s'");
        scene.upstream.on(|call| if call.number == 1 { Reply::hang_up() } else { created(call) });
        proxy.post("k").send().assert_error(502, "outcome_unknown");
        proxy.post("k").past(&["outcome_unknown"]).assert_fresh(201);
    }
}

#[test]
fn a_request_that_was_never_completed_claims_nothing() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let write = proxy.post("k").json("[1, 2]");
    let mut client = write.send_head().unwrap();
    client.say("[1");
    client.get_ref().shutdown(Shutdown::Write).unwrap();
    // The proxy has dealt with it once it closes its side too.
    _ = std::io::copy(&mut client, &mut std::io::sink());
    write.send().assert_fresh(201);
    scene.assert_runs(1);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn replicas_share_the_lock_and_the_answer() {
    let scene = Scene::redis();
    let (one, two) = (scene.patient(""), scene.patient(""));
    scene.upstream.hold();
    let sending = scene.in_flight(one.post("k"));
    two.post("k").send().assert_error(409, "in_progress");
    scene.upstream.release();
    let first = sending.join().unwrap().unwrap().assert_fresh(201);
    two.post("k").send().assert_replays(&first);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn an_owner_that_lost_its_lease_stores_its_answer_only_if_nobody_took_the_record() {
    for is_taken in [false, true] {
        let scene = Scene::redis();
        let owner = scene.patient("store.lease = '3s'\nupstream.timeout = '5m'");
        let other = scene.patient("store.lease = '3s'");
        scene.upstream.hold();
        let sending = scene.in_flight(owner.post("k"));
        owner.signal("STOP");
        let lapsed = other.post("k").past(&["in_progress"]).assert_error(502, "outcome_unknown");
        scene.upstream.release();
        let second = is_taken.then(|| {
            other.admin(&format!("DELETE /records/{}", lapsed.record())).send().assert_fresh(204);
            other.post("k").send().assert_fresh(201)
        });
        owner.signal("CONT");
        let first = sending.join().unwrap().unwrap();
        other.post("k").send().assert_replays(&second.unwrap_or(first));
    }
}
