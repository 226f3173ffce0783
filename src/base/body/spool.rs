//! Holds guarded request bodies: small ones in memory, the rest in files without a name, which
//! no other user can open and which vanish with the process however it ends.

use std::{
    fs::File,
    io::{
        BufRead, BufReader, Read, {self},
    },
    os::unix::fs::FileExt,
    path::PathBuf,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::{Body as HttpBody, Frame};
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Body, Chunks, NextFrame, Source};
use crate::base::BoxError;

/// Any body may hold this much memory.
const FREE_MEMORY: u64 = 16 << 10;
/// A body may hold this much while [`SHARED_MEMORY`] lasts.
const MAX_MEMORY: u64 = 1 << 20;
const SHARED_MEMORY: u64 = 16 << 20;
const READ_SIZE: usize = 64 << 10;

pub struct Spool {
    folder: PathBuf,
    memory: Arc<Budget>,
    disk: Arc<Budget>,
}

/// Why a body was not taken in whole.
#[derive(Debug)]
pub enum ReceiveError {
    TooLarge,
    Silent,
    Broken,
    NoRoom(io::Error),
}

/// A body, or as much of it as has arrived: the file's bytes, then those in memory.
#[derive(Default)]
pub struct Buffered {
    file: Option<Spooled>,
    memory: Bytes,
    trailers: Option<HeaderMap>,
    reservation: Option<Reservation>,
}

struct Spooled {
    file: Arc<File>,
    len: u64,
    reservation: Reservation,
}

impl Spool {
    pub fn new(folder: PathBuf, max_disk: u64) -> Self {
        Self {
            folder,
            memory: Arc::new(Budget(SHARED_MEMORY.into())),
            disk: Arc::new(Budget(max_disk.into())),
        }
    }

    pub fn check(&self) -> io::Result<()> {
        tempfile::tempfile_in(&self.folder).map(drop)
    }

    /// Takes in `body`. After an error, what is returned and what is left in `body` are
    /// still the whole of it.
    pub async fn receive(
        &self,
        body: &mut Body,
        limit: u64,
        silence: Duration,
    ) -> (Buffered, Result<(), ReceiveError>) {
        let (mut buffered, mut pending) = (Buffered::default(), Chunks::default());
        let mut received = 0;
        let result = loop {
            if body.size_hint().lower().saturating_add(received) > limit {
                break Err(ReceiveError::TooLarge);
            }
            if body.is_end_stream() {
                break Ok(());
            }
            let frame = match tokio::time::timeout(silence, body.frame()).await {
                Err(_) => break Err(ReceiveError::Silent),
                Ok(Some(Err(_))) => break Err(ReceiveError::Broken),
                Ok(Some(Ok(frame))) => frame,
                Ok(None) => break Ok(()),
            };
            match frame.into_data() {
                Ok(data) => {
                    received += data.len() as u64;
                    pending.push(data);
                }
                Err(frame) => buffered.trailers = frame.into_trailers().ok(),
            }
            let expected = body.size_hint().lower().saturating_add(received);
            if pending.len() as u64 > FREE_MEMORY
                && !self.may_stay_in_memory(&mut buffered, received, expected)
                && let Err(error) =
                    Box::pin(self.spill(&mut buffered, &mut pending, expected)).await
            {
                break Err(ReceiveError::NoRoom(error));
            }
        };
        buffered.memory = pending.take();
        (buffered, result)
    }

    fn may_stay_in_memory(&self, buffered: &mut Buffered, size: u64, expected: u64) -> bool {
        let reserve = || Reservation::new(&self.memory);
        buffered.file.is_none()
            && expected <= MAX_MEMORY
            && (buffered.reservation.get_or_insert_with(reserve)).grow_to(size)
    }

