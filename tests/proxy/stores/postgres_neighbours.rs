//! A PostgreSQL that others share.

use std::{
    io::Write,
    process::{Child, Stdio},
};

use crate::support::*;

/// Another client, whose transaction stays open until this is dropped.
struct Neighbour(Child);

impl Neighbour {
    fn start(server: &Postgres, sql: &str) -> Self {
        let mut psql = Postgres::psql();
        psql.args(["-d", &format!("{}?application_name=neighbour", server.url("postgres"))]);
        let child = psql.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        writeln!(child.stdin.as_ref().unwrap(), "{sql};").unwrap();
        let waiting = "application_name = 'neighbour'
            AND (wait_event = 'SyncRep' OR state = 'idle in transaction' AND query !~ '^BEGIN')";
        until("the neighbour", || count(server, waiting) == 1);
        Self(child)
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A server of the test's own, and a scene for the role `app`, which has a schema.
fn shared(settings: &str) -> (Postgres, Scene) {
    let server = Postgres::start(free_port(), &format!("fsync = off\n{settings}"));
    server.sql(
        "SET synchronous_commit = local; CREATE ROLE app LOGIN; CREATE SCHEMA AUTHORIZATION app",
    );
    let scene = Scene::on(server.url("app"));
    (server, scene)
}

fn count(server: &Postgres, condition: &str) -> usize {
    server.sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}")).parse().unwrap()
}

fn readiness(proxy: &Proxy) -> u16 {
    proxy.admin("GET /ready").send().status
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn heavy_a_proxy_that_falls_idle_keeps_two_connections() {
    let (server, scene) = shared("");
    let proxy = scene.patient("");
    at_once(32, |key| assert_guards(&proxy, &key.to_string()));
    assert!(count(&server, "usename = 'app'") <= 8);
    until("two connections", || count(&server, "usename = 'app'") == 2);
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer; tests/run installs them"]
fn the_server_ends_what_waits_for_a_lock_and_the_gauges_follow() {
    let (server, mut scene) = shared("");
    let pooler = PgBouncer::start(&server);
    let direct = scene.proxy("");
    scene.store =
        Some(format!("postgres://postgres@127.0.0.1:{}?options=-csearch_path%3Dapp", pooler.port));
    let first = assert_guards(&direct, "k");
    let proxies = [direct, scene.proxy("")];
    proxies[1].post("k").past(OUTAGE).assert_replays(&first);

    let lock = Neighbour::start(&server, "BEGIN; LOCK app.idemproxy_entries");
    // Only the server can say this, and it then has no process left waiting.
    proxies.iter().for_each(|proxy| {
        until("a timeout", || {
            let is_it = |line: &str| {
                line.contains("cannot be used") && line.contains("canceling statement")
            };
            proxy.log().lines().any(is_it)
        });
        await_metric(proxy, "store_up", 0);
    });
    drop(lock);
    proxies.iter().for_each(|proxy| await_metric(proxy, "store_writable", 1));

    // As `CREATE INDEX` does.
    let lock = Neighbour::start(&server, "BEGIN; LOCK app.idemproxy_entries IN SHARE MODE");
    assert_unavailable(&proxies[0], "new");
    proxies[0].logs("has locked the tables");
    await_metric(&proxies[0], "store_writable", 0);
    proxies[0].post("k").past(OUTAGE).assert_replays(&first);
    drop(lock);
    assert_guards(&proxies[0], "new");
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn another_client_s_wait_for_a_standby_refuses_no_write() {
    let (server, scene) = shared("synchronous_standby_names = absent");
    server.sql("SET synchronous_commit = local; ALTER ROLE app SET synchronous_commit = local; GRANT pg_monitor TO app");
    let _batch_job = Neighbour::start(&server, "CREATE TABLE theirs ()");
    let proxy = scene.proxy("");
    assert_guards(&proxy, "before");
    proxy.logs("synchronous_commit = local");
    until("a long wait", || {
        count(&server, "wait_event = 'SyncRep' AND query_start < now() - interval '1 s'") == 1
    });

    // A write that fails for another reason has the checks look for a cause.
    let refuse =
        "ALTER TABLE app.idemproxy_entries ADD CONSTRAINT refuse CHECK (due IS NULL) NOT VALID";
    server.sql_as("app", refuse);
    assert_unavailable(&proxy, "refused");
    server.sql_as("app", "ALTER TABLE idemproxy_entries DROP CONSTRAINT refuse");
    until("such a check", || count(&server, "usename = 'app' AND query ~ 'WHERE false'") > 0);
    assert_guards(&proxy, "after");
    assert!(!proxy.log().contains("waiting for a synchronous standby"));
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn writes_and_checks_share_what_a_connection_limit_leaves() {
    let (server, scene) = shared("");
    server.sql("ALTER ROLE app CONNECTION LIMIT 1");
    let proxy = scene.patient("");
    await_metric(&proxy, "store_writable", 1);
    at_once(16, |key| proxy.post(key).send().assert_fresh(201));
    assert_eq!(proxy.metric("idemproxy_store_up"), 1.0);

    server.sql("ALTER ROLE app CONNECTION LIMIT 0");
    server.disconnect("app");
    await_metric(&proxy, "store_up", 0);
    assert_unavailable(&proxy, "k");
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn a_missing_grant_is_as_a_wrong_password() {
    let (server, mut scene) = shared("");
    server.sql_as("app", include_str!("../../../src/store/postgres/schema.sql"));
    server.sql("CREATE ROLE guest LOGIN; ALTER ROLE guest SET search_path = app");
    scene.store = Some(server.url("guest"));
    let proxy = scene.patient("");
    for (cause, grant) in [
        ("no schema", "USAGE ON SCHEMA app"),
        (
            "permission denied for table idemproxy_schema",
            "SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA app",
        ),
        ("DELETE ON idemproxy_shares", "DELETE ON ALL TABLES IN SCHEMA app"),
        ("lacks EXECUTE", "EXECUTE ON FUNCTION app.idemproxy_run"),
    ] {
        proxy.kill();
        proxy.start();
        proxy.logs(cause);
        assert_unavailable(&proxy, "k");
        assert_eq!((readiness(&proxy), proxy.metric("idemproxy_store_up")), (503, 0.0));
        server.sql(&format!("GRANT {grant} TO guest"));
    }
    assert_guards(&proxy, "k");
    assert_eq!(readiness(&proxy), 200);

    server.sql("REVOKE UPDATE ON app.idemproxy_entries FROM guest");
    await_metric(&proxy, "store_up", 0);
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer; tests/run installs them"]
fn any_default_isolation_level_and_options_work_with_and_without_a_pooler() {
    let (server, mut scene) = shared("default_transaction_isolation = serializable");
    server.sql(r#"CREATE SCHEMA "it's ours""#);
    let poolers =
        ["", "ignore_startup_parameters = options"].map(|it| PgBouncer::with(&server, it));
    for port in [server.port, poolers[0].port, poolers[1].port] {
        let options = "options=-c%20search_path%3D%22it's%5C%20ours%22";
        scene.store = Some(format!("postgres://postgres@127.0.0.1:{port}?{options}"));
        let proxies = replicas(&scene, "quota.keys_per_day = 1000");
        at_once(48, |key| proxies[key % 2].post(format!("{port}-{key}")).send().assert_fresh(201));
        assert!(proxies.iter().all(|it| it.metric("idemproxy_store_errors_total") == 0.0));
    }
    let schemas = "SELECT schemaname FROM pg_tables WHERE tablename = 'idemproxy_entries'";
    assert_eq!(server.sql(schemas), "it's ours");
}

/// Has each operation of a batch run `statement` first, and each purge of a row run `on_purge`.
fn make_tables(server: &Postgres, statement: &str, on_purge: &str) {
    let schema = include_str!("../../../src/store/postgres/schema.sql");
    server.sql_as("app", &schema.replace("CASE op.kind", &format!("{statement}; CASE op.kind")));
    server.sql_as(
        "app",
        &format!(
            "CREATE FUNCTION hook() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {on_purge}; RETURN old; END $$;
             CREATE TRIGGER hook BEFORE DELETE ON idemproxy_entries FOR EACH ROW EXECUTE FUNCTION hook();
             INSERT INTO idemproxy_entries VALUES ('old', 1, NULL, '')"
        ),
    );
}

/// A listing from an index's start never ends, and nor does a purge.
fn make_walks_endless(server: &Postgres) {
    let sleep = "PERFORM pg_sleep(3600)";
    make_tables(server, &format!("{sleep} WHERE op.kind = 'list' AND op.due = 0"), sleep);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn each_statement_has_its_timeout_on_the_server() {
    for (timeout, allowed, usual, of_walks) in
        [("1s", 8, "1500ms", "30s"), ("7s", 8, "7s", "30s"), ("8s", 1, "8s", "2s")]
    {
        let (server, scene) = shared("");
        server.sql(&format!("ALTER ROLE app CONNECTION LIMIT {allowed}"));
        server.sql_as("app", "CREATE TABLE seen (kind text, timeout text)");
        let limit = "current_setting('statement_timeout')";
        let note = |kind| format!("INSERT INTO seen SELECT {kind}, {limit}");
        let kind = "op.kind || CASE WHEN op.kind = 'list' AND op.due = 0 THEN ' all' ELSE '' END";
        // A purge may come before there is a second connection, and is then undone.
        let undo = format!("IF {limit} <> '{of_walks}' THEN RAISE 'too early'; END IF");
        make_tables(&server, &note(kind), &format!("{undo}; {}", note("'purge'")));
        let proxy = scene.proxy(&format!("store.timeout = '{timeout}'"));
        assert_guards(&proxy, "k");
        for (kind, timeout) in
            [("insert", usual), ("swap", usual), ("list all", of_walks), ("purge", of_walks)]
        {
            let query =
                format!("SELECT FROM app.seen WHERE kind = '{kind}' AND timeout = '{timeout}'");
            until(&query, || server.sql(&format!("SELECT EXISTS ({query})")) == "t");
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn endless_walks_over_dead_rows_delay_neither_replays_nor_the_noticing_of_a_crash() {
    let (server, scene) = shared("");
    make_walks_endless(&server);
    let living = scene.patient("");
    let first = assert_guards(&living, "k");
    until("both", || count(&server, "wait_event = 'PgSleep'") == 2);

    let doomed = scene.patient("store.lease = '1s'");
    scene.upstream.hold();
    let _sending = scene.in_flight(doomed.post("lost"));
    doomed.kill();
    await_metric(&living, "records_held", 1);
    living.post("k").send().assert_replays(&first);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn heavy_an_answer_and_its_renewals_go_ahead_of_a_backlog_of_claims() {
    let (_alone, (server, scene)) = (heavy(), shared(""));
    // Each claim of the backlog takes 20 ms, and is told apart by its path.
    let slow = "PERFORM pg_sleep(0.02), nextval('claims') WHERE op.kind = 'insert' AND position('/backlog' IN op.content) > 0";
    server.sql_as("app", "CREATE SEQUENCE claims");
    make_tables(&server, slow, "NULL");
    let proxy = scene.proxy("store.timeout = '50s'\nstore.lease = '3s'\nupstream.timeout = '5m'");
    assert_guards(&proxy, "first");
    scene.upstream.hold();
    let payment = scene.in_flight(proxy.post("payment"));
    rlimit::increase_nofile_limit(8192).unwrap();
    let request = |key| proxy.request("POST /backlog").header("Idempotency-Key", key);
    let _backlog = Vec::from_iter((0..3000).map(|key| request(key).send_head().unwrap()));
    until_in_flight(&proxy, 1 + 3000);

    let due = "SELECT due FROM app.idemproxy_entries WHERE position('/orders' IN value) > 0 AND due IS NOT NULL";
    for _ in 0..2 {
        let before = server.sql(due);
        until("a renewal", || server.sql(due) != before);
    }
    scene.upstream.release();
    payment.join().unwrap().unwrap().assert_fresh(201);
    let claims: usize = server.sql("SELECT last_value FROM app.claims").parse().unwrap();
    assert!(claims < 2500, "{claims} claims came first");
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn endless_walks_never_keep_the_last_connection_from_a_write() {
    at_once(2, |index| {
        let ((server, scene), allowed) = (shared(""), index + 1);
        make_walks_endless(&server);
        server.sql(&format!("ALTER ROLE app CONNECTION LIMIT {allowed}"));
        let proxy = scene.proxy("store.timeout = '16s'\nstore.lease = '10m'");
        until("walks to have them all", || count(&server, "wait_event = 'PgSleep'") == allowed);
        let first = proxy.post("k").send().assert_fresh(201);
        proxy.post("k").send().assert_replays(&first);
    });
}
