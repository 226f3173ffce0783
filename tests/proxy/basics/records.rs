//! The life of a record.

use crate::support::*;

on_both_stores! {
    fn a_retry_gets_the_first_answer(scene) {
        let proxy = scene.proxy("");
        let first = proxy.post("k").send().assert_fresh(201);
        let again = proxy.post("k").send().assert_replays(&first);
        assert_eq!(again.header("ETag"), Some("\"v1\""));
        scene.assert_runs(1);
    }
}
