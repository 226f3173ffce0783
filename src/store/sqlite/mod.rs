//! The embedded store: one SQLite file.

mod disk;
mod writer;

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, Row, params};

use self::{disk::Database, writer::Writer};
use super::{
    Address, COUNTER_TTL, Engine, Entry, HEAD_SIZE, Health, INDEX_PAGE, Listed, Options, Page,
    Place, Put, Query, SCAN_STEP, Space, StoreError, millis,
};
use crate::base::{
    BoxError,
    digest::{CallId, RecordId},
    revision::{Revision, revision_of},
};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS entries (key BLOB NOT NULL UNIQUE, expires INTEGER, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS entries_by_expiry ON entries (expires);
    CREATE TABLE IF NOT EXISTS shares (
        tally BLOB, claim BLOB, amount INTEGER NOT NULL, expires INTEGER NOT NULL,
        PRIMARY KEY (tally, claim)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS shares_by_expiry ON shares (expires);";
/// The `claim` of the row that holds a counter's total.
const TOTAL: &[u8] = b"";

pub struct Sqlite {
    writer: Writer,
    namespace: String,
}

impl Sqlite {
    pub fn open(path: &Path, options: &Options, health: Arc<Health>) -> Result<Self, BoxError> {
        let db = Database::open(path, SCHEMA, options.timeout.min(Duration::from_secs(60)))?;
        Ok(Self {
            writer: Writer::start(db, options.timeout, purge, health)?,
            namespace: options.namespace.clone(),
        })
    }

    pub async fn close(&self) {
        self.writer.close().await;
    }

    /// No namespace contains a zero byte, so the keys of each sort together.
    fn key(&self, Address(space, id): Address) -> Vec<u8> {
        [self.namespace.as_bytes(), &[0, space as u8], &id.0].concat()
    }
}

impl Engine for Sqlite {
    async fn insert(
        &self,
        at: Address,
        put: Put,
        limit: usize,
    ) -> Result<Option<Bytes>, StoreError> {
        let key = self.key(at);
        let insert = move |db: &Connection, now| {
            let found = read(db, &key, limit, now)?;
            if found.is_none() {
                // The row of an expired value may still be there.
                let sql =
                    "INSERT OR REPLACE INTO entries (key, expires, value, due) VALUES (?, ?, ?, ?)";
                (db.prepare_cached(sql)?).execute((
                    &key,
                    expiry(&put, now),
                    &*put.value,
                    due(&put, now),
                ))?;
            }
            Ok(found.map(|(_, entry)| entry.value))
        };
        self.writer.run(insert).await
    }

    async fn read(&self, at: Address, limit: usize) -> Result<Option<Entry>, StoreError> {
        let key = self.key(at);
        let found = self.writer.run(move |db, now| read(db, &key, limit, now)).await?;
        Ok(found.map(|(_, entry)| entry))
    }

    async fn swap(
        &self,
        at: Address,
        revision: Revision,
        put: Option<Put>,
    ) -> Result<bool, StoreError> {
        let key = self.key(at);
        let swap = move |db: &Connection, now| {
            let found = read(db, &key, revision.len(), now)?
                .filter(|(_, entry)| revision_of(&entry.value) == revision);
            let changed = match (found, &put) {
                (None, _) => 0,
                (Some((row, _)), None) => {
                    (db.prepare_cached("DELETE FROM entries WHERE rowid = ?")?).execute([row])?
                }
                (Some((row, _)), Some(put)) => db
                    .prepare_cached(
                        "UPDATE entries SET expires = ?, value = ?, due = ? WHERE rowid = ?",
                    )?
                    .execute((expiry(put, now), &*put.value, due(put, now), row))?,
            };
            Ok(changed == 1)
        };
        self.writer.run(swap).await
    }

    async fn charge(
        &self,
        at: Address,
        claim: CallId,
        amount: u64,
        limit: u64,
    ) -> Result<bool, StoreError> {
        let counter = self.key(at);
        let add = move |db: &Connection, now| {
            let more = amount as i64 - charged(db, &counter, &claim.0)?;
            let total = charged(db, &counter, TOTAL)? + more;
            if more > 0 && total <= limit as i64 {
                set_charged(db, &counter, &claim.0, amount as i64, now)?;
                set_charged(db, &counter, TOTAL, total, now)?;
            }
            Ok(more <= 0 || total <= limit as i64)
        };
        self.writer.run(add).await
    }

    async fn refund(&self, at: Address, claim: CallId) -> Result<(), StoreError> {
        let counter = self.key(at);
        let remove = move |db: &Connection, now| {
            let held = charged(db, &counter, &claim.0)?;
            let sql = "DELETE FROM shares WHERE tally = ? AND claim = ?";
            if db.prepare_cached(sql)?.execute((&counter, &claim.0))? > 0 {
                set_charged(db, &counter, TOTAL, charged(db, &counter, TOTAL)? - held, now)?;
            }
            Ok(())
        };
        self.writer.run(remove).await
    }

    async fn scan(&self, cursor: Option<String>) -> Result<Page, StoreError> {
        let first = cursor.map_or(Ok(RecordId([0; 16])), |cursor| cursor.parse());
        let ends = [first.map_err(|_| StoreError::BadCursor)?, RecordId([0xff; 16])];
        let [first, last] = ends.map(|id| self.key(Address(Space::Records, id)));
        let scan = move |db: &Connection, now| {
            let mut select = db.prepare_cached(
                "SELECT substr(key, -16), expires, substr(value, 1, ?) FROM entries
                 WHERE key BETWEEN ? AND ? ORDER BY key LIMIT ?",
            )?;
            let arguments = params![HEAD_SIZE as i64, first, last, SCAN_STEP as i64 + 1];
            let rows = select.query_map(arguments, |r| Ok((RecordId(r.get(0)?), entry(r, now)?)));
            rows?.collect::<Result<Vec<_>, _>>()
        };
        let mut entries = self.writer.run(scan).await?;
        let next = entries.get(SCAN_STEP).map(|(id, _)| id.to_string());
        entries.truncate(SCAN_STEP);
        entries.retain(|(_, entry)| is_live(entry));
        Ok(Page { entries, next })
    }

    async fn list(
        &self,
        Query { space, after, is_due_only, .. }: Query,
    ) -> Result<Listed, StoreError> {
        let after = after.unwrap_or(Place::FIRST);
        let key = self.key(Address(space, after.id));
        let list = move |db: &Connection, now| {
            let mut select = db.prepare_cached(
                "SELECT due, substr(key, -16) FROM entries INDEXED BY entries_by_due
                 WHERE substr(key, 1, length(key) - 16) = ?1 AND due BETWEEN ?2 AND ?4
                   AND (due > ?2 OR key > ?3) ORDER BY due, key LIMIT ?5",
            )?;
            let until = if is_due_only { now } else { i64::MAX };
            let arguments =
                params![&key[..key.len() - 16], after.due as i64, key, until, INDEX_PAGE as i64];
            let place = |row: &Row<'_>| {
                Ok(Place { due: row.get::<_, i64>(0)? as u64, id: RecordId(row.get(1)?) })
            };
            select.query_map(arguments, place)?.collect()
        };
        Ok(Listed { places: self.writer.run(list).await?, shard_error: None })
    }
}

/// The live entry under `key`, with its row id.
fn read(
    db: &Connection,
    key: &[u8],
    limit: usize,
    now: i64,
) -> rusqlite::Result<Option<(i64, Entry)>> {
    let mut select =
        db.prepare_cached("SELECT rowid, expires, substr(value, 1, ?) FROM entries WHERE key = ?")?;
    let found = select.query_row((limit as i64, key), |row| Ok((row.get(0)?, entry(row, now)?)));
    Ok(found.optional()?.filter(|(_, entry)| is_live(entry)))
}

fn entry(row: &Row<'_>, now: i64) -> rusqlite::Result<Entry> {
    let period = |millis: i64| Duration::from_millis(millis.max(0) as u64);
    let expires: Option<i64> = row.get(1)?;
    Ok(Entry {
        value: row.get::<_, Option<Vec<u8>>>(2)?.unwrap_or_default().into(),
        ttl_remaining: expires.map(|expires| period(expires.saturating_sub(now))),
        now: period(now),
    })
}

fn is_live(entry: &Entry) -> bool {
    entry.ttl_remaining != Some(Duration::ZERO)
}

fn expiry(put: &Put, now: i64) -> Option<i64> {
    put.ttl.map(|ttl| now + millis(ttl))
}

fn due(put: &Put, now: i64) -> Option<i64> {
    put.due.map(|due| due.at(now))
}

fn charged(db: &Connection, counter: &[u8], claim: &[u8]) -> rusqlite::Result<i64> {
    let mut select =
        db.prepare_cached("SELECT amount FROM shares WHERE tally = ? AND claim = ?")?;
    let amount = select.query_row([counter, claim], |row| row.get(0));
    Ok(amount.optional()?.unwrap_or(0))
}

fn set_charged(
    db: &Connection,
    counter: &[u8],
    claim: &[u8],
    amount: i64,
    now: i64,
) -> rusqlite::Result<usize> {
    let mut upsert = db.prepare_cached("INSERT OR REPLACE INTO shares VALUES (?, ?, ?, ?)")?;
    upsert.execute((counter, claim, amount, now + millis(COUNTER_TTL)))
}

/// Removes up to `step` expired rows of each table, and says whether there may be more.
fn purge(db: &Connection, now: i64, step: usize) -> rusqlite::Result<bool> {
    let mut more = false;
    for sql in [
        "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries WHERE expires <= ? LIMIT ?)",
        "DELETE FROM shares WHERE (tally, claim) IN
         (SELECT tally, claim FROM shares WHERE expires <= ? LIMIT ?)",
    ] {
        more |= db.prepare_cached(sql)?.execute([now, step as i64])? == step;
    }
    Ok(more)
}
