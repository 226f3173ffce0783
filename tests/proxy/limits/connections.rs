//! How many clients are let in, and what becomes of those that read nothing.

use std::{
    net::{Ipv4Addr, TcpStream},
    process::Command,
};

use rlimit::Resource;

use crate::support::*;

/// Starts a proxy under these arguments of `ulimit`.
fn start_limited(scene: &Scene, limits: &str) -> Proxy {
    let proxy = Proxy::new(scene, &patiently("server.header_timeout = '10m'"));
    {
        let mut command = proxy.command.lock().unwrap();
        let mut limited = Command::new("sh");
        limited.current_dir(scene.folder());
        limited
            .args(["-c", &format!("ulimit {limits}; exec \"$@\" 2>>{}.log", proxy.port), "sh"])
            .arg(command.get_program())
            .args(command.get_args());
        *command = limited;
    }
    proxy.start();
    proxy
}

#[test]
fn the_limit_on_descriptors_is_raised_to_the_hard_one() {
    let scene = Scene::embedded();
    let (proxy, mut soft, mut hard) = (start_limited(&scene, "-n 1000; ulimit -Sn 128"), 0, 0);
    rlimit::prlimit(proxy.id() as i32, Resource::NOFILE, None, Some((&mut soft, &mut hard)))
        .unwrap();
    assert_eq!([soft, hard], [1000; 2]);
}

#[test]
fn beyond_the_descriptor_limit_clients_wait_and_none_fails() {
    let scene = Scene::embedded();
    let proxy = start_limited(&scene, "-n 128");
    scene.upstream.hold();
    std::thread::scope(|scope| {
        scope.spawn(|| at_once(200, |key| proxy.post(key).send().assert_fresh(201)));
        proxy.logs("new clients must wait");
        assert_eq!(proxy.admin("GET /ready").send().status, 200);
        scene.upstream.release();
    });
}

#[test]
fn heavy_1024_descriptors_allow_384_clients_and_4096_more_wait() {
    let (_alone, scene) = (heavy(), Scene::embedded());
    rlimit::increase_nofile_limit(8192).unwrap();
    let proxy = start_limited(&scene, "-n 1024");
    let served = |_| {
        let mut connection = proxy.request("GET /").send_head().unwrap();
        Answer::read(&mut connection).unwrap().assert_fresh(201);
        connection
    };
    let clients = Vec::from_iter((0..384).map(served));
    proxy.logs("new clients must wait");

    // The system may allow a shorter backlog.
    let allowed = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
    let address = (Ipv4Addr::LOCALHOST, proxy.port).into();
    let wait = |_| TcpStream::connect_timeout(&address, PATIENCE).unwrap();
    let waiting = Vec::from_iter((1..allowed.trim().parse().unwrap_or(0).min(4096)).map(wait));
    let mut last = proxy.post("last").header("Content-Length", 0).send_head().unwrap();
    scene.assert_runs(0);
    drop((clients, waiting));
    Answer::read(&mut last).unwrap().assert_fresh(201);
}

#[test]
fn a_client_that_reads_nothing_is_closed() {
    let scene = Scene::embedded();
    let upstream = Socket::new();
    let proxy = scene.patient(&format!(
        "server.body_timeout = '200ms'\nupstream.url = 'http://127.0.0.1:{}'",
        upstream.port
    ));
    let _client = proxy.request("GET /").send_head().unwrap();
    upstream.assert_endless_answer_is_cut_off();
}
