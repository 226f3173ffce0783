//! The records API.

use std::{collections::BTreeMap, time::SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use tracing::info;

use super::{
    Admin, Handled, Problem, State, Summary, bad_request, json, no_content, parameters::Parameters,
};
use crate::{
    base::{
        digest::{CallerId, Digest, RecordId},
        one_or_many::OneOrMany,
        text::parse_duration,
    },
    holds::AdminError,
    ledger::history::{self, Author},
    record::{Answer, Only},
    request::Key,
};

/// A page ends once it has this many records, or has taken this many steps of a scan.
const PAGE_SIZE: usize = 100;
const MAX_STEPS: usize = 50;
const MAX_REASON: usize = 1000;

#[derive(Deserialize, Serialize)]
pub struct Listing {
    pub records: Vec<Summary>,
    pub next: Option<String>,
}

/// The answer that an operator gives an unknown record.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Resolution {
    pub status: u16,
    #[serde(default)]
    pub headers: BTreeMap<String, OneOrMany<String>>,
    #[serde(default)]
    pub body: String,
}

#[derive(Deserialize, Serialize)]
pub struct History {
    pub events: Vec<history::Entry>,
    pub next: Option<String>,
}

/// What an operator's change is limited to, and who makes it.
struct Decision {
    revision: Option<String>,
    only: Only,
    author: Author,
}

struct Filter {
    state: Option<State>,
    key_digest: Option<String>,
    route: Option<String>,
    /// In RFC 3339 and UTC, so that it compares as text.
    since: Option<String>,
    /// In small letters.
    note: Option<String>,
}

pub(super) async fn list(admin: &Admin, query: &str) -> Handled {
    let names = ["state", "key", "key_digest", "key_sha256", "route", "since", "note", "cursor"];
    let query = Parameters::parse(query, &names)?;
    let (filter, mut next) = (Filter::new(admin, &query)?, query.text("cursor"));
    let is_open_only =
        matches!(filter.state, Some(State::Running | State::Unknown)) || filter.note.is_some();
    let mut records = Vec::new();
    for _ in 0..MAX_STEPS {
        let items;
        (items, next) = match is_open_only {
            true => admin.holds.open_records(next, filter.state == Some(State::Unknown)).await?,
            false => admin.holds.scan(next).await?,
        };
        let summaries = items.into_iter().map(|(id, item)| Summary::new(admin, id, item));
        for summary in summaries.filter(|summary| filter.admits(summary)) {
            records.extend(
                with_whole_checkpoint(admin, summary).await?.filter(|it| filter.admits(it)),
            );
        }
        if next.is_none() || records.len() >= PAGE_SIZE {
            break;
        }
    }
    json(&Listing { records, next })
}

/// A listing may have cut the checkpoint short, which the revision is made from.
async fn with_whole_checkpoint(admin: &Admin, listed: Summary) -> Result<Option<Summary>, Problem> {
    if !listed.has_checkpoint {
        return Ok(Some(listed));
    }
    let id = parse_id(&listed.id)?;
    match admin.holds.inspect(id).await {
        Err(AdminError::NotFound) => Ok(None),
        item => Ok(Some(Summary::new(admin, id, item?))),
    }
}

pub(super) async fn show(admin: &Admin, id: &str) -> Handled {
    let id = parse_id(id)?;
    json(&Summary::new(admin, id, admin.holds.inspect(id).await?))
}

pub(super) async fn release(admin: &Admin, id: &str, query: &str) -> Handled {
    let (id, Decision { revision, only, author }) = (parse_id(id)?, decision(query)?);
    admin.holds.release(id, revision.as_deref(), only, author).await?;
    Ok(no_content())
}

pub(super) async fn resolve(admin: &Admin, id: &str, query: &str, body: &[u8]) -> Handled {
    let body = crate::base::text::without_bom(body);
    let resolution: Resolution = serde_json::from_slice(body).map_err(bad_request)?;
    let (id, answer, it) = (parse_id(id)?, resolution.into_answer()?, decision(query)?);
    admin.holds.resolve(id, it.revision.as_deref(), &answer, it.author).await?;
    Ok(no_content())
}

pub(super) async fn look_up(admin: &Admin, id: &str, query: &str) -> Handled {
    let (id, it) = (parse_id(id)?, decision(query)?);
    json(&admin.holds.look_up(id, it.revision.as_deref(), Some(it.author)).await?)
}

pub(super) async fn history(admin: &Admin, query: &str) -> Handled {
    let query = Parameters::parse(query, &["record", "cursor"])?;
    let page = history::page(&admin.holds.ledger, query.get("record")?, query.get("cursor")?).await;
    let (events, next) = page.map_err(AdminError::from)?;
    json(&History { events, next: next.map(|next| next.to_string()) })
}

