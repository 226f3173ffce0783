//! The subcommands for operators.

use std::process::Output;

use serde_json::Value;

use crate::support::*;

/// The exit code, and all that was printed.
fn printed(output: Output) -> (i32, String) {
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn two_commands_lead_from_an_alert_to_a_resolution() {
    let scene = Scene::embedded();
    let proxy = scene.patient("admin.token = 's3cret'\nstore.namespace = '${LISTEN}'");
    proxy.post("fine").send();
    let id = make_unknown(&scene, proxy.post("held"));
    let records = |words: &[&str]| {
        printed(
            proxy.cli(&[&["records", "--config", proxy.file.to_str().unwrap()], words].concat()),
        )
    };

    let (_, table) = records(&["list", "--state", "unknown"]);
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        (rows.len(), &rows[1][..2], &rows[1][4..7]),
        (2, &[&id, "unknown"][..], &["POST", "/orders", "(connection_lost,"][..])
    );
    let resolved =
        records(&["resolve", &id, "--status", "201", "--body", r#"{"id": 2}"#, "-H", "ETag: 7"]);
    assert_eq!(resolved, (0, format!("resolved {id}\n")));
    let replay = proxy.post("held").send();
    assert_eq!(
        [replay.header("Content-Type"), replay.header("ETag")],
        [Some("application/json"), Some("7")]
    );

    assert!(records(&["show", &id]).1.contains("state           done"));
    let listed: Value =
        serde_json::from_str(&records(&["list", "--key", "held", "--json"]).1).unwrap();
    assert_eq!(
        (listed["records"].as_array().unwrap().len(), &listed["records"][0]["id"]),
        (1, &id.clone().into())
    );
    assert_eq!([records(&["release", &id]).0, records(&["release", &id]).0], [0, 1]);
    assert_eq!(records(&["list", "--key", "held"]), (0, "no records\n".into()));
}

#[test]
fn a_command_says_why_the_admin_port_did_not_serve_it() {
    let scene = Scene::embedded();
    let proxy = scene.patient("admin.token = 's3cret'");
    let (code, text) = printed(proxy.cli(&["drain"]));
    assert!(code == 1 && text.contains("401") && text.contains("admin.token"), "{text}");
    assert_eq!(printed(proxy.cli(&["drain", "--token", "s3cret"])), (0, "drained\n".into()));
    assert_eq!(proxy.admin("GET /ready").send().status, 503);
    proxy.kill();
    let (code, text) = printed(proxy.cli(&["records", "list"]));
    assert!(code == 1 && text.contains("no answer from the admin port"), "{text}");
}

#[test]
fn compare_names_the_fields_that_differ() {
    let scene = Scene::embedded();
    let policy = "store.password = '${UNSET}'\n[[route]]\nmatch = 'POST /a/{id}'\ndedupe_by = ['to']\n\
                  compare = { ignore = ['at'], ignore_name_case = true }";
    scene.file("proxy.toml", policy);
    let compare = |media_type: &str, first: &str, second: &str| {
        let mut command = idemproxy();
        command.args([
            "compare",
            "--config",
            "proxy.toml",
            "--route",
            "POST /a/7",
            "--content-type",
            media_type,
        ]);
        printed(
            command
                .args([scene.file("a", first), scene.file("b", second)])
                .current_dir(scene.folder())
                .output()
                .unwrap(),
        )
    };
    let first = r#"{"to": "A", "at": 1, "items": [{"kg": 5000}], "note": null}"#;
    let same = "\u{feff}{\"TO\": \"A\", \"note\": null,\r\n\"items\": [{\"kg\": 5e3}]}\r\n";
    assert_eq!(
        compare("application/json", first, same),
        (0, "the same (route: POST /a/{id})\n".into())
    );
    let expected = "different (route: POST /a/{id})\n  items.0.kg: 5000 in the first, \"5000\" in the second\n  \
                    note: null in the first, nothing in the second\n\
                    Sent without a key they are one write: their dedupe_by fields match.\n";
    assert_eq!(
        compare("application/json", first, r#"{"to": "A", "items": [{"kg": "5000"}]}"#),
        (1, expected.into())
    );

    let upload = |boundary, text| {
        format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=f\r\n\r\n{text}\r\n--{boundary}--"
        )
    };
    for (media_type, first, second, line) in [
        ("application/x-www-form-urlencoded", "a=1&b=2", "a=1", "b: only in the first"),
        ("multipart/form-data", &upload("x", "1"), &upload("y", "2"), "f: differs"),
        ("application/json", "{\"a\": 1", "{\"a\":1", "byte 6: differs"),
    ] {
        let (code, text) = compare(media_type, first, second);
        assert!(code == 1 && text.contains(line), "{text}");
    }
}

#[test]
fn the_binary_describes_itself() {
    for (arguments, expected) in [
        (&["--help"][..], "Examples:"),
        (&["records", "--help"], "idemproxy records resolve ID"),
        (&["--version"], env!("CARGO_PKG_VERSION")),
        (&["completions", "bash"], "--upstream"),
        (&["schema"], include_str!("../../../proxy.schema.json")),
    ] {
        let (code, text) = printed(idemproxy().args(arguments).output().unwrap());
        assert!(code == 0 && text.contains(expected), "{arguments:?}");
    }
}

#[test]
fn a_resolution_takes_its_body_from_a_file_and_its_token_from_the_environment() {
    let scene = Scene::embedded();
    let proxy = scene.patient("admin.token = 's3cret'");
    let id = make_unknown(&scene, proxy.post("held"));
    let mut command = idemproxy();
    command.args(["records", "resolve", &id, "--status", "200", "--body-file"]);
    command.arg(scene.file("answer.txt", "paid")).env("IDEMPROXY_TOKEN", "s3cret");
    command.env("IDEMPROXY_ADMIN", format!("127.0.0.1:{}", proxy.admin_port));
    assert_eq!(printed(command.output().unwrap()).0, 0);
    assert_eq!(proxy.post("held").send().text(), "paid");
}

#[test]
fn the_demo_plays_to_its_end() {
    let output = idemproxy().arg("demo").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && text.ends_with("Four shipments, four charges.\n"),
        "{output:?}"
    );
}
