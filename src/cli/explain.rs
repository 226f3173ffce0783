//! `idemproxy explain`.

use std::{collections::BTreeMap, convert::Infallible, io};

use http::{HeaderName, HeaderValue, Request, header::CONTENT_TYPE, request::Parts};
use serde_json::json;

use super::{Failure, PathBuf, printable};
use crate::{
    base::{
        digest::{CallId, DigestKey},
        method,
    },
    config::{Config, Settings, Sources},
    policy::{BodyComparison, Mode, OnUnknown, Policy},
    record::LookupResult,
    request::{
        Caller, Format, Key, Matched, ParsedBody, Question, Realm, Routes, Trial, Write,
        is_signed_anew, lacks_fields, read_body,
    },
    telemetry::Gap,
    upstream,
    upstream::Pool,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The request's method and target, like "POST /orders?ts=1"
    #[arg(long, env = "IDEMPROXY_ROUTE")]
    route: String,
    /// A header, as "Name: value". Without a Content-Type, the body is taken for what it looks like
    #[arg(long = "header", short = 'H')]
    headers: Vec<String>,
    /// Also asks the upstream the recovery lookup. The write itself is never sent
    #[arg(long)]
    lookup: bool,
    /// A file with the request's body
    body: Option<PathBuf>,
}

/// A topic, and what there is to say of it.
#[derive(Default)]
struct Lines(Vec<(&'static str, String)>);

impl Lines {
    fn say(&mut self, topic: &'static str, text: impl ToString) {
        self.0.push((topic, text.to_string()));
    }
}

pub fn run(
    arguments: &Arguments,
    sources: &Sources,
    out: &mut impl io::Write,
) -> Result<(), Failure> {
    let (routes, (head, content), mut lines) =
        (Config::load_routes(sources)?, arguments.request()?, Lines::default());
    let mut trial = Trial::default();
    let chosen = choose(&routes, &head, &content, &mut trial, &mut lines);
    if let Some((route, gap)) = trial.gap() {
        lines.say("Gap", format!("on {}, {}", route.label, gap.advice()));
    }
    let question = chosen.and_then(|(matched, body)| explain(&matched, &head, &body, &mut lines));
    if arguments.lookup {
        lines.say(
            "Looked up",
            question
                .map_or(Ok("nothing; this request has no lookup".into()), |it| ask(&it, sources))?,
        );
    }
    lines.0.iter().try_for_each(|(topic, text)| writeln!(out, "{topic:12}{}", printable(text)))?;
    Ok(())
}

impl Arguments {
    fn request(&self) -> Result<(Parts, Vec<u8>), Failure> {
        let read = |path: &PathBuf| {
            std::fs::read(path)
                .map_err(|error| Failure::Usage(format!("{}: {error}", path.display())))
        };
        let (content, (mut head, ())) = (
            self.body.as_ref().map(read).transpose()?.unwrap_or_default(),
            Request::new(()).into_parts(),
        );
        let line =
            self.route.trim().split_once(char::is_whitespace).and_then(|(name, target)| {
                Some((method::parse(name)?, target.trim().parse().ok()?))
            });
        (head.method, head.uri) = line.ok_or(Failure::Usage(
            "--route must be a method and a path, like \"POST /orders\"".into(),
        ))?;
        for line in &self.headers {
            let header = line.split_once(':').and_then(|(name, value)| {
                Some((name.trim().parse::<HeaderName>().ok()?, value.trim().parse().ok()?))
            });
            let (name, value) =
                header.ok_or(Failure::Usage("write a header as \"Name: value\"".into()))?;
            head.headers.append(name, value);
        }
        let media_type = match content
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&content)
            .trim_ascii_start()
        {
            [b'<', ..] => "application/xml",
            [b'{' | b'[', ..] | [] => "application/json",
            _ => "application/x-www-form-urlencoded",
        };
        head.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(media_type));
        Ok((head, content))
    }
}

fn choose(
    routes: &Routes,
    head: &Parts,
    content: &[u8],
    trial: &mut Trial,
    lines: &mut Lines,
) -> Option<(Matched, ParsedBody)> {
    let mut next = routes.select(head.method.clone(), &head.uri, &head.headers);
    while let Some(mut matched) = next {
        let route = matched.route.clone();
        let Policy { max_body, mode, key, dedupe_by, .. } = &route.policy;
        let needs_body = key.required || key.field.is_some() || dedupe_by.is_some();
        let is_read = route.policy.when_needs_body()
            || (*mode != Mode::Off && (needs_body || Key::is_in(&head.headers, key)));
        let limit = if is_read { max_body.0 } else { u32::MAX.into() };
        let body = read_body(&route, &Format::of(&head.headers), &content, limit).ok();
        let Some(body) = body.filter(|_| content.len() as u64 <= limit) else {
            lines.say("Route", &route.label);
            let result =
                format!("Enforcing refuses it with body_too_large: max_body is {max_body}.");
            lines.say("Result", result);
            return None;
        };
        if trial.fits(&route, &head.uri, &head.headers, &body) {
            lines.say(
                "Route",
                if route.pattern.is_some() {
                    &route.label
                } else {
                    "none matches, so [defaults] applies"
                },
            );
            return Some((matched, body));
        }
        lines.say("Not", format!("{}, since its `when` does not hold", route.label));
        next = matched.fall_back().then_some(matched);
    }
    lines.say("Result", "It passes through: it is no write, and no route names it.");
    None
}

