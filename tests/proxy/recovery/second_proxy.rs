//! A backend that cannot be changed pays its third party through a second proxy.

use crate::support::*;

const FRONT: &str = "recovery = { on_unknown = 'resend', resend_after = '0s' }";
const BACK: &str = "upstream.host = 'upstream'
    [defaults]
    caller.headers = []
    dedupe_by = ['order']
    response.unknown = ['5xx']";

/// A backend that buys a label through `back` for each write, and dies the first time before it
/// answers. Its token and timestamp differ on each run.
pub fn buy_labels_and_die_once(scene: &Scene, back: &Proxy) {
    let label = back.request("POST /v1/labels");
    scene.upstream.on(move |call| {
        let label = label.clone().bearer(&format!("token-{}", call.number));
        let bought = label.json(json!({"order": call.json()["order"], "at": call.number})).send();
        match call.number {
            1 => Reply::hang_up(),
            _ => Reply::json(bought.status, bought.text()),
        }
    });
}

on_both_stores! {
    fn the_rerun_gets_the_replay_of_the_paid_call(scene) {
        let courier = &Scene::embedded();
        let (front, back) = (guard(scene, FRONT), start(courier, BACK));
        buy_labels_and_die_once(scene, &back);
        let order = |number: u8| front.post(number).json(json!({"order": number}));
        assert_unknown(&order(1));
        assert_eq!(order(1).send().assert_fresh(201).json(), json!({"id": 1}));
        courier.assert_runs(1);
        assert_eq!(order(2).send().assert_fresh(201).json(), json!({"id": 2}));
        let host = format!("127.0.0.1:{}", courier.upstream.port);
        assert_eq!(last_write(courier).header("Host"), Some(&*host));
    }
}

#[test]
fn a_paid_call_that_failed_with_a_5xx_is_not_made_again() {
    let (scene, courier) = (&Scene::embedded(), &Scene::embedded());
    let (front, back) = (guard(scene, FRONT), start(courier, BACK));
    buy_labels_and_die_once(scene, &back);
    answer_all(courier, 500, "{}");
    let order = front.post("k").json(json!({"order": 1}));
    assert_unknown(&order);
    assert_eq!(order.send().json()["code"], "outcome_unknown");
    scene.assert_runs(2);
    courier.assert_runs(1);
}
