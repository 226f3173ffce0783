//! Replicas compete for the turn to sweep, while the census moves to a new address.

use std::time::Duration;

use tokio::time::sleep;

use super::{run_paused, world::World};
use crate::{
    base::digest::RecordId,
    holds::{
        Turn,
        offers::{self, Offers},
    },
    record::DAY,
};

#[test]
fn a_healthy_replica_keeps_the_turn_past_midnight() {
    run_paused(async {
        let world = World::calm(Duration::from_secs(20_000 * DAY - 10), 2);
        let ledgers = [(); 2].map(|()| world.replica().holds.ledger.clone());
        let [mut leader, mut follower] = ledgers.each_ref().map(|it| Turn::new(it));
        for second in 0..20 {
            let found = leader.take(&ledgers[0], Default::default()).await.unwrap();
            world.require(found.is_none(), "the turn was lost", second);
            sleep(Duration::from_secs(1)).await;
            let found = follower.take(&ledgers[1], Default::default()).await.unwrap();
            world.require(found.is_some(), "two replicas had the turn", second);
        }
        world.finish();
    });
}

#[test]
fn the_lookups_on_offer_grow_with_the_takers_to_1600_a_second() {
    run_paused(async {
        let world = World::calm(Duration::from_secs(20_000 * DAY), 2);
        let (ledger, mut offers) = (world.replica().holds.ledger.clone(), Offers::default());
        let due = Vec::from_iter((0..5000_u128).map(|number| RecordId(number.to_be_bytes())));
        for expected in [200, 200, 400, 400, 800, 800, 1600, 1600, 1600, 1600] {
            let offered = offers.make(&ledger, &due).await.len();
            let mut taken = 0;
            for _replica in 0..500 {
                taken += offers::take(&ledger, offers.count()).await.map_or(0, |it| it.len());
            }
            assert_eq!([offered, taken], [expected; 2]);
            sleep(Duration::from_secs(1)).await;
        }
        world.finish();
    });
}
