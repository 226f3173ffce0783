//! Child processes, and ports for them.

use std::{
    fs::File,
    net::TcpStream,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Mutex,
};

use super::until_some;

/// A program that can be started, signalled and started again. It is killed when dropped.
pub struct Process {
    pub command: Mutex<Command>,
    log: PathBuf,
    child: Mutex<Option<Child>>,
}

impl Process {
    pub fn new(mut command: Command, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { command: Mutex::new(command), log, child: Mutex::default() }
    }

    #[track_caller]
    pub fn start(&self, mut is_up: impl FnMut() -> bool) {
        let mut command = self.command.lock().unwrap();
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        *self.child.lock().unwrap() = Some(child);
        super::until("the process to start", || {
            assert!(self.exit_status().is_none(), "{command:?} exited: {}", self.log());
            is_up()
        });
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().as_ref().unwrap().id()
    }

    /// `name` is like `TERM` or `STOP`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// `kill -9`.
    pub fn kill(&self) {
        if let Some(mut child) = self.child.lock().unwrap().take() {
            _ = child.kill();
            child.wait().unwrap();
        }
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().as_mut()?.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        until_some("the process to exit", || self.exit_status())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until the log has this text.
    #[track_caller]
    pub fn logs(&self, text: &str) {
        super::until(&format!("{text:?} in the log"), || self.log().contains(text));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(20).collect();
            eprintln!("--- the end of {}", self.log.display());
            last.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}

/// Connects and does not bind, since a child that is being spawned would inherit a bound socket.
pub fn is_listening(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

/// A port that stays this process's own, also while nothing listens on it. It is below the
/// kernel's ephemeral range, and a file lock keeps other test processes off its block.
pub fn free_port() -> u16 {
    const BLOCK: u16 = 100;
    static RESERVED: Mutex<(Vec<File>, std::ops::Range<u16>)> = Mutex::new((Vec::new(), 0..0));

    let (locks, ports) = &mut *RESERVED.lock().unwrap();
    loop {
        if let Some(port) = ports.find(|&port| !is_listening(port)) {
            return port;
        }
        let reserve = |first: u16| {
            let path = std::env::temp_dir().join(format!("idemproxy-test-ports-{first}"));
            let lock = File::create(path).ok()?;
            lock.try_lock().ok().map(|()| (lock, first))
        };
        let mut blocks = (20_000..32_000).step_by(BLOCK.into());
        let (lock, first) = blocks.find_map(reserve).expect("a free block of ports");
        locks.push(lock);
        *ports = first..first + BLOCK;
    }
}
