//! `idemproxy init`. What it is not sure of, it writes as a comment.

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
};

use http::{HeaderName, Method};
use serde_json::json;

use super::{
    Failure, PathBuf,
    openapi::{Api, Operation},
    printable, remote, report,
};
use crate::{
    config::{Listen, Sources},
    policy::Pattern,
    survey::{Endpoint, Report, Verdict},
};

const USUAL_CREDENTIALS: [&str; 4] = ["Authorization", "X-API-Key", "API-Key", "X-Auth-Token"];
const USUAL_KEYS: [&str; 2] = ["Idempotency-Key", "X-Idempotency-Key"];

#[derive(clap::Args)]
#[command(after_help = "With --admin it reads the report of a proxy that runs with --observe.")]
pub struct Arguments {
    /// An OpenAPI 2 or 3 document, in JSON or YAML
    #[arg(long, value_name = "FILE")]
    openapi: Option<PathBuf>,
    #[command(flatten)]
    remote: remote::Arguments,
}

/// A route to be. Its lines are settings and comments.
struct Draft {
    pattern: Pattern,
    when: Option<String>,
    lines: Vec<String>,
}

pub fn run(
    arguments: &Arguments,
    admins: &[Listen],
    sources: &Sources,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let upstream = sources
        .upstream
        .as_ref()
        .ok_or(Failure::Usage("give the API's address as --upstream URL".into()))?;
    let api = arguments.openapi.as_deref().map(Api::load).transpose()?;
    let report = match (admins, &api) {
        ([], Some(_)) => Report::default(),
        // Without either, a proxy on the usual port is worth a try.
        ([], None) => report::fetch(&arguments.remote, admins, sources).unwrap_or_default(),
        _ => report::fetch(&arguments.remote, admins, sources)?,
    };
    let mut drafts: Vec<_> = api.iter().flat_map(Api::writes).map(|it| from_api(&it)).collect();
    drafts.extend(report.endpoints.iter().filter_map(from_report));

    writeln!(out, "# Check it with `idemproxy check --config proxy.toml --summary`.\n")?;
    writeln!(out, "[upstream]\nurl = {}\n", quote(upstream))?;
    writeln!(
        out,
        "[store]\n# Replicas must share a store: redis://host:6379 or postgres://user@host/database.\nurl = \"idemproxy.db\"\n"
    )?;
    writeln!(
        out,
        "[defaults]\n# Nothing is changed or refused until this says \"enforce\". Then every write with a key is guarded."
    )?;
    writeln!(out, "mode = \"observe\"\ncompare.edition = 2")?;
    callers(api.as_ref(), &report).iter().try_for_each(|line| writeln!(out, "{line}"))?;
    for (patterns, lines) in group(drafts) {
        match &patterns[..] {
            [one] => writeln!(out, "\n[[route]]\nmatch = {one}")?,
            _ => writeln!(out, "\n[[route]]\nmatch = [\n    {},\n]", patterns.join(",\n    "))?,
        }
        lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
    }
    Ok(())
}

fn callers(api: Option<&Api>, report: &Report) -> Vec<String> {
    let names = |place: &str| {
        let seen = report
            .endpoints
            .iter()
            .filter(|it| !it.is("webhook"))
            .flat_map(|it| it.traits.keys())
            .filter_map(|it| it.strip_prefix(place)?.strip_prefix('.'));
        let all = seen.chain(api.into_iter().flat_map(|api| api.credentials(place)));
        let is_new = |name: &&str| {
            name.parse::<HeaderName>().is_ok()
                && !USUAL_CREDENTIALS.iter().any(|it| it.eq_ignore_ascii_case(name))
        };
        all.filter(is_new)
            .map(|name| (name.to_lowercase(), name))
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect::<Vec<_>>()
    };
    let (headers, cookies, mut lines) = (names("header"), names("cookie"), Vec::new());
    if !headers.is_empty() || !cookies.is_empty() {
        lines.push(
            "# These seem to carry credentials. An answer is replayed only to the same ones."
                .into(),
        );
    }
    lines.extend((!headers.is_empty()).then(|| {
        format!("caller.headers = {}", list(&[&USUAL_CREDENTIALS[..], &headers].concat()))
    }));
    lines.extend((!cookies.is_empty()).then(|| format!("caller.cookies = {}", list(&cookies))));
    if report.endpoints.iter().any(|it| it.is("signed")) {
        lines.push(
            "# Some credentials are signed anew for each request. Say which part names the caller:"
                .into(),
        );
        lines.push(
            "# caller.extract = { header = \"Authorization\", pattern = \"Credential=([^/,]+)\" }"
                .into(),
        );
    } else if api.is_some_and(Api::has_rotating_tokens)
        || report.endpoints.iter().any(|it| it.with_new_credentials > 0)
    {
        lines.push("# A retry with a refreshed token runs again, unless the proxy can tell whose token it is:".into());
        lines.push("# caller.lookup = { get = \"/me\", select = \"id\" }".into());
    }
    lines
}

