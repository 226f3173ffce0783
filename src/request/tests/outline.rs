//! Stored records hold these digests. If one changes, `differs` names the wrong parts of a retry
//! across an upgrade. They are never to be updated.

use http::Request;

use super::JSON;
use crate::{
    base::{
        digest::{CallId, DigestKey},
        headers::from_pairs,
    },
    config::test_routes,
    request::{Caller, Format, Key, Realm, Write, read_body},
};

fn parts(key: &str, credentials: &str, digest_key: Option<&str>) -> String {
    let (mut head, ()) = Request::post("/orders?ts=1").body(()).unwrap().into_parts();
    let headers =
        [("idempotency-key", key), ("authorization", credentials), ("content-type", JSON)];
    head.headers = from_pairs(&headers);
    let matched = test_routes("").select(head.method.clone(), &head.uri, &head.headers).unwrap();
    let (route, body) = (&matched.route, &br#"{"sku": "mug", "qty": 2}"#[..]);
    let body = read_body(route, &Format::of(&head.headers), &body, 1024).unwrap();
    let key = Key::from_headers(&head.headers, &route.policy.key).unwrap();
    let caller = Caller::by_credentials(&route.policy.caller, &head.headers);
    let digest_key = DigestKey::new(digest_key.map(|it| it.parse().unwrap()).as_ref());
    let realm = Realm { namespace: "shop".into(), key: digest_key };
    let write = Write::new(&realm, &matched, CallId([0; 16]), &head, &body, caller, key.as_ref());
    hex::encode(write.unwrap().fingerprint.parts)
}

#[test]
fn the_parts_are_pinned_and_depend_on_the_key_the_credentials_and_the_digest_key() {
    let all = [
        parts("k", "Bearer a", None),
        parts("l", "Bearer a", None),
        parts("k", "Bearer b", None),
        parts("k", "Bearer a", Some("sixteen characters")),
    ];
    assert_eq!(
        all,
        [
            "af231758a0230c0d7d47a9cf9272",
            "60ed734d7e5262b0c63191a3ca39",
            "942d296ddbc2450e0532e577c021",
            "109f07211e854950cb42876131ad"
        ]
    );
}
