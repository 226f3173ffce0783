//! Proxies write to a primary, a replica takes over at any point of that history, and each proxy
//! repairs from its own journal, all at once and in any order.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::world::World;
use crate::{
    base::{digest::RecordId, revision::revision_of},
    store::{
        Put,
        journal::{Entry, Journal, Repair, Slot, Step},
    },
};

const PROXIES: usize = 3;
const WRITES: usize = 14;
const UNUSED: Slot = Slot::Empty { tombstone: None };

type Primary = BTreeMap<RecordId, Slot>;

#[tokio::test(start_paused = true)]
async fn the_promises_hold_across_a_failover() {
    for seed in 0..super::seeds() * 4 {
        let world = World::new(seed, false);
        let (history, mut journals) = write(&world);
        let replicated = world.below(history.len() as u64) as usize;
        let is_one_dead = seed % 3 == 0;
        if is_one_dead {
            journals.pop();
        }
        let repaired = repair(&world, history[replicated].clone(), &journals);
        for (id, last) in &history[WRITES] {
            let slot = |primary: &Primary| *primary.get(id).unwrap_or(&UNUSED);
            let found = slot(&repaired);
            let is_no_older = history[replicated..].iter().any(|then| slot(then) == found);
            world.require(is_no_older, "a repair revived or overwrote a record", (id, found));
            let are_both_empty = matches!((found, last), (Slot::Empty { .. }, Slot::Empty { .. }));
            world.require(
                is_one_dead || found == *last || are_both_empty,
                "a failover lost a write",
                (id, found),
            );
        }
        world.finish();
    }
}

/// The primary before the first write and after each.
fn write(world: &World) -> (Vec<Primary>, Vec<Journal>) {
    let (mut history, mut entries) = (vec![Primary::new()], Vec::new());
    for number in 0..WRITES {
        let (mut primary, id) = (history[number].clone(), RecordId([world.below(2) as u8; 16]));
        let over = *primary.get(&id).unwrap_or(&UNUSED);
        let put = Put { value: vec![number as u8].into(), ttl: None, due: None };
        let (slot, put) = match over {
            Slot::Value(revision) if world.below(3) == 0 => {
                (Slot::Empty { tombstone: Some(revision) }, None)
            }
            _ => (Slot::Value(revision_of(&put.value)), Some(put)),
        };
        primary.insert(id, slot);
        history.push(primary);
        entries.push(Entry { id, over, put, at: Instant::now() });
    }
    let mut journals: Vec<_> = (0..PROXIES).map(|_| Journal::new(1 << 20)).collect();
    while !entries.is_empty() {
        let entry = entries.swap_remove(world.below(entries.len() as u64) as usize);
        journals[world.below(PROXIES as u64) as usize].push(entry);
    }
    (history, journals)
}

fn repair(world: &World, mut primary: Primary, journals: &[Journal]) -> Primary {
    let mut left: Vec<Repair> = journals.iter().flat_map(Journal::repairs).collect();
    loop {
        let step = |repair: &Repair| repair.step(*primary.get(&repair.id()).unwrap_or(&UNUSED));
        let ready: Vec<_> =
            (0..left.len()).filter(|&index| step(&left[index]) != Step::Wait).collect();
        if ready.is_empty() {
            return primary;
        }
        let repair = left.swap_remove(ready[world.below(ready.len() as u64) as usize]);
        primary.insert(repair.id(), repair.goal());
    }
}
