//! Zstandard, with a dictionary of common headers and member names that lets small answers shrink.

use std::{cell::RefCell, ops::RangeInclusive, sync::LazyLock};

use zstd::{
    bulk::{Compressor, Decompressor},
    dict::{DecoderDictionary, EncoderDictionary},
};

/// Stored answers refer to these bytes, so they can never change.
const TEXT: &[u8] = include_bytes!("dictionary.txt");
/// The head of a dictionary (RFC 8878, section 5), with entropy tables for small JSON answers. For
/// those, making and reading tables of their own would be half of the work.
const TABLES: &[u8] = include_bytes!("dictionary.tables");
/// A larger answer does better with tables of its own.
const SMALL: usize = 2 << 10;
const LEVEL: i32 = 1;
/// Less saves no memory in a store, and more would hold up the thread that serves it.
const SIZES: RangeInclusive<usize> = 128..=4 << 20;

static FOR_SMALL: LazyLock<EncoderDictionary<'static>> =
    LazyLock::new(|| EncoderDictionary::copy(&[TABLES, TEXT].concat(), LEVEL));
static FOR_LARGE: LazyLock<EncoderDictionary<'static>> =
    LazyLock::new(|| EncoderDictionary::copy(TEXT, LEVEL));
/// Reads both kinds, since `TABLES` keeps Zstandard's initial repeat offsets (1, 4, 8).
static FOR_READING: LazyLock<DecoderDictionary<'static>> =
    LazyLock::new(|| DecoderDictionary::copy(&[TABLES, TEXT].concat()));

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Option<Decompressor<'static>>> =
        Decompressor::with_prepared_dictionary(&FOR_READING).ok().into();
}

/// `None` unless it saves an eighth.
pub fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    SIZES.contains(&plain.len()).then_some(())?;
    let dictionary = if plain.len() <= SMALL { &FOR_SMALL } else { &FOR_LARGE };
    let packed = COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.set_prepared_dictionary(dictionary)?;
        compressor.compress(plain)
    });
    packed.ok().filter(|packed| packed.len() <= plain.len() - plain.len() / 8)
}

pub fn decompress(packed: &[u8], size: usize) -> Option<Vec<u8>> {
    SIZES.contains(&size).then_some(())?;
    DECOMPRESSOR.with_borrow_mut(|it| it.as_mut()?.decompress(packed, size).ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::digest::Digest;

    #[test]
    fn the_dictionary_is_pinned() {
        let digest = Digest::of(&[TABLES, TEXT].concat()).to_string();
        assert_eq!(digest, "5a4f45e4cab144cfe0d4e43a4fce8fa8ddce051a3b46ef8caccf3fca1119096b");
    }

    #[test]
    fn a_frame_of_each_kind_is_pinned() {
        let payment = r#"{"id":"pay_17","amount":5000,"currency":"eur","status":"succeeded"},"#;
        let small = "28b52ffd23bb07ca188825010053c103d0c6f1e3cfe14b2951f3d25cd0530206fc71444ad1283dd0b21578c1e057333032";
        let large = "28b52ffd60a009550100a87b227061795f313735303065757265646564227d2c0600593a8237a54200c00d99c9f1b258fc82c102";
        for (count, frame) in [(2, small), (40, large)] {
            let plain = payment.repeat(count).into_bytes();
            assert_eq!(decompress(&hex::decode(frame).unwrap(), plain.len()).unwrap(), plain);
        }
    }

    #[test]
    fn small_and_large_answers_come_back_whole() {
        let payments = (0..500)
            .map(|n| format!(r#"{{"amount":{},"status":"pending"}}"#, n * 7919))
            .collect::<String>();
        for size in (400..payments.len()).step_by(397) {
            let plain = &payments.as_bytes()[..size];
            assert_eq!(decompress(&compress(plain).unwrap(), size).unwrap(), plain);
        }
    }
}
