//! The limits that the manual states for what operators see and decide.

use crate::support::*;

const MIB: usize = 1 << 20;

/// A file that notes so many fields.
fn noting(count: usize) -> String {
    format!("note = {:?}", Vec::from_iter((0..count).map(|number| format!("body.f{number}"))))
}

/// A write with this text in each of 16 fields.
fn noted(request: Request, text: &str) -> Request {
    request.json(Value::from_iter((0..16).map(|number| (format!("f{number}"), text))))
}

#[test]
fn a_record_shows_16_values_of_256_characters_and_1_kib_of_its_path() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, &noting(16));
    let request =
        |end| noted(proxy.post("k"), &"é".repeat(257)).to(&format!("POST /{:p>1100}", end));
    make_unknown(scene, request(1));
    let record = &proxy.records("state=unknown")[0];
    let values = Vec::from_iter(record["note"].as_object().unwrap().values());
    assert_eq!(values, [&json!("é".repeat(256)); 16]);
    assert_eq!(record["path"].as_str().unwrap().len(), 1024 - "POST ".len());
    request(2).send().assert_fresh(201);

    let file =
        scene.file("17.toml", format!("upstream.url = 'http://api'\ndefaults.{}", noting(17)));
    let checked = idemproxy().arg("check").arg("--config").arg(file).output().unwrap();
    assert!(contains(&checked.stderr, "at most 16 values"));
}

#[test]
fn a_decision_has_200_headers_4_mib_and_a_thousand_characters_of_reason() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "response.max_size = '4MiB'");
    let decide = |key: &str, query: &str, decision: String| {
        let id = make_unknown(scene, proxy.post(key));
        let request = proxy.admin(&format!("PUT /records/{id}/response?{query}"));
        let status = request.json(decision).send().status;
        assert_eq!(proxy.post(key).send().is_replay(), status == 204, "{key}");
        status
    };
    let with_headers = |count| {
        let decision = json!({ "status": 201, "headers": { "link": vec!["<a>"; count] } });
        decide(&format!("headers-{count}"), "", decision.to_string())
    };
    assert_eq!([200, 201].map(with_headers), [204, 400]);
    let of_size = |size: usize| {
        let body = "x".repeat(size - r#"{"status":201,"body":""}"#.len());
        decide(&format!("size-{size}"), "", json!({ "status": 201, "body": body }).to_string())
    };
    assert_eq!([4 * MIB, 4 * MIB + 1].map(of_size), [204, 413]);
    for name in ["by", "reason"] {
        let of_length = |length| {
            let query = format!("{name}={}", "%C3%A9".repeat(length));
            decide(&format!("{name}-{length}"), &query, r#"{"status": 201}"#.into())
        };
        assert_eq!([1000, 1001].map(of_length), [204, 400]);
    }
}

#[test]
fn the_commands_read_a_page_of_the_largest_records() {
    let scene = &Scene::embedded();
    let proxy = start(scene, &format!("log.calls = false\n[defaults]\n{}", noting(16)));
    scene.upstream.on(|_| Reply::hang_up());
    at_once(8, |first| {
        for key in (first..304).step_by(8) {
            assert_unknown(&noted(proxy.post(key), &"📦".repeat(256)));
        }
    });
    for command in ["list --state unknown", "history"] {
        let output = proxy.cli(&Vec::from_iter(["records"].into_iter().chain(command.split(' '))));
        let lines = output.stdout.iter().filter(|&&byte| byte == b'\n').count();
        assert_eq!(lines, 1 + 304, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn heavy_csv_has_a_million_records() {
    let (_alone, admin) = (heavy(), Upstream::start());
    let list = |count: usize| {
        admin.on(move |call| {
            let from: usize = call.target.rsplit('=').next().unwrap().parse().unwrap_or(0);
            let to = count.min(from + 100_000);
            let next = (to < count).then(|| to.to_string());
            Reply::json(200, json!({ "records": vec![json!({}); to - from], "next": next }))
        });
        let address = format!("127.0.0.1:{}", admin.port);
        idemproxy().args(["records", "list", "--csv", "--admin", &address]).output().unwrap()
    };
    assert_eq!(memchr::memchr_iter(b'\n', &list(1_000_000).stdout).count(), 1 + 1_000_000);
    let refused = list(1_000_001);
    assert!(refused.stdout.is_empty() && contains(&refused.stderr, "too many for --csv"));
}
