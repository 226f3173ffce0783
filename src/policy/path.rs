//! Paths, read as leniently as any backend reads them.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

/// What would change a path's structure, or could not be shown, if it were left bare.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'/').add(b';').add(b'?').add(b'#');

/// The decoded segments, without `;parameters`, empty segments and dot segments.
pub fn segments(path: &str) -> Vec<Cow<'_, [u8]>> {
    walk(path, |_, _| {})
}

/// What follows each segment's first `;`, with the number of segments up to there.
pub fn parameters(path: &str) -> Vec<(usize, &str)> {
    let mut found = Vec::new();
    if path.contains(';') {
        walk(path, |depth, parameters| {
            // A `..` takes a segment's parameters away with it.
            while found.pop_if(|(at, _)| *at > depth).is_some() {}
            found.extend(parameters.map(|parameters| (depth, parameters)));
        });
    }
    found
}

fn walk<'p>(path: &'p str, mut visit: impl FnMut(usize, Option<&'p str>)) -> Vec<Cow<'p, [u8]>> {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        let (segment, parameters) =
            segment.split_once(';').map_or((segment, None), |(a, b)| (a, Some(b)));
        let segment = Cow::from(percent_decode_str(segment));
        match &*segment {
            b"" | b"." => {}
            b".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
        visit(segments.len(), parameters);
    }
    segments
}

/// Appends the one spelling of a path with these segments.
pub fn write<'a>(segments: impl ExactSizeIterator<Item = Cow<'a, [u8]>>, out: &mut String) {
    if segments.len() == 0 {
        out.push('/');
    }
    for segment in segments {
        out.push('/');
        out.extend(percent_encode(&segment, ESCAPED));
    }
}
