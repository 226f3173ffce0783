//! Small tools for tasks and what they share.

use std::{
    collections::HashMap,
    hash::Hash,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::OnceCell;

/// No lock here guards data that a panic could leave half changed, so poison is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `Box::pin`, for the futures of every request. It allocates first, so that kilobytes of state that
/// are not in use yet need not be copied from the stack.
pub fn pinned<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}

/// Lets concurrent callers that need the same thing share one piece of work.
pub struct SingleFlight<K, V>(Mutex<HashMap<K, Arc<OnceCell<V>>>>);

impl<K: Copy + Eq + Hash, V: Clone> SingleFlight<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// If the caller that is doing the work is cancelled, the next one starts it again.
    pub async fn run(&self, key: K, work: impl Future<Output = V>) -> V {
        let cell = lock(&self.0).entry(key).or_default().clone();
        let member = Member { flights: self, key, cell };
        member.cell.get_or_init(|| work).await.clone()
    }
}

struct Member<'a, K: Eq + Hash, V> {
    flights: &'a SingleFlight<K, V>,
    key: K,
    cell: Arc<OnceCell<V>>,
}

impl<K: Eq + Hash, V> Drop for Member<'_, K, V> {
    fn drop(&mut self) {
        let mut flights = lock(&self.flights.0);
        // Let go of under the lock, so that exactly one member finds itself the last.
        let cell = std::mem::take(&mut self.cell);
        let is_current = (flights.get(&self.key)).is_some_and(|known| Arc::ptr_eq(known, &cell));
        if is_current && (cell.initialized() || Arc::strong_count(&cell) == 2) {
            flights.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, time::Duration};

    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_is_shared_taken_over_and_then_forgotten() {
        let (flights, second) = (SingleFlight::new(), Duration::from_secs(1));
        let slow = |value| async move {
            sleep(second).await;
            value
        };
        let results = tokio::join!(
            biased;
            timeout(second, flights.run((), pending())),
            flights.run((), slow(2)),
            flights.run((), slow(3)),
        );
        assert_eq!((results.0.ok(), results.1, results.2), (None, 2, 2));
        assert!(timeout(second, flights.run((), pending())).await.is_err());
        assert!(lock(&flights.0).is_empty());
    }
}
