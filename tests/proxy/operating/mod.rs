//! What an operator sees and can do.

mod cli;
mod cors;
mod encryption;
mod records;
mod reload;
mod rollout;
mod telemetry;

use crate::support::*;

/// Leaves the record of `request` unknown, and returns its id.
fn make_unknown(scene: &Scene, request: Request) -> String {
    scene.upstream.on(|_| Reply::hang_up());
    let id = request.send().assert_error(502, "outcome_unknown").record().to_owned();
    scene.upstream.on(created);
    id
}
