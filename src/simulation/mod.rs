//! Runs the real guard on several replicas, with retrying clients, against a simulated store,
//! upstream and clock that crash, pause, are cut off, delay, repeat or lose a reply at any step.
//!
//! A seed decides everything. `SEED=17 cargo test --lib simulation` runs one and prints its story,
//! and `SEEDS=1000000` runs more than the usual number.

mod backend;
mod claims;
mod clicks;
mod clients;
mod failover;
mod limits;
mod operator;
mod reads;
mod store;
mod tallies;
mod turns;
mod upgrade;
mod world;

use std::{
    collections::BTreeSet,
    panic::catch_unwind,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use self::{
    clients::{Job, Kind, Seen},
    operator::operate,
    world::World,
};
use crate::{
    base::outcome::{Code, Outcome},
    record::DAY,
};

const SEEDS: u64 = 500;
const JOBS: usize = 7;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

fn seeds() -> u64 {
    number("SEEDS").unwrap_or(SEEDS)
}

/// On a clock that jumps to the next timer.
fn run_paused<T>(work: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(work)
}

/// Returns the world as it ended. Panics where a promise is broken.
fn simulate(seed: u64, is_told: bool) -> Arc<World> {
    run_paused(async {
        let world = World::new(seed, is_told);
        let jobs: Vec<Job> = (0..JOBS).map(|_| Job::draw(&world)).collect();
        let mut clients = JoinSet::new();
        for &job in jobs.iter().chain(&jobs[..3]) {
            clients.spawn(job.retry(world.clone()));
        }
        clients.spawn(operate(world.clone(), jobs.clone()));
        clients.spawn(operator::erase(world.clone(), jobs[0]));
        clients.spawn(operator::sweep_now_and_then(world.clone()));
        clients.spawn(operator::sweep_now_and_then(world.clone()));
        clients.join_all().await;

        world.stop_faults();
        // One job may wait on the reference of another, which recovers later in the same round.
        for _ in 0..3 {
            sleep(Duration::from_secs(60)).await;
            for job in &jobs {
                job.call(&world).await;
            }
        }
        for job in &jobs {
            job.check_settled(&world).await;
        }
        operator::check_noticed(&world, &jobs).await;
        world.check_quotas();
        world.finish();
        world
    })
}

#[test]
fn the_promises_hold_under_faults() {
    if let Some(seed) = number("SEED") {
        simulate(seed, true);
        return;
    }
    let seeds = seeds();
    let threads = std::thread::available_parallelism().unwrap().get();
    let has_failed = AtomicBool::new(false);
    let run = |first: usize| {
        let mut seen = BTreeSet::new();
        for seed in (first as u64..seeds).step_by(threads) {
            if has_failed.load(Relaxed) {
                break;
            }
            let events = catch_unwind(|| simulate(seed, false).state().events.clone());
            has_failed.fetch_or(events.is_err(), Relaxed);
            seen.extend(events.unwrap_or_else(|_| panic!("reproduce it with SEED={seed}")));
        }
        seen
    };
    let seen: BTreeSet<&str> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || run(first))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    // A simulation that never gets anywhere breaks no promise either.
    let expected = "crash pause partition stall freed resolved expired unprotected cancelled reordered \
        swept hidden half_failed streamed resumed resent omitted stored released replayed recovered \
        key_reused in_progress duplicate_reference quota_exceeded outcome_unknown \
        upstream_timeout upstream_unreachable store_unavailable";
    let missing: Vec<_> = expected.split_whitespace().filter(|it| !seen.contains(it)).collect();
    assert!(missing.is_empty(), "no seed led to {missing:?}");
}

#[test]
fn a_seed_always_tells_the_same_story() {
    let story = |seed| simulate(seed, false).state().story.finish();
    for seed in 0..20 {
        assert_eq!(story(seed), story(seed));
        assert_ne!(story(seed), story(seed + 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_starts_afresh_at_utc_midnight() {
    let world = World::calm(Duration::from_secs(20_000 * DAY - 90), 2);
    let job = |key| Job::new(0, Kind::Hold, key);
    let outcome = async |key| job(key).call(&world).await.unwrap().outcome;
    assert_eq!([outcome(1).await, outcome(2).await], [Outcome::Stored; 2]);

    let Seen { outcome: refused, retry_after, .. } = job(3).call(&world).await.unwrap();
    assert_eq!(refused, Outcome::Error(Code::QuotaExceeded));
    assert_eq!(retry_after, Some(Duration::from_secs(90)));
    sleep(Duration::from_secs(89)).await;
    assert_eq!(outcome(3).await, refused);

    sleep(Duration::from_secs(1)).await;
    assert_eq!(outcome(1).await, Outcome::Replayed);
    assert_eq!([outcome(3).await, outcome(4).await], [Outcome::Stored; 2]);
    assert_eq!(outcome(5).await, refused);
    world.finish();
}
