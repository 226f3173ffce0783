//! `store.encryption_keys`.

use crate::support::*;

const IBAN: &str = "DE89370400440532013000";

/// Each letter stands for a key.
fn with_keys(scene: &Scene, letters: &str) -> Proxy {
    let keys: Vec<_> =
        letters.chars().map(|it| format!("{}A=", it.to_string().repeat(42))).collect();
    scene
        .patient(&format!("store.encryption_keys = {keys:?}\ndefaults.recovery.checkpoints = true"))
}

on_both_stores! {
    fn keys_are_turned_on_and_rotated_without_losing_a_record(scene) {
        let plain = with_keys(scene, "").post("plain").send();
        let old = with_keys(scene, "A").post("old").send();
        let rotating = with_keys(scene, "BA");
        rotating.post("plain").send().assert_replays(&plain);
        rotating.post("old").send().assert_replays(&old);
        let new = rotating.post("new").send();

        let rotated = with_keys(scene, "B");
        rotated.post("new").send().assert_replays(&new);
        rotated.post("old").send().assert_error(503, "store_unavailable");
        assert_eq!(rotated.records("state=done").len(), 3);
        scene.assert_runs(3);
    }
}

#[test]
fn neither_answers_nor_checkpoints_are_stored_in_the_clear() {
    let scene = Scene::embedded();
    let proxy = with_keys(&scene, "A");
    let checkpoint = proxy.admin("PUT /checkpoint").body("text/plain", IBAN);
    scene.upstream.on(move |call| {
        let attempt = call.header("X-Idempotency-Attempt").unwrap();
        let checkpoint = checkpoint.clone().header("X-Idempotency-Attempt", attempt);
        assert_eq!(checkpoint.send().status, 204);
        Reply::bytes(201, checkpoint.to("GET /checkpoint").send().body).header("Account", IBAN)
    });
    assert_eq!(proxy.post("k").send().text(), IBAN);
    proxy.kill();
    let files =
        scene.folder().read_dir().unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap());
    let stored = String::from_utf8_lossy(&files.flatten().collect::<Vec<_>>()).into_owned();
    assert!(stored.contains("POST /orders") && !stored.contains(IBAN));
}
