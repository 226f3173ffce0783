//! Pairs of requests, compressed bodies, and connections that a test drives by hand.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering},
};

use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};

pub use self::Retry::*;
use super::*;

/// What became of the second of two requests with one key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    Replayed,
    /// The same record, but a different request.
    Reused,
    /// Another record, or none.
    Ran,
}

/// Sends both under a key that is new.
#[track_caller]
pub fn retry(first: Request, second: Request) -> Retry {
    static KEYS: AtomicUsize = AtomicUsize::new(0);
    let key = format!("pair-{}", KEYS.fetch_add(1, Ordering::Relaxed));
    as_keyed(first.header("Idempotency-Key", &key), second.header("Idempotency-Key", &key))
}

/// Sends both as they are.
#[track_caller]
pub fn as_keyed(first: Request, second: Request) -> Retry {
    let (first, second) = (first.send().assert_fresh(201), second.send());
    if second.is_replay() {
        second.assert_replays(&first);
        Replayed
    } else if second.error().is_some() {
        assert_eq!(second.error(), Some("key_reused"));
        assert!(second.status == 422 || second.text().contains("<s:Fault>"), "{second:?}");
        Reused
    } else {
        second.assert_fresh(201);
        Ran
    }
}

/// Returns once a record with this `ttl`, on a proxy of its own, has expired.
pub fn outlast(ttl: &str) {
    let scene = Scene::embedded();
    let clock = scene.patient(&format!("defaults.ttl = '{ttl}'"));
    clock.post("tick").send().assert_fresh(201);
    until("the record to expire", || !clock.post("tick").send().is_replay());
}

/// Answers `/201` with 201, and so on.
pub fn status_in_path(call: &Call) -> Reply {
    let status = call.target.rsplit('/').next().unwrap().parse().unwrap();
    Reply::json(status, if status == 204 { String::new() } else { call.number.to_string() })
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn deflate(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn contains(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// One end of a connection, for tests that decide when each piece is sent.
pub trait Line {
    fn say(&mut self, text: &str);
    /// Reads up to and including `text`.
    fn hear(&mut self, text: &str);
    /// The first line and the headers.
    fn head(&mut self) -> (String, Headers);
}

impl Line for BufReader<TcpStream> {
    #[track_caller]
    fn say(&mut self, text: &str) {
        self.get_mut().write_all(text.as_bytes()).unwrap();
    }

    #[track_caller]
    fn hear(&mut self, text: &str) {
        let (mut heard, mut byte) = (Vec::new(), [0]);
        while !heard.ends_with(text.as_bytes()) {
            let read = self.read_exact(&mut byte);
            assert!(read.is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&heard));
            heard.push(byte[0]);
        }
    }

    #[track_caller]
    fn head(&mut self) -> (String, Headers) {
        let mut line = String::new();
        self.read_line(&mut line).unwrap();
        (line.trim_end().into(), Headers::read(self).unwrap())
    }
}

/// A port on which the test itself plays the upstream.
pub struct Socket {
    pub port: u16,
    listener: TcpListener,
}

impl Socket {
    pub fn new() -> Self {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { port, listener }
    }

    #[track_caller]
    pub fn accept(&self) -> BufReader<TcpStream> {
        let (stream, _) = until_some("the proxy to connect", || self.listener.accept().ok());
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        BufReader::new(stream)
    }

    /// Answers the next request, and writes on until the proxy hangs up.
    #[track_caller]
    pub fn assert_endless_answer_is_cut_off(&self) {
        let mut line = self.accept();
        line.head();
        line.say("HTTP/1.1 200 OK\r\n\r\n");
        line.get_ref().set_write_timeout(Some(PATIENCE)).unwrap();
        let error = (0..1024).find_map(|_| line.get_mut().write_all(&[0; 1 << 20]).err()).unwrap();
        assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock);
    }
}
