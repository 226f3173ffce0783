//! Exports a span for each guarded write, as OTLP in JSON over HTTP.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, header::CONTENT_TYPE,
    uri::PathAndQuery,
};
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};
use tracing::warn;

use crate::{
    base::{
        body,
        digest::{CallId, RecordId},
        outcome::Outcome,
    },
    telemetry::{Metrics, warn_throttled},
    upstream,
    upstream::{Origin, Pool},
};

const MAX_QUEUE: usize = 8192;
const MAX_BATCH: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(10);
const SERVER_KIND: u8 = 2;
const ERROR_STATUS: u8 = 2;

pub struct Spans {
    queue: mpsc::Sender<String>,
    waiting: tokio::sync::Mutex<mpsc::Receiver<String>>,
    collector: Pool,
    target: PathAndQuery,
    headers: HeaderMap,
    resource: Value,
    dropped: prometheus::IntCounter,
}

pub struct Span<'a> {
    pub route: &'a str,
    pub traceparent: Option<&'a HeaderValue>,
    pub call: CallId,
    pub record: Option<RecordId>,
    pub outcome: Outcome,
    pub status: StatusCode,
    pub duration: Duration,
}

impl Spans {
    /// `None` unless OpenTelemetry's variables name a collector.
    pub fn start(namespace: &str, metrics: &Metrics) -> Result<Option<Arc<Self>>, String> {
        let variable =
            |name| std::env::var(format!("OTEL_{name}")).ok().filter(|it| !it.trim().is_empty());
        let from_base = || {
            Some(format!(
                "{}/v1/traces",
                variable("EXPORTER_OTLP_ENDPOINT")?.trim().trim_end_matches('/')
            ))
        };
        let is_off = variable("SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
            || variable("TRACES_EXPORTER").is_some_and(|it| it == "none");
        let Some(url) =
            variable("EXPORTER_OTLP_TRACES_ENDPOINT").or_else(from_base).filter(|_| !is_off)
        else {
            return Ok(None);
        };
        // Clusters set these for every container, so one that does not suit is no reason to stop.
        let protocol =
            variable("EXPORTER_OTLP_TRACES_PROTOCOL").or(variable("EXPORTER_OTLP_PROTOCOL"));
        let (origin, target) = match Origin::split(&url) {
            Ok(collector) if protocol.is_none_or(|it| it != "grpc") => collector,
            _ => {
                warn!(
                    "no spans are exported: OTEL_EXPORTER_OTLP_ENDPOINT must be an http or https URL that takes OTLP over HTTP, usually on port 4318"
                );
                return Ok(None);
            }
        };
        let pairs = |name| {
            let decode = |text: &str| {
                percent_encoding::percent_decode_str(text.trim()).decode_utf8_lossy().into_owned()
            };
            variable(name)
                .unwrap_or_default()
                .split(',')
                .filter_map(|it| it.split_once('='))
                .map(|(name, value)| (decode(name), decode(value)))
                .collect::<BTreeMap<_, _>>()
        };
        let mut headers: HeaderMap = pairs("EXPORTER_OTLP_HEADERS")
            .iter()
            .chain(&pairs("EXPORTER_OTLP_TRACES_HEADERS"))
            .filter_map(|(name, value)| Some((name.to_lowercase(), value.parse().ok()?)))
            .collect::<BTreeMap<_, HeaderValue>>()
            .into_iter()
            .filter_map(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value)))
            .collect();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut resource = pairs("RESOURCE_ATTRIBUTES");
        resource.extend(variable("SERVICE_NAME").map(|name| ("service.name".into(), name)));
        resource.entry("service.name".into()).or_insert("idemproxy".into());
        resource.insert("idemproxy.namespace".into(), namespace.into());
        let (queue, waiting) = mpsc::channel(MAX_QUEUE);
        let spans = Arc::new(Self {
            queue,
            waiting: waiting.into(),
            collector: Pool::new(
                origin,
                upstream::Options {
                    idle_timeout: 4 * INTERVAL,
                    ..upstream::Options::occasional(TIMEOUT)
                },
                None,
            )?,
            target,
            headers,
            resource: json!({ "attributes": resource.iter().map(|(name, value)| text(name, value)).collect::<Vec<_>>() }),
            dropped: metrics.spans_dropped.clone(),
        });
        let exporter = spans.clone();
        tokio::spawn(async move {
            loop {
                sleep(INTERVAL).await;
                exporter.flush().await;
            }
        });
        Ok(Some(spans))
    }

    pub fn add(
        &self,
        Span { route, traceparent, call, record, outcome, status, duration }: Span<'_>,
    ) {
        let (trace, parent, is_sampled) =
            traceparent.and_then(read_parent).unwrap_or((call.to_string(), "", true));
        if !is_sampled {
            return;
        }
        let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut attributes = vec![
            text("idemproxy.outcome", outcome.as_str()),
            text("idemproxy.route", route),
            text("idemproxy.call_id", &call.to_string()),
            json!({ "key": "http.response.status_code", "value": { "intValue": status.as_str() } }),
        ];
        attributes.extend(record.map(|record| text("idemproxy.record", &record.to_string())));
        let span = json!({
            "traceId": trace,
            "spanId": hex::encode(&call.0[8..]),
            "parentSpanId": parent,
            "name": route,
            "kind": SERVER_KIND,
            "startTimeUnixNano": end.saturating_sub(duration).as_nanos().to_string(),
            "endTimeUnixNano": end.as_nanos().to_string(),
            "attributes": attributes,
            "status": { "code": if status.is_server_error() { ERROR_STATUS } else { 0 } },
        });
        if self.queue.try_send(span.to_string()).is_err() {
            self.dropped.inc();
        }
    }

    pub async fn flush(&self) {
        let mut waiting = self.waiting.lock().await;
        while let batch =
            std::iter::from_fn(|| waiting.try_recv().ok()).take(MAX_BATCH).collect::<Vec<_>>()
            && !batch.is_empty()
        {
            let scope =
                format!(r#"{{"scope":{{"name":"idemproxy"}},"spans":[{}]}}"#, batch.join(","));
            let mut request = Request::new(body::full(format!(
                r#"{{"resourceSpans":[{{"resource":{},"scopeSpans":[{scope}]}}]}}"#,
                self.resource
            )));
            (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
                (Method::POST, self.target.clone().into(), self.headers.clone());
            let cause = match upstream::fetch(&self.collector, request, TIMEOUT).await {
                Ok(reply) if reply.status().is_success() => continue,
                Ok(reply) => format!("it answered {}", reply.status()),
                Err(error) => error.to_string(),
            };
            self.dropped.inc_by(batch.len() as u64);
            warn_throttled!(cause, "the collector did not take some spans");
        }
    }
}

/// The trace, the parent span and whether they are sampled, from a W3C `traceparent`.
fn read_parent(header: &HeaderValue) -> Option<(String, &str, bool)> {
    let [_, trace, parent, flags, ..] =
        header.to_str().ok()?.trim().split('-').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let is_id = |id: &str, length| {
        id.len() == length
            && id.bytes().all(|it| it.is_ascii_hexdigit())
            && id.bytes().any(|it| it != b'0')
    };
    (is_id(trace, 32) && is_id(parent, 16)).then_some((
        trace.into(),
        parent,
        u8::from_str_radix(flags, 16).ok()? & 1 == 1,
    ))
}

fn text(name: &str, value: &str) -> Value {
    json!({ "key": name, "value": { "stringValue": value } })
}
