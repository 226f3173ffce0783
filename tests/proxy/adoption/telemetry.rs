//! Spans, and the metrics of the build, the certificate and statuses.

use std::{
    collections::HashSet,
    sync::Mutex,
    time::{Duration, Instant},
};

use super::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn traced(scene: &Scene, collector: &Upstream, config: &str) -> Proxy {
    traced_with(scene, collector, config, &[])
}

fn traced_with(scene: &Scene, collector: &Upstream, config: &str, more: &[(&str, &str)]) -> Proxy {
    let proxy = Proxy::new(scene, &patiently(config));
    proxy.command.lock().unwrap().envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*format!("{}/", collector.url())),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b"),
        ("OTEL_SERVICE_NAME", "orders"),
    ]);
    proxy.command.lock().unwrap().envs(more.iter().copied());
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
fn heavy_8192_spans_wait_for_the_collector() {
    let (_alone, scene, collector) = (heavy(), Scene::embedded(), Upstream::start());
    collector.hold();
    let proxy = traced(&scene, &collector, "log.calls = false\ndefaults.key.required = true");
    let write = || _ = proxy.keyless().send().assert_error(400, "key_required");
    write();
    until("the export", || !collector.writes().is_empty());
    at_once(8, |_| (0..1025).for_each(|_| write()));
    await_metric(&proxy, "spans_dropped_total", 8);
    collector.release();
    let ids =
        || HashSet::<_>::from_iter(spans(&collector).iter().map(|it| it["spanId"].to_string()));
    until("the rest", || ids().len() == 1 + 8192);
}

#[test]
fn an_export_is_repeated_until_the_collector_takes_it() {
    let (scene, collector) = (Scene::embedded(), Upstream::start());
    let arrivals = Mutex::new(Vec::new());
    collector.on(move |_| {
        let mut arrivals = arrivals.lock().unwrap();
        arrivals.push(Instant::now());
        match arrivals[..] {
            [_] => Reply::json(503, "{}").header("retry-after", 2),
            [first, second] if second - first < Duration::from_secs(2) => Reply::json(400, "{}"),
            [_, _] => Reply::json(429, "{}"),
            [_, _, _] => Reply::hang_up(),
            _ => Reply::json(200, r#"{"partialSuccess": {}}"#),
        }
    });
    let proxy = traced(&scene, &collector, "");
    proxy.post("k").send();
    until("the fourth try", || collector.writes().len() == 4);
    proxy.post("next").send();
    until("the next batch", || collector.writes().len() == 5);
    let sent = spans(&collector);
    assert!(sent[..4].iter().all(|it| *it == sent[0]) && sent[4] != sent[0], "{sent:?}");
    assert_eq!(proxy.metric("idemproxy_spans_dropped_total"), 0.0);
}

#[test]
fn spans_that_a_success_rejects_are_counted_and_not_sent_again() {
    let (scene, collector) = (Scene::embedded(), Upstream::start());
    let proxy = traced(&scene, &collector, "");
    for (key, rejected) in [(1, json!("1")), (2, json!(1)), (3, json!(u64::MAX))] {
        let partial = json!({ "rejectedSpans": rejected, "errorMessage": "too old" });
        collector.on(move |_| Reply::json(200, json!({ "partialSuccess": partial })));
        proxy.post(key).send();
        until("the count", || proxy.metric("idemproxy_spans_dropped_total") == f64::from(key));
    }
    proxy.logs("too old");
    assert_eq!(collector.writes().len(), 3);
}

#[test]
fn the_sampler_chooses_the_spans() {
    // The last digits of each trace, and its parent's flags.
    let parents = [("1", "00"), ("2", "01"), ("d", "00"), ("e", "01")];
    for (sampler, ratio, expected) in [
        ("always_on", "", "12de"),
        ("ALWAYS_OFF", "", ""),
        ("parentbased_always_off", "", "2e"),
        ("traceidratio", "0.25", "de"),
        ("traceidratio", "much", "12de"),
        ("parentbased_traceidratio", "0", "2e"),
        ("xray", "", "2e"),
    ] {
        let (scene, collector) = (Scene::embedded(), Upstream::start());
        let variables = [("OTEL_TRACES_SAMPLER", sampler), ("OTEL_TRACES_SAMPLER_ARG", ratio)];
        let proxy = traced_with(&scene, &collector, "", &variables);
        for (digit, flags) in parents {
            let parent = format!("00-{}{}-{PARENT}-{flags}", &TRACE[..18], digit.repeat(14));
            proxy.post(digit).header("traceparent", parent).send();
        }
        if sampler == "parentbased_always_off" {
            proxy.post("with no parent").send();
        }
        until("the spans", || spans(&collector).len() >= expected.len());
        proxy.signal("TERM");
        proxy.wait();
        let last = |span: &Value| span["traceId"].as_str().unwrap().chars().last().unwrap();
        let mut kept = Vec::from_iter(spans(&collector).iter().map(last));
        kept.sort_unstable();
        assert_eq!(String::from_iter(kept), expected, "{sampler}");
    }
}

#[test]
fn a_protocol_that_is_not_spoken_is_named_at_start() {
    for (name, value, exports) in [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", 0),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf", 1),
        ("OTEL_TRACES_EXPORTER", "zipkin", 0),
    ] {
        let (scene, collector) = (Scene::embedded(), Upstream::start());
        let proxy = traced_with(&scene, &collector, "", &[(name, value)]);
        proxy.logs(value);
        proxy.post("k").send().assert_fresh(201);
        until("the span", || collector.writes().len() >= exports);
        proxy.signal("TERM");
        proxy.wait();
        assert_eq!(collector.writes().len(), exports, "{value}");
    }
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
