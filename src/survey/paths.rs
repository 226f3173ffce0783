//! Folds the ids in paths into parameters.

use std::collections::BTreeMap;

use http::Method;

use super::{Endpoint, MAX_ENDPOINTS};

const MAX_SEGMENTS: usize = 16;
/// So many endpoints that differ in one word show that the word is a name. An API has more kinds of
/// thing than that only at the end of its paths.
const SIBLINGS: [usize; 2] = [20, 64];

/// Like `POST /orders/{id}/pay`.
pub fn pattern(method: &Method, path: &str) -> String {
    let segments = crate::policy::path::segments(path);
    let words = segments
        .iter()
        .take(MAX_SEGMENTS)
        .map(|it| str::from_utf8(it).ok().filter(|it| !is_id(it)));
    join(method.as_str(), words) + if segments.len() > MAX_SEGMENTS { "/{*rest}" } else { "" }
}

/// The counts that a write goes to. `None` at the limit.
pub fn find<'e>(
    all: &'e mut BTreeMap<String, Endpoint>,
    seen: &Endpoint,
    may_fold: bool,
) -> Option<&'e mut Endpoint> {
    if all.contains_key(&seen.endpoint) {
        return all.get_mut(&seen.endpoint);
    }
    let count = seen.pattern.matches('/').count();
    for index in (1..count).filter(|_| may_fold) {
        let Some(folded) = fold(seen, index) else { continue };
        if all.contains_key(&folded.endpoint) && all[&folded.endpoint].traits.contains_key(FOLDED) {
            return all.get_mut(&folded.endpoint);
        }
        let is_sibling =
            |it: &Endpoint| fold(it, index).is_some_and(|it| it.endpoint == folded.endpoint);
        // Once it is full, each new path would search it in vain.
        if all.len() < MAX_ENDPOINTS
            && all.values().filter(|it| is_sibling(it)).count()
                >= SIBLINGS[usize::from(index + 1 == count)]
        {
            let siblings: Vec<_> = all.extract_if(.., |_, it| is_sibling(it)).collect();
            let merged = all.entry(folded.endpoint.clone()).or_insert(folded);
            merged.traits.insert(FOLDED.into(), 1);
            siblings.iter().for_each(|(_, sibling)| merged.add(sibling));
            return Some(merged);
        }
    }
    (all.len() < MAX_ENDPOINTS).then(|| all.entry(seen.endpoint.clone()).or_insert(seen.blank()))
}

/// The trait of an endpoint whose parameter stands for words too.
const FOLDED: &str = "named_ids";

/// With one more word as a parameter. A word beside a parameter names a kind of thing.
fn fold(endpoint: &Endpoint, index: usize) -> Option<Endpoint> {
    let (method, path) = endpoint.pattern.split_once(" /")?;
    let mut words: Vec<_> =
        path.split('/').map(|it| Some(it).filter(|it| !it.starts_with('{'))).collect();
    words.get(index)?;
    words.iter().skip(index - 1).take(3).all(Option::is_some).then_some(())?;
    words[index] = None;
    Some(Endpoint::new(
        join(method, words.into_iter()),
        endpoint.protocol.clone(),
        endpoint.operation.clone(),
    ))
}

fn join<'w>(method: &str, words: impl Iterator<Item = Option<&'w str>>) -> String {
    let mut ids = 0;
    let segment = |word: Option<&str>| {
        ids += usize::from(word.is_none());
        word.map_or_else(
            || if ids == 1 { "{id}".into() } else { format!("{{id{ids}}}") },
            String::from,
        )
    };
    format!("{method} /{}", words.map(segment).collect::<Vec<_>>().join("/"))
}

fn is_id(word: &str) -> bool {
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    let is_plain = word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
    let is_version = word
        .strip_prefix(['v', 'V'])
        .is_some_and(|it| it.starts_with(|it: char| it.is_ascii_digit()))
        && digits <= 3
        && word.len() <= 9;
    let is_hex = word.len() >= 12 && word.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
    let capitals = word.bytes().filter(u8::is_ascii_uppercase).count();
    let is_random = word.len() >= 12 && capitals * 3 > word.len();
    let ends_in_a_number =
        word.rsplit(['-', '_']).next().is_some_and(|it| it.parse::<u64>().is_ok());
    !is_plain
        || word.len() > 48
        || is_hex
        || is_random
        || (!is_version && (digits >= 3 || ends_in_a_number || (digits == 2 && word.len() >= 8)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_folded_and_words_are_not() {
        for (path, expected) in [
            ("/v1/orders/7/items/ord_8Kx2mQ9a", "/v1/orders/{id}/items/{id2}"),
            ("/oauth2/v2beta1/s3/index.php", "/oauth2/v2beta1/s3/index.php"),
            ("/u/a%40b.test/0f8fad5b-d9cb-469f-a165-70867728950e/INV-17", "/u/{id}/{id2}/{id3}"),
            ("/", "/"),
        ] {
            assert_eq!(pattern(&Method::POST, path), format!("POST {expected}"));
        }
    }

    #[test]
    fn many_words_in_one_place_become_a_parameter() {
        let mut all = BTreeMap::new();
        for letter in 'a'..='z' {
            let seen = Endpoint {
                writes: 1,
                ..Endpoint::new(format!("POST /users/{letter}/follow"), None, None)
            };
            find(&mut all, &seen, true).unwrap().add(&seen);
        }
        assert_eq!(
            all.iter().map(|(name, it)| (&**name, it.writes)).collect::<Vec<_>>(),
            [("POST /users/{id}/follow", 26)]
        );
    }
}
