//! Holds guarded bodies and their answers: in memory while the budget lasts, and otherwise in files
//! without a name, which no other user can open and which vanish with the process however it ends.

use std::{
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

pub use super::buffered::Buffered;
use super::{Body, Chunks, buffered::Spooled};
use crate::base::memory::{Allowance, Budget, FREE, Memory, tie};

/// A larger upload goes to a file even while there is memory, which many small ones need more.
const MAX_UPLOAD_IN_MEMORY: u64 = 1 << 20;
/// How much is gathered for each write to a file, while there is memory for it.
const WRITE_SIZE: u64 = 64 << 10;
/// An upload that brings less within `server.body_timeout` is a trickle. By default that is 68 bytes a second.
const LEAST_PROGRESS: u64 = 4 << 10;
const COPY_SIZE: usize = 64 << 10;

#[derive(Clone)]
pub struct Spool {
    folder: Arc<Path>,
    pub memory: Arc<Memory>,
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

/// A body on its way in.
pub struct Receiver<'s> {
    spool: &'s Spool,
    max_in_memory: u64,
    /// The bytes that must come within each period of allowed silence.
    least_progress: u64,
    file: Option<Spooled>,
    pending: Chunks,
    room: Option<Allowance>,
    trailers: Option<Box<HeaderMap>>,
}

impl Spool {
    pub fn new(folder: &Path, max_disk: u64, memory: Arc<Memory>) -> Self {
        Self { folder: folder.into(), memory, disk: Budget::new(max_disk) }
    }

    pub fn check(&self) -> io::Result<()> {
        tempfile::tempfile_in(&self.folder).map(drop)
    }

    pub fn for_upload(&self) -> Receiver<'_> {
        Receiver {
            max_in_memory: MAX_UPLOAD_IN_MEMORY,
            least_progress: LEAST_PROGRESS,
            ..self.for_answer()
        }
    }

    pub fn for_answer(&self) -> Receiver<'_> {
        Receiver {
            spool: self,
            max_in_memory: u64::MAX,
            least_progress: 0,
            file: None,
            pending: Chunks::default(),
            room: None,
            trailers: None,
        }
    }

    /// A copy that counts against the budget for bodies, if that has room.
    pub fn try_copy(&self, content: &[u8]) -> Option<Bytes> {
        let mut room = self.memory.bodies.allowance();
        room.grow_to(content.len() as u64).then(|| tie(Bytes::copy_from_slice(content), room))
    }

    /// For a body that its client may never read: itself if it is small, or else [`Self::try_copy`].
    pub fn try_keep(&self, body: &Bytes) -> Option<Bytes> {
        if body.len() as u64 <= FREE { Some(body.clone()) } else { self.try_copy(body) }
    }

    /// Blocks. Takes in what `input` gives, up to `limit` bytes.
    pub fn fill(&self, mut input: impl Read, limit: u64) -> Result<Buffered, ReceiveError> {
        let (mut receiver, mut chunk) = (self.for_upload(), vec![0; COPY_SIZE]);
        while let read @ 1.. = input.read(&mut chunk).map_err(|_| ReceiveError::Broken)? {
            receiver.pending.push(Bytes::copy_from_slice(&chunk[..read]));
            if receiver.size() > limit {
                return Err(ReceiveError::TooLarge);
            }
            if receiver.must_spill(0) {
                receiver.spill_now().map_err(ReceiveError::NoRoom)?;
            }
        }
        Ok(receiver.finish())
    }

    fn new_file(&self) -> io::Result<Spooled> {
        Ok(Spooled {
            file: tempfile::tempfile_in(&self.folder)?.into(),
            len: 0,
            room: self.disk.allowance(),
        })
    }
}

