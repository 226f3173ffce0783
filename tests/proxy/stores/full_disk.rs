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

#[test]
fn a_full_store_says_so_and_takes_writes_again_once_records_have_expired() {
    let scene = Scene::embedded();
    // Random, so that no compression lets more of them fit.
    scene.upstream.on(|_| Reply::json(201, json!(hex::encode(rand::random::<[u8; 30_000]>()))));
    let proxy = confined(&scene, "defaults.ttl = '3s'", 300 << 10);
    await_metric(&proxy, "store_writable", 1);
    let mut keys = 0..;
    until("the disk to fill", || {
        proxy.post(keys.next().unwrap()).send();
        proxy.log().contains("the disk is full")
    });
    proxy.logs("the store takes writes again");
    scene.upstream.on(created);
    keys.take(20).for_each(|key| _ = proxy.post(key).past(OUTAGE).assert_fresh(201));
}

#[test]
fn a_full_store_starts_and_replays() {
    let scene = Scene::embedded();
    let proxy = confined(&scene, "", 100 << 10);
    let first = proxy.post("first").send().assert_fresh(201);
    assert!((0..10_000).any(|key| proxy.post(key).send().error() == Some("store_unavailable")));
    await_metric(&proxy, "store_writable", 0);
    assert_eq!(proxy.metric("idemproxy_store_up"), 1.0);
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
