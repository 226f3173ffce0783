//! What a compare-and-swap in the store compares.

/// The first bytes of a stored value: its format, and eight bytes that differ for every write.
pub type Revision = [u8; 9];

/// Pads a value that is too short to have a revision, so that even that can be deleted.
pub fn revision_of(value: &[u8]) -> Revision {
    std::array::from_fn(|index| value.get(index).copied().unwrap_or(0))
}
