//! Bounds the memory of HTTP/2 streams, of which one connection can open hundreds, and of what a request
//! keeps of a batch's calls.
//!
//! A connection's first stream counts as part of it, as an HTTP/1.1 request does. Each further one
//! needs a seat. When there is none, the oldest unfinished upload gives up its own, so that a client
//! that opens uploads without end keeps nobody out.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body as HttpBody, SizeHint};
use tokio_util::sync::CancellationToken;

use crate::base::{
    BoxError,
    body::{Body, NextFrame},
    memory::{Allowance, Budget},
    sync::lock,
};

/// A small body, the stream's task and its upstream connection. Its head comes on top.
const STREAM_SIZE: u64 = 28 << 10;
/// What a header line takes besides its text.
const LINE_SIZE: u64 = 128;

pub struct Seats {
    budget: Arc<Budget>,
    /// Batches have no more than half, so that they leave the rest to streams.
    batches: Arc<Budget>,
    total: u64,
    uploads: Mutex<Uploads>,
}

/// Those that are unfinished, by age.
#[derive(Default)]
struct Uploads {
    next: u64,
    open: BTreeMap<u64, Seat>,
}

/// Given back when its last clone is dropped.
#[derive(Clone)]
pub struct Seat(Arc<Taken>);

struct Taken {
    room: Mutex<Option<Allowance>>,
    evicted: CancellationToken,
    /// A clone of its connection's, if it is that one's first stream.
    _first: Option<Arc<()>>,
}

/// Keeps an upload among those that may be evicted, until it is dropped.
pub struct Unfinished {
    seats: Arc<Seats>,
    number: u64,
    seat: Seat,
}

struct Arriving {
    body: Body,
    upload: Option<Arc<Unfinished>>,
}

impl Seats {
    pub fn new(budget: Arc<Budget>) -> Arc<Self> {
        let total = budget.left();
        Arc::new(Self { budget, batches: Budget::new(total / 2), total, uploads: Mutex::default() })
    }

    /// `connection` has a clone while its first stream lasts. `None` if all seats are in real use.
    pub fn take(
        &self,
        connection: &Arc<()>,
        (head_size, lines): (usize, usize),
        is_guarded: bool,
    ) -> Option<Seat> {
        let first = (Arc::strong_count(connection) == 1).then(|| connection.clone());
        let size = STREAM_SIZE + 2 * head_size as u64 + LINE_SIZE * lines as u64;
        let room = if first.is_some() { None } else { Some(self.make_room(size, is_guarded)?) };
        Some(Seat(Arc::new(Taken {
            room: room.into(),
            evicted: CancellationToken::new(),
            _first: first,
        })))
    }

    /// Room for what a request keeps of its message. One that is larger than the batches' half has
    /// that alone. One that can do without it ends no upload, and leaves a quarter to the others.
    pub fn for_message(&self, size: u64, is_needed: bool) -> Option<[Allowance; 2]> {
        let size = size.min(self.total / 2);
        let spare = if is_needed { 0 } else { self.total / 4 };
        let take = |budget: &Arc<Budget>| {
            let mut room = budget.allowance();
            (budget.left() >= size + spare && room.grow_to(size)).then_some(room)
        };
        let of_batches = take(&self.batches)?;
        Some([of_batches, if is_needed { self.make_room(size, true) } else { take(&self.budget) }?])
    }

    fn make_room(&self, size: u64, is_guarded: bool) -> Option<Allowance> {
        let mut room = self.budget.allowance();
        // Streams that only pass through leave an eighth to guarded writes.
        while !((is_guarded || self.budget.left() > self.total / 8) && room.grow_to(size)) {
            // Under the lock, so that an upload either ends or is evicted.
            let mut uploads = lock(&self.uploads);
            let (_, Seat(oldest)) = uploads.open.pop_first()?;
            oldest.evicted.cancel();
            lock(&oldest.room).take();
        }
        Some(room)
    }

    /// The body fails if its seat is taken from it before its end.
    pub fn watch(self: &Arc<Self>, seat: &Seat, body: &mut Body) -> Option<Arc<Unfinished>> {
        (!body.is_end_stream() && lock(&seat.0.room).is_some()).then_some(())?;
        let mut uploads = lock(&self.uploads);
        let number = uploads.next;
        uploads.next += 1;
        uploads.open.insert(number, seat.clone());
        let upload = Arc::new(Unfinished { seats: self.clone(), number, seat: seat.clone() });
        *body = Body::new(Arriving { body: std::mem::take(body), upload: Some(upload.clone()) });
        Some(upload)
    }
}

impl Unfinished {
    pub async fn evicted(&self) {
        self.seat.0.evicted.cancelled().await;
    }

    /// From now on it keeps its seat. `false` if it has lost that already.
    pub fn settle(&self) -> bool {
        lock(&self.seats.uploads).open.remove(&self.number);
        !self.seat.0.evicted.is_cancelled()
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.settle();
    }
}

impl HttpBody for Arriving {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        let lost = || Poll::Ready(Some(Err("the upload has lost its seat".into())));
        if self.upload.as_ref().is_some_and(|it| it.seat.0.evicted.is_cancelled()) {
            return lost();
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let is_last = frame.is_none() || self.body.is_end_stream();
        match self.upload.take_if(|_| is_last) {
            Some(upload) if !upload.settle() => lost(),
            _ => Poll::Ready(frame),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.upload.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_that_can_do_without_room_leave_some_to_those_that_cannot() {
        let seats = Seats::new(Budget::new(1600));
        let all =
            |is_needed| Vec::from_iter(std::iter::from_fn(|| seats.for_message(100, is_needed)));
        let (passing, guarded) = (all(false), all(true));
        assert_eq!((passing.len(), guarded.len(), seats.budget.left()), (4, 4, 800));
    }
}
