//! Guesses whether a key is a retry's. A wrong guess costs only time.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::request::Key;

/// At 1,000 writes a second, most keys last for 20 seconds.
const SLOTS: usize = 1 << 15;

/// Checksums of the keys that this replica has seen. A later one may take an earlier one's slot.
pub struct RecentKeys(Vec<AtomicU32>);

impl Default for RecentKeys {
    fn default() -> Self {
        Self(std::iter::repeat_with(AtomicU32::default).take(SLOTS).collect())
    }
}

impl RecentKeys {
    /// Returns whether it seems to have come before.
    pub fn note(&self, key: &Key) -> bool {
        let checksum = crc32fast::hash(key.as_bytes());
        self.0[checksum as usize % SLOTS].swap(checksum, Relaxed) == checksum
    }
}
