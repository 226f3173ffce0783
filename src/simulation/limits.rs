//! The limits that the manual states for time and for background work, on a clock that jumps.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use http::{Method, Request, Response};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use super::world::{Process, World};
use crate::{
    base::{
        body::{self, Body, spool::Spool},
        digest::{CallId, RecordId},
        memory::Memory,
        sync::lock,
    },
    config::test_routes,
    guard::{Client, Guard, Reply},
    holds::{Holds, Sweeper},
    ledger::{
        Environment, Ledger,
        history::{self, Action, Author},
    },
    record::{DAY, Record},
    request::{AddressSpace, Routes, tests::write_of},
    store::Space,
    telemetry::Metrics,
    upstream::{Purpose, Upstream, UpstreamError},
};

const LOOKED_UP: &str = "recovery = { background = true, lookup = { get = '/runs/{key}' } }";
/// As the world's file has it.
const LEASE: u64 = 2;

/// One replica in a calm world, with routes of the test's own.
struct Rig {
    world: Arc<World>,
    process: Process,
    ledger: Arc<Ledger<Process>>,
    routes: Arc<ArcSwap<Routes>>,
    guard: Guard<Process, Api>,
    memory: Arc<Memory>,
    api: Api,
    metrics: Arc<Metrics>,
}

/// Loses each write to `/lost`. All else succeeds after `delay`.
#[derive(Clone)]
struct Api {
    delay: Duration,
    /// When each lookup came.
    lookups: Arc<Mutex<Vec<Instant>>>,
}

struct Nobody;

impl Rig {
    fn new(policy: &str, delay: Duration) -> Arc<Self> {
        let world = World::calm(Duration::from_secs(20_000 * DAY), 2);
        let (replica, api) = (world.replica(), Api { delay, lookups: Arc::default() });
        let (ledger, metrics) = (replica.holds.ledger.clone(), Arc::new(Metrics::new().unwrap()));
        let (memory, options) = (Memory::new(16 << 20), world.config.settings.guard());
        let spool = Spool::new(Path::new(""), 0, memory.clone());
        let routes = test_routes(&format!("[defaults]\ncaller.headers = []\n{policy}"));
        Arc::new(Self {
            guard: Guard::new(ledger.clone(), api.clone(), spool, options, metrics.clone()),
            process: replica.process.clone(),
            routes: ArcSwap::from_pointee(routes).into(),
            world,
            ledger,
            api,
            memory,
            metrics,
        })
    }

    /// Returns once the guard has nothing left to do for it.
    async fn write(&self, path: &str, key: usize) -> RecordId {
        let request = Request::post(path).header("idempotency-key", key).body(&b""[..]).unwrap();
        let (routes, call) = (self.routes.load_full(), CallId(self.process.random()));
        let mut write = write_of(&routes, &AddressSpace::default(), &request, None, call);
        self.guard.run(&mut write, request.map(|_| Bytes::new().into()), Nobody).await;
        write.id
    }

    async fn hold(&self, count: usize) {
        for key in 0..count {
            self.write("/lost", key).await;
        }
    }

    fn sweep(&self) {
        self.sweep_by(self.routes.clone());
    }

    /// As a replica with these routes does.
    fn sweep_by(&self, routes: Arc<ArcSwap<Routes>>) {
        let (api, metrics) = (self.api.clone(), self.metrics.clone());
        let holds = Holds::new(self.ledger.clone(), api, routes, seconds(30), metrics);
        tokio::spawn(Sweeper::new(holds.into()).run());
    }

    fn cut_off(&self, length: Duration) {
        *lock(&self.process.cut_off_until) = Instant::now() + length;
    }

    fn count(&self, space: Space) -> usize {
        let data = &self.world.state().data;
        let is_there = |at| data.get(at, self.world.date()).is_some();
        data.values.keys().filter(|&&at| at.0 == space && is_there(at)).count()
    }
}

impl Upstream for Api {
    type Connection = ();

    async fn connect(&self, _: Purpose) -> Result<(), UpstreamError> {
        Ok(())
    }

    async fn send(&self, (): (), request: Request<Body>) -> Result<Response<Body>, UpstreamError> {
        if request.uri() == "/lost" {
            return Err(UpstreamError::MaybeSent("reset".into()));
        }
        lock(&self.lookups).extend((request.method() == Method::GET).then(Instant::now));
        sleep(self.delay).await;
        let size = if request.uri() == "/large" { 20_000 } else { 1 };
        Ok(Response::new(body::full("7".repeat(size))))
    }
}

