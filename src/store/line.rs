//! The operations that wait for a store. Those of writes that have been sent go first, so that no
//! backlog of new claims lapses a lease or keeps an answer from being stored.

use std::collections::VecDeque;

/// Of each kind.
const MAX_WAITING: usize = 16_384;

tokio::task_local! {
    static IS_AHEAD: ();
}

/// Has every operation of `work` go first, the reads that a change needs included.
pub fn ahead<F: Future>(work: F) -> impl Future<Output = F::Output> {
    IS_AHEAD.scope((), work)
}

/// Those that go first, and the rest.
pub struct Line<T>([VecDeque<T>; 2]);

impl<T> Line<T> {
    /// Gives it back if too many are waiting.
    pub fn push(&mut self, operation: T) -> Result<(), T> {
        let queue = &mut self.0[usize::from(IS_AHEAD.try_get().is_err())];
        if queue.len() == MAX_WAITING {
            return Err(operation);
        }
        queue.push_back(operation);
        Ok(())
    }

    pub fn pop(&mut self) -> Option<T> {
        self.0.iter_mut().find_map(VecDeque::pop_front)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }

    /// `key` must grow with each one that is pushed.
    pub fn remove<K: Ord>(&mut self, wanted: K, key: impl Fn(&T) -> K) -> Option<T> {
        self.0
            .iter_mut()
            .find_map(|queue| queue.remove(queue.binary_search_by_key(&wanted, &key).ok()?))
    }
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}
