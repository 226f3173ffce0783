//! Replicas add to one tally, over a store that loses, repeats and delays their operations.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{
    run_paused, seeds,
    world::{Process, World},
};
use crate::{
    fleet::Totals,
    ledger::{
        Environment,
        tally::{Sum, Tally},
    },
    record::DAY,
    telemetry::Metrics,
};

#[derive(Default, Deserialize, Serialize)]
struct Count<const SHARDS: u64>(u64);

impl<const SHARDS: u64> Sum for Count<SHARDS> {
    const NAME: &str = "count";
    const DAYS: u64 = 2;
    const SHARDS: u64 = SHARDS;

    fn add(&mut self, other: &Self) {
        self.0 += other.0;
    }
}

async fn total<const SHARDS: u64>(world: &Arc<World>) -> u64 {
    let reader = Tally::<Process, Count<SHARDS>>::new(world.replica().holds.ledger.clone());
    reader.fold(0, |total, _, more| *total += more.0).await.unwrap()
}

#[test]
fn a_count_is_added_once_whatever_becomes_of_replies() {
    for seed in 0..seeds() / 5 {
        run_paused(async {
            let world = World::new(seed, false);
            let writer = |_| {
                let replica = world.replica();
                (Tally::new(replica.holds.ledger.clone()), replica)
            };
            // Each counts in a byte of its own.
            let (writers, mut added) = ([0, 1, 2].map(writer), [0_u8; 3]);
            for _ in 0..20 {
                let index = world.below(3) as usize;
                let (tally, replica) = &writers[index];
                tally.add(Count::<1>(1 << (8 * index)));
                added[index] += 1;
                replica.process.run(tally.flush()).await;
                sleep(world.up_to(3_000)).await;
            }
            world.stop_faults();
            sleep(Duration::from_secs(60)).await;
            let mut is_alive = Vec::new();
            for (tally, replica) in &writers {
                is_alive.push(replica.process.run(tally.flush()).await.is_some());
            }
            let stored = total::<1>(&world).await.to_le_bytes();
            for (index, is_alive) in is_alive.into_iter().enumerate() {
                world.require(stored[index] <= added[index], "a count was added twice", index);
                world.require(
                    stored[index] >= added[index] || !is_alive,
                    "a count was lost",
                    index,
                );
            }
            world.finish();
        });
    }
}

#[test]
fn five_hundred_replicas_flush_at_once_and_old_days_go() {
    run_paused(async {
        let world = World::calm(Duration::from_secs(20_000 * DAY), 2);
        let tally = |_| Tally::new(world.replica().holds.ledger.clone());
        let tallies = Vec::from_iter((0..500).map(tally));
        tallies.iter().for_each(|it| it.add(Count::<16>(1)));
        // One that has lost too many races tries again at its next turn.
        for _ in 0..4 {
            join_all(tallies.iter().map(Tally::flush)).await;
        }
        assert_eq!(total::<16>(&world).await, 500);
        sleep(Duration::from_secs(2 * DAY)).await;
        let data = std::mem::take(&mut world.state().data);
        assert_eq!(data.values.len(), 16);
        assert!(data.values.keys().all(|at| data.get(*at, world.date()).is_none()));
        world.finish();
    });
}

#[test]
fn a_value_takes_4_mib_that_compress_to_2_and_past_that_keeps_what_it_has() {
    #[derive(Default, Deserialize, Serialize)]
    struct Names(Vec<String>);

    impl Sum for Names {
        const NAME: &str = "names";
        const DAYS: u64 = 1;
        const SHARDS: u64 = 1;

        fn add(&mut self, other: &Self) {
            self.0.extend_from_slice(&other.0);
        }
    }

    run_paused(async {
        let world = World::calm(Duration::from_secs(20_000 * DAY), 2);
        let replica = world.replica();
        let tally = Tally::new(replica.holds.ledger.clone());
        // A random name takes 27 bytes of JSON, and a little over 16 once it is compressed.
        let random = |count| {
            Vec::from_iter((0..count).map(|_| BASE64_STANDARD.encode(replica.process.random())))
        };
        let same = |size| vec!["x".repeat(size)];
        for (more, stored) in [
            (random(100_000), 100_000),
            (random(32_000), 100_000),
            (same(1_400_000), 100_001),
            (same(100_000), 100_001),
        ] {
            tally.add(Names(more));
            tally.flush().await.unwrap();
            assert_eq!(tally.fold(0, |sum, _, it| *sum += it.0.len()).await.unwrap(), stored);
        }
        world.finish();
    });
}

#[test]
fn totals_reach_the_store_within_five_seconds_and_stay_for_30_days() {
    run_paused(async {
        let world = World::calm(Duration::from_secs(20_000 * DAY), 2);
        let metrics = [(); 2].map(|()| Arc::new(Metrics::new().unwrap()));
        let [writer, reader] = metrics
            .clone()
            .map(|it| Arc::new(Totals::new(world.replica().holds.ledger.clone(), it)));
        let writing = tokio::spawn(writer.run());
        sleep(Duration::from_millis(1)).await;
        metrics[0].requests.with_label_values(&["route", "stored"]).inc();
        for (seconds, rows) in [(5, 1), (30 * DAY - 6, 1), (1, 0)] {
            sleep(Duration::from_secs(seconds)).await;
            writing.abort();
            assert_eq!(reader.read().await.unwrap().len(), rows);
        }
        world.finish();
    });
}
