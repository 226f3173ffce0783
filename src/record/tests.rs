use std::time::Duration;

use http::StatusCode;

use super::*;
use crate::{headers::from_pairs, internals};

const ID: RecordId = RecordId([9; 16]);
const TTL: Duration = Duration::from_secs(3600);
const SECOND: Duration = Duration::from_secs(1);

/// What every record of version 1 starts with, after its version, revision and kind.
const FACTS: &str = "
    0101010101010101010101010101010101010101010101010101010101010101
    0202020202020202020202020202020202020202020202020202020202020202
    03030303030303030303030303030303 04040404040404040404040404040404
    00006b49d200 00000036ee80 000007 504f5354202f61 05050505050505050505050505050505";

fn running() -> Record {
    let facts = Facts {
        fingerprint: Digest([1; 32]),
        key: Digest([2; 32]),
        caller: CallerId([3; 16]),
        claim: CallId([4; 16]),
        created: 1_800_000_000,
        ttl: TTL,
        request: "POST /a".into(),
    };
    let (phase, token) = (Phase::Running, Token([6; 16]));
    let attempt =
        Attempt { phase, token, resent: false, subject: None, reference: None, checkpoint: None };
    Record { facts, call: CallId([5; 16]), state: State::Open(attempt) }
}

fn answer() -> Answer {
    let headers = from_pairs(&[("link", "a"), ("link", "b")]);
    Answer { status: StatusCode::CREATED, headers, body: Some("ok".into()) }
}

fn sealer(keys: &[u8]) -> Sealer {
    let key =
        |&letter: &u8| format!("{}A=", char::from(letter).to_string().repeat(42)).parse().unwrap();
    Sealer::new(&keys.iter().map(key).collect::<Vec<_>>())
}

fn bytes(digits: &str) -> Bytes {
    hex::decode(digits.split_whitespace().collect::<String>()).unwrap().into()
}

/// `expected` follows the version and the revision. It is never to be updated.
#[track_caller]
fn assert_pinned<T: Stored + PartialEq + std::fmt::Debug>(value: T, expected: &str) {
    let expected = bytes(&format!("01 aaaaaaaaaaaaaaaa {expected}"));
    assert_eq!(hex::encode(value.encode([0xaa; 8]).1), hex::encode(&expected));
    assert_eq!(T::decode(expected.clone()), Ok(value));
    (0..=expected.len()).for_each(|length| internals::check_record(&expected[..length]));
}

#[test]
fn version_1_is_pinned() {
    let token = "06".repeat(16);
    assert_pinned(running(), &format!("72 {FACTS} {token} 00"));
    assert_pinned(running().in_phase(Phase::Unknown), &format!("75 {FACTS} {token} 00"));

    let link = ReferenceLink { address: ID, id_field: "id".parse().ok(), ttl: Some(SECOND) };
    let full = running().in_phase(Phase::Quiet).with_attempt(|attempt| {
        (attempt.resent, attempt.subject, attempt.reference) = (true, Some([7; 16]), Some(link));
        attempt.checkpoint = Some(sealer(b"").seal(ID, 0, |out| out.extend(b"paid")));
    });
    let (subject, id) = ("07".repeat(16), "09".repeat(16));
    assert_pinned(
        full,
        &format!("71 {FACTS} {token} 0f {subject} {id} 000002 6964 0000000003e8 00 70616964"),
    );

    let done = Done { recovered: true, ..answer().to_done(false, &sealer(b""), ID) };
    let payload = "00 000004 6c696e6b 000001 61 000004 6c696e6b 000001 62 000000 6f6b";
    assert_pinned(running().done(CallId([5; 16]), done), &format!("64 {FACTS} 00c9 01 {payload}"));

    let mut reference = Reference { record: ID, claim: CallId([6; 16]), success: None };
    assert_pinned(reference.clone(), &format!("70 {id} {token}"));
    reference.success = Some(Success { at: SECOND, id: "17".into() });
    assert_pinned(reference, &format!("73 {id} {token} 0000000003e8 3137"));
}

#[test]
fn a_sealed_payload_of_version_1_opens() {
    let sealed = Payload(bytes(
        "01 c292e63d5f943c677fa11a16bf00a4d95ce99e400e3fd9f6 edc744d4 44202a3670fa5244782e023e1899f735",
    ));

    assert_eq!(sealer(b"A").open(ID, &sealed).unwrap(), "paid");
}

#[test]
fn a_later_version_kind_or_flag_is_unreadable() {
    let value = running().encode([0; 8]).1;
    for (index, byte) in [(0, 2), (9, b'x'), (value.len() - 1, 0x10)] {
        let mut later = value.to_vec();
        later[index] = byte;
        assert_eq!(Record::decode(later.into()), Err(Unreadable));
    }
}

#[test]
fn a_sealed_answer_opens_only_with_its_key_at_its_address() {
    let open = |done: &Done, keys, id| Answer::from_done(done, &sealer(keys), id);
    let (plain, sealed) =
        [b"" as &[u8], b"AB"].map(|keys| answer().to_done(false, &sealer(keys), ID)).into();
    assert_eq!(open(&plain, b"A", ID), Ok(answer()));
    assert_eq!(open(&sealed, b"CA", ID), Ok(answer()));
    assert_eq!(open(&sealed, b"B", ID), Err(Unreadable));
    assert_eq!(open(&sealed, b"", ID), Err(Unreadable));
    assert_eq!(open(&sealed, b"A", RecordId([8; 16])), Err(Unreadable));
}

#[test]
fn a_lease_lapses_when_only_the_ttl_is_left() {
    let record = running();
    let attempt = record.attempt().unwrap();
    assert_eq!(record.life(SECOND), TTL + SECOND);
    assert_eq!(record.standing(Some(TTL + SECOND / 1000)), Standing::Running);
    assert_eq!(record.standing(Some(TTL)), Standing::Unknown { attempt, age: Duration::ZERO });
    assert_eq!(record.standing(Some(TTL - SECOND)), Standing::Unknown { attempt, age: SECOND });
    assert_eq!(record.in_phase(Phase::Unknown).life(SECOND), TTL);
}

#[test]
fn only_a_first_attempt_without_a_checkpoint_frees_its_key() {
    let resent = running().with_attempt(|attempt| attempt.resent = true);
    let saved = running().with_attempt(|attempt| attempt.checkpoint = Some(Payload("".into())));
    for ending in [Ending::NotSent, Ending::Released] {
        assert_eq!(running().ended(&ending), None);
        assert_eq!(resent.ended(&ending), Some(resent.in_phase(Phase::Quiet)));
        assert_eq!(saved.ended(&ending), Some(saved.in_phase(Phase::Quiet)));
    }
    assert_eq!(running().ended(&Ending::Unknown), Some(running().in_phase(Phase::Unknown)));
}
