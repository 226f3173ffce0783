//! A proxy's recent writes, to put back on a primary that has lost them. No I/O.
//!
//! A write is put back only over what it replaced the first time. So that "nothing" can be told
//! from "deleted since", each deletion leaves a tombstone: the deleted revision, kept for a while.
//! Proxies may then repair in any order, each trying again until the others have had their turn.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;

use super::{Due, Put, RecordId, Revision};
use crate::base::{memory, revision::revision_of};

/// Longer than any automatic failover takes.
pub const MAX_AGE: Duration = Duration::from_secs(120);
/// A tombstone outlasts every entry that it must stop.
pub const TOMBSTONE_TTL: Duration = Duration::from_secs(180);
/// What an entry takes besides its value.
const OVERHEAD: usize = 192;

pub struct Journal {
    /// Large answers are kept apart, so that they push out no claims.
    logs: [Log; 2],
    log_size: usize,
}

#[derive(Default)]
struct Log {
    entries: VecDeque<Entry>,
    size: usize,
}

/// A write that the store has confirmed.
#[derive(Clone)]
pub struct Entry {
    pub id: RecordId,
    pub over: Slot,
    /// `None` for a deletion.
    pub put: Option<Put>,
    pub at: Instant,
}

/// What is at an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slot {
    Value(Revision),
    Empty { tombstone: Option<Revision> },
}

/// A run of writes to one address, each over the last.
pub struct Repair {
    last: Entry,
    replaces: Vec<Slot>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Done,
    /// What is there is newer, or another proxy has yet to put back what came before.
    Wait,
    Write,
}

impl Journal {
    pub fn new(size: usize) -> Self {
        Self { logs: Default::default(), log_size: size / 2 }
    }

    /// Returns the age of the youngest entry that had to make room.
    pub fn push(&mut self, mut entry: Entry) -> Option<Duration> {
        // A value that is written over itself, to index it, would seem to have been replaced.
        if entry.revision().is_some_and(|revision| entry.over == Slot::Value(revision)) {
            return None;
        }
        let is_large = entry.size() > memory::FREE as usize;
        // A small value's buffer may be twice its length, and only its length is counted.
        if let Some(put) = entry.put.as_mut().filter(|_| !is_large) {
            put.value = Bytes::copy_from_slice(&put.value);
        }
        let (now, log) = (entry.at, &mut self.logs[usize::from(is_large)]);
        log.size += entry.size();
        log.entries.push_back(entry);
        let mut age = None;
        while let Some(oldest) =
            log.entries.pop_front_if(|it| log.size > self.log_size || now - it.at > MAX_AGE)
        {
            log.size -= oldest.size();
            age = Some(now - oldest.at);
        }
        age
    }

    /// The newest first. Entries are chained by their revisions, since tasks may have noted them
    /// in another order than the store applied them.
    pub fn repairs(&self) -> Vec<Repair> {
        let entries = || {
            self.logs.iter().flat_map(|log| &log.entries).filter(|it| it.at.elapsed() <= MAX_AGE)
        };
        let by_revision: HashMap<_, _> =
            entries().filter_map(|it| Some((it.revision()?, it))).collect();
        let replaced: HashSet<_> = entries().filter_map(|it| it.over.revision()).collect();
        let repair = |last: &Entry| {
            let earlier = |it: &&Entry| by_revision.get(&it.over.revision()?).copied();
            let chain = std::iter::successors(Some(last), earlier).take(by_revision.len() + 1);
            Repair { last: last.clone(), replaces: chain.map(|it| it.over).collect() }
        };
        let ends = entries().filter(|it| it.revision().is_none_or(|it| !replaced.contains(&it)));
        let mut repairs: Vec<_> = ends.map(repair).collect();
        repairs.sort_by_key(|repair| std::cmp::Reverse(repair.last.at));
        repairs
    }
}

impl Entry {
    fn size(&self) -> usize {
        OVERHEAD + self.put.as_ref().map_or(0, |put| put.value.len())
    }

    fn revision(&self) -> Option<Revision> {
        self.put.as_ref().map(|put| revision_of(&put.value))
    }
}

impl Slot {
    fn revision(self) -> Option<Revision> {
        match self {
            Self::Value(revision) => Some(revision),
            Self::Empty { .. } => None,
        }
    }
}

impl Repair {
    pub fn id(&self) -> RecordId {
        self.last.id
    }

    /// What the address should have.
    pub fn goal(&self) -> Slot {
        self.last
            .revision()
            .map_or(Slot::Empty { tombstone: self.last.over.revision() }, Slot::Value)
    }

    /// The tombstone, if it is a deletion.
    pub fn replaced(&self) -> Revision {
        self.last.over.revision().unwrap_or_default()
    }

    /// With the time to live that it has left.
    pub fn put(&self) -> Option<Put> {
        let (Put { value, ttl, due }, age) = (self.last.put.clone()?, self.last.at.elapsed());
        let due = due.map(|due| match due {
            Due::In(millis) => Due::In(millis - age.as_millis() as i64),
            at => at,
        });
        Some(Put { value, ttl: ttl.map(|ttl| ttl.saturating_sub(age)), due })
    }

    pub fn step(&self, found: Slot) -> Step {
        if found == self.goal() || self.put().is_some_and(|put| put.ttl == Some(Duration::ZERO)) {
            Step::Done
        } else if self.replaces.contains(&found) || found == (Slot::Empty { tombstone: None }) {
            Step::Write
        } else {
            Step::Wait
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_was_written_over_itself_is_still_put_back() {
        let put = Put { value: "held".into(), ttl: None, due: None };
        let (unused, stored) =
            (Slot::Empty { tombstone: None }, Slot::Value(revision_of(&put.value)));
        let mut journal = Journal::new(1 << 20);
        for over in [unused, stored] {
            journal.push(Entry {
                id: RecordId([0; 16]),
                over,
                put: Some(put.clone()),
                at: Instant::now(),
            });
        }
        let repairs = journal.repairs();
        assert_eq!((repairs.len(), repairs[0].step(unused)), (1, Step::Write));
    }
}