impl Client for Nobody {
    async fn reply(&mut self, _: Reply) {}
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The most by which `count` grows in a second, until it has reached `end`.
async fn peak_rate(end: usize, count: impl Fn() -> usize) -> usize {
    let mut counts = vec![count()];
    while count() < end {
        assert!(counts.len() < 600, "it stays at {}", count());
        sleep(seconds(1)).await;
        counts.push(count());
    }
    counts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_answer_waits_for_the_store_for_the_lease_and_the_ttl() {
    for (outage, is_stored) in [(595, true), (3600, false)] {
        let (rig, started) = (Rig::new("ttl = '10m'", seconds(1)), Instant::now());
        let outage = async {
            sleep(seconds(1) / 2).await;
            rig.cut_off(seconds(outage));
        };
        let (id, ()) = tokio::join!(rig.write("/", 0), outage);
        let record = rig.world.record(id);
        assert_eq!(record.as_ref().and_then(Record::answer).is_some(), is_stored);
        let waited = started.elapsed().as_secs();
        assert!(is_stored || (600 + LEASE..610 + LEASE).contains(&waited), "{waited}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_waits_a_minute_for_memory_and_is_then_stored_without_its_body() {
    for (wait, has_body) in [(59, true), (61, false)] {
        let rig = Rig::new("", Duration::ZERO);
        let all = rig.memory.for_work(1 << 20, 16).await;
        let (id, ()) =
            tokio::join!(rig.write("/large", 0), sleep(seconds(wait)).map(|()| drop(all)));
        assert_eq!(rig.world.record(id).unwrap().answer().unwrap().has_body(), has_body);
        assert_eq!(rig.metrics.unknown.get(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_lands_within_two_minutes_of_the_store_s_return_is_removed() {
    for (delay, is_held) in [(300 + 115, false), (300 + 125, true)] {
        let rig = Rig::new("", Duration::ZERO);
        rig.world.state().data.next_delay = Some(seconds(delay));
        rig.cut_off(seconds(300));
        let (id, ()) = tokio::join!(rig.write("/", 0), sleep(seconds(600)));
        assert_eq!(rig.world.record(id).is_some(), is_held, "{delay}");
    }
}

#[tokio::test(start_paused = true)]
async fn heavy_ten_thousand_claims_are_watched() {
    let (rig, mut writes) = (Rig::new("", Duration::ZERO), JoinSet::new());
    rig.cut_off(seconds(60));
    for (key, rig) in std::iter::repeat_n(rig, 10_050).enumerate() {
        writes.spawn(async move { rig.write("/", key).await });
    }
    sleep(seconds(3)).await;
    assert_eq!(std::iter::from_fn(|| writes.try_join_next()).count(), 50);
}

#[tokio::test(start_paused = true)]
async fn many_waiters_share_one_poll() {
    let operations = async |waiters: usize| {
        let rig = Rig::new("wait = '50s'", seconds(2));
        join_all((0..=waiters).map(|_| rig.write("/", 0))).await;
        rig.world.state().data.operations
    };
    // Each further one takes two to arrive, and one for the answer.
    assert_eq!(operations(21).await - operations(1).await, 20 * 3);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_holds_are_read_and_500_expiries_reported_each_second() {
    let rig = Rig::new("hold_ttl = '20s'", Duration::ZERO);
    rig.hold(2100).await;
    rig.sweep();
    let held = rig.metrics.records_held.with_label_values(&["default"]);
    assert_eq!(peak_rate(2100, || held.get() as usize).await, 1000);
    assert_eq!(peak_rate(2100, || rig.metrics.holds_expired.get() as usize).await, 500);

    sleep(seconds(5)).await;
    let listed = |space| rig.world.state().data.index.keys().filter(|at| at.0 == space).count();
    assert_eq!([rig.count(Space::Records), listed(Space::Records)], [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_runs_fifty_lookups_a_second_and_eight_at_once() {
    // Each of the slow ones takes a whole second, so as many begin in one as are under way.
    for (delay, most) in [(Duration::ZERO, 50), (seconds(1), 8)] {
        let rig = Rig::new(LOOKED_UP, delay);
        rig.hold(200).await;
        rig.sweep();
        assert_eq!(peak_rate(200, || lock(&rig.api.lookups).len()).await, most);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_lacks_a_hold_s_route_passes_the_turn_on_within_twenty_seconds() {
    let rig = Rig::new(&format!("[[route]]\nmatch = 'POST /lost'\n{LOOKED_UP}"), Duration::ZERO);
    let id = rig.write("/lost", 0).await;
    rig.sweep_by(ArcSwap::from_pointee(test_routes("")).into());
    sleep(seconds(1)).await;
    rig.sweep();
    for is_recovered in [false, true] {
        sleep(seconds(9)).await;
        assert_eq!(rig.world.record(id).unwrap().answer().is_some(), is_recovered);
    }
}

#[tokio::test(start_paused = true)]
async fn the_history_has_30_days_and_a_hundred_events_of_a_record() {
    let (rig, id) = (Rig::new("", Duration::ZERO), RecordId([1; 16]));
    for number in 0..101 {
        history::settled(
            &rig.ledger,
            id,
            None,
            Action::Released,
            Author::proxy(&number.to_string()),
        )
        .await;
    }
    let page = async |record| history::page(&rig.ledger, record, None).await.unwrap().0;
    let reasons = Vec::from_iter(page(Some(id)).await.into_iter().flat_map(|it| it.author.reason));
    assert_eq!(reasons, Vec::from_iter((1..101).rev().map(|number| number.to_string())));

    sleep(seconds(30 * DAY - 1)).await;
    assert_eq!(page(None).await.len(), 101);
    sleep(seconds(1)).await;
    assert_eq!([Space::Events, Space::Trails].map(|space| rig.count(space)), [0, 0]);
}
