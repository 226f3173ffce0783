//! What an operator sees of a record.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Admin;
use crate::{
    base::digest::RecordId,
    ledger::{Item, history::timestamp},
    record::{Cause, Details, Finding, Record, RecordStatus, Stored},
    request::Note,
};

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
#[serde(default)]
pub struct Summary {
    pub id: String,
    pub state: State,
    /// Changes with its attempt, state or checkpoint.
    pub revision: Option<String>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub key_digest: Option<String>,
    pub caller_digest: Option<String>,
    pub call_id: Option<String>,
    pub created_at: Option<String>,
    /// In seconds. A running record does not expire.
    pub expires_in: Option<u64>,
    pub status: Option<u16>,
    pub route: Option<String>,
    pub note: Note,
    pub cause: Option<Cause>,
    pub held_since: Option<String>,
    pub expires_at: Option<String>,
    pub may_still_run: bool,
    /// Whether it keeps a lookup that can be run now.
    pub has_lookup: bool,
    pub last_lookup: Option<LookupSummary>,
    pub has_checkpoint: bool,
    /// The reference that an open record holds.
    pub reference: Option<String>,
    /// The record that took a reference, and the id that its answer gave.
    pub record: Option<String>,
    pub created_id: Option<Box<RawValue>>,
}

#[derive(Deserialize, Serialize)]
pub struct LookupSummary {
    pub at: String,
    pub result: Finding,
}

impl Summary {
    pub fn new(admin: &Admin, id: RecordId, item: Item) -> Self {
        let summary = Self { id: id.to_string(), revision: item.revision(), ..Self::default() };
        match item {
            Item::Unreadable => summary,
            Item::Reference(reference) => Self {
                state: State::Reference,
                record: Some(reference.record().to_string()),
                call_id: Some(reference.claim().to_string()),
                created_id: reference
                    .created_id()
                    .and_then(|id| RawValue::from_string(id.into()).ok()),
                ..summary
            },
            Item::Record(record) => Self::of_record(admin, id, &record),
        }
    }

    fn of_record(admin: &Admin, id: RecordId, record: &Record) -> Self {
        let (state, status) = match record.status() {
            RecordStatus::Running => (State::Running, None),
            RecordStatus::Unknown { .. } => (State::Unknown, None),
            RecordStatus::Done(status) => (State::Done, Some(status.as_u16())),
        };
        let (ledger, meta, details) = (&admin.holds.ledger, record.meta(), record.details());
        let ((method, path), now) = (meta.method_and_path(), ledger.now());
        let left = record.ttl_remaining().filter(|_| state != State::Running);
        let last_lookup = details.and_then(|details| details.last_lookup);
        Self {
            id: id.to_string(),
            state,
            revision: Some(record.revision().to_string()),
            method: Some(method.into()),
            path: Some(path.into()),
            key_digest: Some(meta.key.to_string()),
            caller_digest: Some(meta.caller.to_string()),
            call_id: Some(record.call().to_string()),
            created_at: Some(timestamp(Duration::from_secs(meta.created))),
            expires_in: left.map(|left| left.as_secs()),
            status,
            route: Some(admin.holds.route_of(record).label.clone()),
            note: details.map(|it| it.note(&ledger.sealer, id)).unwrap_or_default(),
            cause: record.cause(),
            held_since: record.held_for().map(|age| timestamp(now.saturating_sub(age))),
            expires_at: left.map(|left| timestamp(now.saturating_add(left))),
            may_still_run: admin.holds.may_still_run(record),
            has_lookup: details.is_some_and(Details::has_kept_lookup),
            last_lookup: last_lookup.map(|it| LookupSummary {
                at: timestamp(Duration::from_secs(it.at)),
                result: it.finding,
            }),
            has_checkpoint: record.checkpoint().is_some(),
            reference: record.reference().map(|link| link.address.to_string()),
            record: None,
            created_id: None,
        }
    }
}
