//! The time of day, which tokens and daily quotas go by.

use std::time::{SystemTime, UNIX_EPOCH};

use super::until;

const DAY: u64 = 86_400;

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

pub fn seconds_to_midnight() -> u64 {
    DAY - unix_time() % DAY
}

/// A tally that started afresh in the middle of a scenario would fail it.
pub fn stay_clear_of_midnight() {
    until("a new day", || seconds_to_midnight() > 50);
}
