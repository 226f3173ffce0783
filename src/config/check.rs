//! Refuses settings that cannot work, alone or together.

use std::{path::Path, time::Duration};

use super::{File, RouteTable, Store, values::Period};
use crate::{
    base::{one_or_many::OneOrMany, text::Secret, tls},
    caller::JwksSource,
    policy::{Header, Mode, OnUnknown, Pattern, Placeholder, Template},
    request::Routes,
    store::{Location, redis},
    upstream::Origin,
};

const DEFAULT_STORE: &str = "idemproxy.db";
const MAX_BODY: u64 = 1 << 30;
const MAX_STORED: u64 = 64 << 20;
/// Redis's scripts count in floating point.
const MAX_QUOTA: u64 = 1 << 52;

pub struct Invalid {
    pub setting: String,
    pub cause: String,
}

fn invalid<C: ToString>(setting: &str) -> impl Fn(C) -> Invalid {
    move |cause| Invalid { setting: setting.into(), cause: cause.to_string() }
}

fn require(holds: bool, setting: &str, cause: &str) -> Result<(), Invalid> {
    holds.then_some(()).ok_or_else(|| invalid(setting)(cause))
}

fn positive(period: Period, setting: &str) -> Result<(), Invalid> {
    let holds = period.0 >= Duration::from_millis(1);
    require(holds, setting, "must be at least 1ms")
}

/// Checks all but the store and the policies. Returns the upstream's URL.
pub fn settings(file: &File) -> Result<Origin, Invalid> {
    let (server, upstream) = (&file.server, &file.upstream);
    let missing = "is required; set it in the file, or give --upstream URL";
    let origin = (upstream.url.clone()).ok_or_else(|| invalid("upstream.url")(missing))?;
    positive(server.body_timeout, "server.body_timeout")?;
    positive(server.header_timeout, "server.header_timeout")?;
    positive(upstream.timeout, "upstream.timeout")?;
    positive(upstream.late_timeout, "upstream.late_timeout")?;
    require(
        server.threads.is_none_or(|threads| threads.get() <= 256),
        "server.threads",
        "must be at most 256",
    )?;
    require(
        server.listen != file.admin.listen || server.listen.0.port() == 0,
        "admin.listen",
        "must differ from server.listen",
    )?;
    require(
        [server.listen, file.admin.listen].iter().all(|own| !origin.is_served_by(own.0)),
        "upstream.url",
        "is one of the proxy's own addresses; move server.listen or admin.listen to another port",
    )?;
    let is_token = |token: &str| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
    require(
        (file.admin.token.as_ref()).is_none_or(|token| is_token(token.expose())),
        "admin.token",
        "must be printable ASCII without spaces, and not empty",
    )?;
    if let Some(files) = &server.tls {
        tls::server(&files.into()).map_err(invalid("server.tls"))?;
    }
    if let Some(path) = &upstream.ca_file {
        require(origin.is_tls(), "upstream.ca_file", "needs an https URL")?;
        tls::roots(path).map_err(invalid("upstream.ca_file"))?;
    }
    Ok(origin)
}

/// `folder` is what a relative path is relative to.
pub fn store(store: &Store, folder: &Path) -> Result<Location, Invalid> {
    positive(store.lease, "store.lease")?;
    positive(store.timeout, "store.timeout")?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
    require(
        (1..=64).contains(&store.namespace.len()) && store.namespace.bytes().all(is_plain),
        "store.namespace",
        "must be 1 to 64 letters, digits or any of - _ . : /",
    )?;
    if let Some(path) = &store.ca_file {
        tls::roots(path).map_err(invalid("store.ca_file"))?;
    }
    let urls = store.url.as_ref().map_or(&[][..], OneOrMany::as_slice);
    let redis = |urls: &[Secret], setting: &str| {
        let target = redis::Target::new(&store.redis(urls)).map_err(invalid(setting))?;
        Ok(Location::Redis(Box::new(target)))
    };
    if let Some(sentinel) = &store.sentinel {
        let alone = store.url.is_none() && !store.cluster;
        require(alone, "store.sentinel", "takes the place of `url` and `cluster`")?;
        return redis(&sentinel.nodes, "store.sentinel.nodes");
    }
    require(
        store.url.is_none() || urls.len() == 1 || (store.cluster && !urls.is_empty()),
        "store.url",
        "must be one URL or path, or with `cluster = true` a list of URLs",
    )?;
    let path = urls.first().map_or(DEFAULT_STORE, |url| url.expose().trim());
    if path.contains("://") {
        return redis(urls, "store.url");
    }
    let has_port = |(_, port): (&str, &str)| port.parse::<u16>().is_ok();
    require(
        !path.is_empty() && !path.contains(['@']) && !path.rsplit_once(':').is_some_and(has_port)
            || path.starts_with(['/', '.']),
        "store.url",
        "is neither a path nor a URL; a Redis URL starts with redis://",
    )?;
    for (is_set, setting) in [
        (store.cluster, "store.cluster"),
        (store.username.is_some(), "store.username"),
        (store.password.is_some(), "store.password"),
        (store.ca_file.is_some(), "store.ca_file"),
        (store.wait_replicas > 0, "store.wait_replicas"),
    ] {
        require(!is_set, setting, "needs Redis, but store.url is a path")?;
    }
    Ok(Location::Embedded { path: folder.join(path), is_default: path == DEFAULT_STORE })
}

