//! Counts guarded writes, to limit them and to wait for them in a drain.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use prometheus::IntGauge;
use tokio::sync::Notify;

use crate::base::sync::lock;

pub struct InFlight {
    limit: usize,
    tickets: Mutex<Tickets>,
    oldest_left: Notify,
    gauge: IntGauge,
    is_draining: AtomicBool,
    drain_begun: Notify,
}

#[derive(Default)]
struct Tickets {
    next: u64,
    open: BTreeSet<u64>,
}

/// One write's place, given up when it is dropped.
pub struct Ticket(Arc<InFlight>, u64);

impl InFlight {
    pub fn new(limit: usize, gauge: IntGauge) -> Arc<Self> {
        Arc::new(Self {
            limit,
            tickets: Mutex::default(),
            oldest_left: Notify::new(),
            gauge,
            is_draining: AtomicBool::new(false),
            drain_begun: Notify::new(),
        })
    }

    /// `None` at the limit.
    pub fn enter(self: &Arc<Self>) -> Option<Ticket> {
        let mut tickets = lock(&self.tickets);
        (tickets.open.len() < self.limit).then(|| self.issue(&mut tickets))
    }

    /// For a write that was let in before, and must be finished whatever the limit.
    pub fn reenter(self: &Arc<Self>) -> Ticket {
        self.issue(&mut lock(&self.tickets))
    }

    fn issue(self: &Arc<Self>, tickets: &mut Tickets) -> Ticket {
        let number = tickets.next;
        tickets.next += 1;
        tickets.open.insert(number);
        self.gauge.inc();
        Ticket(self.clone(), number)
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    /// For one waiter.
    pub async fn drain_begun(&self) {
        self.drain_begun.notified().await;
    }

    /// Turns the proxy unready, and waits for the writes that are in flight now, not for later ones.
    pub async fn drain(&self) {
        self.is_draining.store(true, Relaxed);
        self.drain_begun.notify_one();
        let later = lock(&self.tickets).next;
        loop {
            let left = pin!(self.oldest_left.notified());
            if (lock(&self.tickets).open.first()).is_none_or(|&oldest| oldest >= later) {
                return;
            }
            left.await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Self(in_flight, number) = self;
        let mut tickets = lock(&in_flight.tickets);
        let was_oldest = tickets.open.first() == Some(number);
        tickets.open.remove(number);
        drop(tickets);
        in_flight.gauge.dec();
        if was_oldest {
            in_flight.oldest_left.notify_waiters();
        }
    }
}
