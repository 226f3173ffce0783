//! Many HTTP/2 streams on few connections.

use std::{
    convert::Infallible,
    io::{Read, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::Frame,
    client::conn::http2::{SendRequest, handshake},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{net::TcpStream, runtime::Runtime, task::JoinHandle};

use super::uploads::peak_memory;
use crate::support::*;

type Body = BoxBody<Bytes, Infallible>;

async fn connect(proxy: &Proxy) -> SendRequest<Body> {
    let stream = TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}

/// Gives the status, or 0 if the stream was reset.
fn post(sender: &SendRequest<Body>, key: &str, body: Body) -> JoinHandle<u16> {
    let request = http::Request::post("http://api.test/orders").header("idempotency-key", key);
    let answer = sender.clone().send_request(request.body(body).unwrap());
    tokio::spawn(async { answer.await.map_or(0, |it| it.status().as_u16()) })
}

fn unfinished(size: usize) -> Body {
    BodyExt::boxed(StreamBody::new(
        stream::iter([Ok(Frame::data(vec![b' '; size].into()))]).chain(stream::pending()),
    ))
}

fn open_uploads(
    runtime: &Runtime,
    proxy: &Proxy,
    connections: usize,
    size: usize,
) -> Vec<JoinHandle<u16>> {
    let senders = runtime.block_on(join_all((0..connections).map(|_| connect(proxy))));
    let _within = runtime.enter();
    let streams = senders.iter().flat_map(|sender| (0..256).map(move |_| sender));
    streams
        .enumerate()
        .map(|(key, sender)| post(sender, &key.to_string(), unfinished(size)))
        .collect()
}

fn ended(uploads: &[JoinHandle<u16>]) -> usize {
    uploads.iter().filter(|it| it.is_finished()).count()
}

#[test]
fn unfinished_uploads_give_way_to_complete_writes() {
    let (scene, runtime) = (Scene::embedded(), Runtime::new().unwrap());
    let proxy = scene
        .patient("server = { max_memory = '16MiB', max_in_flight = 40, body_timeout = '10m' }");
    let uploads = open_uploads(&runtime, &proxy, 2, 1);
    until("the oldest uploads to be refused", || ended(&uploads) > 320);
    scene.upstream.hold();
    let sender = runtime.block_on(connect(&proxy));
    let _within = runtime.enter();
    let writes = Vec::from_iter(
        (0..40).map(|key| post(&sender, &format!("whole-{key}"), Full::from("{}").boxed())),
    );
    until("all writes to arrive", || scene.upstream.writes().len() == 40);
    scene.upstream.release();
    assert!(runtime.block_on(join_all(writes)).into_iter().all(|status| status.unwrap() == 201));
}

#[test]
fn a_stream_that_finds_all_seats_in_use_is_refused_unsent() {
    let (scene, runtime) = (Scene::embedded(), Runtime::new().unwrap());
    let proxy = scene.patient("server.max_memory = '16MiB'\nupstream.timeout = '5m'");
    scene.upstream.hold();
    let sender = runtime.block_on(connect(&proxy));
    let _within = runtime.enter();
    let writes =
        Vec::from_iter((0..200).map(|key| post(&sender, &key.to_string(), Body::default())));
    until("each write to arrive or be refused", || {
        scene.upstream.writes().len() + ended(&writes) == 200
    });
    scene.upstream.release();
    let statuses = Vec::from_iter(runtime.block_on(join_all(writes)).into_iter().flatten());
    let count = |status| statuses.iter().filter(|&&it| it == status).count();
    assert!(count(503) > 0 && count(201) > 150 && count(201) + count(503) == 200, "{statuses:?}");
    scene.assert_runs(count(201));
}

#[test]
fn batches_end_unfinished_uploads_for_their_room_and_leave_half_to_streams() {
    let (scene, runtime) = (Scene::embedded(), Runtime::new().unwrap());
    let proxy = scene.patient(
        "server = { max_memory = '16MiB', body_timeout = '10m' }\nupstream.timeout = '5m'\ndefaults.preset = 'jsonrpc'",
    );
    let uploads = open_uploads(&runtime, &proxy, 1, 1);
    until("the seats to be taken", || ended(&uploads) > 60);
    scene.upstream.hold();
    let call = |id| json!({ "jsonrpc": "2.0", "method": "pay", "id": format!("{id:04000}") });
    let batch = |key| proxy.post(key).json(Value::from_iter((0..400).map(call)));
    let _first = scene.in_flight(batch("first"));
    batch("second").send().assert_error(200, "overloaded");

    let sender = runtime.block_on(connect(&proxy));
    let _within = runtime.enter();
    let whole = |key| post(&sender, &format!("whole-{key}"), Full::from("{}").boxed());
    let _writes = Vec::from_iter((0..80).map(whole));
    until("all writes to arrive", || scene.upstream.writes().len() == 1 + 80);
}

#[test]
fn heavy_a_hundred_connections_full_of_uploads_stay_within_the_budget() {
    let (_alone, scene, runtime) = (heavy(), Scene::embedded(), Runtime::new().unwrap());
    let proxy = scene.patient("server.body_timeout = '10m'");
    let uploads = open_uploads(&runtime, &proxy, 100, 16_000);
    until("most uploads to be refused", || ended(&uploads) > 23_900);
    proxy.post("whole").send().assert_fresh(201);
    assert!(uploads.len() - ended(&uploads) > 1300);
    let peak = peak_memory(&proxy) >> 20;
    println!("{peak} MiB at the peak");
    assert!(peak <= 162, "{peak} MiB");
}

#[test]
fn a_connection_offers_256_streams_and_1_mib_of_window_with_128_kib_for_each() {
    const SETTINGS: u8 = 4;
    const WINDOW_UPDATE: u8 = 8;
    const FIRST_WINDOW: u32 = 65_535;
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let mut stream = std::net::TcpStream::connect(("127.0.0.1", proxy.port)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u32::from(byte));
    let mut next = |kind| loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head).unwrap();
        let mut payload = vec![0; number(&head[..3]) as usize];
        stream.read_exact(&mut payload).unwrap();
        if head[3] == kind {
            return payload;
        }
    };
    let settings = next(SETTINGS);
    let setting = |id| number(&settings.chunks(6).find(|it| it[1] == id).unwrap()[2..]);
    assert_eq!([setting(3), setting(4)], [256, 128 << 10]);
    assert_eq!(FIRST_WINDOW + number(&next(WINDOW_UPDATE)), 1 << 20);
}