pub fn defaults(policy: RouteTable) -> Result<RouteTable, Invalid> {
    require(policy.patterns.is_none(), "match", "belongs in a [[route]]")?;
    finish(policy, None)
}

/// Checks a route and adds it, once for each of its patterns. Returns it as it was added.
pub fn route(mut policy: RouteTable, routes: &mut Routes) -> Result<Vec<RouteTable>, Invalid> {
    let patterns = policy.patterns.take();
    let patterns = patterns.as_ref().map_or(&[][..], OneOrMany::as_slice);
    require(!patterns.is_empty(), "match", "is required in a [[route]]")?;
    let add = |pattern: &Pattern| {
        let table = finish(policy.clone(), Some(pattern))?;
        let added = routes.add(pattern.clone(), table.clone().into());
        added.map_err(|other| invalid("match")(format!("\"{pattern}\" repeats \"{other}\"")))?;
        Ok(RouteTable { patterns: Some(OneOrMany::One(pattern.clone())), ..table })
    };
    patterns.iter().map(add).collect()
}

fn finish(mut policy: RouteTable, pattern: Option<&Pattern>) -> Result<RouteTable, Invalid> {
    // The order of these lists must not reach the digests that address records.
    let by_name = |a: &Header, b: &Header| a.0.as_str().cmp(b.0.as_str());
    for headers in [&mut policy.caller.headers, &mut policy.compare.headers] {
        headers.sort_by(by_name);
        headers.dedup_by(|a, b| a.0 == b.0);
    }
    policy.caller.cookies.sort();
    policy.caller.cookies.dedup();
    // An empty list is how a route turns off what it would inherit.
    (policy.dedupe_by).take_if(|dedupe_by| dedupe_by.0.as_slice().is_empty());

    each_setting(&policy)?;
    // Defaults that are off may hold half of an arrangement that the routes complete.
    if policy.mode != Mode::Off {
        combination(&policy, pattern)?;
    }
    Ok(policy)
}

fn each_setting(policy: &RouteTable) -> Result<(), Invalid> {
    positive(policy.ttl, "ttl")?;
    let (max_body, max_size) = (policy.max_body.0, policy.response.max_size.0);
    require(max_body <= MAX_BODY, "max_body", "must be at most 1GiB")?;
    require(max_size <= MAX_STORED, "response.max_size", "must be at most 64MiB")?;
    let bytes_per_day = policy.quota.bytes_per_day.map(|size| size.0);
    require(
        policy.quota.keys_per_day.max(bytes_per_day) <= Some(MAX_QUOTA),
        "quota",
        "is too large to be counted; leave it out for no limit",
    )?;
    let is_cookie_name = |name: &String| !name.is_empty() && !name.contains([' ', '=', ';', ',']);
    require(
        policy.caller.cookies.iter().all(is_cookie_name),
        "caller.cookies",
        "must list cookie names, without spaces, commas, `=` or `;`",
    )?;
    if let Some(dedupe_by) = &policy.dedupe_by {
        let is_valid = match &dedupe_by.0 {
            OneOrMany::One(word) => {
                word.as_slice().iter().all(|word| word.as_str().eq_ignore_ascii_case("request"))
            }
            OneOrMany::Many(fields) => fields.iter().all(|choices| !choices.as_slice().is_empty()),
        };
        let cause = "must be \"request\" or a list of fields, like [\"order.id\"]";
        require(is_valid, "dedupe_by", cause)?;
    }
    if let Some(lookup) = &policy.caller.lookup {
        let cause = |_: &Placeholder| Some("takes no placeholders");
        placeholders(&lookup.get, "caller.lookup.get", cause)?;
    }
    if let Some(jwt) = &policy.caller.jwt {
        JwksSource::check(&jwt.jwks).map_err(invalid("caller.jwt.jwks"))?;
    }
    if let Some(lookup) = &policy.recovery.lookup {
        let is_success = (200..300).contains(&lookup.status);
        require(is_success, "recovery.lookup.status", "must be from 200 to 299")?;
    }
    if let Some(unique) = &policy.unique {
        require(!unique.name.is_empty(), "unique.name", "must not be empty")?;
        (unique.ttl.iter()).try_for_each(|&ttl| positive(ttl, "unique.ttl"))?;
    }
    for (code, format) in &policy.errors {
        let setting = format!("errors.{}", code.as_str());
        let is_final = (format.status).is_none_or(|status| (200..600).contains(&status));
        require(is_final, &format!("{setting}.status"), "must be from 200 to 599")?;
        let checked = format.body.iter().try_for_each(check_error_body);
        checked.map_err(invalid(&format!("{setting}.body")))?;
    }
    Ok(())
}

