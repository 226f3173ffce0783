//! A real `redis-server` on loopback. `REDIS_SERVER` names another binary, such as Valkey's.

use std::{net::TcpStream, ops::Deref, process::Command};

use redis::{Connection, FromRedisValue, InfoDict, RedisResult};
use tempfile::TempDir;

use super::{PATIENCE, Process, free_port, until, until_some};

pub struct Redis {
    pub port: u16,
    process: Process,
    folder: TempDir,
}

impl Redis {
    /// Keeps its data over a restart. `options` come last, and so override.
    pub fn start(options: &[&str]) -> Self {
        let storage = "save ''\nappendonly yes\nappendfsync no\nrepl-diskless-sync-delay 0";
        Self::launch(storage, options)
    }

    /// `config` is the text of its file.
    pub fn sentinel(config: &str, options: &[&str]) -> Self {
        Self::launch(config, &[options, &["--sentinel"]].concat())
    }

    fn launch(config: &str, options: &[&str]) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let file = folder.path().join("redis.conf");
        std::fs::write(&file, format!("bind 127.0.0.1\nport {port}\n{config}\n")).unwrap();
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.current_dir(&folder).arg(file).args(options);
        let process = Process::new(command, folder.path().join("log"));
        let redis = Self { port, process, folder };
        redis.restart();
        redis
    }

    /// Starts it again after a `kill`.
    pub fn restart(&self) {
        let is_loading = |error: redis::RedisError| error.code() == Some("LOADING");
        self.process.start(|| {
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
                && !self.try_run::<String>(&["PING"]).is_err_and(is_loading)
        });
    }

    /// Starts a replica of this server, which has caught up on return.
    pub fn replica(&self) -> Self {
        let replica = Self::start(&["--replicaof", "127.0.0.1", &self.port.to_string()]);
        replica.await_sync();
        replica
    }

    pub fn await_sync(&self) {
        until("the replica to catch up", || self.info("master_link_status") == "up");
    }

    pub fn folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// A field of `INFO`, or nothing.
    #[track_caller]
    pub fn info(&self, field: &str) -> String {
        // A sentinel hangs up on a server's clients whenever it changes that server's role.
        let ask = || self.try_run::<InfoDict>(&["INFO", "all"]).ok();
        until_some("a reply to INFO", ask).get(field).unwrap_or_default()
    }

    pub fn set(&self, setting: &str, value: &str) {
        self.run::<()>(&["CONFIG", "SET", setting, value]);
    }

    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_run(words).unwrap()
    }

    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connect()?)
    }

    pub fn connect(&self) -> RedisResult<Connection> {
        let connection = redis::Client::open(self.url())?.get_connection()?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }
}

impl Deref for Redis {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
