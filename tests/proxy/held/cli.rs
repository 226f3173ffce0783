//! Settling many held writes from the command line.

use super::*;

const ROUTES: &str = "
    [[route]]
    match = 'POST /orders'
    recovery = { resend_after = '0s', checkpoints = true }
    [[route]]
    match = 'POST /refunds'
    recovery.resend_after = '0s'
    [[route]]
    match = 'POST /slow'
    recovery.resend_after = '1h'";

/// The exit code, the output and the errors of `idemproxy records`.
fn records(proxy: &Proxy, arguments: &[&str]) -> (i32, String, String) {
    let output = proxy.cli(&[&["records"], arguments].concat());
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

on_both_stores! {
    fn a_bulk_release_frees_only_quiet_writes_with_no_checkpoint(scene) {
        let proxy = start(scene, ROUTES);
        let hold = |line| make_unknown(scene, proxy.post("k").to(line));
        let [order, refund, slow] = ["POST /orders", "POST /refunds", "POST /slow"].map(hold);
        make_unknown(scene, proxy.post("paid"));
        checkpoint(proxy.admin_port, "PUT", &last_write(scene)).json("paid").send().assert_fresh(204);
        let done = proxy.post("done").send().assert_fresh(201);
        let release = |more: &[&str]| {
            let (code, out, _) = records(&proxy, &[&["release", "--reason", "deploy"], more].concat());
            (code, out, proxy.records("state=unknown").len())
        };

        assert_eq!(records(&proxy, &["release"]).0, 2, "it needs a reason");
        assert_eq!(release(&["--route", ""]), (2, String::new(), 4));
        let (_, out, held) = release(&["--dry-run"]);
        assert_eq!((out.matches("would release").count(), out.matches("kept").count(), held), (2, 2, 4));
        assert_eq!(release(&["--route", "POST /refunds", "--since", "10m"]).2, 3);
        assert_eq!(await_history(&proxy, &refund, &["released", "held"])[0]["reason"], "deploy");
        let (code, out, held) = release(&[]);
        assert_eq!((code, held), (0, 2));
        assert!(out.contains(&format!("released {order}")) && out.contains(&format!("kept {slow}")));
        proxy.post("done").send().assert_replays(&done);
        assert!(records(&proxy, &["history", &order]).1.contains(": deploy"));
    }

    fn a_file_of_decisions_is_checked_and_then_applied(scene) {
        let proxy = start(scene, ROUTES);
        let [ran, absent] = ["ran", "absent"].map(|key| make_unknown(scene, proxy.post(key)));
        let slow = make_unknown(scene, proxy.post("k").to("POST /slow"));
        let lines = [
            json!({ "id": slow, "release": true }),
            json!({ "id": ran, "status": 201, "body": { "id": 7 }, "by": "ada" }),
            json!({ "id": absent, "release": true }),
        ];
        let lines = lines.map(|line| format!("{line}\n")).concat();
        let apply = |text: &str| {
            let file = scene.file("decisions.jsonl", text);
            records(&proxy, &["resolve", "--from", file.to_str().unwrap()])
        };

        let (code, _, errors) = apply(&format!("{lines}{}", json!({ "id": ran })));
        assert!(code == 2 && errors.contains("decisions.jsonl:4"), "{errors}");
        assert_eq!(proxy.records("state=unknown").len(), 3);
        let (code, out, _) = apply(&lines);
        assert!(code == 1 && out.contains(&format!("failed {slow}")), "{out}");
        assert_eq!(proxy.post("ran").send().json(), json!({ "id": 7 }));
        assert_eq!(await_history(&proxy, &ran, &["resolved", "held"])[0]["by"], "ada");
        proxy.post("absent").send().assert_fresh(201);
    }

    fn csv_has_a_column_for_each_note_and_no_formulas(scene) {
        let proxy = guard(scene, "note = ['body.to', 'body.amount']");
        let id = make_unknown(scene, proxy.post("k").json(json!({ "to": "=A1,\"x\"", "amount": -5 })));
        let (_, out, _) = records(&proxy, &["list", "--state", "unknown", "--csv"]);
        let [header, row] = out.lines().collect::<Vec<_>>()[..] else { panic!("{out}") };
        assert!(header.starts_with("id,state,") && header.ends_with(",body.amount,body.to"), "{header}");
        assert!(row.starts_with(&id) && row.ends_with(r#",-5,"'=A1,""x""""#), "{row}");
    }

    fn releasing_one_record_warns_if_that_may_run_it_twice(scene) {
        let proxy = start(scene, ROUTES);
        proxy.post("done").send().assert_fresh(201);
        let done = proxy.records("state=done")[0]["id"].as_str().unwrap().to_owned();
        let [quiet, slow] = ["POST /orders", "POST /slow"].map(|it| make_unknown(scene, proxy.post("k").to(it)));
        for (id, warning) in [(done, "was done"), (slow, "may still run"), (quiet, "")] {
            let (code, _, errors) = records(&proxy, &["release", &id]);
            assert!(code == 0 && errors.contains(warning) && errors.is_empty() == warning.is_empty(), "{errors}");
        }
        assert!(proxy.records("").is_empty());
    }
}
