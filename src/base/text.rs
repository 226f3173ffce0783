//! Text that ignores letter case, and text that must stay secret.

use std::{borrow::Cow, fmt, str::FromStr};

/// `text` in one letter case, if `wanted`. Bytes that are not UTF-8 stay as they are.
pub fn fold_if(wanted: bool, text: &[u8]) -> Cow<'_, [u8]> {
    if !wanted || (text.is_ascii() && !text.iter().any(u8::is_ascii_uppercase)) {
        return Cow::Borrowed(text);
    }
    if text.is_ascii() {
        return Cow::Owned(text.to_ascii_lowercase());
    }
    let mut folded = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        // Greek has two small sigmas for one capital.
        folded.extend(chunk.valid().to_lowercase().replace('ς', "σ").bytes());
        folded.extend(chunk.invalid());
    }
    Cow::Owned(folded)
}

/// Text that is or may contain a credential. It is never shown.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A secret that was made with `echo` ends in a line break that nobody meant.
        Ok(Self(text.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_is_folded_beyond_ascii_and_other_bytes_are_kept() {
        let fold = |text: &str| fold_if(true, text.as_bytes()).into_owned();
        assert_eq!(fold("ÄÖ ΟΔΟΣ"), fold("äö οδος"));
        assert_eq!(*fold_if(true, b"A\xffB"), *b"a\xffb");
    }
}