fn combination(policy: &RouteTable, pattern: Option<&Pattern>) -> Result<(), Invalid> {
    let RouteTable { key, recovery, .. } = policy;
    require(
        policy.caller.jwt.is_none() || policy.caller.lookup.is_none(),
        "caller.jwt",
        "cannot be combined with caller.lookup",
    )?;
    require(
        !key.required || !key.headers.is_empty() || key.field.is_some(),
        "key.required",
        "needs key.headers or key.field",
    )?;
    require(
        recovery.on_unknown != OnUnknown::ResendIfAbsent || recovery.lookup.is_some(),
        "recovery.on_unknown",
        "\"resend_if_absent\" needs recovery.lookup",
    )?;
    if let Some(unique) = &policy.unique {
        let is_always_guarded = key.required || policy.dedupe_by.is_some();
        require(is_always_guarded, "unique", "needs key.required or dedupe_by")?;
        if let Some(exists) = &unique.exists {
            let cause = |p: &Placeholder| (*p != Placeholder::Id).then_some("takes only {id}");
            placeholders(exists, "unique.exists", cause)?;
            let has_id = unique.id.is_some() && exists.placeholders().count() > 0;
            require(has_id, "unique.exists", "needs {id}, and unique.id to fill it")?;
        }
    }
    let Some(lookup) = &recovery.lookup else {
        return Ok(());
    };
    placeholders(&lookup.get, "recovery.lookup.get", |placeholder| match placeholder {
        Placeholder::Id => Some("{id} belongs in unique.exists; did you mean {path.id}?"),
        Placeholder::Checkpoint(_) if !recovery.checkpoints => {
            Some("{checkpoint.PATH} needs recovery.checkpoints = true")
        }
        Placeholder::Path(name) if pattern.and_then(|p| p.position(name)).is_none() => {
            Some("{path.NAME} needs a {NAME} in each `match` of the route")
        }
        _ => None,
    })
}

fn placeholders(
    template: &Template,
    setting: &str,
    cause_against: impl FnMut(&Placeholder) -> Option<&'static str>,
) -> Result<(), Invalid> {
    let cause_against = template.placeholders().find_map(cause_against);
    cause_against.map_or(Ok(()), |cause| Err(invalid(setting)(cause)))
}

/// Finds what looks like a placeholder but is none.
fn check_error_body(template: &serde_json::Value) -> Result<(), String> {
    let is_wrong = |after_brace: &&str| {
        let known = ["id}", "record}", "retry_after}"];
        after_brace.starts_with(char::is_alphabetic)
            && !known.iter().any(|name| after_brace.starts_with(name))
    };
    match template {
        serde_json::Value::String(text)
            if text.split('{').skip(1).any(|after| is_wrong(&after)) =>
        {
            Err(format!(
                "{text:?} has a placeholder other than {{id}}, {{record}} and {{retry_after}}"
            ))
        }
        serde_json::Value::Array(items) => items.iter().try_for_each(check_error_body),
        serde_json::Value::Object(members) => members.values().try_for_each(check_error_body),
        _ => Ok(()),
    }
}
