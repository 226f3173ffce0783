//! Finding held records among the rest.

use std::{collections::HashSet, time::Instant};

use super::*;
use crate::stores::cluster::{Cluster, reshard};

#[track_caller]
fn count(proxy: &Proxy, query: &str) -> usize {
    proxy.records(query).iter().map(|it| it["id"].to_string()).collect::<HashSet<_>>().len()
}

on_both_stores! {
    fn filters_narrow_the_listing(scene) {
        let proxy = start(scene, "[[route]]\nmatch = 'POST /refunds'");
        make_unknown(scene, noted(&proxy, "Invoice-1"));
        make_unknown(scene, noted(&proxy, "Invoice-2").to("POST /refunds"));
        noted(&proxy, "Invoice-3").send().assert_fresh(201);
        for (query, expected) in [
            ("state=unknown", 2),
            ("state=done", 1),
            ("state=unknown&route=POST+/refunds", 1),
            ("state=unknown&key=Invoice-1", 1),
            ("note=voice", 2),
            ("note=invoice-2", 1),
            ("state=unknown&since=10m", 2),
            ("state=unknown&since=2999-01-01T00:00:00Z", 0),
        ] {
            assert_eq!(count(&proxy, query), expected, "{query}");
        }
        for query in ["since=soon", "since=18446744073709551615s1000ms", "rout=x", "state=unknown&cursor=1.x"] {
            assert_eq!(proxy.admin(&format!("GET /records?{query}")).send().status, 400, "{query}");
        }
    }

    fn pages_of_records_and_of_history_miss_nothing(scene) {
        let proxy = start(scene, "log.calls = false");
        hold_many(scene, &proxy, 520);
        let page = proxy.admin("GET /records?state=unknown").send().json();
        assert_eq!(page["records"].as_array().unwrap().len(), 500);
        assert_eq!(count(&proxy, "state=unknown"), 520);
        assert_eq!(count(&proxy, "note=write-519"), 1);
        await_metric(&proxy, "records_held", 520);
        assert_eq!(events(&proxy, "").len(), 520);
    }

    fn heavy_held_records_are_listed_among_many(scene) {
        let _alone = heavy();
        let (records, proxy) = (setting("STORED_RECORDS", 5_000), start(scene, "log.calls = false"));
        proxy.post("done").send().assert_fresh(201);
        copy_record(scene, records);
        hold_many(scene, &proxy, 200);
        await_metric(&proxy, "records_held", 200);
        for (query, expected) in [("state=unknown", 200), ("note=write-199", 1), ("state=unknown&key=write-7", 1)] {
            let started = Instant::now();
            assert_eq!(count(&proxy, query), expected);
            let (store, took) = (scene.store_name(), started.elapsed());
            println!("{store}, 200 held and {records} done: {query} took {took:.1?}");
        }
    }
}

/// Stores `count` copies of the only record, once the proxy has noted that its index is complete.
fn copy_record(scene: &Scene, count: usize) {
    if let Some(redis) = &scene.redis {
        await_mark(redis);
        let key = redis.run::<Vec<String>>(&["KEYS", "idemproxy:r:*"]).remove(0);
        let script = "for n = ARGV[1], ARGV[2] do \
            redis.call('COPY', KEYS[1], 'idemproxy:r:' .. redis.sha1hex(n):sub(1, 32)) end";
        for first in (1..=count).step_by(10_000) {
            let last = count.min(first + 9_999);
            redis.run::<()>(&["EVAL", script, "1", &key, &first.to_string(), &last.to_string()]);
        }
    } else if let Some((server, role)) = &scene.postgres {
        let sql = |sql: &str| server.sql_as(role, sql);
        let mark = format!("SELECT 1 FROM idemproxy_entries WHERE substr(key, 12) = '\\x{MARK}'");
        until("the index", || sql(&mark).trim() == "1");
        sql(&format!(
            "INSERT INTO idemproxy_entries (key, expires, value)
             SELECT substr(key, 1, 11) || decode(md5(n::text), 'hex'), expires, value
             FROM idemproxy_entries, generate_series(1, {count}) n WHERE substr(key, 11, 1) = 'r'"
        ));
    } else {
        let db = rusqlite::Connection::open(scene.store.as_ref().unwrap()).unwrap();
        db.busy_timeout(PATIENCE).unwrap();
        let mark = format!("SELECT 1 FROM entries WHERE substr(key, 12) = x'{MARK}'");
        until("the index", || db.query_row(&mark, [], |row| row.get(0)) == Ok(1));
        let copy = format!(
            "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
             INSERT INTO entries (key, expires, value)
             SELECT unhex(hex(substr(key, 1, 11)) || printf('%032x', n)), expires, value
             FROM entries, numbers WHERE substr(key, 11, 1) = x'72'"
        );
        assert_eq!(db.execute(&copy, []), Ok(count));
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_cluster_s_index_misses_nothing_while_slots_move() {
    let _alone = heavy();
    let (scene, cluster) = (without_store(), Cluster::start());
    let proxy = scene.patient(&cluster.config());
    let held = std::cell::Cell::new(0);
    let hold_more = || {
        held.set(held.get() + 40);
        hold_many(&scene, &proxy, held.get());
    };
    hold_more();
    for primary in &cluster.primaries {
        assert!(!primary.run::<Vec<String>>(&["KEYS", "*:i:r:*"]).is_empty());
    }
    reshard(&cluster.primaries[0], &cluster.primaries[1], 2000..3500, hold_more);
    assert_eq!(count(&proxy, "state=unknown"), held.get());
    await_metric(&proxy, "records_held", held.get() as u32);
    for record in proxy.records("state=unknown") {
        proxy.admin(&format!("DELETE /records/{}", record["id"].as_str().unwrap())).send();
    }
    await_metric(&proxy, "records_held", 0);
}
