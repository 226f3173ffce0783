//! Respelling a body keeps its fingerprint, and changing any value changes it.

use std::collections::BTreeMap;

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    test_runner::{Config, RngSeed, TestRng},
};

use super::{FORM, JSON, UPLOAD, reader};
use crate::internals;

/// Equal exactly when the meaning is.
#[derive(Clone, Debug, PartialEq)]
enum Json {
    Word(&'static str),
    /// Digits that do not end in zero, and a power of ten.
    Number(i128, i32),
    Text(String),
    Array(Vec<Json>),
    Object(BTreeMap<String, Json>),
}

type Entries = BTreeMap<String, Vec<Vec<u8>>>;

fn json() -> impl Strategy<Value = Json> {
    let digits = prop_oneof![-99..99i128, any::<i128>()];
    let leaf = prop_oneof![
        prop::sample::select(&["null", "true", "false"]).prop_map(Json::Word),
        (digits, -30..30).prop_map(|(digits, power)| Json::Number(digits | 1, power)),
        "(?s).{0,40}".prop_map(Json::Text),
    ];
    leaf.prop_recursive(4, 40, 8, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..6).prop_map(Json::Array),
            btree_map("(?s)(a common prefix)?.{0,3}", inner, 0..8).prop_map(Json::Object),
        ]
    })
}

fn entries() -> impl Strategy<Value = Entries> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"\r\n-&=+%")];
    btree_map("[a-c é]{1,3}", vec(vec(byte, 0..30), 1..3), 1..4)
}

fn dice() -> impl Strategy<Value = TestRng> {
    Just(()).prop_perturb(|(), dice| dice)
}

fn below(dice: &mut TestRng, bound: usize) -> usize {
    dice.next_u32() as usize % bound
}

fn shuffled<T>(items: impl IntoIterator<Item = T>, dice: &mut TestRng) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort_by_cached_key(|_| dice.next_u32());
    items
}

fn spell(value: &Json, dice: &mut TestRng) -> String {
    let spelled = match value {
        Json::Word(word) => word.to_string(),
        Json::Number(digits, power) => {
            let zeros = below(dice, 3);
            let all = format!("{}{}", digits.unsigned_abs(), "0".repeat(zeros));
            let (whole, fraction) = all.split_at(below(dice, all.len() + 1));
            let power = power - zeros as i32 + fraction.len() as i32;
            let (sign, point) =
                (if *digits < 0 { "-" } else { "" }, if fraction.is_empty() { "" } else { "." });
            let exponent = [format!("e{power}"), format!("E{power:+04}"), String::new()];
            format!(
                "{sign}{whole:0>1}{point}{fraction}{}",
                exponent[below(dice, 2 + usize::from(power == 0))]
            )
        }
        Json::Text(text) => {
            let letter = |letter: char| match below(dice, 3) {
                0 => letter
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04X}"))
                    .collect(),
                _ => {
                    serde_json::to_string(&letter).map(|it| it[1..it.len() - 1].to_owned()).unwrap()
                }
            };
            format!("\"{}\"", text.chars().map(letter).collect::<String>())
        }
        Json::Array(items) => {
            format!("[{}]", items.iter().map(|it| spell(it, dice)).collect::<Vec<_>>().join(","))
        }
        Json::Object(members) => {
            let members = shuffled(members, dice).into_iter();
            let members = members.map(|(name, it)| {
                format!("{}:{}", spell(&Json::Text(name.clone()), dice), spell(it, dice))
            });
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }
    };
    let space = ["", " ", "\r\n\t"][below(dice, 3)];
    format!("{space}{spelled}{space}")
}

/// Makes one small change, anywhere.
fn change(value: &mut Json, dice: &mut TestRng) {
    let choice = below(dice, 8);
    match value {
        Json::Array(items) if choice < items.len() => change(&mut items[choice], dice),
        Json::Object(members) if choice < members.len() => {
            change(members.values_mut().nth(choice).unwrap(), dice)
        }
        Json::Array(items) => items.push(Json::Word("null")),
        Json::Object(members) => _ = members.insert("one more".into(), Json::Word("null")),
        Json::Number(digits, _) if choice < 4 => *digits ^= 2,
        Json::Number(_, power) => *power += 1,
        Json::Text(text) => text.push('\0'),
        Json::Word(word) => *value = Json::Text(word.to_string()),
    }
}