fn from_api(operation: &Operation<'_>) -> Draft {
    let (mut lines, path) = (Vec::new(), operation.pattern.to_string());
    let key = operation.key_header().filter(|(name, _)| name.parse::<HeaderName>().is_ok());
    if let Some((name, _)) =
        key.filter(|(name, _)| !USUAL_KEYS.iter().any(|it| it.eq_ignore_ascii_case(name)))
    {
        lines.push(format!("key.headers = {}", list(&[name])));
    }
    lines.extend(operation.key_field().map(|name| format!("key.field = {}", quote(name))));
    let is_required = key.is_some_and(|(_, is_required)| is_required);
    match (moves_money(&operation.pattern), is_required) {
        (true, true) => lines.push("preset = \"payment\"".into()),
        (true, false) => lines.push(
            "# preset = \"payment\"  # if these move money, once every client sends a key".into(),
        ),
        (false, true) => lines.push("key.required = true".into()),
        (false, false) => {}
    }
    if let Some(field) = operation.searchable_field() {
        lines.extend(reference(field, &path));
    }
    Draft { pattern: operation.pattern.clone(), when: None, lines }
}

fn from_report(endpoint: &Endpoint) -> Option<Draft> {
    let is_worth_a_route = endpoint.repeats > 0
        || endpoint.is("webhook")
        || (endpoint.protocol.is_some() && endpoint.keyed > 0);
    let pattern: Pattern = endpoint
        .pattern
        .parse()
        .ok()
        .filter(|_| is_worth_a_route && endpoint.verdict != Verdict::Read)?;
    let mut lines = vec![format!(
        "# {} of {} writes were repeats. {}",
        endpoint.repeats, endpoint.writes, endpoint.advice
    )];
    let when = endpoint.protocol.as_deref().zip(endpoint.operation.as_deref()).map(
        |(protocol, operation)| match protocol {
            "soap" => {
                format!("when = {{ {} = true }}", quote(format!("body.Envelope.Body.{operation}")))
            }
            "graphql" => format!(
                "when = {{ \"graphql.mutation\" = {} }}",
                list(&operation.split(',').collect::<Vec<_>>())
            ),
            _ => format!("when = {{ \"body.method\" = {} }}", quote(operation)),
        },
    );
    let is_retried = endpoint.verdict == Verdict::Retries;
    let preset = endpoint
        .protocol
        .as_deref()
        .or(endpoint.is("webhook").then_some("webhook"))
        .or((is_retried && endpoint.is("form")).then_some("form"));
    lines.extend(preset.map(|preset| format!("preset = {}", quote(preset))));
    if !matches!(preset, Some("webhook" | "form"))
        && (is_retried || endpoint.verdict == Verdict::Unclear)
        && pattern.method == Method::POST
    {
        let (off, seconds) = (
            if is_retried { "" } else { "# " },
            (endpoint.longest_retry_gap_ms / 500).clamp(10, 600),
        );
        lines.push(format!("{off}dedupe_by = \"request\""));
        if endpoint.keyed == 0 {
            lines.push(format!(
                "{off}ttl = \"{seconds}s\"  # after this long, the same request runs again"
            ));
            lines.push(format!("{off}hold_ttl = \"1h\"  # unless its outcome is in doubt"));
        }
        lines.push(format!("{off}wait = \"30s\""));
    }
    for (setting, area) in [("ignore", "body."), ("ignore_query", "query.")] {
        let names: Vec<_> =
            endpoint.differs.keys().filter_map(|name| name.strip_prefix(area)).collect();
        lines.extend((!names.is_empty()).then(|| {
            format!("# compare.{setting} = {}  # only what changes on each try", list(&names))
        }));
    }
    let mut fields = endpoint
        .traits
        .keys()
        .filter(|it| endpoint.is(it))
        .filter_map(|it| it.strip_prefix("field."));
    match fields.next().filter(|_| preset.is_none() && pattern.method == Method::POST) {
        Some(field) if field.to_lowercase().contains("idempot") => {
            lines.push(format!("key.field = {}", quote(field)))
        }
        Some(field) => lines.extend(reference(field, &endpoint.pattern)),
        None => {}
    }
    if moves_money(&pattern) && preset.is_none() {
        lines.push(
            "# preset = \"payment\"  # if these move money, once every client sends a key".into(),
        );
    }
    Some(Draft { pattern, when, lines })
}

