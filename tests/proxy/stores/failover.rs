//! The repair of what a new primary lacks.

use std::collections::HashMap;

use super::sentinel::{through, watch};
use crate::support::*;

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn heavy_a_planned_failover_under_load_loses_nothing() {
    let _alone = heavy();
    for wait_replicas in [0, 1] {
        let (scene, sink, primary) = (without_store(), Sink::start(), Redis::start(&[]));
        let heirs = [primary.replica(), primary.replica()];
        let sentinels = [watch(&primary)];
        let settings = format!("store.wait_replicas = {wait_replicas}\nstore.lease = '1m'\n");
        let config = [settings, through(&sentinels), sink.config()].concat();
        let proxies = [scene.proxy(&config), scene.proxy(&config)];
        let report = under_load(&proxies, &sink, |load| {
            load.advance(300);
            until("a failover to begin", || {
                sentinels[0].try_run::<()>(&["SENTINEL", "FAILOVER", "main"]).is_ok()
            });
            until("the sentinel to name the heir", || {
                let seen: HashMap<String, String> =
                    sentinels[0].run(&["SENTINEL", "MASTER", "main"]);
                heirs.iter().any(|heir| seen["port"] == heir.port.to_string())
            });
            load.advance(300);
        });
        assert_eq!((report.run_twice, report.lost, report.unknown), (0, 0, 0), "{report}");
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_restart_that_loses_the_last_writes_is_repaired_and_revives_nothing() {
    let mut scene = Scene::embedded();
    let redis = Redis::start(&["--appendonly", "no"]);
    scene.store = Some(redis.url());
    let [first, second] = [(); 2].map(|()| scene.patient(""));
    let release = |key: &str| {
        assert_guards(&first, key);
        let id = first.records(&format!("key={key}"))[0]["id"].as_str().unwrap().to_owned();
        assert_eq!(second.admin(&format!("DELETE /records/{id}")).send().status, 204);
    };
    release("saved");
    redis.run::<()>(&["SAVE"]);
    release("unsaved");
    let answer = assert_guards(&first, "kept");
    redis.kill();
    redis.restart();

    [&first, &second].into_iter().for_each(|proxy| proxy.logs("put back the recent writes"));
    scene.patient("").post("kept").past(OUTAGE).assert_replays(&answer);
    for key in ["saved", "unsaved"] {
        first.post(key).past(OUTAGE).assert_fresh(201);
    }
}
