//! What the sweeping replica knows of the held writes, and which to read next. No I/O.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::census::Census;
use crate::{
    base::digest::{CallId, RecordId},
    request::Route,
    store::Place,
};

/// Beyond this many, the gauges stop counting and the oldest are looked up first.
pub const MAX_TRACKED: usize = 100_000;
/// A place can outlast its record, so each is read again after this long, or longer if there are many.
const MIN_REREAD_AFTER: Duration = Duration::from_secs(30);
const REREADS_PER_SECOND: u32 = 100;

#[derive(Default)]
pub struct Tracker {
    places: BTreeMap<RecordId, Tracked>,
    /// Counts the walks through the whole index.
    walk: u64,
    has_walked: bool,
    /// Whether every place has been listed and read at some time.
    has_caught_up: bool,
}

struct Tracked {
    due: u64,
    /// The last walk during which it was listed.
    walk: u64,
    /// `None` until it has been read at this place.
    next_read: Option<Instant>,
    held: Option<Held>,
}

/// What the last read of a held record showed.
pub struct Held {
    pub call: CallId,
    pub route: Arc<Route>,
    pub read_at: Instant,
    /// Both as they were at `read_at`.
    pub age: Duration,
    pub left: Duration,
    pub next_lookup: Option<Instant>,
    /// Whether it has been marked and is in the history.
    pub is_reported: bool,
    /// Whether it keeps a lookup that this replica lacks the route or the key for.
    pub is_foreign: bool,
}

/// What a read has found at a place.
pub enum Seen {
    Held(Held),
    /// Its lease has been renewed, or may yet be.
    Running,
    Unreadable,
    Gone,
    /// The read has failed.
    Nothing,
}

impl Tracker {
    pub fn begin_walk(&mut self) {
        self.walk += 1;
    }

    /// Of a record's places, the later counts.
    pub fn listed(&mut self, places: &[Place]) {
        for &Place { due, id } in places {
            let (walk, has_room) = (self.walk, self.places.len() < MAX_TRACKED);
            match self.places.get_mut(&id) {
                Some(it) if due > it.due => (it.due, it.walk, it.next_read) = (due, walk, None),
                Some(it) => it.walk = walk,
                None if has_room => {
                    self.places.insert(id, Tracked { due, walk, next_read: None, held: None });
                }
                None => {}
            }
        }
    }

    /// Forgets what the walk has not come across, if every shard has answered.
    pub fn end_walk(&mut self, is_whole: bool) {
        self.places.retain(|_, it| it.walk == self.walk || !is_whole);
        self.has_walked |= is_whole;
    }

    /// Those that are not counted yet come first, and of them the newest, so that no backlog delays
    /// the noticing of a crash.
    pub fn next_reads(&self, limit: usize) -> Vec<RecordId> {
        let now = Some(Instant::now());
        let mut due = Vec::from_iter(self.places.iter().filter(|(_, it)| it.next_read <= now));
        due.sort_unstable_by_key(|&(id, it)| {
            (it.held.is_some(), it.next_read, Reverse(it.due), id)
        });
        due.into_iter().take(limit).map(|(&id, _)| id).collect()
    }

    /// How long it takes to read every place, at the rate of rereads.
    pub fn lap(&self) -> Duration {
        Duration::from_secs(self.places.len() as u64) / REREADS_PER_SECOND
    }

    pub fn place(&self, id: RecordId) -> Option<Place> {
        self.places.get(&id).map(|it| Place { due: it.due, id })
    }

    /// Takes the place as it was before the read. Returns whether it is to be given up.
    pub fn read(&mut self, Place { due, id }: Place, seen: Seen) -> bool {
        let reread_after = self.lap().max(MIN_REREAD_AFTER);
        // A later place may be that of a write which the read has missed.
        let Some(it) = self.places.get_mut(&id).filter(|it| it.due == due) else { return false };
        let (wait, held) = match seen {
            Seen::Held(held) if held.is_reported => (held.left.min(reread_after), Some(held)),
            Seen::Held(held) => (Duration::ZERO, Some(held)),
            Seen::Running => (Duration::ZERO, None),
            Seen::Unreadable => (reread_after, None),
            Seen::Nothing => (Duration::ZERO, it.held.take()),
            Seen::Gone => return self.places.remove(&id).is_some(),
        };
        (it.next_read, it.held) = (Some(Instant::now() + wait), held);
        false
    }

