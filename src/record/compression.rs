//! Zstandard, with a dictionary of common headers and member names that lets small answers shrink.

use std::{cell::RefCell, ops::RangeInclusive, sync::LazyLock};

use zstd::{
    bulk::{Compressor, Decompressor},
    dict::{DecoderDictionary, EncoderDictionary},
};

/// Stored answers refer to its bytes, so it can never change.
const DICTIONARY: &[u8] = include_bytes!("dictionary.txt");
const LEVEL: i32 = 1;
/// Less saves no memory in a store, and more would hold up the thread that serves it.
const SIZES: RangeInclusive<usize> = 128..=4 << 20;

static FOR_WRITING: LazyLock<EncoderDictionary<'static>> =
    LazyLock::new(|| EncoderDictionary::copy(DICTIONARY, LEVEL));
static FOR_READING: LazyLock<DecoderDictionary<'static>> =
    LazyLock::new(|| DecoderDictionary::copy(DICTIONARY));

thread_local! {
    static COMPRESSOR: RefCell<Option<Compressor<'static>>> = Compressor::with_prepared_dictionary(&FOR_WRITING).ok().into();
    static DECOMPRESSOR: RefCell<Option<Decompressor<'static>>> = Decompressor::with_prepared_dictionary(&FOR_READING).ok().into();
}

/// `None` unless it saves an eighth.
pub fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    SIZES.contains(&plain.len()).then_some(())?;
    let packed = COMPRESSOR.with_borrow_mut(|it| it.as_mut()?.compress(plain).ok())?;
    (packed.len() <= plain.len() - plain.len() / 8).then_some(packed)
}

pub fn decompress(packed: &[u8], size: usize) -> Option<Vec<u8>> {
    SIZES.contains(&size).then_some(())?;
    DECOMPRESSOR.with_borrow_mut(|it| it.as_mut()?.decompress(packed, size).ok())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_dictionary_is_pinned() {
        let digest = crate::base::digest::Digest::of(super::DICTIONARY).to_string();
        assert_eq!(digest, "740604e1d48d20311de42485a00595357071e65d46887732393be322e4071ccc");
    }
}
