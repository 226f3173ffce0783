//! Operations, as the arguments and rows of `idemproxy_run` in `schema.sql`.

use std::time::Duration;

use bytes::Bytes;
use tokio_postgres::{Error, Row, types::Type};

use super::{connection::Connection, failure::Failure};
use crate::{
    base::digest::RecordId,
    store::{Due, Entry, Put, millis},
};

/// Leaves room to add the time of day.
const LONGEST_TTL: Duration = Duration::from_millis(1 << 60);
/// A database may be tuned to confirm commits before they are on disk, which a claim cannot afford.
/// This is not in the function, since one that an earlier release made is never replaced.
const RUN: &str = "
    SELECT * FROM idemproxy_run($1, $2, $3, $4, $5, $6, $7, $8, $9)
    WHERE (SELECT set_config('synchronous_commit',
        replace(current_setting('synchronous_commit'), 'off', 'on'), true)) IS NOT NULL";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Insert,
    Read,
    Swap,
    Delete,
    Charge,
    Refund,
    Scan,
    List,
}

impl Kind {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::Scan | Self::List)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Read => "read",
            Self::Swap => "swap",
            Self::Delete => "delete",
            Self::Charge => "charge",
            Self::Refund => "refund",
            Self::Scan => "scan",
            Self::List => "list",
        }
    }
}

pub struct Operation {
    pub kind: Kind,
    pub key: Vec<u8>,
    /// The revision to expect, the claim on a counter, or a scan's last key.
    pub token: Vec<u8>,
    pub content: Bytes,
    pub ttl: Option<Duration>,
    /// What to charge, or how many rows to scan.
    pub amount: u64,
    /// A counter's limit, or how many bytes of a value to return.
    pub bound: u64,
    /// A value's place in the index, or where a listing starts.
    pub due: Option<i64>,
    /// Whether it is the proxy's own business, which no client waits for.
    pub is_chore: bool,
}

impl Operation {
    pub fn new(kind: Kind, key: Vec<u8>) -> Self {
        Self {
            kind,
            key,
            token: Vec::new(),
            content: Bytes::new(),
            ttl: None,
            amount: 0,
            bound: 0,
            due: None,
            is_chore: false,
        }
    }

    pub fn with(self, put: Put) -> Self {
        let (due, amount) = (
            put.due.map(|due| match due {
                Due::In(millis) => millis,
                Due::At(at) => at as i64,
            }),
            matches!(put.due, Some(Due::At(_))).into(),
        );
        Self { content: put.value, ttl: put.ttl, due, amount, ..self }
    }

    /// About the most bytes that it can send or bring back.
    pub fn size(&self) -> usize {
        match self.kind {
            Kind::Read => self.bound as usize,
            Kind::Scan => (self.bound * self.amount) as usize,
            _ => self.content.len(),
        }
    }
}

pub struct Found {
    pub id: RecordId,
    pub entry: Entry,
}

/// Returns what each operation found, once all are committed. They must be sorted by key.
pub async fn run(
    connection: &Connection,
    operations: &[&Operation],
    lock_wait: Duration,
    limit: Option<Duration>,
) -> Result<Vec<Vec<Found>>, Failure> {
    fn column<'a, T>(operations: &[&'a Operation], field: fn(&'a Operation) -> T) -> Vec<T> {
        operations.iter().copied().map(field).collect()
    }

    fn signed(number: u64) -> i64 {
        number.try_into().unwrap_or(i64::MAX)
    }

    let lock_wait = millis(lock_wait.min(Duration::from_secs(60))).to_string();
    let ttls = column(operations, |it| it.ttl.map(|ttl| millis(ttl.min(LONGEST_TTL))));
    let query = async {
        connection
            .client
            .query_typed(
                RUN,
                &[
                    (&lock_wait, Type::TEXT),
                    (&column(operations, |it| it.kind.name()), Type::TEXT_ARRAY),
                    (&column(operations, |it| &*it.key), Type::BYTEA_ARRAY),
                    (&column(operations, |it| &*it.token), Type::BYTEA_ARRAY),
                    (&column(operations, |it| &*it.content), Type::BYTEA_ARRAY),
                    (&ttls, Type::INT8_ARRAY),
                    (&column(operations, |it| signed(it.amount)), Type::INT8_ARRAY),
                    (&column(operations, |it| signed(it.bound)), Type::INT8_ARRAY),
                    (&column(operations, |it| it.due), Type::INT8_ARRAY),
                ],
            )
            .await
    };
    let rows = connection.run(limit, query).await?;

    let mut results: Vec<_> = operations.iter().map(|_| Vec::new()).collect();
    for row in rows {
        let place: i64 = row.try_get(0)?;
        if let Some(result) = results.get_mut((place as usize).wrapping_sub(1)) {
            result.push(found(&row)?);
        }
    }
    Ok(results)
}

fn found(row: &Row) -> Result<Found, Error> {
    let period = |millis: i64| Duration::from_millis(millis.max(0) as u64);
    let key: &[u8] = row.try_get(1)?;
    let entry = Entry {
        // Copied, so that one value does not keep the whole batch's buffer alive.
        value: Bytes::copy_from_slice(row.try_get(2)?),
        ttl_remaining: row.try_get::<_, Option<i64>>(3)?.map(period),
        now: period(row.try_get(4)?),
    };
    Ok(Found { id: RecordId(key.last_chunk().copied().unwrap_or_default()), entry })
}