/// What could be made of a field that names the write.
fn reference(field: &str, pattern: &str) -> [String; 3] {
    let path = pattern.split_once(' ').map_or(pattern, |(_, path)| path).replace('{', "{path.");
    [
        format!(
            "# If `{field}` names one write, it can stand in for a key and find a write that is in doubt:"
        ),
        format!("# dedupe_by = {}", list(&[field])),
        format!(
            "# recovery.lookup = {{ get = \"{path}?{field}={{body.{field}}}\", select = \"0\", verify = {{ {field} = \"{{body.{field}}}\" }} }}"
        ),
    ]
}

fn moves_money(pattern: &Pattern) -> bool {
    let text = pattern.to_string().to_lowercase();
    let last = text.rsplit('/').next().unwrap_or_default();
    pattern.method == Method::POST
        && [
            "pay",
            "payments",
            "charges",
            "refund",
            "refunds",
            "transfers",
            "payouts",
            "capture",
            "captures",
        ]
        .contains(&last)
}

/// Joins the drafts of one route, and then the routes that have the same lines.
fn group(drafts: Vec<Draft>) -> Vec<(Vec<String>, Vec<String>)> {
    let (mut routes, mut by_shape) = (Vec::<Draft>::new(), HashMap::new());
    for Draft { pattern, when, lines } in drafts {
        let shape = pattern
            .to_string()
            .to_lowercase()
            .split(['{', '}'])
            .step_by(2)
            .collect::<Vec<_>>()
            .join("{}");
        let index = *by_shape.entry((shape, when.clone())).or_insert(routes.len());
        if index == routes.len() {
            routes.push(Draft { pattern, when, lines: Vec::new() });
        }
        let (known, name) =
            (routes[index].lines.clone(), |line: &str| line.split(" = ").next().map(String::from));
        routes[index]
            .lines
            .extend(lines.into_iter().filter(|new| known.iter().all(|it| name(it) != name(new))));
    }
    let mut groups: Vec<(Vec<String>, Vec<String>)> = Vec::new();
    for Draft { pattern, when, mut lines } in routes {
        lines.splice(..0, when);
        if lines.is_empty() {
            lines.push("# Guarded when they carry a key, as every write is. Give one its own route to change that.".into());
        }
        match groups.iter_mut().find(|(_, known)| *known == lines) {
            Some((patterns, _)) => patterns.push(quote(&pattern)),
            None => groups.push((vec![quote(&pattern)], lines)),
        }
    }
    groups
}

/// A TOML string, in which `${` would read the environment.
fn quote(text: impl ToString) -> String {
    json!(text.to_string().replace("${", "$%7B")).to_string()
}

fn list(texts: &[&str]) -> String {
    format!("[{}]", texts.iter().map(quote).collect::<Vec<_>>().join(", "))
}
