//! Real processes, killed, frozen and cut off at random under load.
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
    /// One proxy is cut off from the store.
    Partition,
    KillStore,
    FreezeStore,
    /// An orderly stop and start.
    RestartStore,
    KillPooler,
}

/// What the proxies of a run keep their records in.
#[derive(Clone, Copy)]
enum Store<'a> {
    Embedded,
    Redis(&'a Redis),
    Postgres(&'a Postgres),
    Pooled(&'a Postgres, &'a PgBouncer),
}

const ON_ANY_SERVER: [Fault; 8] = {
    use Fault::*;
    [KillProxy, KillProxy, KillProxy, FreezeProxy, FreezeProxy, Partition, KillStore, FreezeStore]
};

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn heavy_nothing_runs_twice_or_is_lost_with_three_proxies_on_redis() {
    let _alone = heavy();
    // The process that rewrites the file would outlive a kill.
    let redis = Redis::start(&["--auto-aof-rewrite-percentage", "0"]);
    run("three proxies on Redis", Store::Redis(&redis), &ON_ANY_SERVER);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn heavy_nothing_runs_twice_or_is_lost_with_three_proxies_on_postgres() {
    let _alone = heavy();
    let server = Postgres::start(free_port(), "");
    let mix = [&ON_ANY_SERVER[..], &[Fault::RestartStore]].concat();
    run("three proxies on PostgreSQL", Store::Postgres(&server), &mix);
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer; tests/run installs them"]
fn heavy_nothing_runs_twice_or_is_lost_with_three_proxies_through_pgbouncer() {
    let _alone = heavy();
    let server = Postgres::start(free_port(), "");
    let pooler = PgBouncer::start(&server);
    let mix = [&ON_ANY_SERVER[..], &[Fault::RestartStore, Fault::KillPooler]].concat();
    run("three proxies through PgBouncer", Store::Pooled(&server, &pooler), &mix);
}

#[test]
fn heavy_nothing_runs_twice_or_is_lost_on_the_embedded_store() {
    let _alone = heavy();
    run("the embedded store", Store::Embedded, &[Fault::KillProxy]);
}

fn run(title: &str, store: Store, mix: &[Fault]) {
    let (writes, faults) =
        (setting("CHAOS_WRITES", 1000), setting("CHAOS_FAULTS", mix.len().max(7)));
    let seed = setting("CHAOS_SEED", 1);
    let sink = Sink::start();
    let route = format!("[[route]]\nmatch = 'POST {RECOVERED_PATH}'{RECOVERY}");
    let config = [PATIENT, LEASE, "log.calls = false\n", &sink.config(), &route].concat();
    let server = match store {
        Store::Embedded => None,
        Store::Redis(redis) => Some(("redis://", redis.port)),
        Store::Postgres(server) => Some(("postgres://postgres@", server.port)),
        Store::Pooled(_, pooler) => Some(("postgres://postgres@", pooler.port)),
    };
    // Each proxy reaches a server through a relay of its own, which can be cut.
    let (mut scene, mut proxies, mut relays) = (Scene::embedded(), Vec::new(), Vec::new());
    for _ in 0..server.map_or(1, |_| 3) {
        if let Some((scheme, port)) = server {
            let relay = Relay::start(port);
            scene.store = Some(format!("{scheme}127.0.0.1:{}", relay.port));
            relays.push(relay);
        }
        proxies.push(scene.proxy(&config));
    }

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
            inflict(fault, store, &proxies, &relays, &mut dice);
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

fn inflict(fault: Fault, store: Store, proxies: &[Proxy], relays: &[Relay], dice: &mut Dice) {
    let victim = dice.below(proxies.len());
    let proxy = &proxies[victim];
    let length = Duration::from_millis(dice.below(LONGEST_FREEZE_MS) as u64);
    let freeze = |signal: &dyn Fn(&str)| {
        signal("STOP");
        thread::sleep(length);
        signal("CONT");
    };
    match (fault, store) {
        (Fault::KillProxy, _) => {
            proxy.kill();
            return proxy.start();
        }
        (Fault::FreezeProxy, _) => return freeze(&|name| proxy.signal(name)),
        (Fault::FreezeStore, Store::Redis(redis)) => return freeze(&|name| redis.signal(name)),
        (Fault::FreezeStore, Store::Postgres(server) | Store::Pooled(server, _)) => {
            return freeze(&|name| server.signal_all(name));
        }
        (Fault::Partition, _) => relays[victim].cut(|| thread::sleep(length)),
        (Fault::KillStore, Store::Redis(redis)) => {
            redis.kill();
            redis.restart();
        }
        (Fault::KillStore, Store::Postgres(server) | Store::Pooled(server, _)) => {
            server.kill();
            server.restart();
        }
        (Fault::RestartStore, Store::Postgres(server) | Store::Pooled(server, _)) => {
            server.stop();
            server.restart();
        }
        (Fault::KillPooler, Store::Pooled(_, pooler)) => {
            pooler.kill();
            pooler.restart();
        }
        _ => panic!("this store has no {fault:?}"),
    }
    // An answer given while the store was out of reach is only in its proxy's memory. Killing
    // that proxy too would lose it, which is the stated exception to the promise.
    for proxy in proxies {
        assert_guards(proxy, &format!("probe-{}", dice.below(usize::MAX)));
        await_metric(proxy, "answers_unstored", 0);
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
