//! An upstream for heavy traffic, which counts each key's runs and keeps nothing else.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use crate::support::*;

type Runs = Mutex<HashMap<String, usize>>;

pub struct Sink {
    port: u16,
    runs: Arc<Runs>,
}

impl Sink {
    pub fn start() -> Self {
        let sink = Self { port: free_port(), runs: Arc::default() };
        let listener = TcpListener::bind(("127.0.0.1", sink.port)).unwrap();
        let runs = Arc::downgrade(&sink.runs);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let Some(runs) = runs.upgrade() else { return };
                thread::spawn(move || serve(&socket, &runs));
            }
        });
        sink
    }

    /// The line that points a proxy here.
    pub fn config(&self) -> String {
        format!("upstream.url = 'http://127.0.0.1:{}'\n", self.port)
    }

    pub fn keys_run_twice(&self) -> usize {
        self.runs.lock().unwrap().values().filter(|&&runs| runs > 1).count()
    }
}

impl Drop for Sink {
    /// Wakes the acceptor, which then finds the counts gone.
    fn drop(&mut self) {
        self.runs = Arc::default();
        drop(TcpStream::connect(("127.0.0.1", self.port)));
    }
}

/// A write counts as run from its headers on. No two runs get the same answer.
fn serve(mut socket: &TcpStream, runs: &Runs) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut input = BufReader::with_capacity(64 << 10, socket);
    while input.skip_until(b'\n')? > 0 {
        let headers = Headers::read(&mut input)?;
        let key = headers.get("Idempotency-Key").unwrap();
        let run = *runs.lock().unwrap().entry(key.into()).and_modify(|n| *n += 1).or_insert(1);
        let length = headers.get("Content-Length").unwrap().parse().unwrap();
        let bytes = io::copy(&mut input.by_ref().take(length), &mut io::sink())?;
        let body = format!(r#"{{"key":"{key}","run":{run},"bytes":{bytes}}}"#);
        let answer = format!("HTTP/1.1 201 \r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(answer.as_bytes())?;
    }
    Ok(())
}
