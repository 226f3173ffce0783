//! `cargo run --example demo`: a shipping API behind the real proxy, and a client that retries.
//!
//! It needs no backend and no Redis, and fails if the courier is paid once too often or too seldom.

mod api;
mod client;
mod proxy;

use std::{collections::BTreeMap, env, process::ExitCode, sync::Arc, time::Duration};

use tokio::{net::TcpListener, runtime, signal, task::JoinSet, time};

use crate::{api::Api, client::Answer, proxy::Proxy};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PARCEL: &str = r#"{"city": "Lisbon", "grams": 5000}"#;
const RESPELLED: &str = r#"{ "grams":5e3, "city":"\u004cisbon" }"#;
const OTHER_PARCEL: &str = r#"{"city": "Porto", "grams": 5000}"#;
const TIME_LIMIT: Duration = Duration::from_secs(120);

fn main() -> ExitCode {
    // The proxy takes over its process's signals and log, so it runs in a copy of this program.
    if env::args_os().nth(1).is_some_and(|argument| argument == proxy::CHILD) {
        return idemproxy::run(env::args_os().skip(1));
    }
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("\nThe demo failed: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            biased;
            _ = signal::ctrl_c() => Err("it was interrupted".into()),
            result = time::timeout(TIME_LIMIT, play()) => result?,
        }
    })
}

async fn play() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let backend = listener.local_addr()?;
    let proxy = Proxy::start(backend).await?;
    let api = Arc::new(Api::new(proxy.admin));
    tokio::spawn(api.clone().serve(listener));
    println!("client -> idemproxy ({}) -> shipping API ({backend})", proxy.address);
    println!("The API pays a courier for each shipment that it creates.");

    let address = proxy.address;
    let ship = |key, parcel| client::ship(address, key, parcel);

    println!("\n1. A first call");
    println!("   POST /shipments, key order-1: {PARCEL}");
    expect(&ship("order-1", PARCEL).await?, "201")?;
    expect_charges(&api, 1)?;

    println!("\n2. A retry, with the same JSON spelled differently");
    println!("   POST /shipments, key order-1: {RESPELLED}");
    expect(&ship("order-1", RESPELLED).await?, "201 replayed")?;
    expect_charges(&api, 1)?;

    println!("\n3. The same key, reused for another parcel");
    println!("   POST /shipments, key order-1: {OTHER_PARCEL}");
    expect(&ship("order-1", OTHER_PARCEL).await?, "422 key_reused")?;
    expect_charges(&api, 1)?;

    println!("\n4. Fifty duplicates at once");
    println!("   POST /shipments, key order-2, 50 times");
    let duplicates: JoinSet<_> = (0..50).map(|_| ship("order-2", PARCEL)).collect();
    let mut tally = BTreeMap::new();
    for answer in duplicates.join_all().await {
        let answer = answer?;
        *tally.entry((answer.label(), answer.summary())).or_insert(0) += 1;
    }
    for ((label, summary), count) in &tally {
        println!("   <- {count:2} x {label}: {summary}");
    }
    if !tally.values().eq(&[1, 49]) {
        return Err("expected one first answer and 49 replays".into());
    }
    expect_charges(&api, 2)?;

    println!("\n5. A lost response");
    println!("   POST /shipments, key order-3");
    tokio::select! {
        biased;
        () = api.next_charge() => println!("   The connection drops as the courier is paid."),
        answer = ship("order-3", PARCEL) => return Err(format!("got {}", answer?.label()).into()),
    }
    println!("   The client retries.");
    expect(&ship("order-3", PARCEL).await?, "201 replayed")?;
    expect_charges(&api, 3)?;

    println!("\n6. A crash: the API pays, checkpoints the label, and dies before it answers");
    println!("   POST /shipments, key order-4");
    api.crash_after_next_checkpoint();
    let lost = ship("order-4", PARCEL).await?;
    expect(&lost, "502 outcome_unknown")?;
    expect_charges(&api, 4)?;
    let pause = lost.retry_after().ok_or("expected a Retry-After")?;
    println!(
        "   The client retries after {pause:?}, as told. The API resumes from its checkpoint."
    );
    time::sleep(pause).await;
    expect(&ship("order-4", PARCEL).await?, "201")?;
    expect_charges(&api, 4)?;

    println!("\nFour shipments, four charges.");
    Ok(())
}

fn expect(answer: &Answer, label: &str) -> Result<()> {
    println!("   <- {}: {}", answer.label(), answer.summary());
    (answer.label() == label).then_some(()).ok_or_else(|| format!("expected {label}").into())
}

fn expect_charges(api: &Api, count: u32) -> Result<()> {
    println!("   Charges so far: {}", api.charges());
    (api.charges() == count).then_some(()).ok_or_else(|| format!("expected {count} charges").into())
}