impl Receiver<'_> {
    /// Cancel safe: however it ends, [`Self::finish`] and what is left in `body` are the whole of it.
    pub async fn receive(
        &mut self,
        body: &mut Body,
        limit: u64,
        silence: Duration,
    ) -> Result<(), ReceiveError> {
        let (mut deadline, mut size_then) = (Instant::now() + silence, self.size());
        loop {
            if body.size_hint().lower().saturating_add(self.size()) > limit {
                return Err(ReceiveError::TooLarge);
            }
            if body.is_end_stream() {
                return Ok(());
            }
            let frame =
                timeout_at(deadline, body.frame()).await.map_err(|_| ReceiveError::Silent)?;
            let Some(frame) = frame else { return Ok(()) };
            match frame.map_err(|_| ReceiveError::Broken)?.into_data() {
                Ok(data) => self.pending.push(data),
                Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
            }
            let to_come = body.size_hint().lower();
            if self.must_spill(to_come) {
                Box::pin(self.spill(to_come)).await.map_err(ReceiveError::NoRoom)?;
            }
            if self.size() - size_then >= self.least_progress && !body.is_end_stream() {
                (deadline, size_then) = (Instant::now() + silence, self.size());
            }
        }
    }

    /// For a body that is being passed on at the same time.
    pub async fn push(&mut self, data: Bytes, limit: u64) -> Result<(), ReceiveError> {
        self.pending.push(data);
        if self.size() > limit {
            return Err(ReceiveError::TooLarge);
        } else if self.must_spill(0) {
            self.spill(0).await.map_err(ReceiveError::NoRoom)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Buffered {
        let memory = self.pending.take();
        let memory = if let Some(room) = self.room { tie(memory, room) } else { memory };
        Buffered { file: self.file.map(Arc::new), memory, trailers: self.trailers }
    }

    fn size(&self) -> u64 {
        self.file.as_ref().map_or(0, |file| file.len) + self.pending.len() as u64
    }

    /// Room is taken only for what has arrived, or a few slow clients could hold all of it by
    /// announcing large bodies.
    fn must_spill(&mut self, to_come: u64) -> bool {
        let (size, bodies) = (self.pending.len() as u64, &self.spool.memory.bodies);
        let least_size = self.size().saturating_add(to_come);
        let is_bound_for_file = self.file.is_some() || least_size > self.max_in_memory;
        // A body that is known to be large gathers nothing for free: hundreds may arrive at once.
        (size > 0 && least_size > FREE)
            && ((is_bound_for_file && size >= WRITE_SIZE)
                || !self.room.get_or_insert_with(|| bodies.allowance()).grow_to(size))
    }

    /// Moves what is pending to the file.
    async fn spill(&mut self, to_come: u64) -> io::Result<()> {
        if self.file.is_none() {
            let spool = self.spool.clone();
            self.file = Some(spawn_blocking(move || spool.new_file()).await??);
        }
        spawn_blocking(self.prepare_write(to_come)?).await??;
        self.note_written();
        Ok(())
    }

    fn spill_now(&mut self) -> io::Result<()> {
        if self.file.is_none() {
            self.file = Some(self.spool.new_file()?);
        }
        self.prepare_write(0)?()?;
        self.note_written();
        Ok(())
    }

    /// The bytes stay pending until they are written.
    fn prepare_write(
        &mut self,
        to_come: u64,
    ) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
        let size = self.size();
        let spooled = self.file.as_mut().filter(|_| to_come <= self.spool.disk.left());
        let spooled = spooled.and_then(|it| it.room.grow_to(size).then_some(it));
        let spooled = spooled.ok_or_else(|| io::Error::other("server.max_spool is used up"))?;
        let (file, at, data) = (spooled.file.clone(), spooled.len, self.pending.take());
        self.pending.push(data.clone());
        Ok(move || file.write_all_at(&data, at))
    }

    fn note_written(&mut self) {
        if let Some(file) = &mut self.file {
            file.len += self.pending.take().len() as u64;
        }
        self.room = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eighth_of_the_memory_takes_bodies_from_16_kib_to_1_mib() {
        const MIB: usize = 1 << 20;
        let spool = Spool::new(&std::env::temp_dir(), u64::MAX, Memory::new(16 << 20));
        let bodies = [MIB + 1, MIB, MIB, 16 << 10, (16 << 10) + 1]
            .map(|size| spool.fill(&vec![0; size][..], u64::MAX).unwrap());
        assert_eq!(
            bodies.each_ref().map(|it| it.file.is_some()),
            [true, false, false, false, true]
        );
    }
}
