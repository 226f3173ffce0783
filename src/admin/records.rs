//! The records API.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::info;

use super::{Admin, Handled, Problem, bad_request, no_content, respond, unavailable};
use crate::{
    base::{
        digest::{Digest, DigestKey, RecordId},
        one_or_many::OneOrMany,
    },
    ledger::Item,
    record::{Answer, RecordStatus, Stored},
    request::Key,
};

/// A page ends once it has this many records, or has taken this many steps of a scan.
const PAGE_SIZE: usize = 100;
const MAX_STEPS: usize = 50;

#[derive(Deserialize, Serialize)]
pub struct Listing {
    pub records: Vec<Summary>,
    pub next: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Unknown,
    Done,
    Reference,
    #[default]
    Unreadable,
}

/// What an operator sees of a record or a reference. It never includes an answer's body.
#[derive(Default, Deserialize, Serialize)]
pub struct Summary {
    pub id: String,
    pub state: State,
    pub method: Option<String>,
    pub path: Option<String>,
    pub key_digest: Option<String>,
    pub caller_digest: Option<String>,
    pub call_id: Option<String>,
    pub created_at: Option<String>,
    /// In seconds. A running record does not expire.
    pub expires_in: Option<u64>,
    pub status: Option<u16>,
    pub has_checkpoint: bool,
    /// The reference that an open record holds.
    pub reference: Option<String>,
    /// The record that took a reference, and the id that its answer gave.
    pub record: Option<String>,
    pub created_id: Option<Box<RawValue>>,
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

#[derive(Default)]
struct Filter {
    state: Option<State>,
    key_digest: Option<String>,
}

pub(super) async fn list(admin: &Admin, query: &str) -> Handled {
    let (filter, mut next) = parse_query(query, admin.digest_key)?;
    let mut records = Vec::new();
    for _ in 0..MAX_STEPS {
        let items;
        (items, next) = admin.holds.scan(next).await?;
        let summaries = items.into_iter().map(|(id, item)| Summary::new(id, item));
        records.extend(summaries.filter(|summary| filter.admits(summary)));
        if next.is_none() || records.len() >= PAGE_SIZE {
            break;
        }
    }
    json(&Listing { records, next })
}

pub(super) async fn show(admin: &Admin, id: &str) -> Handled {
    let id = parse_id(id)?;
    json(&Summary::new(id, admin.holds.inspect(id).await?))
}

pub(super) async fn release(admin: &Admin, id: &str) -> Handled {
    let id = parse_id(id)?;
    admin.holds.release(id).await?;
    info!(action = "release", record = %id, "an operator released a record");
    Ok(no_content())
}

pub(super) async fn resolve(admin: &Admin, id: &str, body: &[u8]) -> Handled {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let resolution: Resolution = serde_json::from_slice(body).map_err(bad_request)?;
    let (id, answer) = (parse_id(id)?, resolution.into_answer()?);
    admin.holds.resolve(id, &answer).await?;
    let status = answer.status.as_u16();
    info!(action = "resolve", record = %id, status, "an operator resolved a record");
    Ok(no_content())
}

fn json(value: &impl Serialize) -> Handled {
    let json = serde_json::to_vec(value).map_err(unavailable)?;
    Ok(respond(StatusCode::OK, "application/json", json))
}

fn parse_id(id: &str) -> Result<RecordId, Problem> {
    let detail = "there is no such record; an id is 32 hexadecimal digits";
    (id.parse()).map_err(|_| Problem(StatusCode::NOT_FOUND, detail.into()))
}

/// Returns the cursor too.
fn parse_query(query: &str, digest_key: DigestKey) -> Result<(Filter, Option<String>), Problem> {
    let (mut filter, mut cursor) = (Filter::default(), None);
    for (name, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
        let bytes: Vec<u8> = percent_decode_str(&value.replace('+', " ")).collect();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        match name {
            _ if bytes.is_empty() => {}
            "cursor" => cursor = Some(text),
            "key" => {
                filter.key_digest =
                    Some(digest_key.apply(Key::digest_of_header(&bytes)).to_string())
            }
            "key_digest" => {
                filter.key_digest = Some(text.parse::<Digest>().map_err(bad_request)?.to_string());
            }
            "state" => {
                let state = serde_json::from_value(text.to_lowercase().into());
                filter.state = Some(state.map_err(|error| bad_request(format!("state: {error}")))?);
            }
            _ => return Err(bad_request("the parameters are state, key, key_digest and cursor")),
        }
    }
    Ok((filter, cursor))
}

impl Filter {
    fn admits(&self, summary: &Summary) -> bool {
        (self.state).map_or(summary.state != State::Reference, |it| it == summary.state)
            && (self.key_digest.is_none() || self.key_digest == summary.key_digest)
    }
}

impl Summary {
    fn new(id: RecordId, item: Item) -> Self {
        let mut summary = Self { id: id.to_string(), ..Self::default() };
        match item {
            Item::Unreadable => {}
            Item::Reference(reference) => {
                summary.state = State::Reference;
                summary.record = Some(reference.record().to_string());
                summary.call_id = Some(reference.claim().to_string());
                summary.created_id =
                    reference.created_id().and_then(|id| RawValue::from_string(id.into()).ok());
            }
            Item::Record(record) => {
                (summary.state, summary.status) = match record.status() {
                    RecordStatus::Running => (State::Running, None),
                    RecordStatus::Unknown { .. } => (State::Unknown, None),
                    RecordStatus::Done(status) => (State::Done, Some(status.as_u16())),
                };
                let meta = record.meta();
                let (method, path) = meta.method_and_path();
                (summary.method, summary.path) = (Some(method.into()), Some(path.into()));
                summary.key_digest = Some(meta.key.to_string());
                summary.caller_digest = Some(meta.caller.to_string());
                summary.call_id = Some(record.call().to_string());
                summary.created_at = Some(timestamp(meta.created));
                let left = record.ttl_remaining().filter(|_| summary.state != State::Running);
                summary.expires_in = left.map(|left| left.as_secs());
                summary.has_checkpoint = record.checkpoint().is_some();
                summary.reference = record.reference().map(|link| link.address.to_string());
            }
        }
        summary
    }
}

fn timestamp(seconds: u64) -> String {
    const END_OF_YEAR_9999: u64 = 253_402_300_799;
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(END_OF_YEAR_9999));
    humantime::format_rfc3339_seconds(time).to_string()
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
