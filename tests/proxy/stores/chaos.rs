//! Real processes, killed, frozen and cut off at random under load.
//!
//! `CHAOS_WRITES` and `CHAOS_FAULTS` lengthen a run, and `--nocapture` shows its counts.
//! `CHAOS_SEED` picks the faults; where they fall among the writes is up to the scheduler.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use super::{sentinel::Group, standby::Pair};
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
    /// `SENTINEL FAILOVER`, or the promotion of PostgreSQL's standby.
    Failover,
}

/// What the proxies of a run keep their records in.
#[derive(Clone, Copy)]
enum Store<'a> {
    Embedded,
    Redis(&'a Redis),
    Sentinel(&'a Group),
    Postgres(&'a Pair),
    Pooled(&'a Postgres, &'a PgBouncer),
}

impl<'a> Store<'a> {
    fn postgres(self) -> &'a Postgres {
        match self {
            Self::Postgres(pair) => pair.primary(),
            Self::Pooled(server, _) => server,
            _ => panic!("this store is not PostgreSQL"),
        }
    }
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
#[ignore = "needs redis-server; tests/run installs it"]
fn heavy_nothing_runs_twice_or_is_lost_with_three_proxies_on_sentinel() {
    let _alone = heavy();
    let mix = [&ON_ANY_SERVER[..], &[Fault::Failover]].concat();
    run("three proxies on Sentinel", Store::Sentinel(&Group::start()), &mix);
}

#[test]
#[ignore = "needs PostgreSQL; tests/run installs it"]
fn heavy_nothing_runs_twice_or_is_lost_with_three_proxies_on_postgres() {
    let _alone = heavy();
    let mix = [&ON_ANY_SERVER[..], &[Fault::RestartStore, Fault::Failover]].concat();
    run("three proxies on PostgreSQL", Store::Postgres(&Pair::start()), &mix);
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

on_both_stores! {
    fn heavy_a_crash_s_writes_settle_with_no_retry(scene) {
        settle_a_crash(scene);
    }
}

/// Kills a proxy whose writes are all at the upstream, which has paid every other one.
fn settle_a_crash(scene: &Scene) {
    const WRITES: usize = 200;
    const LIMIT: Duration = Duration::from_secs(2 + 3 + 30);
    let _alone = heavy();
    let config = format!(
        "{PATIENT}store.lease = '2s'\n[defaults.recovery]\nbackground = true\nresend_after = '3s'\n\
         on_unknown = 'resend_if_absent'\nlookup = {{ get = '/runs/{{key}}', status = 201 }}"
    );
    let [doomed, living] = [(); 2].map(|()| scene.proxy(&config));
    let paid = Arc::new(Mutex::new((0..WRITES).map(|key| key % 2).collect::<Vec<_>>()));
    let books = paid.clone();
    scene.upstream.on(move |call| {
        let key = call.header("Idempotency-Key").or(call.target.strip_prefix("/runs/"));
        let key: usize = key.unwrap().parse().unwrap();
        let count = &mut books.lock().unwrap()[key];
        // The first calls are those of the crash.
        *count += usize::from(call.is_write() && call.number > WRITES);
        Reply::json(if call.is_write() { 201 } else { 200 }, json!((*count > 0).then_some(key)))
    });
    scene.upstream.hold();
    thread::scope(|scope| {
        scope.spawn(|| at_once(WRITES, |key| doomed.post(key).try_past(OUTAGE).is_ok()));
        until("the writes to reach the upstream", || scene.upstream.writes().len() == WRITES);
        doomed.kill();
    });
    let crashed = Instant::now();
    scene.upstream.release();

    let (settled, took) = until_some("the writes to settle", || {
        let open = living.records("").iter().filter(|it| it["state"] != "done").count();
        (open == 0 || crashed.elapsed() >= LIMIT).then(|| (WRITES - open, crashed.elapsed()))
    });
    let recovered = living.records("state=done").len();
    scene.assert_runs(WRITES);
    (0..WRITES).for_each(|key| _ = living.post(key).send());
    let twice = paid.lock().unwrap().iter().filter(|&&count| count > 1).count();
    println!(
        "{}: {settled} of {WRITES} writes settled in {took:.1?} ({recovered} recovered, {} freed) \
         with {} lookups; {twice} run twice",
        scene.store_name(),
        settled - recovered,
        reads(scene).len()
    );
    assert!(settled * 100 >= WRITES * 99 && twice == 0);
    assert!(recovered <= WRITES / 2, "a write that never ran was given an answer");
}

fn run(title: &str, store: Store, mix: &[Fault]) {
    let (writes, faults) =
        (setting("CHAOS_WRITES", 1000), setting("CHAOS_FAULTS", mix.len().max(7)));
    let seed = setting("CHAOS_SEED", 1);
    let sink = Sink::start();
    let route = format!("[[route]]\nmatch = 'POST {RECOVERED_PATH}'{RECOVERY}");
    let config = [PATIENT, LEASE, "log.calls = false\n", &sink.config(), &route].concat();
    let (mut scene, mut proxies, mut relays) = (Scene::embedded(), Vec::new(), Vec::new());
    if let Store::Embedded = store {
        proxies.push(scene.proxy(&config));
    } else {
        scene.store = None;
        for _ in 0..3 {
            let (setting, own) = path_to(store);
            proxies.push(scene.proxy(&(setting + &config)));
            relays.push(own);
        }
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

/// Relays for one proxy alone, which can be cut, and the setting that leads through them.
fn path_to(store: Store) -> (String, Vec<Relay>) {
    let (scheme, port) = match store {
        Store::Embedded => return Default::default(),
        Store::Redis(redis) => ("redis://", redis.port),
        Store::Postgres(pair) => ("postgres://postgres@", pair.primary().port),
        Store::Pooled(_, pooler) => ("postgres://postgres@", pooler.port),
        Store::Sentinel(Group { nodes, sentinel }) => {
            let mut relays: Vec<_> = nodes.iter().map(|node| Relay::start(node.port)).collect();
            let ports = nodes.iter().zip(&relays).map(|(node, relay)| (node.port, relay.port));
            let relay = Relay::renaming(sentinel.port, ports.collect());
            let url = format!("redis://127.0.0.1:{}", relay.port);
            relays.push(relay);
            return (
                format!("store.sentinel = {{ master = 'main', nodes = ['{url}'] }}\n"),
                relays,
            );
        }
    };
    let relay = Relay::start(port);
    (format!("store.url = '{scheme}127.0.0.1:{}'\n", relay.port), vec![relay])
}

fn cut(relays: &[Relay], length: Duration) {
    match relays {
        [] => thread::sleep(length),
        [first, rest @ ..] => first.cut(|| cut(rest, length)),
    }
}

fn inflict(fault: Fault, store: Store, proxies: &[Proxy], relays: &[Vec<Relay>], dice: &mut Dice) {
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
        (Fault::FreezeStore, Store::Postgres(_) | Store::Pooled(..)) => {
            let server = store.postgres();
            return freeze(&|name| server.signal_all(name));
        }
        (Fault::FreezeStore, Store::Sentinel(group)) => {
            return freeze(&|name| group.primary().signal(name));
        }
        (Fault::Partition, _) => cut(&relays[victim], length),
        (Fault::Failover, Store::Sentinel(group)) => group.fail_over(),
        (Fault::Failover, Store::Postgres(pair)) => pair.fail_over(|heir| {
            relays.iter().flatten().for_each(|relay| relay.redirect(heir.port));
            thread::sleep(length);
        }),
        (Fault::KillStore, Store::Sentinel(group)) => {
            let primary = group.primary();
            primary.kill();
            primary.restart();
            until("the replica to return", || primary.info("slave0").contains("state=online"));
            group.settle();
        }
        (Fault::KillStore, Store::Redis(redis)) => {
            redis.kill();
            redis.restart();
        }
        (Fault::KillStore, Store::Postgres(_) | Store::Pooled(..)) => {
            store.postgres().kill();
            store.postgres().restart();
        }
        (Fault::RestartStore, Store::Postgres(_) | Store::Pooled(..)) => {
            store.postgres().stop();
            store.postgres().restart();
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

/// A linear congruential generator, so that a seed means the same with every version of `rand`.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as usize % limit
    }
}
