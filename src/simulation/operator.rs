//! An operator who releases and resolves records at any moment, whatever has become of them.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use tokio::time::sleep;

use super::{
    clients::{Job, Kind},
    world::World,
};
use crate::record::Answer;

/// The status of an operator's answers, which no backend gives.
pub const RESOLVED: StatusCode = StatusCode::OK;

pub async fn operate(world: Arc<World>, jobs: Vec<Job>) {
    for job in jobs.iter().filter(|job| job.kind == Kind::Operated).cycle().take(6) {
        sleep(world.up_to(9_000)).await;
        let (replica, id) = (world.replica(), job.record_id(&world));
        let body = Some(world.below(1000).to_string().into());
        let answer = Answer { status: RESOLVED, headers: HeaderMap::new(), body };
        if world.below(2) == 0 {
            replica.process.run(replica.holds.release(id)).await;
        } else if let Some(Ok(())) = replica.process.run(replica.holds.resolve(id, &answer)).await {
            world.note("resolved", job);
        }
    }
}
