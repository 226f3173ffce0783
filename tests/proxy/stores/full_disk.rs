//! The embedded store on a disk that has no more room, as a file size limit imitates one.

use std::process::Command;

use crate::support::*;

/// A proxy that can make no file longer than `limit` bytes, from its start.
fn confined(scene: &Scene, config: &str, limit: u64) -> Proxy {
    let proxy = Proxy::new(scene, &format!("{PATIENT}log.calls = false\n{config}"));
    {
        let mut command = proxy.command.lock().unwrap();
        let mut limited = Command::new("prlimit");
        limited.arg(format!("--fsize={limit}")).arg(CURRENT).args(command.get_args());
        let log = scene.folder().join(format!("{}.log", proxy.port));
        *command = limited;
        command.stderr(std::fs::File::options().append(true).open(log).unwrap());
    }
    proxy.start();
    proxy
}

/// Writes until one is refused, and returns the first answer.
fn fill(proxy: &Proxy) -> Answer {
    let first = proxy.post("first").send().assert_fresh(201);
    assert!((0..10_000).any(|key| proxy.post(key).send().error() == Some("store_unavailable")));
    first
}

#[test]
fn a_full_store_says_so_and_takes_writes_again_once_records_have_expired() {
    let scene = Scene::embedded();
    answer_all(&scene, 201, json!("x".repeat(1500)));
    let proxy = confined(&scene, "", 300 << 10);
    await_metric(&proxy, "store_writable", 1);
    fill(&proxy);
    proxy.logs("the disk is full");
    await_metric(&proxy, "store_writable", 0);
    assert_eq!(proxy.metric("idemproxy_store_up"), 1.0);
    proxy.kill();

    // With the limit lifted for a moment, age the records without waiting for them.
    let file = rusqlite::Connection::open(scene.store.as_ref().unwrap()).unwrap();
    file.execute_batch("UPDATE entries SET expires = 1").unwrap();
    drop(file);
    proxy.start();
    await_metric(&proxy, "store_writable", 1);
    (0..50).for_each(|key| _ = assert_guards(&proxy, &format!("later-{key}")));
}

#[test]
fn a_full_store_starts_and_replays() {
    let scene = Scene::embedded();
    let proxy = confined(&scene, "", 100 << 10);
    let first = fill(&proxy);
    proxy.kill();
    proxy.start();
    await_metric(&proxy, "store_writable", 0);
    proxy.post("first").send().assert_replays(&first);
    proxy.signal("TERM");
    proxy.wait();

    // Now there is not even room for the index of the write-ahead log.
    let proxy = confined(&scene, "", 16 << 10);
    proxy.post("first").send().assert_replays(&first);
    assert_unavailable(&proxy, "new");
}
