//! The binary under test.

use std::{
    ops::Deref,
    path::PathBuf,
    process::{Command, Output},
};

use serde_json::Value;

use super::{Process, Request, Scene, free_port};

pub struct Proxy {
    pub port: u16,
    pub admin_port: u16,
    pub file: PathBuf,
    process: Process,
}

/// The binary, with none of the developer's own `IDEMPROXY_*` settings.
pub fn idemproxy() -> Command {
    without_settings(CURRENT)
}

pub const CURRENT: &str = env!("CARGO_BIN_EXE_idemproxy");

fn without_settings(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("IDEMPROXY_")) {
        command.env_remove(name);
    }
    command
}

impl Proxy {
    /// Not started yet, so that its `command` can still be changed. Flags give the addresses,
    /// which the file may also read as `${LISTEN}`, `${ADMIN_LISTEN}`, `${UPSTREAM_URL}` and
    /// `${STORE_URL}`. A file that names an `upstream.url` keeps it.
    pub fn new(scene: &Scene, config: &str) -> Self {
        let program = std::env::var("TESTED_BINARY");
        Self::of(program.as_deref().unwrap_or(CURRENT), scene, config, [free_port(), free_port()])
    }

    /// The same for another binary, or on given ports.
    pub fn of(program: &str, scene: &Scene, config: &str, [port, admin_port]: [u16; 2]) -> Self {
        let (listen, admin) = (format!("127.0.0.1:{port}"), format!("127.0.0.1:{admin_port}"));
        let file = scene.file(&format!("{port}.toml"), config);
        let mut command = without_settings(program);
        command.arg("--config").arg(&file).args(["--listen", &listen, "--admin", &admin]);
        command.env("LISTEN", listen).env("ADMIN_LISTEN", admin);
        command.env("UPSTREAM_URL", scene.upstream.url()).current_dir(scene.folder());
        if !config.contains("upstream.url") {
            command.args(["--upstream", &scene.upstream.url()]);
        }
        if let Some(store) = &scene.store {
            command.args(["--store", store]).env("STORE_URL", store);
        }
        let process = Process::new(command, scene.folder().join(format!("{port}.log")));
        Self { port, admin_port, file, process }
    }

    /// Starts it, or starts it again on the same ports.
    #[track_caller]
    pub fn start(&self) {
        self.process.start(|| self.admin("GET /live").try_send().is_ok());
    }

    pub fn request(&self, line: &str) -> Request {
        Request::new(self.port, line)
    }

    /// `POST /orders` with a small JSON body.
    pub fn keyless(&self) -> Request {
        self.request("POST /orders").json(r#"{"amount": 1}"#)
    }

    /// The same with a key.
    pub fn post(&self, key: impl ToString) -> Request {
        self.keyless().header("Idempotency-Key", key)
    }

    pub fn admin(&self, line: &str) -> Request {
        Request::new(self.admin_port, line).header("Host", "localhost")
    }

    /// Runs a subcommand against this proxy's admin port.
    pub fn cli(&self, arguments: &[&str]) -> Output {
        let admin = format!("127.0.0.1:{}", self.admin_port);
        idemproxy().args(arguments).args(["--admin", &admin]).output().unwrap()
    }

    /// The records of every page of `GET /records?{query}`.
    pub fn records(&self, query: &str) -> Vec<Value> {
        let (mut records, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(from) = cursor {
            let page = self.admin(&format!("GET /records?{query}&cursor={from}")).send().json();
            records.extend(page["records"].as_array().unwrap().iter().cloned());
            cursor = page["next"].as_str().map(String::from);
        }
        records
    }

    /// The sum of the series whose name and labels start with `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        let text = self.admin("GET /metrics").send().text();
        let lines = text.lines().filter(|line| line.starts_with(prefix));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

impl Deref for Proxy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
