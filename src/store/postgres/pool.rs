//! The connections. They are opened as needed, and an idle proxy keeps two. Where the server allows
//! few, all work shares them, so that checks and writes fare alike.

use std::{
    collections::VecDeque,
    ops::Deref,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, sleep},
};

use super::{connection::Connection, failure::Failure, server::Server};
use crate::base::sync::lock;

const MAX: usize = 8;
const KEPT: usize = 2;
/// How long one more than [`KEPT`] may go unused.
const IDLE_FOR: Duration = Duration::from_secs(10);
/// After a connection was refused, how long the others must do. Each refusal is in the server's log.
const MAKE_DO_FOR: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(25);
/// The limit of a statement that may have to walk over millions of dead rows, as a long snapshot keeps.
pub const WALK_LIMIT: Duration = Duration::from_secs(30);

pub struct Pool {
    pub server: Server,
    state: Mutex<State>,
    places: Arc<Semaphore>,
    /// Goes up when all open connections are to be replaced.
    generation: AtomicU64,
    /// Each open connection has a clone of the first, and each walk one of the second.
    open: Arc<()>,
    walks: Arc<()>,
}

#[derive(Default)]
struct State {
    /// The last to come back is the first to be taken, so that the others can time out.
    idle: Vec<(Lease, Instant)>,
    /// Kept for the checks, which must go on while batches hang. It is shared if no other can be had.
    reserved: Option<Lease>,
    waiting: VecDeque<oneshot::Sender<Lease>>,
    refused_at: Option<Instant>,
}

/// Closes its connection unless it is given back.
pub struct Lease {
    connection: Connection,
    generation: u64,
    /// Its limit, while it is lent for a walk.
    walk: Option<(Duration, Arc<()>)>,
    _open: Arc<()>,
    _place: OwnedSemaphorePermit,
}

/// How soon a connection beyond [`KEPT`] is used.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// At once, since a client waits.
    Urgent,
    /// Not for the moments in which an idle proxy's own chores coincide.
    Chore,
    /// A chore that may be slow.
    Walk,
}

impl Pool {
    pub fn new(server: Server) -> Arc<Self> {
        let places = Semaphore::new(MAX).into();
        let (state, generation, open, walks) = Default::default();
        Arc::new(Self { server, state, places, generation, open, walks })
    }

    pub async fn take(self: &Arc<Self>, need: Need) -> Result<Lease, Failure> {
        let lease = self.next(need).await?;
        Ok(Lease { walk: (need == Need::Walk).then(|| self.begin_walk()), ..lease })
    }

    /// One that leaves no connection to the writes is kept short. A write waits behind two at most,
    /// a listing and a purge, and so still has half of its time.
    fn begin_walk(&self) -> (Duration, Arc<()>) {
        let walk = self.walks.clone();
        let leaves_one = Arc::strong_count(&self.open) > Arc::strong_count(&walk);
        (if leaves_one { WALK_LIMIT } else { WALK_LIMIT.min(self.server.timeout / 4) }, walk)
    }

    /// The first connection that comes back or is opened.
    async fn next(self: &Arc<Self>, need: Need) -> Result<Lease, Failure> {
        let handed = {
            let mut state = lock(&self.state);
            state.idle.retain(|(lease, _)| self.is_usable(lease));
            let may_take = need == Need::Urgent || self.count() - state.idle.len() < KEPT;
            if let Some((lease, _)) = state.idle.pop_if(|_| may_take) {
                return Ok(lease);
            }
            let (sender, handed) = oneshot::channel();
            state.waiting.retain(|it| !it.is_closed());
            state.waiting.push_back(sender);
            handed
        };
        tokio::select! {
            biased;
            Ok(lease) = handed => Ok(lease),
            failure = self.open_more(need) => Err(failure),
        }
    }

    /// The one that was reserved, or else a new one if the server allows.
    pub async fn take_for_check(self: &Arc<Self>) -> Result<Lease, Failure> {
        if let Some(lease) = lock(&self.state).reserved.take().filter(|it| self.is_usable(it)) {
            return Ok(lease);
        }
        if let Some(place) = self.place(true) {
            match self.open(place).await {
                Err(cause) if !cause.is_timeout && self.count() > 0 => {}
                result => return result,
            }
        }
        self.take(Need::Urgent).await
    }

