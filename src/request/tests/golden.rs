//! Stored records hold these digests. If one changes, a retry across an upgrade misses its record
//! and runs twice. They are never to be updated.

use http::Request;

use super::{FORM, JSON, UPLOAD, upload};
use crate::{
    base::{
        digest::{CallId, DigestKey},
        headers::from_pairs,
    },
    config::test_routes,
    ledger::quota::{Quota, counter},
    request::{Caller, Format, Key, Realm, Scheme, Write, read_body},
};

#[test]
fn body_digests_are_pinned() {
    let large = format!(
        r#"{{"z": [1.50, -2e30, 0], "é": "{}", "a": {{"c": null, "b": true}}}}"#,
        "x".repeat(300)
    );
    let ruled =
        "compare = { ignore_name_case = true, ignore = ['a.0', 'b'], ignore_value_case = ['c'] }";
    let file =
        upload(&[("name=f; filename=a.csv\r\nContent-Type: text/csv", "1,2"), ("name=a", "x")]);
    let digests = [
        ("", JSON, r#"{"b": "\ud83d", "a": [false, 5e3]}"#),
        ("", JSON, &large),
        (ruled, JSON, r#"{"A": [1, 2], "b": 3, "C": "ÉΣ"}"#),
        ("", FORM, "b=2&a=x+y&a"),
        ("", UPLOAD, &file),
        ("", "text/plain", "hello"),
        ("", JSON, ""),
    ]
    .map(|(policy, media_type, body)| {
        let routes = test_routes(&format!("[defaults]\n{policy}"));
        let format = Format::of(&from_pairs(&[("content-type", media_type)]));
        read_body(&routes.default, &format, &body.as_bytes(), 1024)
            .unwrap()
            .first()
            .digest
            .to_string()
    });
    assert_eq!(
        digests,
        [
            "9a43b7dde65f0990bff610eb4e42442a4b34dac66aefec589e7875073f05cfbf",
            "5a1ad3a8d974d17b9e9c67ef9be9f766f2c362df46544940a34317f7dca5230a",
            "ea46e6ee7cd8218379842c070ff26dd429bc98748d89526cb22f4726385a8805",
            "e88b814295ab563f032acb3399126efbb16e3475bdd0c0f8ae475283927a0cd2",
            "35473badd22f5583e62f3e0dbc9d17a73b0cb8b4a9abcbf58d2ffa8baf85a3a3",
            "deff2c4a1fcd1645d7a997e829997b8391cb5c937aa5a755706097cb4cdd1427",
            "613edf0b9369d568e4234af6f1adfbc3b8c3e8e8e8fbac53030a4eb7d5353581",
        ]
    );
}

#[test]
fn addresses_and_fingerprints_are_pinned() {
    let routes = test_routes(
        r#"[[route]]
        match = "POST /Orders/{id}"
        caller.cookies = ["session"]
        compare.headers = ["Account"]
        dedupe_by = ["to", ["order.id", "order.number"]]
        unique = { name = "orders", field = "order.number" }"#,
    );
    let digests = |headers: &[(&str, &str)], caller: Option<Caller>, body: &str| {
        let (mut head, ()) = Request::post("/orders/%41b/?b=2&a=1").body(()).unwrap().into_parts();
        head.headers = from_pairs(&[headers, &[("content-type", JSON)]].concat());
        let matched = routes.select(head.method.clone(), head.uri.path(), &head.headers).unwrap();
        let route = &matched.route;
        let body = read_body(route, &Format::of(&head.headers), &body.as_bytes(), 1024).unwrap();
        let key = Key::from_headers(&head.headers, &route.policy.key).unwrap();
        let caller = caller.unwrap_or(Caller::by_credentials(&route.policy.caller, &head.headers));
        let write = Write::new(
            &Realm { namespace: "shop".into(), key: DigestKey::default() },
            &matched,
            CallId([0; 16]),
            &head,
            &body,
            caller,
            key.as_ref(),
        );
        let digest = write.as_ref().unwrap().digest_under(Scheme::FIRST).unwrap();
        let Write { caller, id, reference, .. } = write.unwrap();
        let (reference, counter) =
            (reference.map(|it| it.address), counter(Quota::Keys, caller, 20_000));
        format!("{caller} {id} {digest} {reference:?} {}", counter.1)
    };
    let body = r#"{"to": {"city": "Haifa"}, "order": {"number": 17}}"#;
    let credentials =
        [("authorization", "Bearer t"), ("cookie", "x=1; session=s"), ("account", "7")];
    let all = [
        digests(&[&credentials[..], &[("idempotency-key", "k")]].concat(), None, body),
        digests(&[("cookie", "x=1")], None, body),
        digests(&[], Some(Caller::named("https://issuer.test", "client")), "{}"),
    ];
    assert_eq!(
        all,
        [
            "10579305874b34c4d096877454254693 661e49b2c2a309d29d91e66699188c7f \
             30eca51c88551a95f0d97b822b619940c39e545172338857003dc46788e07f5d \
             Some(7d150c4b898fc7c1c8c1365ca8ae5a1d) \
             fb74e8f43f5c89f22611fcd571413c67",
            "c96950ec3b28715ca2dc0ef33d622765 67625391a847c2d9eb996db0a7410692 \
             c12d1fa7c05884533a978a379c8ab49f97e9ef9cc1556263bf3bc7006ed6827e \
             Some(8aa77539f8868d4d15e5283ee67e562b) \
             9b14992884a28a03f1116fde22b9f0a7",
            "7ec2b621444f58ccabe200a855cb0211 c83a9dc091792bd25f1402870f2078ba \
             7a673b743e07c123b0362aa9c7b87720262fa680cedc6589aa36b538afca604d \
             None \
             03a0bb4c0470d533394aed54464bdbec",
        ]
    );
}
