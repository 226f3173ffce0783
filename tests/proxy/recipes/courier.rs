//! `examples/courier.toml` at work.

use crate::{requests::caller_lookup::me, support::*};

const FILE: &str = include_str!("../../../examples/courier.toml");

fn courier(scene: &Scene) -> Proxy {
    on_reads(scene, me);
    start(scene, FILE)
}

fn shipment(proxy: &Proxy, token: &str, city: &str, note: &str) -> Request {
    let ship_data = json!({"type": "box", "city": city, "packages": [{"kg": 2}], "note": note});
    let body = json!({"order": {"number": "A-1"}, "ship_data": ship_data});
    proxy.request("POST /shipments").bearer(token).json(body)
}

/// A backend that fails after it has paid and checkpointed. A search finds `rows`.
fn fail_after_paying(scene: &Scene, proxy: &Proxy, rows: Value) {
    let admin = proxy.admin_port;
    scene.upstream.on(move |call| match (&*call.target, call.header(RESUMED)) {
        ("/me", _) => me(call),
        ("/shipments?tracking_code=T1", _) => Reply::json(200, json!({"data": rows})),
        (_, Some(_)) => Reply::json(201, checkpoint(admin, "GET", call).send().text()),
        (_, None) => {
            let label = json!({"tracking_code": format!("T{}", call.number)});
            checkpoint(admin, "PUT", call).json(label).send().assert_fresh(204);
            Reply::bytes(500, "")
        }
    });
}

on_both_stores! {
    fn a_keyless_shipment_is_matched_by_its_fields_within_a_licence(scene) {
        let proxy = courier(scene);
        let first = shipment(&proxy, "ann.1", "Haifa", "").send().assert_fresh(201);
        let again = shipment(&proxy, "ann.2", "Haifa", "ring twice").to("POST /shipments?t=1");
        again.send().assert_replays(&first);
        shipment(&proxy, "ann.1", "Eilat", "").send().assert_fresh(201);
        shipment(&proxy, "bob.1", "Haifa", "").send().assert_fresh(201);
    }

    fn a_failure_before_the_row_is_saved_resumes_with_the_paid_label(scene) {
        let proxy = courier(scene);
        fail_after_paying(scene, &proxy, json!([]));
        shipment(&proxy, "ann.1", "Haifa", "").send().assert_fresh(500);
        let resumed = shipment(&proxy, "ann.2", "Haifa", "").send().assert_fresh(201);
        assert_eq!(resumed.json(), json!({"tracking_code": "T1"}));
    }

    fn a_failure_after_the_row_is_saved_recovers_the_row(scene) {
        let proxy = courier(scene);
        fail_after_paying(scene, &proxy, json!([{"id": 7}]));
        shipment(&proxy, "ann.1", "Haifa", "").send().assert_fresh(500);
        assert_recovered(&shipment(&proxy, "ann.2", "Haifa", "").send(), 201, json!({"id": 7}));
        scene.assert_runs(1);
    }
}

#[test]
fn conflicts_come_in_the_apis_own_format() {
    let scene = &Scene::embedded();
    let proxy = courier(scene);
    let keyed = |note| shipment(&proxy, "ann.1", "Haifa", note).header("Idempotency-Key", "k");
    scene.upstream.hold();
    scene.in_flight(keyed(""));
    let running = keyed("").send().assert_error(409, "in_progress");
    assert_eq!(running.json()["error"]["code"], "duplicate_request");
    let reused = keyed("changed").send().assert_error(409, "key_reused");
    assert_eq!(reused.json()["error"]["code"], "idempotency_key_conflict");
}

#[test]
fn only_a_created_shipment_is_remembered() {
    let scene = &Scene::embedded();
    let proxy = courier(scene);
    let keyed = shipment(&proxy, "ann.1", "Haifa", "").header("Idempotency-Key", "k");
    for status in [302, 422, 500, 201] {
        scene
            .upstream
            .on(move |call| if call.is_write() { Reply::bytes(status, "") } else { me(call) });
        keyed.send().assert_fresh(status);
    }
    assert!(keyed.send().is_replay());
    proxy.post("k").send().assert_fresh(201);
    proxy.post("k").send().assert_fresh(201);
}
