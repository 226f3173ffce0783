//! What the scenarios are played with: a proxy, a store, a scripted upstream and a client.

mod browser;
mod client;
mod clock;
mod faults;
mod kit;
mod load;
mod pgbouncer;
mod pki;
mod postgres;
mod process;
mod proxy;
mod redis;
mod relay;
mod sink;
mod steps;
mod upstream;
mod wire;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
    thread::{
        JoinHandle, {self},
    },
    time::{Duration, Instant},
};

use tempfile::TempDir;

pub use self::{
    browser::Browser,
    client::{Answer, Request},
    clock::{seconds_to_midnight, stay_clear_of_midnight, unix_time},
    faults::*,
    kit::*,
    load::*,
    pgbouncer::PgBouncer,
    pki::Pki,
    postgres::Postgres,
    process::{Process, free_port},
    proxy::{CURRENT, Proxy, idemproxy},
    redis::Redis,
    relay::Relay,
    sink::Sink,
    steps::*,
    upstream::{Call, Reply, Upstream, created},
    wire::Headers,
};

/// How long anything is waited for. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// What a client is told until the store is back, and has been rid of claims that were in doubt.
pub const OUTAGE: &[&str] = &["store_unavailable", "in_progress"];

/// Runs each scenario on the embedded store, on Redis and on PostgreSQL.
macro_rules! on_both_stores {
    ($(fn $name:ident($scene:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn scenario($scene: &Scene) $body

            #[test]
            fn embedded() {
                scenario(&Scene::embedded());
            }

            #[test]
            #[ignore = "needs redis-server; tests/run installs it"]
            fn redis() {
                scenario(&Scene::redis());
            }

            #[test]
            #[ignore = "needs PostgreSQL; tests/run installs it"]
            fn postgres() {
                scenario(&Scene::postgres());
            }
        }
    )*};
}

/// A fresh folder, store and upstream.
pub struct Scene {
    pub upstream: Upstream,
    /// What `--store` is given. `None` leaves the store to the configuration file.
    pub store: Option<String>,
    pub redis: Option<Redis>,
    /// The shared server, and the role whose schema is this scene's.
    pub postgres: Option<(&'static Postgres, String)>,
    folder: TempDir,
}

impl Scene {
    pub fn embedded() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Some(folder.path().join("records.db").display().to_string());
        Self { upstream: Upstream::start(), store, redis: None, postgres: None, folder }
    }

    pub fn redis() -> Self {
        let redis = Redis::start(&[]);
        Self { store: Some(redis.url()), redis: Some(redis), ..Self::embedded() }
    }

    pub fn postgres() -> Self {
        static SERVER: LazyLock<Postgres> = LazyLock::new(|| Postgres::shared(Some(free_port())));
        let role = SERVER.new_role();
        Self { store: Some(SERVER.url(&role)), postgres: Some((&SERVER, role)), ..Self::embedded() }
    }

    /// A scene whose store is at `url`.
    pub fn on(url: impl Into<String>) -> Self {
        Self { store: Some(url.into()), ..Self::embedded() }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file into the scene's folder.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Starts a proxy with this file, such as `defaults.ttl = '1s'`.
    pub fn proxy(&self, config: &str) -> Proxy {
        let proxy = Proxy::new(self, config);
        proxy.start();
        proxy
    }

    /// Starts a proxy whose store limits are too wide for a busy machine to trip them.
    pub fn patient(&self, config: &str) -> Proxy {
        self.proxy(&patiently(config))
    }

    /// Sends a request from another thread, and returns once the upstream has it.
    pub fn in_flight(&self, request: Request) -> JoinHandle<std::io::Result<Answer>> {
        let before = self.upstream.writes().len();
        // A stall that outlasts a short lease or `store.timeout` has the write refused unsent.
        let sending = thread::spawn(move || match request.try_send() {
            Ok(answer) if answer.error() == Some("store_unavailable") => request.try_past(OUTAGE),
            result => result,
        });
        until("the write to reach the upstream", || self.upstream.writes().len() > before);
        sending
    }

    #[track_caller]
    pub fn assert_runs(&self, count: usize) {
        assert_eq!(self.upstream.writes().len(), count, "writes that reached the upstream");
    }
}

/// Adds wide store limits, except for those that `config` sets itself.
pub fn patiently(config: &str) -> String {
    let limits = [("store.timeout", "30s"), ("store.lease", "10m")];
    let unset = limits.iter().filter(|(name, _)| !config.contains(name));
    unset.map(|(name, value)| format!("{name} = '{value}'\n")).collect::<String>() + config
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(()));
}

#[track_caller]
pub fn until_some<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(15));
    }
}

/// Runs `work(0)` to `work(count - 1)`, each on its own thread.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
