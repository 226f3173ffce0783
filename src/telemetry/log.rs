//! The log. Lines go into a bounded buffer that one thread writes to stderr, so that a slow
//! reader costs lines and never stalls a request.

use std::{
    io::{self, Write},
    sync::{
        Condvar, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use tracing::{Level, warn};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::base::sync::lock;

/// About 20,000 lines of the call log.
const MAX_BUFFERED: usize = 8 << 20;
/// Lines gather for this long, so that under load one write carries many.
const GATHER: Duration = Duration::from_millis(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    Json,
}

struct Buffer {
    lines: Vec<u8>,
    is_writing: bool,
}

static BUFFER: Mutex<Buffer> = Mutex::new(Buffer { lines: Vec::new(), is_writing: false });
static CHANGED: Condvar = Condvar::new();
pub(super) static DROPPED: AtomicU64 = AtomicU64::new(0);

pub fn start(format: LogFormat) -> io::Result<()> {
    let layer = fmt::layer().with_target(false).with_writer(|| Sink);
    let layer = match format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => (layer.json().flatten_event(true))
            .with_current_span(false)
            .with_span_list(false)
            .boxed(),
    };
    let own_events = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    let subscriber = tracing_subscriber::registry().with(layer).with(own_events);
    subscriber.try_init().map_err(io::Error::other)?;
    std::thread::Builder::new().name("log".into()).spawn(write_lines)?;
    Ok(())
}

/// Waits briefly for what is buffered to be written.
pub fn flush() {
    let is_busy = |buffer: &mut Buffer| buffer.is_writing || !buffer.lines.is_empty();
    drop(CHANGED.wait_timeout_while(lock(&BUFFER), FLUSH_TIMEOUT, is_busy));
}

/// `write` appends one whole line.
pub(super) fn append(write: impl FnOnce(&mut Vec<u8>)) {
    let mut buffer = lock(&BUFFER);
    if buffer.lines.len() >= MAX_BUFFERED {
        DROPPED.fetch_add(1, Relaxed);
        return;
    }
    if buffer.lines.is_empty() && !buffer.is_writing {
        CHANGED.notify_all();
    }
    write(&mut buffer.lines);
}

fn write_lines() {
    let (mut lines, mut reported) = (Vec::new(), 0);
    loop {
        let mut buffer = lock(&BUFFER);
        buffer.is_writing = false;
        CHANGED.notify_all();
        let waited = CHANGED.wait_while(buffer, |buffer| buffer.lines.is_empty());
        let mut buffer = waited.unwrap_or_else(PoisonError::into_inner);
        buffer.is_writing = true;
        std::mem::swap(&mut buffer.lines, &mut lines);
        drop(buffer);

        // There is nowhere to report that stderr has failed.
        _ = io::stderr().write_all(&lines);
        lines.clear();
        let dropped = DROPPED.load(Relaxed);
        if dropped > reported {
            warn!(lines = dropped - reported, "the log's reader is too slow; lines were dropped");
            reported = dropped;
        }
        std::thread::sleep(GATHER);
    }
}

/// `tracing` writes each event with one call.
struct Sink;

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        append(|lines| lines.extend_from_slice(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Holds the last second in which it allowed something.
#[derive(Default)]
pub struct Throttle(AtomicU64);

impl Throttle {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn allows_every(&self, seconds: u64) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let is_due = |last: u64| (now.abs_diff(last) >= seconds).then_some(now);
        self.0.fetch_update(Relaxed, Relaxed, is_due).is_ok()
    }
}
