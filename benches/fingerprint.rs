//! The fingerprints beside what they are measured against: `cargo bench --features benchmarks`.

#![allow(clippy::unwrap_used, reason = "the inputs are fixed")]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use idemproxy::internals::fingerprinter;
use sha2::{Digest, Sha256};

/// The allocator that the binary uses.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PAYMENT: &str = include_str!("body.json");

/// Times `ours` and `theirs` on each body.
fn compare(
    criterion: &mut Criterion,
    name: &str,
    bodies: &[(&str, Vec<u8>)],
    media_type: &'static str,
    (other, theirs): (&str, impl Fn(&[u8]) -> [u8; 32]),
) {
    let (mut group, ours) = (criterion.benchmark_group(name), fingerprinter(media_type));
    for (size, body) in bodies {
        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(BenchmarkId::new("fingerprint", size), |b| {
            b.iter(|| ours(black_box(body)))
        });
        group.bench_function(BenchmarkId::new(other, size), |b| b.iter(|| theirs(black_box(body))));
    }
}

/// The usual way: parse to a `Value`, whose members are sorted, and hash its serialization.
fn hash_value(body: &[u8]) -> [u8; 32] {
    let value: serde_json::Value = serde_json::from_slice(body).unwrap();
    Sha256::digest(serde_json::to_vec(&value).unwrap()).into()
}

fn json(criterion: &mut Criterion) {
    let payments = |count| format!("[{}]", vec![PAYMENT; count].join(",")).into_bytes();
    let bodies = [("1KB", PAYMENT.into()), ("1MB", payments(1000)), ("10MB", payments(10_000))];
    compare(criterion, "json", &bodies, "application/json", ("value", hash_value));

    let object = |count: u64| {
        let member = |index| format!(r#""field_{}":{index}"#, index * 7919 % count);
        format!("{{{}}}", (0..count).map(member).collect::<Vec<_>>().join(",")).into_bytes()
    };
    let bodies = [("1000", object(1000)), ("10000", object(10_000)), ("100000", object(100_000))];
    compare(criterion, "members", &bodies, "application/json", ("value", hash_value));
}

fn multipart(criterion: &mut Criterion) {
    let upload = |size: u32| {
        let head = "--boundary7MA4YWxkTrZu0gW\r\nContent-Disposition: form-data; name=\"file\"; \
                    filename=\"label.pdf\"\r\nContent-Type: application/pdf\r\n\r\n";
        let content = (0..size).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8);
        head.bytes().chain(content).chain(*b"\r\n--boundary7MA4YWxkTrZu0gW--\r\n").collect()
    };
    let bodies =
        [("100KB", upload(100_000)), ("1MB", upload(1_000_000)), ("10MB", upload(10_000_000))];
    let media_type = "multipart/form-data; boundary=boundary7MA4YWxkTrZu0gW";
    compare(
        criterion,
        "multipart",
        &bodies,
        media_type,
        ("sha256", |body: &[u8]| Sha256::digest(body).into()),
    );
}

criterion_group!(benches, json, multipart);
criterion_main!(benches);
