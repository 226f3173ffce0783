//! Keeps long parsing off the threads that serve requests and renew leases.

use std::io;

use tokio::{
    sync::Semaphore,
    task::{spawn_blocking, yield_now},
    time::timeout,
};

use super::memory::{MAX_WAIT, SMALL};

/// Up to this size, JSON, XML or a form is parsed in well under a millisecond.
pub const QUICK: u64 = 16 << 10;

/// More parsers would take the processor from the serving threads, and the spool's threads from the
/// spool. A large body never holds up a small one.
static SMALL_TURNS: Semaphore = Semaphore::const_new(2);
static LARGE_TURNS: Semaphore = Semaphore::const_new(1);

/// For a body that is parsed on a serving thread, and takes longer than the rest of its request. With
/// thousands of them ready, a store's reply would be read only after they had all been parsed. So they
/// wait here instead, and the sockets are looked at after every second one.
pub async fn take_turn() {
    static TURNS: Semaphore = Semaphore::const_new(2);
    let _turn = TURNS.acquire().await;
    yield_now().await;
}

/// Runs `work` on `size` bytes at once if they are few, and otherwise as [`offload`] does.
pub async fn offload_if_large<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    if size as u64 <= QUICK { Ok(work()) } else { offload(size as u64, work).await }
}

/// Runs `work` on `size` bytes on another thread, in its turn.
pub async fn offload<T: Send + 'static>(
    size: u64,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let turns = if size <= SMALL { &SMALL_TURNS } else { &LARGE_TURNS };
    let turn = timeout(MAX_WAIT, turns.acquire())
        .await
        .map_err(|_| io::Error::other("the parsers have been busy for a minute"))?;
    let running = spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    Ok(running.await?)
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use futures_util::FutureExt;
    use tokio::{io::AsyncReadExt, net::UnixStream, task::JoinSet};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_large_body_waits_a_minute_for_a_parser() {
        let (_busy, started) = (LARGE_TURNS.acquire().await, tokio::time::Instant::now());
        assert!(offload(SMALL + 1, || ()).await.is_err());
        assert_eq!(started.elapsed().as_secs(), 60);
    }

    #[tokio::test]
    async fn a_socket_is_read_while_many_bodies_wait_for_their_turns() {
        let (mut near, store) = UnixStream::pair().unwrap();
        socket2::SockRef::from(&store).send(b"+OK").unwrap();
        let (mut bodies, parsed) = (JoinSet::new(), Arc::new(AtomicUsize::new(0)));
        let seen = parsed.clone();
        let reading = tokio::spawn(async move { near.read_u8().await.map(|_| seen.load(Relaxed)) });
        for parsed in std::iter::repeat_n(parsed, 1000) {
            bodies.spawn(take_turn().map(move |()| parsed.fetch_add(1, Relaxed)));
        }
        assert!(reading.await.unwrap().unwrap() < 10);
        assert_eq!(bodies.join_all().await.len(), 1000);
    }
}