    /// Moves `pending` to the file. Room is taken only for what has arrived, or a few slow clients
    /// could hold all of it by announcing large bodies.
    async fn spill(
        &self,
        buffered: &mut Buffered,
        pending: &mut Chunks,
        expected: u64,
    ) -> io::Result<()> {
        let spooled = match &mut buffered.file {
            Some(spooled) => spooled,
            vacant => {
                let folder = self.folder.clone();
                vacant.insert(Spooled {
                    file: Arc::new(spawn_blocking(|| tempfile::tempfile_in(folder)).await??),
                    len: 0,
                    reservation: Reservation::new(&self.disk),
                })
            }
        };
        let size = spooled.len + pending.len() as u64;
        if !spooled.reservation.grow_to(size) || expected - size > self.disk.0.load(Relaxed) {
            return Err(io::Error::other("server.max_spool is used up"));
        }
        let data = pending.take();
        pending.push(data.clone());
        let (file, at) = (spooled.file.clone(), spooled.len);
        spawn_blocking(move || file.write_all_at(&data, at)).await??;
        spooled.len += pending.take().len() as u64;
        buffered.reservation = None;
        Ok(())
    }
}

impl Buffered {
    pub fn has_trailers(&self) -> bool {
        self.trailers.is_some()
    }

    pub fn into_body(self) -> Body {
        let mut body = match self.reservation {
            None => super::full(self.memory),
            Some(reservation) => super::full(Bytes::from_owner(Reserved(self.memory, reservation))),
        };
        if let Some(spooled) = self.file {
            let file = FileBody { spooled, sent: 0, reading: None };
            body = super::chain(Body::new(file), body);
        }
        super::with_trailers(body, self.trailers)
    }
}

impl Source for Buffered {
    fn size(&self) -> u64 {
        self.file.as_ref().map_or(0, |spooled| spooled.len) + self.memory.len() as u64
    }

    fn in_memory(&self) -> Option<&[u8]> {
        self.file.is_none().then_some(&self.memory)
    }

    fn open(&self) -> Box<dyn BufRead + '_> {
        let Some(Spooled { file, len, .. }) = &self.file else {
            return Box::new(&self.memory[..]);
        };
        let file = FileReader { file, at: 0 }.take(*len);
        Box::new(BufReader::with_capacity(READ_SIZE, file).chain(&self.memory[..]))
    }
}

struct FileReader<'a> {
    file: &'a File,
    at: u64,
}

impl Read for FileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(buffer, self.at)?;
        self.at += read as u64;
        Ok(read)
    }
}

struct FileBody {
    spooled: Spooled,
    sent: u64,
    reading: Option<JoinHandle<io::Result<Vec<u8>>>>,
}

impl HttpBody for FileBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        let this = self.get_mut();
        let (at, left) = (this.sent, this.spooled.len - this.sent);
        if left == 0 {
            return Poll::Ready(None);
        }
        let reading = this.reading.get_or_insert_with(|| {
            let file = this.spooled.file.clone();
            let mut chunk = vec![0; left.min(READ_SIZE as u64) as usize];
            spawn_blocking(move || file.read_exact_at(&mut chunk, at).map(|()| chunk))
        });
        let read = ready!(Pin::new(reading).poll(cx));
        this.reading = None;
        let chunk = read??;
        this.sent += chunk.len() as u64;
        Poll::Ready(Some(Ok(Frame::data(chunk.into()))))
    }
}

/// The bytes that are left to hand out.
struct Budget(AtomicU64);

/// A part of a [`Budget`], given back when dropped.
struct Reservation {
    budget: Arc<Budget>,
    size: u64,
}

impl Reservation {
    fn new(budget: &Arc<Budget>) -> Self {
        let budget = budget.clone();
        Self { budget, size: 0 }
    }

    fn grow_to(&mut self, size: u64) -> bool {
        let more = size.saturating_sub(self.size);
        let take = |left: u64| left.checked_sub(more);
        let granted = self.budget.0.fetch_update(Relaxed, Relaxed, take).is_ok();
        if granted {
            self.size += more;
        }
        granted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.size, Relaxed);
    }
}

/// Bytes that count against a budget for as long as anything refers to them.
struct Reserved(Bytes, #[expect(dead_code, reason = "held for its Drop")] Reservation);

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