    pub fn held(&self, id: RecordId) -> Option<&Held> {
        self.places.get(&id)?.held.as_ref()
    }

    /// The longest overdue come first.
    pub fn due_lookups(&self) -> Vec<RecordId> {
        let now = Instant::now();
        let due_at = |it: &Tracked| it.held.as_ref()?.next_lookup.filter(|&at| at <= now);
        let mut due =
            Vec::from_iter(self.places.iter().filter_map(|(&id, it)| Some((due_at(it)?, id))));
        due.sort_unstable();
        due.into_iter().map(|(_, id)| id).collect()
    }

    /// Leaves a record's lookup alone until it is read again, after `wait`.
    pub fn put_off(&mut self, id: RecordId, wait: Duration) {
        if let Some(Tracked { next_read, held: Some(held), .. }) = self.places.get_mut(&id) {
            (*next_read, held.next_lookup) = (Some(Instant::now() + wait), None);
        }
    }

    /// No less than `earlier`, until this tracker has caught up.
    pub fn census(&mut self, earlier: &Census) -> Census {
        let (mut census, mut counts) = (Census::default(), BTreeMap::<&str, i64>::new());
        for held in self.places.values().filter_map(|it| it.held.as_ref()) {
            let since = held.read_at.elapsed();
            let Some(left) = held.left.checked_sub(since).map(|it| it.as_secs()) else { continue };
            *counts.entry(&held.route.label).or_default() += 1;
            census.oldest = census.oldest.max((held.age + since).as_secs());
            census.soonest = Some(census.soonest.map_or(left, |it| it.min(left)));
        }
        census.held = counts.into_iter().map(|(route, count)| (route.into(), count)).collect();
        if !self.has_caught_up {
            let is_read = |it: &Tracked| it.next_read.is_some() || it.held.is_some();
            self.has_caught_up = self.has_walked && self.places.values().all(is_read);
        }
        if self.has_caught_up { census } else { census.at_least(earlier) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(number: u8) -> Place {
        Place { due: number.into(), id: RecordId([number; 16]) }
    }

    #[test]
    fn a_new_place_is_read_before_any_backlog_and_each_gets_its_turn() {
        let mut tracker = Tracker::default();
        tracker.listed(&[1, 2, 3].map(place));
        assert_eq!(tracker.next_reads(1), [place(3).id]);
        tracker.read(place(3), Seen::Running);
        tracker.read(place(2), Seen::Unreadable);
        tracker.listed(&[place(9)]);
        assert_eq!(tracker.next_reads(9), [9, 1, 3].map(|number| place(number).id));
    }

    #[test]
    fn only_a_whole_walk_forgets_and_the_earlier_count_stands_until_all_is_read() {
        let earlier = Census { held: [("route".into(), 7)].into(), ..Census::default() };
        let mut tracker = Tracker::default();
        tracker.listed(&[1, 2].map(place));
        for (is_whole, count) in [(false, 2), (true, 1)] {
            tracker.begin_walk();
            tracker.listed(&[place(2)]);
            tracker.end_walk(is_whole);
            assert_eq!(tracker.next_reads(9).len(), count);
            assert_eq!(tracker.census(&earlier).held, earlier.held);
        }
        assert!(tracker.read(place(2), Seen::Gone));
        assert!(tracker.census(&earlier).held.is_empty());
    }

    #[test]
    fn a_place_that_is_listed_during_a_read_outlasts_it() {
        let (mut tracker, later) = (Tracker::default(), Place { due: 9, ..place(1) });
        tracker.listed(&[place(1), later]);
        assert!(!tracker.read(place(1), Seen::Gone));
        assert_eq!(tracker.next_reads(1), [later.id]);
    }

    #[test]
    fn the_oldest_hundred_thousand_are_tracked_and_a_later_one_once_there_is_room() {
        let place =
            |number: u64| Place { due: number, id: RecordId(u128::from(number).to_be_bytes()) };
        let (mut tracker, last) = (Tracker::default(), place(100_000));
        tracker.listed(&Vec::from_iter((0..=100_000).map(place)));
        assert_eq!((tracker.places.len(), tracker.place(last.id)), (100_000, None));
        tracker.read(place(0), Seen::Gone);
        tracker.listed(&[last]);
        assert_eq!(tracker.next_reads(1), [last.id]);
    }
}