pub(super) async fn erase(admin: &Admin, query: &str) -> Handled {
    let query = Parameters::parse(query, &["caller", "cursor"])?;
    let caller: CallerId =
        query.get("caller")?.ok_or_else(|| bad_request("give the caller's digest as ?caller="))?;
    if query.text("cursor").is_none() {
        // Not which: a caller's digest may be made from a password.
        info!(action = "erase", "an operator is erasing a caller's bodies and notes");
    }
    let (erased, next) = admin.holds.erase(caller, query.text("cursor")).await?;
    json(&serde_json::json!({ "erased": erased, "next": next }))
}

fn parse_id(id: &str) -> Result<RecordId, Problem> {
    let detail = "there is no such record; an id is 32 hexadecimal digits";
    (id.parse()).map_err(|_| Problem(StatusCode::NOT_FOUND, detail.into()))
}

fn decision(query: &str) -> Result<Decision, Problem> {
    let query = Parameters::parse(query, &["revision", "state", "quiet", "by", "reason"])?;
    // A script's unset variable must not turn the check off.
    let revision = query.has("revision").then(|| query.text("revision").unwrap_or_default());
    let only = match (query.state()?, query.get("quiet")?) {
        (None | Some(State::Unknown), Some(true)) => Only::Quiet,
        (Some(State::Unknown), _) => Only::Held,
        (None, _) => Only::NotRunning,
        (Some(_), _) => return Err(bad_request("state can only be unknown here")),
    };
    let author = Author { by: query.text("by"), reason: query.text("reason") };
    match author.by.iter().chain(&author.reason).any(|text| text.chars().count() > MAX_REASON) {
        true => Err(bad_request(format!("by and reason may have {MAX_REASON} characters each"))),
        false => Ok(Decision { revision, only, author }),
    }
}

impl Filter {
    fn new(admin: &Admin, query: &Parameters) -> Result<Self, Problem> {
        let unkeyed = query.bytes("key").map(Key::digest_of_header).or(query.get("key_sha256")?);
        let key_digest: Option<Digest> =
            unkeyed.map(|it| admin.digest_key.apply(it)).or(query.get("key_digest")?);
        let since = |text: String| {
            let ago =
                parse_duration(&text).ok().map(|ago| admin.holds.ledger.now().saturating_sub(ago));
            let at = || {
                humantime::parse_rfc3339_weak(&text)
                    .ok()?
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .ok()
            };
            ago.or_else(at)
                .map(history::timestamp)
                .ok_or_else(|| bad_request("since must be like 10m or 2030-01-31T12:00:00Z"))
        };
        Ok(Self {
            state: query.state()?,
            key_digest: key_digest.map(|digest| digest.to_string()),
            route: query.text("route"),
            since: query.text("since").map(since).transpose()?,
            note: query.text("note").map(|text| text.to_lowercase()),
        })
    }

    fn admits(&self, summary: &Summary) -> bool {
        let is_noted =
            |text: &String| summary.note.values().any(|it| it.to_lowercase().contains(text));
        let is_route = |route: &String| {
            summary.route.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(route.trim()))
        };
        (self.state).map_or(summary.state != State::Reference, |it| it == summary.state)
            && (self.key_digest.is_none() || self.key_digest == summary.key_digest)
            && self.route.as_ref().is_none_or(is_route)
            && self.since.as_ref() <= summary.held_since.as_ref().or(summary.created_at.as_ref())
            && self.note.as_ref().is_none_or(is_noted)
    }
}

impl Resolution {
    fn into_answer(self) -> Result<Answer, Problem> {
        let status = StatusCode::from_u16(self.status).ok();
        let status = status.filter(|_| (200..600).contains(&self.status));
        let mut headers = HeaderMap::new();
        for (name, values) in &self.headers {
            let malformed = || bad_request(format!("the header {name:?} is malformed"));
            for value in values.as_slice() {
                let field = (HeaderName::try_from(name).ok())
                    .zip(HeaderValue::from_bytes(value.as_bytes()).ok());
                let (name, value) = field.ok_or_else(malformed)?;
                // Leaves room for the headers that a replay adds.
                if headers.len() == 200 {
                    return Err(bad_request("there are more than 200 headers"));
                }
                headers.append(name, value);
            }
        }
        Ok(Answer {
            status: status.ok_or_else(|| bad_request("the status must be from 200 to 599"))?,
            headers,
            body: Some(self.body.into()),
        })
    }
}
