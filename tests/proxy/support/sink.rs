//! An upstream for heavy traffic, which counts each key's runs and keeps nothing else.

use std::{
    collections::HashMap,
    io::{
        BufReader, Read, Write, {self},
    },
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use super::*;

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

/// A write counts as run from its headers on, and `GET /runs/KEY` finds it.
fn serve(socket: &TcpStream, runs: &Runs) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut input = BufReader::with_capacity(64 << 10, socket);
    loop {
        let line = wire::read_line(&mut input)?;
        let headers = Headers::read(&mut input)?;
        if let Some(key) = line.strip_prefix("GET /runs/").and_then(|it| it.split(' ').next()) {
            let found =
                runs.lock().unwrap().get(key).map(|&run| answer(key, run, LOAD_BODY.len() as u64));
            let (status, body) = found.map_or((404, String::new()), |body| (200, body));
            respond(socket, status, &body)?;
            continue;
        }
        let key = headers.get("Idempotency-Key").unwrap();
        let run = *runs.lock().unwrap().entry(key.into()).and_modify(|n| *n += 1).or_insert(1);
        let length = headers.get("Content-Length").unwrap().parse().unwrap();
        let bytes = io::copy(&mut input.by_ref().take(length), &mut io::sink())?;
        respond(socket, 201, &answer(key, run, bytes))?;
    }
}

/// No two runs get the same one.
fn answer(key: &str, run: usize, bytes: u64) -> String {
    format!(r#"{{"key":"{key}","run":{run},"bytes":{bytes}}}"#)
}

fn respond(mut socket: &TcpStream, status: u16, body: &str) -> io::Result<()> {
    let length = body.len();
    socket.write_all(
        format!("HTTP/1.1 {status} \r\nContent-Length: {length}\r\n\r\n{body}").as_bytes(),
    )
}
