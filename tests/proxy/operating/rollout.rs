//! Draining, and replacing replicas under load.

use std::{
    collections::BTreeSet,
    io::Read,
    net::TcpStream,
    sync::{
        Arc, Mutex, RwLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::support::*;

#[test]
fn a_drain_waits_for_the_writes_at_its_call_and_keeps_serving() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let (earlier_gate, later_gate) = (Arc::new(RwLock::new(())), Arc::new(RwLock::new(())));
    let (earlier_shut, later_shut) = (earlier_gate.write().unwrap(), later_gate.write().unwrap());
    let gates = [earlier_gate.clone(), later_gate.clone()];
    scene.upstream.on(move |call| {
        gates.get(call.number - 1).map(|gate| gate.read().is_ok());
        created(call)
    });
    let earlier = scene.in_flight(proxy.post("earlier"));
    let drain = proxy.admin("POST /drain");
    let drain = thread::spawn(move || drain.send().status);
    until("unreadiness", || proxy.admin("GET /ready").send().status == 503);

    let later = scene.in_flight(proxy.post("later"));
    assert_eq!(proxy.post("third").send().assert_fresh(201).header("Connection"), Some("close"));
    assert!(!drain.is_finished());
    drop(earlier_shut);
    assert_eq!(drain.join().unwrap(), 200);
    assert_eq!(proxy.records("key=earlier")[0]["state"], "done");
    drop(later_shut);
    for write in [earlier, later] {
        write.join().unwrap().unwrap().assert_fresh(201);
    }
}

#[test]
fn a_drain_that_outlasts_its_timeout_says_so() {
    let scene = Scene::embedded();
    let proxy = scene.patient("server.drain_timeout = '50ms'");
    scene.upstream.hold();
    scene.in_flight(proxy.post("k"));
    assert_eq!(proxy.admin("POST /drain").send().status, 503);
}

#[tokio::test]
async fn a_drain_sends_http2_clients_away_after_their_request() {
    let scene = Scene::embedded();
    let proxy = scene.patient("server.header_timeout = '1h'");
    // Idle connections are closed once, whatever they speak. Past that, only a request closes one.
    let mut idle = TcpStream::connect(("127.0.0.1", proxy.port)).unwrap();
    // An answer on a later connection shows that it has been accepted.
    proxy.request("GET /orders").send();
    proxy.admin("POST /drain").send();
    idle.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(idle.read_to_end(&mut Vec::new()).unwrap(), 0);

    let socket =
        TokioIo::new(tokio::net::TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap());
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    let connection = tokio::spawn(connection);
    let request = http::Request::post("http://api.test/orders").body(String::new()).unwrap();
    assert_eq!(sender.send_request(request).await.unwrap().status(), 201);
    assert!(tokio::time::timeout(PATIENCE, connection).await.is_ok());
}

/// An app and its sidecar.
struct Pod {
    app: Scene,
    sidecar: Proxy,
}

impl Pod {
    fn start(redis: &Redis) -> Self {
        let mut app = Scene::embedded();
        app.store = Some(redis.url());
        app.upstream.on(|call| {
            // Work takes time, so that every step of a stop meets writes in flight.
            thread::sleep(Duration::from_millis(20));
            Reply::bytes(201, call.header("Idempotency-Key").unwrap())
        });
        let sidecar = app.patient("");
        until("readiness", || sidecar.admin("GET /ready").send().status == 200);
        Self { app, sidecar }
    }
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_rolling_update_duplicates_loses_and_strands_no_write() {
    let redis = Redis::start(&[]);
    let mut pods = vec![Pod::start(&redis), Pod::start(&redis)];
    let endpoints = Mutex::new(pods.iter().map(|pod| pod.sidecar.port).collect::<Vec<_>>());
    let (is_over, keys) = (AtomicBool::new(false), AtomicUsize::new(0));
    let client = |_| {
        while !is_over.load(SeqCst) {
            let key = keys.fetch_add(1, SeqCst);
            let answer = until_some("a write to succeed", || {
                let port = endpoints.lock().map(|ports| ports[key % ports.len()]).unwrap();
                let request =
                    Request::new(port, "POST /orders").json("{}").header("Idempotency-Key", key);
                request.try_send().ok().filter(|answer| answer.status == 201)
            });
            assert_eq!(answer.text(), key.to_string());
        }
    };
    let let_writes_pass = || {
        let before = keys.load(SeqCst);
        until("more writes", || keys.load(SeqCst) > before + 100);
    };
    thread::scope(|scope| {
        scope.spawn(|| at_once(12, client));
        let rollout = scope.spawn(|| {
            for old in 0..2 {
                let new = Pod::start(&redis);
                endpoints.lock().unwrap().push(new.sidecar.port);
                pods.push(new);
                let_writes_pass();
                let Pod { app, sidecar } = &pods[old];
                // The sidecar's preStop runs while the pod still gets traffic.
                assert!(sidecar.cli(&["drain"]).status.success());
                let_writes_pass();
                endpoints.lock().unwrap().retain(|&port| port != sidecar.port);
                // The app's preStop outlasts that traffic. Only after the app is the sidecar signalled.
                let_writes_pass();
                until("the pod to be idle", || sidecar.metric("idemproxy_writes_in_flight") == 0.0);
                app.upstream.stop();
                sidecar.signal("TERM");
                assert!(sidecar.wait().success());
            }
        });
        let rolled = rollout.join();
        is_over.store(true, SeqCst);
        rolled.unwrap();
    });

    let runs: Vec<_> = pods.iter().flat_map(|pod| pod.app.upstream.writes()).collect();
    let distinct: BTreeSet<_> = runs.iter().map(|call| call.header("Idempotency-Key")).collect();
    let records = pods[3].sidecar.records("");
    assert_eq!([runs.len(), distinct.len(), records.len()], [keys.into_inner(); 3]);
    assert!(records.iter().all(|record| record["state"] == "done"));
}
