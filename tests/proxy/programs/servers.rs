//! uWSGI, gunicorn and nginx. Each appends the key of every write that it runs to `runs`.

use std::{
    collections::HashSet,
    net::TcpStream,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::support::*;

const WRITERS: usize = 8;
const UWSGI: &str = "uwsgi --plugin python3 --master --processes 2 --disable-logging \
                     --wsgi-file app.py --http-socket ADDRESS";
const NGINX: &str = "daemon off; pid nginx.pid; worker_processes 2; error_log stderr notice;
    events {}
    http {
        client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
        uwsgi_temp_path .; scgi_temp_path .;
        log_format key $http_idempotency_key;
        access_log runs key;
        server { listen ADDRESS; return 201 '{}'; }
    }";

struct Server {
    process: Process,
    proxy: Proxy,
    scene: Scene,
}

impl Server {
    fn start(command_line: &str, settings: &str) -> Self {
        let (scene, address) = (Scene::embedded(), format!("127.0.0.1:{}", free_port()));
        scene.file("app.py", include_str!("app.py"));
        scene.file("nginx.conf", NGINX.replace("ADDRESS", &address));
        let mut words = command_line.split(' ').map(|word| word.replace("ADDRESS", &address));
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(scene.folder());
        let process = Process::new(command, scene.folder().join("server.log"));
        process.start(|| TcpStream::connect(&address).is_ok());
        let file = format!("log.calls = false\nupstream.url = 'http://{address}'\n{settings}");
        Self { process, proxy: start(&scene, &file), scene }
    }

    /// Sends new keys until `next` has none, and checks that each ran once or is held. Returns how
    /// many are held.
    fn write(&self, next: impl Fn() -> Option<usize> + Sync) -> usize {
        let send = |key| (key, self.proxy.post(key).send());
        let answers = at_once(WRITERS, |_| std::iter::from_fn(&next).map(send).collect::<Vec<_>>());
        let (mut answered, mut held) = (Vec::new(), 0);
        for (key, answer) in answers.into_iter().flatten() {
            if answer.error() == Some("outcome_unknown") {
                assert_unknown(&self.proxy.post(key));
                held += 1;
            } else if answer.error() != Some("upstream_unreachable") {
                answer.assert_fresh(201);
                answered.push(key.to_string());
            }
        }
        // nginx logs a request after it has answered.
        until("every answered write to be logged", || {
            let runs = std::fs::read_to_string(self.scene.folder().join("runs")).unwrap();
            let keys: HashSet<_> = runs.lines().collect();
            assert_eq!(keys.len(), runs.lines().count(), "a write ran twice");
            answered.iter().all(|key| keys.contains(key.as_str()))
        });
        assert_eq!(self.proxy.records("state=unknown").len(), held);
        held
    }

    #[track_caller]
    fn assert_stores(&self, writes: usize) {
        let keys = AtomicUsize::new(0);
        assert_eq!(self.write(|| Some(keys.fetch_add(1, Relaxed)).filter(|&key| key < writes)), 0);
        let stored = self.proxy.metric(r#"idemproxy_requests_total{outcome="stored""#);
        assert_eq!(stored, writes as f64);
    }
}

impl Drop for Server {
    /// Killing the master would leave its workers behind.
    fn drop(&mut self) {
        if self.process.exit_status().is_none() {
            self.process.signal("INT");
            self.process.wait();
        }
    }
}

#[test]
#[ignore = "needs uwsgi; tests/run installs it"]
fn uwsgi_leaves_no_write_unknown() {
    Server::start(UWSGI, "").assert_stores(300);
}

#[test]
#[ignore = "needs uwsgi; tests/run installs it"]
fn heavy_uwsgi_leaves_none_of_10_000_writes_unknown() {
    let _alone = heavy();
    Server::start(UWSGI, "").assert_stores(10_000);
}

#[test]
#[ignore = "needs gunicorn; tests/run installs it"]
fn gunicorn_leaves_no_write_unknown() {
    for workers in ["--worker-class sync --max-requests 100", "--threads 4 --keep-alive 60"] {
        Server::start(&format!("gunicorn --bind ADDRESS {workers} app"), "").assert_stores(200);
    }
}

/// Reloads nginx under load, and returns how many writes that left held.
fn held_by_reloads(reloads: usize, settings: &str) -> usize {
    const WRITES_BETWEEN: usize = 400;
    let server = Server::start("nginx -p . -c nginx.conf -e stderr", settings);
    let keys = AtomicUsize::new(0);
    let held = server.write(|| {
        let key = keys.fetch_add(1, Relaxed);
        let reload = key / WRITES_BETWEEN;
        if key.is_multiple_of(WRITES_BETWEEN) && (1..=reloads).contains(&reload) {
            server.process.signal("HUP");
        }
        let has_restarted = || server.process.log().contains("exited with code 0");
        let is_over = reload > reloads && (has_restarted() || reload > 10 * reloads);
        (!is_over).then_some(key)
    });
    let (log, writes) = (server.process.log(), keys.into_inner());
    let reloads = log.matches(": reconfiguring").count();
    assert!(log.contains("exited with code 0"), "no worker was replaced");
    println!("{reloads} reloads held {held} of {writes} writes with {settings:?}");
    held
}

#[test]
#[ignore = "needs nginx; tests/run installs it"]
fn an_nginx_reload_runs_no_write_twice() {
    held_by_reloads(1, "");
}

#[test]
#[ignore = "needs nginx; tests/run installs it"]
fn heavy_nginx_reloads_hold_no_write_unless_connections_are_reused() {
    let _alone = heavy();
    held_by_reloads(30, "");
    assert_eq!(held_by_reloads(30, "upstream.idle_timeout = '0s'"), 0);
}
