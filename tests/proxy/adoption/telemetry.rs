//! Spans, and the metrics of the build, the certificate and statuses.

use super::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn traced(scene: &Scene, collector: &Upstream, config: &str) -> Proxy {
    let proxy = Proxy::new(scene, &patiently(config));
    proxy.command.lock().unwrap().envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*format!("{}/", collector.url())),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b"),
        ("OTEL_SERVICE_NAME", "orders"),
    ]);
    proxy.start();
    proxy
}

fn spans(collector: &Upstream) -> Vec<Value> {
    let of = |it: &Call| it.json()["resourceSpans"][0]["scopeSpans"][0]["spans"].take();
    collector.writes().iter().flat_map(|it| of(it).as_array().unwrap().clone()).collect()
}

fn attribute<'a>(owner: &'a Value, name: &str) -> &'a Value {
    let all = owner["attributes"].as_array().unwrap();
    &all.iter().find(|it| it["key"] == name).unwrap()["value"]["stringValue"]
}

#[test]
fn each_guarded_write_has_a_span_under_its_callers_trace() {
    let (scene, collector) = (Scene::embedded(), Upstream::start());
    let proxy = traced(&scene, &collector, "log.calls = false");
    let with_parent = |flags| format!("00-{TRACE}-{PARENT}-{flags}");
    proxy.post("hush").bearer("hush").header("traceparent", with_parent("01")).send();
    proxy.post("unsampled").header("traceparent", with_parent("00")).send();
    proxy.keyless().send();
    proxy.post("hush").bearer("hush").header("traceparent", "nonsense").send();
    // The last spans are sent on the way out.
    proxy.signal("TERM");
    proxy.wait();

    let [stored, replayed] = &spans(&collector)[..] else { panic!("{:?}", spans(&collector)) };
    assert_eq!([&stored["traceId"], &stored["parentSpanId"]], [TRACE, PARENT]);
    assert_eq!(attribute(stored, "idemproxy.outcome"), "stored");
    assert_eq!(attribute(replayed, "idemproxy.outcome"), "replayed");
    assert_eq!(replayed["parentSpanId"], "");
    let lengths = ["traceId", "spanId"].map(|it| replayed[it].as_str().unwrap().len());
    assert_eq!(lengths, [32, 16]);
    let export = &collector.writes()[0];
    assert_eq!((&*export.target, export.header("x-team")), ("/v1/traces", Some("a b")));
    assert_eq!(attribute(&export.json()["resourceSpans"][0]["resource"], "service.name"), "orders");
    assert!(collector.writes().iter().all(|it| !contains(&it.body, "hush")));
}

#[test]
fn lookups_carry_the_trace_on() {
    let (scene, collector) = (Scene::embedded(), Upstream::start());
    let config = "[[route]]\nmatch = 'POST /orders'\ncaller.lookup = { get = '/me', select = 'id' }
        recovery.lookup = { get = '/orders/{body.amount}' }";
    let proxy = traced(&scene, &collector, config);
    scene.upstream.on(|call| match call.is_write() {
        true => Reply::hang_up(),
        false => Reply::json(200, r#"{"id": 7}"#),
    });
    let parent = format!("00-{TRACE}-{PARENT}-01");
    let request = proxy.post("k").bearer("ann").header("traceparent", &parent);
    assert_unknown(&request);
    assert_recovered(&request.send(), 200, json!({ "id": 7 }));
    assert_eq!(read_targets(&scene).last().unwrap(), "/orders/1");
    assert!(reads(&scene).iter().all(|it| it.header("traceparent") == Some(&parent)));
}

#[test]
fn a_failing_collector_costs_only_its_spans() {
    let (scene, collector) = (Scene::embedded(), Upstream::start());
    collector.on(|_| Reply::json(500, "{}"));
    collector.hold();
    let proxy = traced(&scene, &collector, "");
    let first = proxy.post("k").send().assert_fresh(201);
    until("the export", || !collector.writes().is_empty());
    proxy.post("k").send().assert_replays(&first);
    collector.release();
    until("the count", || proxy.metric("idemproxy_spans_dropped_total") == 2.0);
}

#[test]
fn answers_are_counted_by_class_and_the_build_is_named() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    proxy.post("k").send();
    proxy.post("k").json("{}").send();
    answer_all(&scene, 500, "{}");
    proxy.keyless().send();
    let metrics = proxy.admin("GET /metrics").send().text();
    for class in ["2xx", "4xx", "5xx"] {
        let mut lines = metrics.lines().filter(|it| it.starts_with("idemproxy_responses_total"));
        assert!(lines.any(|it| it.contains(class) && it.ends_with(" 1")), "{class} in {metrics}");
    }
    let build = format!("idemproxy_build_info{{version=\"{}\"}}", env!("CARGO_PKG_VERSION"));
    assert_eq!(proxy.metric(&build), 1.0);
    assert_eq!(proxy.metric("idemproxy_certificate_expiry"), f64::INFINITY);
}

#[test]
fn the_expiry_follows_the_certificate() {
    let scene = Scene::embedded();
    let issue = |year| {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut names = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
        names.not_after = rcgen::date_time_ymd(year, 1, 1);
        scene.file("tls.pem", names.self_signed(&key).unwrap().pem() + &key.serialize_pem());
    };
    issue(2040);
    let proxy = scene.patient("server.tls = { cert = 'tls.pem', key = 'tls.pem' }");
    until("the first", || proxy.metric("idemproxy_certificate_expiry") == 2_208_988_800.0);
    // From 2050 on, a certificate writes its dates in another form.
    issue(2060);
    until("the second", || proxy.metric("idemproxy_certificate_expiry") == 2_840_140_800.0);
}
