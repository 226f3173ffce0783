//! A real `redis-server` on loopback. `REDIS_SERVER` names another binary, such as Valkey's.

use std::{net::TcpStream, ops::Deref, process::Command};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use super::{Process, free_port};

pub struct Redis {
    pub port: u16,
    process: Process,
    _folder: TempDir,
}

impl Redis {
    /// Keeps its data over a restart. `options` come last, and so override.
    pub fn start(options: &[&str]) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.current_dir(&folder).args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["--save", "", "--appendonly", "yes", "--appendfsync", "no"]).args(options);
        let process = Process::new(command, folder.path().join("log"));
        let redis = Self { port, process, _folder: folder };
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

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_run(words).unwrap()
    }

    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let mut connection = redis::Client::open(self.url())?.get_connection()?;
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }
}

impl Deref for Redis {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
