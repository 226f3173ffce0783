//! One suite that every store must pass. `REDIS_SERVER` names another server, such as Valkey.

use std::{
    collections::BTreeSet,
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::FutureExt;
use tempfile::TempDir;
use tokio::{
    task::{JoinSet, coop::unconstrained},
    time::sleep,
};

use self::postgres_server::Postgres;
use super::*;
use crate::{
    base::{memory::Memory, revision::revision_of},
    config::{Config, Sources},
    telemetry::Metrics,
};

#[allow(dead_code, reason = "the scenarios use more of it")]
#[path = "../../tests/proxy/support/postgres.rs"]
mod postgres_server;

const HOUR: Duration = Duration::from_secs(3600);

macro_rules! on_each_store {
    ($(async fn $name:ident($place:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn check($place: Place) $body

            #[tokio::test]
            async fn embedded() {
                check(Place::embedded()).await;
            }

            #[tokio::test]
            #[ignore = "needs redis-server; tests/run installs it"]
            async fn redis() {
                check(Place::redis().await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL; tests/run installs it"]
            async fn postgres() {
                check(Place::postgres()).await;
            }
        }
    )*};
}

on_each_store! {
    async fn an_insert_returns_what_is_there(place) {
        let store = place.open("a");
        assert_eq!(store.insert(at(1), put("first", None)).await.unwrap(), None);
        assert_eq!(store.insert(at(1), put("second", None)).await.unwrap().unwrap(), "first");
        assert_eq!(store.read(at(1)).await.unwrap().unwrap().ttl_remaining, None);
        assert!(store.read(at(2)).await.unwrap().is_none());
    }

    async fn a_peek_gives_a_whole_value_or_none(place) {
        let store = place.open("a");
        store.insert(at(1), put("the first value", None)).await.unwrap();
        assert_eq!(store.read_value(at(1)).await.unwrap().unwrap(), "the first value");
        assert!(store.swap(at(1), revision_of(b"the first value"), None).await.unwrap());
        assert_eq!(store.read_value(at(1)).await.unwrap(), None);

        let large = "x".repeat(1 << 20);
        store.insert(at(2), put(&large, None)).await.unwrap();
        assert!(store.read_value(at(2)).await.unwrap().is_none_or(|value| value == large));
    }

    async fn of_many_inserts_and_swaps_at_once_one_wins(place) {
        let (stores, mut racers) = ([place.open("a"), place.open("a")].map(Arc::new), JoinSet::new());
        for racer in 0..64 {
            let store = stores[racer % 2].clone();
            racers.spawn(async move {
                let inserted = store.insert(at(1), put("the first value", None)).await.unwrap();
                let next = Some(put("its successor", None));
                let swapped = store.swap(at(1), revision_of(b"the first value"), next).await.unwrap();
                (inserted.is_none(), swapped)
            });
        }
        let (inserted, swapped): (Vec<_>, Vec<_>) = racers.join_all().await.into_iter().unzip();
        assert_eq!([inserted, swapped].map(|wins| wins.iter().filter(|&&won| won).count()), [1, 1]);
    }

    async fn behind_16384_operations_the_next_is_refused_at_once_but_may_go_ahead(place) {
        let (store, mut waiting) = (place.open("a"), Vec::new());
        store.insert(at(1), put("the first lease", None)).await.unwrap();
        // Only the embedded store works on while this task does not yield, and a lock stops it.
        let lock = place.url.ends_with(".db").then(|| rusqlite::Connection::open(&place.url).unwrap());
        lock.iter().for_each(|db| db.execute_batch("BEGIN IMMEDIATE").unwrap());
        let refusal = (0..20_000).find_map(|_| {
            let mut insert = Box::pin(unconstrained(store.insert(at(1), put("a retry", None))));
            let result = (&mut insert).now_or_never();
            waiting.extend(result.is_none().then_some(insert));
            result
        });
        assert!(matches!(refusal, Some(Err(StoreError::NotApplied(_)))), "{refusal:?}");
        // It may have begun a batch.
        assert!((16_384..=16_384 + 512).contains(&waiting.len()), "{}", waiting.len());

        let renewal = store.swap(at(1), revision_of(b"the first lease"), Some(put("its renewal", None)));
        let (is_renewed, ()) = tokio::join!(biased; ahead(renewal), async { drop(lock) });
        assert!(is_renewed.unwrap());
        assert_eq!(waiting.pop().unwrap().await.unwrap().unwrap(), "its renewal");
    }

    async fn batches_that_cross_do_not_block_each_other(place) {
        let (stores, mut racers) = ([place.open("a"), place.open("a")].map(Arc::new), JoinSet::new());
        for racer in 0..400_u16 {
            let store = stores[usize::from(racer % 2)].clone();
            let number = u128::from(if racer % 2 == 0 { racer / 2 % 20 } else { 19 - racer / 2 % 20 });
            let claim = CallId(u128::from(racer).to_be_bytes());
            racers.spawn(async move {
                store.insert(at(number), put("value", None)).await.unwrap();
                store.charge(Address(Space::Counters, at(number).1), claim, 1, 7).await.unwrap()
            });
        }
        assert_eq!(racers.join_all().await.iter().filter(|&&won| won).count(), 20 * 7);
    }

    async fn the_index_lists_what_is_due_in_order_and_in_pages(place) {
        let (store, other) = (place.open("a"), place.open("b"));
        let due = |due| Put { due: Some(due), ..put("value", Some(HOUR)) };
        let list = async |after, is_due_only| store.list(Query { space: Space::Records, after, is_due_only, listing: Listing::Complete }).await.unwrap();
        let ids = |listed: Listed| listed.places.iter().map(|it| u128::from_be_bytes(it.id.0)).collect::<Vec<_>>();
        other.insert(at(9), due(Due::In(-5))).await.unwrap();
        store.insert(Address(Space::Events, at(9).1), due(Due::At(1))).await.unwrap();
        for (number, millis) in [(1, 600_000), (2, -1_000), (3, -600_000)] {
            store.insert(at(number), due(Due::In(millis))).await.unwrap();
        }
        store.insert(at(4), put("value", None)).await.unwrap();
        store.insert(at(4), Put { value: "too late".into(), ..due(Due::In(-1)) }).await.unwrap();
        assert_eq!([ids(list(None, true).await), ids(list(None, false).await)], [&[3, 2][..], &[3, 2, 1]]);

        let revision = revision_of(b"value");
        store.swap(at(2), revision, Some(put("done", None))).await.unwrap();
        store.swap(at(3), revision, None).await.unwrap();
        store.swap(at(4), revision, Some(due(Due::In(-1)))).await.unwrap();
        store.unlist(Space::Records, Some(at(1).1), 0..=5).await.unwrap();
        assert_eq!(ids(list(None, false).await), [4, 1]);

        let inserts = (0..=INDEX_PAGE as u128).map(|number| store.insert(at(10 + number), due(Due::At(7))));
        futures_util::future::try_join_all(inserts).await.unwrap();
        let next = list(None, true).await.next();
        assert_eq!(ids(list(next, true).await), [10 + INDEX_PAGE as u128, 4]);
    }

    async fn a_swap_needs_the_revision(place) {
        let (store, revision) = (place.open("a"), revision_of(b"revision1"));
        assert!(!store.swap(at(1), revision, Some(put("new", None))).await.unwrap());
        assert!(!store.swap(at(1), revision_of(b""), Some(put("new", None))).await.unwrap());
        store.insert(at(1), put("revision1 and more", Some(HOUR))).await.unwrap();
        assert!(!store.swap(at(1), revision_of(b"revision2"), None).await.unwrap());
        assert!(store.swap(at(1), revision, Some(put("short", None))).await.unwrap());
        assert!(!store.swap(at(1), revision, None).await.unwrap());
        assert_eq!(store.read(at(1)).await.unwrap().unwrap().ttl_remaining, None);
        assert!(store.swap(at(1), revision_of(b"short"), None).await.unwrap());
        assert!(store.read(at(1)).await.unwrap().is_none());
    }

    async fn any_bytes_come_back_whole(place) {
        let store = place.open("a");
        let value: Bytes = (0..=255).cycle().take(1 << 20).collect();
        store.insert(at(1), Put { value: value.clone(), ttl: None, due: None }).await.unwrap();
        assert!(store.read(at(1)).await.unwrap().unwrap().value == value);
        assert!(store.insert(at(1), put("other", None)).await.unwrap() == Some(value));
    }

    async fn a_ttl_runs_down_by_the_stores_clock(place) {
        let store = place.open("a");
        store.insert(at(1), put("lasting", Some(HOUR))).await.unwrap();
        let before = store.read(at(1)).await.unwrap().unwrap();
        store.insert(at(2), put("short-lived", Some(Duration::from_millis(50)))).await.unwrap();
        until(async || store.read(at(2)).await.unwrap().is_none()).await;
        assert!(!store.swap(at(2), revision_of(b"short-lived"), None).await.unwrap());
        assert_eq!(store.insert(at(2), put("again", None)).await.unwrap(), None);
        let after = store.read(at(1)).await.unwrap().unwrap();
        assert!(HOUR / 2 < after.ttl_remaining.unwrap() && after.ttl_remaining < before.ttl_remaining && before.ttl_remaining <= Some(HOUR));
        assert!(after.now >= before.now + Duration::from_millis(40));
    }

    async fn a_counter_counts_each_claim_once_and_keeps_its_limit(place) {
        let (store, counter) = (place.open("a"), Address(Space::Counters, RecordId([1; 16])));
        let add = async |claim, amount| store.charge(counter, CallId([claim; 16]), amount, 10).await.unwrap();
        assert_eq!([add(1, 6).await, add(1, 6).await, add(1, 2).await], [true; 3]);
        assert_eq!([add(2, 5).await, add(2, 3).await, add(2, 5).await, add(2, 4).await], [false, true, false, true]);
        for claim in [1, 1, 9] {
            store.refund(counter, CallId([claim; 16])).await.unwrap();
        }
        assert_eq!([add(3, 7).await, add(3, 6).await, add(4, 1).await], [false, true, false]);
    }

    async fn a_counter_is_exact_in_the_petabytes(place) {
        let (store, counter) = (place.open("a"), Address(Space::Counters, RecordId([1; 16])));
        let add = async |claim, amount| store.charge(counter, CallId([claim; 16]), amount, 1 << 52).await.unwrap();
        assert_eq!([add(1, (1 << 52) - 1).await, add(2, 1).await, add(3, 1).await], [true, true, false]);
    }

    async fn a_scan_finds_its_own_records_and_only_those(place) {
        let (store, other) = (Arc::new(place.open("a")), place.open("a:r"));
        let mut inserts = JoinSet::new();
        for number in 0..450 {
            let store = store.clone();
            inserts.spawn(async move { store.insert(at(number), put(&"x".repeat(3000), Some(HOUR))).await.unwrap() });
        }
        inserts.join_all().await;
        assert_eq!(other.insert(at(1), put("apart", None)).await.unwrap(), None);
        other.insert(at(999), put("apart", None)).await.unwrap();
        store.insert(Address(Space::Observed, at(998).1), put("apart", None)).await.unwrap();

        let (mut found, mut cursor, mut pages) = (BTreeSet::new(), None, 0);
        while pages == 0 || cursor.is_some() {
            let page = store.scan(cursor).await.unwrap();
            for (id, entry) in page.entries {
                assert!((HEAD_SIZE..3000).contains(&entry.value.len()) && entry.ttl_remaining.is_some());
                found.insert(id);
            }
            (cursor, pages) = (page.next, pages + 1);
        }
        assert!(pages > 1);
        assert_eq!(found, (0..450).map(|number| at(number).1).collect());
        assert!(matches!(store.scan(Some("nonsense".into())).await, Err(StoreError::BadCursor)));
    }
}

#[tokio::test]
async fn the_embedded_store_is_private_and_removes_what_has_expired() {
    use std::os::unix::fs::PermissionsExt;

    let place = Place::embedded();
    let store = place.open("a");
    store.insert(at(1), put("lasting", None)).await.unwrap();
    store.insert(at(2), put("short-lived", Some(Duration::from_millis(1)))).await.unwrap();
    let file = rusqlite::Connection::open(&place.url).unwrap();
    let rows = || file.query_one("SELECT count(*) FROM entries", [], |row| row.get::<_, i64>(0));
    until(async || rows().unwrap() == 1).await;
    for entry in place.folder.path().read_dir().unwrap() {
        assert_eq!(entry.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

/// The schema and the key layout of version 1, which every later version must open.
#[tokio::test]
async fn an_embedded_store_of_version_1_opens() {
    let place = Place::embedded();
    let version_1 = "
        PRAGMA application_id = 1768190072; PRAGMA user_version = 1;
        CREATE TABLE entries (key BLOB NOT NULL UNIQUE, expires INTEGER, value BLOB NOT NULL);
        CREATE TABLE shares (tally BLOB, claim BLOB, amount INTEGER NOT NULL,
            expires INTEGER NOT NULL, PRIMARY KEY (tally, claim)) WITHOUT ROWID;
        INSERT INTO entries VALUES (x'61007200000000000000000000000000000001', NULL, x'6b657074');
        INSERT INTO shares VALUES (x'61007100000000000000000000000000000001', x'', 5, 99999999999999);";
    rusqlite::Connection::open(&place.url).unwrap().execute_batch(version_1).unwrap();
    let store = place.open("a");
    assert_eq!(store.read(at(1)).await.unwrap().unwrap().value, "kept");
    assert!(!store.charge(Address(Space::Counters, at(1).1), CallId([1; 16]), 1, 5).await.unwrap());
}

#[tokio::test]
async fn a_database_that_is_not_ours_is_left_alone() {
    for (setup, cause) in [
        ("CREATE TABLE orders (id)", "other program"),
        ("PRAGMA application_id = 1768190072; PRAGMA user_version = 2", "later idemproxy"),
    ] {
        let place = Place::embedded();
        rusqlite::Connection::open(&place.url).unwrap().execute_batch(setup).unwrap();
        assert!(place.try_open("a").err().unwrap().contains(cause));
    }
}

#[tokio::test]
#[ignore = "needs redis-server; tests/run installs it"]
async fn redis_keys_keep_their_layout() {
    let place = Place::redis().await;
    let store = place.open("shop");
    store.insert(at(0xab), put("kept", None)).await.unwrap();
    store.charge(Address(Space::Counters, at(1).1), CallId([b'c'; 16]), 7, 9).await.unwrap();
    let mut connection = ::redis::Client::open(&*place.url).unwrap().get_connection().unwrap();
    let mut read = ::redis::pipe();
    read.get("shop:r:000000000000000000000000000000ab");
    read.cmd("HMGET").arg(("shop:q:00000000000000000000000000000001", "total", "c".repeat(16)));
    assert_eq!(read.query::<(String, [u8; 2])>(&mut connection).unwrap(), ("kept".into(), [7, 7]));
}

struct Place {
    url: String,
    server: Option<Child>,
    folder: TempDir,
}

impl Place {
    fn embedded() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { url: folder.path().join("test.db").display().to_string(), server: None, folder }
    }

    async fn redis() -> Self {
        let mut place = Self::embedded();
        let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        // Something else may take the port first, and the server then exits.
        while place.server.as_mut().is_none_or(|server| server.try_wait().unwrap().is_some()) {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let mut command = Command::new(&program);
            command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
            command.args(["--logfile", "log"]).current_dir(&place.folder).stdout(Stdio::null());
            let server = place.server.insert(command.spawn().expect("redis-server"));
            let log =
                || std::fs::read_to_string(place.folder.path().join("log")).unwrap_or_default();
            until(async || {
                log().contains("Ready to accept") || server.try_wait().unwrap().is_some()
            })
            .await;
            place.url = format!("redis://127.0.0.1:{port}");
        }
        place
    }

    fn postgres() -> Self {
        static SERVER: LazyLock<Postgres> = LazyLock::new(|| Postgres::shared(None));
        let (mut place, role) = (Self::embedded(), SERVER.new_role());
        place.url = format!("postgres://{role}@/postgres?host={}", SERVER.folder().display());
        place
    }

    fn open(&self, namespace: &str) -> Backend {
        self.try_open(namespace).unwrap()
    }

    fn try_open(&self, namespace: &str) -> Result<Backend, String> {
        let store = format!("url = '{}', namespace = '{namespace}', timeout = '30s'", self.url);
        let text = format!("upstream.url = 'http://unused'\nstore = {{ {store} }}");
        let config = Config::parse(&text, &Sources::default()).unwrap();
        Backend::open(
            config.location,
            &config.settings.store.options(Memory::new(128 << 20)),
            Metrics::new().unwrap().into(),
        )
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            _ = server.kill();
            _ = server.wait();
        }
    }
}

fn at(number: u128) -> Address {
    Address(Space::Records, RecordId(number.to_be_bytes()))
}

fn put(value: &str, ttl: Option<Duration>) -> Put {
    Put { value: value.to_owned().into(), ttl, due: None }
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..6000 {
        if condition().await {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
    panic!("the condition never held");
}