/// Names in any order, and the repeats of each in theirs.
fn in_any_order<'a>(entries: &'a Entries, dice: &mut TestRng) -> Vec<(&'a str, &'a [u8])> {
    let mut left: BTreeMap<_, _> =
        entries.iter().map(|(name, values)| (name, values.iter())).collect();
    let names = shuffled(entries.iter().flat_map(|(name, values)| vec![name; values.len()]), dice);
    names
        .into_iter()
        .map(|name| (&name[..], &left.get_mut(name).unwrap().next().unwrap()[..]))
        .collect()
}

fn spell_form(entries: &Entries, dice: &mut TestRng) -> Vec<u8> {
    let pairs = in_any_order(entries, dice);
    let mut escape = |text: &[u8]| -> String {
        let byte = |&byte: &u8| match (byte, below(dice, 3)) {
            (b' ', 0) => "+".into(),
            (_, 0) if byte.is_ascii_alphanumeric() => char::from(byte).into(),
            (_, 1) => format!("%{byte:02x}"),
            _ => format!("%{byte:02X}"),
        };
        text.iter().map(byte).collect()
    };
    let pairs =
        pairs.into_iter().map(|(name, value)| escape(name.as_bytes()) + "=" + &escape(value));
    pairs.collect::<Vec<_>>().join("&").into()
}

fn spell_upload(entries: &Entries, dice: &mut TestRng) -> Vec<u8> {
    let mut body = [&b""[..], b"a preamble\r\n"][below(dice, 2)].to_vec();
    for (name, value) in in_any_order(entries, dice) {
        let media_type = ["", "content-type: Text/Plain; charset=utf-8\r\n"][below(dice, 2)];
        body.extend(
            format!("--b\r\n{media_type}Content-Disposition: form-data; name=\"{name}\"\r\n\r\n")
                .bytes(),
        );
        body.extend([value, b"\r\n"].concat());
    }
    [&body[..], b"--b--"].concat()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn json_is_compared_by_meaning(mut value in json(), mut dice in dice()) {
        let read = reader("", JSON);
        let (first, second) = (spell(&value, &mut dice), spell(&value, &mut dice));
        let digest = read(first.as_bytes()).digest;
        prop_assert_eq!(digest, read(second.as_bytes()).digest, "{} and {}", first, second);
        change(&mut value, &mut dice);
        prop_assert_ne!(digest, read(spell(&value, &mut dice).as_bytes()).digest);
    }

    #[test]
    fn forms_and_uploads_are_compared_by_meaning(entries in entries(), mut dice in dice()) {
        let mut changed = entries.clone();
        changed.values_mut().nth(below(&mut dice, entries.len())).unwrap()[0].push(b'\r');
        for (media_type, spell) in [(FORM, spell_form as fn(&_, &mut _) -> _), (UPLOAD, spell_upload)] {
            let read = reader("", media_type);
            let [first, second, other] = [&entries, &entries, &changed].map(|it| read(&spell(it, &mut dice)).digest);
            prop_assert_eq!(first, second);
            prop_assert_ne!(first, other);
        }
    }

    #[test]
    fn damaged_bodies_break_none_of_the_fuzzers_rules(value in json(), entries in entries(), mut dice in dice()) {
        for mut body in [spell(&value, &mut dice).into_bytes(), spell_upload(&entries, &mut dice)] {
            for _ in 0..3 {
                internals::check_json(&body);
                internals::check_multipart(&body);
                let (from, to) = (below(&mut dice, body.len()), below(&mut dice, body.len()));
                body[to] = body[from];
            }
        }
    }

    #[test]
    fn keys_and_paths_break_none_of_the_fuzzers_rules(text in r#"(/|a|B|\.|%2e|%2F|%25|%|;|"|\\|é| ){0,12}"#) {
        internals::check_key(text.as_bytes());
        internals::check_path(&text);
    }
}
