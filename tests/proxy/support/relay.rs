//! A path to a server on loopback that a test can cut.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU16, Ordering::SeqCst},
    },
    thread,
};

use super::{free_port, until};

pub struct Relay {
    pub port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    to: AtomicU16,
    is_cut: AtomicBool,
    is_over: AtomicBool,
    last_words: Mutex<Option<&'static str>>,
    ports: Vec<(u16, u16)>,
}

impl Relay {
    pub fn start(to: u16) -> Self {
        Self::renaming(to, Vec::new())
    }

    /// Replaces the first port of each pair with the second in all that passes, so that a sentinel
    /// names relays. All of the tests' ports have five digits.
    pub fn renaming(to: u16, ports: Vec<(u16, u16)>) -> Self {
        let state = Arc::new(State { to: to.into(), ports, ..State::default() });
        let relay = Self { port: free_port(), state };
        let listener = TcpListener::bind(("127.0.0.1", relay.port)).unwrap();
        let state = relay.state.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !state.is_over.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(("127.0.0.1", state.to.load(SeqCst))) else {
                    continue;
                };
                let (near, far) = (Arc::new(near), Arc::new(far));
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    let state = state.clone();
                    thread::spawn(move || carry(&from, &to, &state));
                }
            }
        });
        relay
    }

    /// Like a name that moves: only new connections go to the new port.
    pub fn redirect(&self, to: u16) {
        self.state.to.store(to, SeqCst);
    }

    /// The next command with `text` in it reaches the server, but its connection is closed first.
    pub fn lose_reply_to(&self, text: &'static str) {
        *self.state.last_words.lock().unwrap() = Some(text);
    }

    /// Nothing passes during `work`. A connection that lost bytes in that time is then closed.
    pub fn cut<T>(&self, work: impl FnOnce() -> T) -> T {
        self.state.is_cut.store(true, SeqCst);
        let output = work();
        self.state.is_cut.store(false, SeqCst);
        output
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.state.is_over.store(true, SeqCst);
        self.state.is_cut.store(false, SeqCst);
        // Wakes the thread that accepts.
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, state: &State) {
    _ = to.set_nodelay(true);
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        for (old, new) in &state.ports {
            if let Some(at) = memchr::memmem::find(&buffer[..length], old.to_string().as_bytes()) {
                buffer[at..at + 5].copy_from_slice(new.to_string().as_bytes());
            }
        }
        let is_here =
            |text: &mut &str| memchr::memmem::find(&buffer[..length], text.as_bytes()).is_some();
        if state.last_words.lock().unwrap().take_if(is_here).is_some() {
            _ = from.shutdown(Shutdown::Both);
        }
        if state.is_cut.load(SeqCst) || to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    until("the cut to end", || !state.is_cut.load(SeqCst));
    _ = from.shutdown(Shutdown::Both);
    _ = to.shutdown(Shutdown::Both);
}