    pub fn reserve(&self, lease: Lease) {
        lock(&self.state).reserved = Some(lease).filter(|it| self.is_usable(it));
    }

    /// Ends only when there is no hope of a connection.
    async fn open_more(self: &Arc<Self>, need: Need) -> Failure {
        let (started, mut failure) = (Instant::now(), Failure::timeout());
        let patience = if need == Need::Urgent { Duration::ZERO } else { self.server.timeout / 4 };
        while started.elapsed() < self.server.connect_limit() {
            let has_waited = started.elapsed() >= patience;
            if let Some(lease) = self.spare(has_waited) {
                self.give_back(lease);
                sleep(LOOK_AGAIN).await;
                continue;
            }
            let Some(place) = self.place(has_waited) else {
                sleep(LOOK_AGAIN).await;
                continue;
            };
            // A task of its own finishes the login even if this caller is served sooner.
            let pool = self.clone();
            let opening = async move { pool.open(place).await.map(|lease| pool.give_back(lease)) };
            if let Ok(Err(cause)) = tokio::spawn(opening).await {
                if self.count() == 0 {
                    return cause;
                }
                failure = cause;
            }
        }
        failure
    }

    fn place(&self, has_waited: bool) -> Option<OwnedSemaphorePermit> {
        let (state, count) = (lock(&self.state), self.count());
        let may_open = count == 0 || (!state.was_refused() && (count < KEPT || has_waited));
        may_open.then(|| self.places.clone().try_acquire_owned().ok())?
    }

    /// One that is open, but has been held back so far.
    fn spare(&self, has_waited: bool) -> Option<Lease> {
        let mut state = lock(&self.state);
        let (idle, was_refused) = (state.idle.pop_if(|_| has_waited), state.was_refused());
        idle.map(|(lease, _)| lease).or_else(|| state.reserved.take_if(|_| was_refused))
    }

    async fn open(&self, _place: OwnedSemaphorePermit) -> Result<Lease, Failure> {
        let generation = self.generation.load(Relaxed);
        let connected = self.server.connect().await;
        lock(&self.state).refused_at = connected.is_err().then(Instant::now);
        Ok(Lease {
            connection: connected?,
            generation,
            walk: None,
            _open: self.open.clone(),
            _place,
        })
    }

    pub fn give_back(&self, mut lease: Lease) {
        lease.walk = None;
        let mut state = lock(&self.state);
        if !self.is_usable(&lease) {
            return;
        }
        while let Some(waiter) = state.waiting.pop_front() {
            let Err(unwanted) = waiter.send(lease) else { return };
            lease = unwanted;
        }
        state.idle.push((lease, Instant::now()));
    }

    pub fn is_usable(&self, lease: &Lease) -> bool {
        !lease.client.is_closed() && lease.generation == self.generation.load(Relaxed)
    }

    /// For when the server's name may have moved to another machine.
    pub fn replace_all(&self) {
        self.generation.fetch_add(1, Relaxed);
        let mut state = lock(&self.state);
        (state.idle, state.reserved) = Default::default();
    }

    /// Closes those that are not needed any more.
    pub fn shrink(&self) {
        let idle = &mut lock(&self.state).idle;
        idle.retain(|(lease, _)| self.is_usable(lease));
        let unused = idle.iter().take_while(|(_, since)| since.elapsed() > IDLE_FOR).count();
        idle.drain(..unused.min(self.count().saturating_sub(KEPT)));
    }

    /// Those that are open, or being opened.
    fn count(&self) -> usize {
        MAX - self.places.available_permits()
    }
}

impl State {
    fn was_refused(&self) -> bool {
        self.refused_at.is_some_and(|at| at.elapsed() < MAKE_DO_FOR)
    }
}

impl Lease {
    /// How long its statements may run, if not as long as usual.
    pub fn limit(&self) -> Option<Duration> {
        self.walk.as_ref().map(|(limit, _)| *limit)
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}