/// Returns the lookup that a retry would make.
fn explain(
    matched: &Matched,
    head: &Parts,
    body: &ParsedBody,
    lines: &mut Lines,
) -> Option<Question> {
    let (route, Parts { uri, headers, .. }) = (&matched.route, head);
    let policy = &route.policy;
    let key = Key::from_headers(headers, &policy.key)
        .and_then(|key| key.map_or_else(|| Key::from_body(body, policy), |key| Ok(Some(key))));
    let has_key = matches!(key, Ok(Some(_)));
    let unguarded = match &key {
        _ if policy.mode == Mode::Off => Some("It passes through: the route is off."),
        Err(_) => Some("It is refused with key_invalid: its key is too long, or it has several."),
        _ if route.lets_pass(uri, headers, body, has_key) => {
            Some("It passes through: it is not known to be a mutation.")
        }
        Ok(None) if matched.covers_keyless && policy.key.required => {
            Some("It is refused with key_required: it has no key.")
        }
        Ok(None) if !matched.covers_keyless || policy.dedupe_by.is_none() => {
            Some("It passes through unguarded: it has no key, and the route has no dedupe_by.")
        }
        Ok(_) => None,
    };
    if policy.mode == Mode::Observe {
        lines.say("Mode", "observe, so it is forwarded whatever follows");
    }
    for field in
        policy.fields_named().map(|it| (it.as_str(), it)).collect::<BTreeMap<_, _>>().into_values()
    {
        let value = body
            .text(field)
            .map(|text| json!(text).to_string())
            .or(body.field(field).map(|_| "has a value that is no short text".into()));
        lines.say(
            "Field",
            format!(
                "{field} {}",
                value.map_or("has no value".into(), |it| if it.starts_with('"') {
                    format!("= {it}")
                } else {
                    it
                })
            ),
        );
    }
    let caller = Caller::by_credentials(&policy.caller, headers);
    let gaps = [
        route.blind_spot(uri, headers, body),
        lacks_fields(policy, body, has_key).then_some(Gap::UnparsedBody),
        (caller.is_unstable || is_signed_anew(policy, uri, body, has_key))
            .then_some(Gap::SignedCaller),
    ];
    gaps.into_iter().flatten().for_each(|gap| lines.say("Gap", gap.advice()));
    if let Some(result) = unguarded {
        lines.say("Result", result);
        return None;
    }
    let realm = Realm { namespace: String::new(), key: DigestKey::default() };
    let write = Write::new(
        &realm,
        matched,
        CallId([0; 16]),
        head,
        body,
        caller,
        key.ok().flatten().as_ref(),
    )?;
    lines.say(
        "Caller",
        format!(
            "{}{}",
            policy.caller,
            if caller.is_anonymous {
                "; this request has none, so its cookies are compared"
            } else {
                ""
            }
        ),
    );
    let by_fields = policy
        .dedupe_by
        .iter()
        .flat_map(|it| it.0.iter().flatten())
        .any(|it| body.field(it).is_some());
    lines.say(
        "Same write",
        if has_key {
            "any with this key; one that differs in what is compared gets key_reused"
        } else if by_fields {
            "any with no key and the same dedupe_by fields"
        } else {
            "the same whole request"
        },
    );
    lines.say(
        "Body",
        match policy.compare.body {
            BodyComparison::Ignore => "not compared",
            BodyComparison::Canonical if body.current.has_fields && !body.current.is_ambiguous => {
                "read by its meaning"
            }
            BodyComparison::Canonical | BodyComparison::Exact => "read as bytes",
        },
    );
    write
        .note
        .iter()
        .for_each(|(name, value)| lines.say("Note", format!("{name} = {}", json!(value))));
    if let Some(unique) = policy.unique.as_ref().filter(|_| write.reference.is_some()) {
        let text = format!("another write with this {} gets duplicate_reference", unique.field);
        lines.say("Unique", text);
    }
    let [ttl, hold] = [policy.ttl, policy.hold_ttl].map(humantime::format_duration);
    lines.say("Result", format!("It is sent once, and its answer is replayed for {ttl}."));
    lines.say(
        "In doubt",
        match policy.recovery.on_unknown {
            OnUnknown::Hold => {
                format!("it is held for {hold}, unless a lookup or an operator settles it")
            }
            OnUnknown::ResendIfAbsent => {
                "a retry sends it again if the lookup finds nothing".into()
            }
            OnUnknown::Resend => "a retry sends it again".into(),
        },
    );
    let question = write.lookup.question(policy.recovery.lookup.as_ref()?, None);
    lines.say(
        "Lookup",
        question
            .as_ref()
            .map_or_else(|cause| format!("none, since {cause}"), |it| format!("GET {}", it.target)),
    );
    question.ok()
}

fn ask(question: &Question, sources: &Sources) -> Result<String, Failure> {
    let Settings { origin, upstream: settings, .. } = Config::load(sources)?.settings;
    let reply =
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let pool = Pool::new(origin, settings.options(), None)?;
            upstream::lookup(
                &pool,
                question.target.clone(),
                question.headers.clone(),
                settings.timeout.0,
            )
            .await
        })?;
    let status = reply.status();
    Ok(match LookupResult::of(question, Ok::<_, Infallible>(reply)) {
        LookupResult::Found(json) => {
            format!("found, so a retry would get {}", String::from_utf8_lossy(&json))
        }
        LookupResult::Unclear(cause) => format!("it proved nothing: {cause}"),
        _ => format!("absent ({status})"),
    })
}
