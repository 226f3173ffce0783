//! Lookups that run with no retry.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use super::*;

const BACKGROUND: &str =
    "[defaults]\nrecovery.background = true\nrecovery.lookup.get = '/runs/{key}'\n";
const FREEING: &str = "recovery.on_unknown = 'resend_if_absent'\nrecovery.resend_after = '0s'\n";

/// Has the upstream hang up on writes, and answer lookups with `reply`. Returns the record's id.
fn hold(
    scene: &Scene,
    request: Request,
    reply: impl Fn(&Call) -> Reply + Send + Sync + 'static,
) -> String {
    scene.upstream.on(move |call| if call.is_write() { Reply::hang_up() } else { reply(call) });
    assert_unknown(&request).record().to_owned()
}

fn absent(_: &Call) -> Reply {
    Reply::json(200, "null")
}

fn found(_: &Call) -> Reply {
    Reply::json(200, r#"{"id":7}"#)
}

#[track_caller]
fn assert_stays_held(proxy: &Proxy, id: &str, result: &str) {
    until(result, || show(proxy, id)["last_lookup"]["result"] == result);
    assert_eq!(show(proxy, id)["state"], "unknown");
}

fn look_up(proxy: &Proxy, id: &str) -> Answer {
    proxy.admin(&format!("POST /records/{id}/lookup?by=ada")).send()
}

on_both_stores! {
    fn what_is_found_becomes_the_answer(scene) {
        let proxy = start(scene, &[SEALED, BACKGROUND].concat());
        let request = proxy.post("k").bearer("s3cret");
        let id = hold(scene, request.clone(), found);
        await_history(&proxy, &id, &["recovered", "held"]);
        let lookup = &reads(scene)[0];
        assert_eq!((&*lookup.target, lookup.header("Authorization")), ("/runs/k", Some("Bearer s3cret")));
        assert!(!is_stored(scene, "s3cret"));
        assert_eq!(show(&proxy, &id)["has_lookup"], false);
        assert_recovered(&request.send(), 200, json!({ "id": 7 }));
        scene.assert_runs(1);
    }

    fn what_is_absent_is_freed_and_never_sent_by_the_proxy(scene) {
        let proxy = start(scene, &[BACKGROUND, FREEING].concat());
        let id = hold(scene, proxy.post("k"), absent);
        await_history(&proxy, &id, &["freed", "held"]);
        scene.assert_runs(1);
        scene.upstream.on(created);
        proxy.post("k").send().assert_fresh(201);
    }

    fn a_404_never_frees(scene) {
        let proxy = start(scene, &[BACKGROUND, FREEING].concat());
        let id = hold(scene, proxy.post("k"), |_| Reply::json(404, "{}"));
        assert_stays_held(&proxy, &id, "not_found");
    }

    fn nothing_is_freed_before_it_is_quiet_or_where_a_retry_could_not_resend(scene) {
        for policy in [&FREEING.replace("0s", "1h"), "recovery.resend_after = '0s'"] {
            let proxy = start(scene, &[BACKGROUND, policy].concat());
            let id = hold(scene, proxy.post(policy.len()), absent);
            assert_stays_held(&proxy, &id, "absent");
            proxy.admin(&format!("DELETE /records/{id}")).send();
        }
    }

    fn a_write_with_a_checkpoint_is_never_freed(scene) {
        let proxy = start(scene, &[BACKGROUND, FREEING, "recovery.checkpoints = true"].concat());
        let admin_port = proxy.admin_port;
        scene.upstream.on(move |call| {
            if !call.is_write() {
                return absent(call);
            }
            checkpoint(admin_port, "PUT", call).json("paid").send().assert_fresh(204);
            Reply::hang_up()
        });
        assert_stays_held(&proxy, assert_unknown(&proxy.post("k")).record(), "absent");
    }

    fn credentials_are_not_kept_without_encryption_keys(scene) {
        let proxy = start(scene, BACKGROUND);
        let id = hold(scene, proxy.post("private").bearer("s3cret"), found);
        let public = hold(scene, proxy.post("public"), found);
        await_history(&proxy, &public, &["recovered", "held"]);
        assert_eq!(look_up(&proxy, &id).status, 409);
        assert_eq!(read_targets(scene), ["/runs/public"]);
        assert!(!is_stored(scene, "s3cret"));
        assert!(check(scene, BACKGROUND).1.contains("store.encryption_keys"));
    }

    fn no_lookup_is_made_without_the_write_s_cookies(scene) {
        let config = [BACKGROUND, FREEING, "caller.headers = []\ncompare.headers = ['Cookie']"].concat();
        let proxy = start(scene, &config);
        let id = hold(scene, proxy.post("private").header("Cookie", "sid=s3cret"), absent);
        let public = hold(scene, proxy.post("public"), absent);
        await_history(&proxy, &public, &["freed", "held"]);
        assert_eq!(look_up(&proxy, &id).status, 409);
        assert!(!read_targets(scene).contains(&"/runs/private".into()));
        for config in [config.replace("Cookie", "Authorization"), config] {
            assert!(check(scene, &config).1.contains("store.encryption_keys"));
        }
    }

    fn a_route_with_one_caller_has_its_own_headers(scene) {
        let headers = "recovery.lookup.headers = { Authorization = 'Bearer read-s3cret' }\n";
        assert!(!check(scene, &[BACKGROUND, headers].concat()).0);
        let proxy = start(scene, &[BACKGROUND, headers, "caller.headers = []"].concat());
        let id = hold(scene, proxy.post("k"), found);
        await_history(&proxy, &id, &["recovered", "held"]);
        assert_eq!(reads(scene)[0].header("Authorization"), Some("Bearer read-s3cret"));
        assert!(!is_stored(scene, "read-s3cret"));
    }

    fn one_replica_looks_up_at_a_time(scene) {
        let config = format!("upstream.timeout = '2m'\n{BACKGROUND}");
        let proxies = [(); 3].map(|()| start(scene, &config));
        let may_answer = Arc::new(AtomicBool::new(false));
        let gate = may_answer.clone();
        let id = hold(scene, proxies[0].post("k"), move |call| {
            until("leave to answer", || gate.load(SeqCst));
            found(call)
        });
        until("a lookup", || !reads(scene).is_empty());
        for proxy in &proxies {
            await_metric(proxy, "records_held", 1);
            assert_eq!(look_up(proxy, &id).status, 409);
        }
        may_answer.store(true, SeqCst);
        await_history(&proxies[0], &id, &["recovered", "held"]);
        assert_eq!(reads(scene).len(), 1);
    }

    fn an_operator_can_run_the_kept_lookup(scene) {
        let proxy = start(scene, BACKGROUND);
        let id = hold(scene, proxy.post("k"), |_| Reply::json(500, "{}"));
        // This replica runs no lookup unasked.
        proxy.kill();
        let proxy = start(scene, &format!("upstream.timeout = '1s'\n{}", BACKGROUND.replace("true", "false")));
        let ask = || until_some("its turn", || Some(look_up(&proxy, &id)).filter(|it| it.status != 409)).json();
        let unclear = ask();
        assert_eq!((&unclear["result"], &unclear["finding"]), (&json!("held"), &json!("unclear")));
        scene.upstream.on(found);
        assert_eq!(ask()["result"], "recovered");
        assert_eq!(await_history(&proxy, &id, &["recovered", "held"])[0]["by"], "ada");
        assert_eq!(look_up(&proxy, &id).status, 409);
    }
}

#[test]
fn a_record_whose_route_is_gone_gets_no_other_route_s_lookup() {
    let file = |name| {
        let route = |op| {
            format!(
                "[[route]]\nmatch = 'POST /{{{name}}}'\nwhen = {{ 'header.X-Op' = '{op}' }}\n\
                 recovery.background = true\nrecovery.lookup.get = '/{op}/{{key}}'\n{FREEING}"
            )
        };
        route("ship") + &route("invoice")
    };
    let scene = &Scene::embedded();
    let proxy = scene.patient(&file("id"));
    let id = hold(scene, proxy.post("k").header("X-Op", "invoice"), |call| match &*call.target {
        "/invoice/k" => Reply::json(500, "{}"),
        _ => absent(call),
    });
    proxy.kill();
    std::fs::write(&proxy.file, patiently(&file("account"))).unwrap();
    proxy.start();
    proxy.logs("the file no longer has its route");
    assert_eq!(look_up(&proxy, &id).status, 409);
    assert!(read_targets(scene).iter().all(|target| target == "/invoice/k"));
    assert_eq!(show(&proxy, &id)["state"], "unknown");
}

#[test]
fn a_kept_lookup_under_a_lost_key_is_counted_and_warned_of() {
    let scene = &Scene::embedded();
    let proxy = scene.patient(&[SEALED, BACKGROUND].concat());
    hold(scene, proxy.post("k"), |_| Reply::json(500, "{}"));
    proxy.kill();
    let file = [&SEALED.replacen("'A", "'B", 1), BACKGROUND].concat();
    std::fs::write(&proxy.file, patiently(&file)).unwrap();
    proxy.start();
    proxy.logs("store.encryption_keys lacks the key");
    assert!(proxy.metric("idemproxy_records_unreadable_total") > 0.0);
}