#[test]
fn seven_uploads_that_the_upstream_does_not_read_leave_their_connection_room_for_another() {
    let (scene, runtime, upstream) = (Scene::embedded(), Runtime::new().unwrap(), Socket::new());
    let url = format!("upstream.url = 'http://127.0.0.1:{}'", upstream.port);
    let proxy = scene.patient(&format!("{url}\nupstream.timeout = '5m'\ndefaults.mode = 'off'"));
    let (sender, sent) = (runtime.block_on(connect(&proxy)), Arc::new(AtomicUsize::new(0)));
    let _within = runtime.enter();
    let stalled = |_| {
        let sent = sent.clone();
        let frames = stream::repeat_with(move || {
            sent.fetch_add(1, Relaxed);
            Ok(Frame::data(vec![0; 16 << 10].into()))
        });
        (post(&sender, "k", BodyExt::boxed(StreamBody::new(frames))), upstream.accept())
    };
    let _stalled = Vec::from_iter((0..7).map(stalled));
    until("the uploads to begin", || sent.load(Relaxed) > 7 * 8);
    until("all windows to fill", || sent.swap(0, Relaxed) == 0);

    let status = post(&sender, "k", Full::from("x".repeat(500_000) + "end").boxed());
    let mut line = upstream.accept();
    line.hear("xend");
    line.say("HTTP/1.1 204 Done\r\n\r\n");
    assert_eq!(runtime.block_on(status).unwrap(), 204);
}

#[test]
fn a_stream_s_head_has_64_kib() {
    let (scene, runtime) = (Scene::embedded(), Runtime::new().unwrap());
    let proxy = scene.patient("");
    let status = |size| {
        let request = http::Request::get("http://api.test/").header("x", "x".repeat(size));
        let mut sender = runtime.block_on(connect(&proxy));
        runtime
            .block_on(sender.send_request(request.body(Body::default()).unwrap()))
            .unwrap()
            .status()
    };
    assert_eq!([63 << 10, 64 << 10].map(status), [201, 431]);
}
