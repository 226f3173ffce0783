//! What has become of held writes, and erasing what is kept of a caller.

use super::*;

on_both_stores! {
    fn decisions_are_kept_with_who_made_them_and_why(scene) {
        let proxy = guard(scene, "");
        let id = make_unknown(scene, noted(&proxy, "k"));
        let release = proxy.admin(&format!("DELETE /records/{id}?state=unknown&by=ada&reason=not+paid"));
        assert_eq!(release.send().status, 204);
        make_unknown(scene, noted(&proxy, "k"));
        let resolve = proxy.admin(&format!("PUT /records/{id}/response?state=unknown&by=bo"));
        assert_eq!(resolve.json(json!({ "status": 201 })).send().status, 204);
        assert_eq!(release.send().status, 409, "it is done");

        let trail = await_history(&proxy, &id, &["resolved", "held", "released", "held"]);
        assert_eq!([&trail[0]["by"], &trail[2]["by"], &trail[2]["reason"]], ["bo", "ada", "not paid"]);
        assert_eq!(trail[2]["note"], json!({ "header.X-Request-Id": "k" }));
        assert_eq!(events(&proxy, ""), trail);
    }

    fn a_resend_is_kept(scene) {
        let proxy = guard(scene, "recovery = { on_unknown = 'resend', resend_after = '0s' }");
        let id = make_unknown(scene, proxy.post("k"));
        proxy.post("k").send().assert_fresh(201);
        await_history(&proxy, &id, &["resent", "held"]);
    }

    fn an_expiry_is_counted_once_and_logged(scene) {
        let proxies = replicas(scene, "hold_ttl = '3s'");
        let id = make_unknown(scene, noted(&proxies[0], "invoice-17"));
        let trail = await_history(&proxies[1], &id, &["expired", "held"]);
        assert_eq!(trail[0]["note"]["header.X-Request-Id"], "invoice-17");
        let count = || proxies.iter().map(|it| it.metric("idemproxy_holds_expired_total")).sum::<f64>();
        until("the count", || count() == 1.0);
        let is_logged = |line: &str| line.contains("expired unsettled") && line.contains("invoice-17");
        until("the line", || proxies.iter().any(|it| it.log().lines().any(is_logged)));
        noted(&proxies[1], "invoice-17").send().assert_fresh(201);
    }

    fn an_expiry_is_counted_though_a_retry_is_held_at_once(scene) {
        let proxy = guard(scene, "hold_ttl = '2s'");
        scene.upstream.on(|_| Reply::hang_up());
        until("a second run", || {
            proxy.post("k").send();
            scene.upstream.writes().len() == 2
        });
        await_metric(&proxy, "holds_expired_total", 2);
    }

    fn erasing_drops_bodies_and_notes_and_keeps_the_keys(scene) {
        let proxy = guard(scene, "");
        let of = |caller, key| noted(&proxy, key).bearer(caller);
        let [_, kept] = ["ada", "bo"].map(|it| of(it, "done").send().assert_fresh(201));
        let [erased, other] = ["ada", "bo"].map(|it| make_unknown(scene, of(it, "held")));
        let record = show(&proxy, &erased);
        let output = proxy.cli(&["records", "erase", "--json", "--caller", record["caller_digest"].as_str().unwrap()]);
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["erased"], 2);

        let replay = of("ada", "done").send();
        assert_eq!((replay.status, replay.is_omitted(), replay.header("Location")), (201, true, None));
        assert_unknown(&of("ada", "held"));
        of("bo", "done").send().assert_replays(&kept);
        for (id, note) in [(erased, json!({})), (other, json!({ "header.X-Request-Id": "held" }))] {
            assert_eq!(show(&proxy, &id)["note"], note);
            assert_eq!(await_history(&proxy, &id, &["held"])[0]["note"], note);
        }
        scene.assert_runs(4);
    }
}

#[test]
fn the_history_needs_the_token_and_is_closed_to_other_sites() {
    let scene = Scene::embedded();
    let proxy = guard(&scene, "");
    for (name, value) in
        [("Host", "other.test"), ("Origin", "http://other.test"), ("Sec-Fetch-Site", "cross-site")]
    {
        assert_eq!(
            proxy
                .admin("GET /history")
                .header("User-Agent", "Mozilla/5.0")
                .header(name, value)
                .send()
                .status,
            401,
            "{name}"
        );
    }
    let proxy = start(&scene, "admin.token = 'a-long-enough-admin-token'");
    let status = |token| proxy.admin("GET /history").bearer(token).send().status;
    assert_eq!([status("wrong"), status("a-long-enough-admin-token")], [401, 200]);
    proxy.logs("refused a wrong token");
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn a_decision_is_kept_though_the_store_s_reply_is_lost() {
    let redis = Redis::start(&[]);
    let relay = Relay::start(redis.port);
    let scene = &Scene::on(format!("redis://127.0.0.1:{}", relay.port));
    let proxy = scene.patient("");
    let [paid, unpaid] = ["paid", "unpaid"].map(|key| make_unknown(scene, proxy.post(key)));
    for id in [&paid, &unpaid] {
        await_history(&proxy, id, &["held"]);
    }
    relay.lose_reply_to("\r\ndelete\r\n");
    assert_eq!(proxy.admin(&format!("DELETE /records/{unpaid}?by=ada")).send().status, 204);
    assert_eq!(await_history(&proxy, &unpaid, &["released", "held"])[0]["by"], "ada");

    relay.lose_reply_to("\r\nput\r\n");
    let resolve = proxy.admin(&format!("PUT /records/{paid}/response?by=bo"));
    assert_eq!(resolve.json(json!({ "status": 201 })).send().status, 204);
    assert_eq!(await_history(&proxy, &paid, &["resolved", "held"])[0]["by"], "bo");
}
