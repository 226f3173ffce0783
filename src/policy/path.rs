//! Paths, read as leniently as any backend reads them.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

/// What would change a path's structure, or could not be shown, if it were left bare.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'/').add(b';').add(b'?').add(b'#');

/// The decoded segments, without `;parameters`, empty segments and dot segments.
pub fn segments(path: &str) -> Vec<Cow<'_, [u8]>> {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        let segment = segment.split_once(';').map_or(segment, |(name, _)| name);
        let segment = Cow::from(percent_decode_str(segment));
        match &*segment {
            b"" | b"." => {}
            b".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    segments
}

/// Appends the one spelling of a path with these segments.
pub fn write<'a>(segments: impl ExactSizeIterator<Item = &'a [u8]>, out: &mut String) {
    if segments.len() == 0 {
        out.push('/');
    }
    for segment in segments {
        out.push('/');
        out.extend(percent_encode(segment, ESCAPED));
    }
}
