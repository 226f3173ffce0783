//! Real processes, killed and frozen at random under load.
//!
//! `CHAOS_WRITES` and `CHAOS_FAULTS` lengthen a run, and `--nocapture` shows its counts.
//! `CHAOS_SEED` picks the faults; where they fall among the writes is up to the scheduler.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use crate::support::*;

/// Shorter than many of the freezes, so that owners come back to leases that have lapsed.
const LEASE: &str = "store.lease = '400ms'\n";
const LONGEST_FREEZE_MS: usize = 700;
/// `resend_after` outlasts a freeze, with room for a stalled machine.
const RECOVERY: &str = "
    recovery.on_unknown = 'resend_if_absent'
    recovery.resend_after = '5s'
    recovery.lookup = { get = '/runs/{key}', status = 201 }";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillProxy,
    FreezeProxy,
    KillRedis,
    FreezeRedis,
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn heavy_nothing_runs_twice_or_is_lost_with_three_proxies_on_redis() {
    use Fault::*;

    let _alone = heavy();
    let scene = Scene::redis();
    // The process that rewrites the file would outlive a kill.
    scene.redis.as_ref().unwrap().set("auto-aof-rewrite-percentage", "0");
    let mix = [KillProxy, KillProxy, KillProxy, FreezeProxy, FreezeProxy, KillRedis, FreezeRedis];
    run("three proxies on Redis", &scene, 3, &mix);
}

#[test]
fn heavy_nothing_runs_twice_or_is_lost_on_the_embedded_store() {
    let _alone = heavy();
    run("the embedded store", &Scene::embedded(), 1, &[Fault::KillProxy]);
}

fn run(title: &str, scene: &Scene, proxies: usize, mix: &[Fault]) {
    let (writes, faults) = (setting("CHAOS_WRITES", 1000), setting("CHAOS_FAULTS", 7));
    let seed = setting("CHAOS_SEED", 1);
    let sink = Sink::start();
    let route = format!("[[route]]\nmatch = 'POST {RECOVERED_PATH}'{RECOVERY}");
    let config = [PATIENT, LEASE, "log.calls = false\n", &sink.config(), &route].concat();
    let proxies: Vec<_> = (0..proxies).map(|_| scene.proxy(&config)).collect();

    let (mut dice, mut hand, mut dealt) = (Dice(seed as u64), Vec::new(), BTreeMap::new());
    let started = Instant::now();
    let report = under_load(&proxies, &sink, |load| {
        for done in 0..faults {
            let share = writes.saturating_sub(load.keys()) / (faults - done + 1);
            load.advance(share.max(50));
            // Dealt like cards, so that even a short run has every kind.
            if hand.is_empty() {
                hand = mix.to_vec();
            }
            let fault = hand.swap_remove(dice.below(hand.len()));
            inflict(fault, scene, &proxies, &mut dice);
            *dealt.entry(fault).or_insert(0) += 1;
        }
        load.advance(writes.saturating_sub(load.keys()).max(50));
    });
    let took = started.elapsed();
    println!("{title}, seed {seed}, {took:.0?}: {faults} faults {dealt:?}; {report}");
    assert_eq!((report.run_twice, report.lost), (0, 0), "writes run twice, and answers lost");
    assert_eq!(report.unrecovered, 0, "keys left unknown on the route with a lookup");
    // Only a kill loses a write, and then at most the one that each client has in flight.
    let kills = dealt.get(&Fault::KillProxy).unwrap_or(&0);
    assert!(report.unknown <= kills * CLIENTS, "{} unknown after {kills} kills", report.unknown);
}

fn inflict(fault: Fault, scene: &Scene, proxies: &[Proxy], dice: &mut Dice) {
    let proxy = &proxies[dice.below(proxies.len())];
    let redis = || scene.redis.as_ref().unwrap();
    let mut freeze = |process: &Process| {
        process.signal("STOP");
        thread::sleep(Duration::from_millis(dice.below(LONGEST_FREEZE_MS) as u64));
        process.signal("CONT");
    };
    match fault {
        Fault::FreezeProxy => freeze(proxy),
        Fault::FreezeRedis => freeze(redis()),
        Fault::KillProxy => {
            proxy.kill();
            proxy.start();
        }
        Fault::KillRedis => {
            redis().kill();
            redis().restart();
            // An answer given while the store was down is only in its proxy's memory. Killing
            // that proxy too would lose it, which is the stated exception to the promise.
            for proxy in proxies {
                assert_guards(proxy, &format!("probe-{}", dice.below(usize::MAX)));
                await_metric(proxy, "answers_unstored", 0);
            }
        }
    }
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// A linear congruential generator, so that a seed means the same with every version of `rand`.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as usize % limit
    }
}
