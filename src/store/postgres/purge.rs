//! Removes the rows that have expired.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, timeout};
use tokio_postgres::types::Type;

use super::{
    failure::Failure,
    pool::{Need, Pool, WALK_LIMIT},
};
use crate::{base::sync::lock, store::REST_PER_WALK, telemetry::warn_throttled};

/// The most rows of each table that one transaction removes.
const STEP: i64 = 1000;
/// Returns where to go on in each table, if it has more. Skipping locked rows keeps it out of
/// deadlocks, and out of other proxies' way.
const PURGE: &str = "
    WITH entries AS (
        DELETE FROM idemproxy_entries WHERE key = ANY (ARRAY(
            SELECT key FROM idemproxy_entries
            WHERE expires BETWEEN $2 AND floor(date_part('epoch', now()) * 1000)::bigint
            ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING expires
    ), shares AS (
        DELETE FROM idemproxy_shares WHERE (tally, claim) IN (
            SELECT tally, claim FROM idemproxy_shares
            WHERE expires BETWEEN $3 AND floor(date_part('epoch', now()) * 1000)::bigint
            ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED)
        RETURNING expires
    )
    SELECT (SELECT max(expires) FROM entries HAVING count(*) = $1),
        (SELECT max(expires) FROM shares HAVING count(*) = $1),
        set_config('synchronous_commit', 'off', true)";

#[derive(Default)]
pub struct Purge {
    rests_until: Mutex<Option<Instant>>,
}

impl Purge {
    /// Only the first step walks over the rows of earlier purges, which a long snapshot keeps.
    pub async fn run(&self, pool: &Arc<Pool>) {
        let server = &pool.server;
        let is_resting = *lock(&self.rests_until) > Some(Instant::now());
        if is_resting || !server.is_up() || server.refusal().is_some() {
            return;
        }
        let started = Instant::now();
        let mut next = step(pool, [Some(0); 2]).await;
        let rest = started.elapsed().min(WALK_LIMIT) * REST_PER_WALK;
        while let Ok(from @ ([Some(_), _] | [_, Some(_)])) = next {
            next = step(pool, from).await;
        }
        // One that has met a lock or an outage has cost the server little.
        let rest = if next.is_ok() { rest } else { rest.min(WALK_LIMIT) };
        *lock(&self.rests_until) = Some(Instant::now() + rest);
        if let Err(cause) = next {
            warn_throttled!(%cause, "expired records cannot be removed");
        }
    }
}

async fn step(pool: &Arc<Pool>, from: [Option<i64>; 2]) -> Result<[Option<i64>; 2], Failure> {
    let connection = pool.take(Need::Walk).await?;
    let arguments =
        [(&STEP as _, Type::INT8), (&from[0] as _, Type::INT8), (&from[1] as _, Type::INT8)];
    let purging =
        connection.run(connection.limit(), connection.client.query_typed_one(PURGE, &arguments));
    let row = tokio::select! {
        row = timeout(WALK_LIMIT + Duration::from_secs(1), purging) => row.ok(),
        () = pool.server.falls_silent() => None,
    };
    let row = row.ok_or_else(Failure::timeout)?;
    if row.as_ref().err().is_none_or(Failure::spares_connection) {
        pool.give_back(connection);
    }
    let row = row?;
    Ok([row.try_get(0)?, row.try_get(1)?])
}
