//! HTTP/2 from clients, and TLS on both sides.

use std::{
    io::{BufReader, Write},
    net::TcpStream,
    sync::Arc,
    thread,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::{net, runtime::Runtime};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::support::*;

const SERVE_TLS: &str = "server.tls = { cert = 'tls.crt', key = 'tls.key' }";

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

fn trusting(pki: &Pki, protocols: &[&str]) -> (Arc<ClientConfig>, ServerName<'static>) {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pki.ca.as_bytes()).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
    (config.into(), "localhost".try_into().unwrap())
}

/// One connection, on which any number of threads can send.
struct Http2 {
    sender: SendRequest<Full<Bytes>>,
    runtime: Runtime,
}

impl Http2 {
    fn connect(proxy: &Proxy, tls: Option<&Pki>) -> Self {
        async fn over(
            stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static,
        ) -> SendRequest<Full<Bytes>> {
            let (sender, connection) =
                handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            sender
        }

        let runtime = runtime();
        let sender = runtime.block_on(async {
            let stream = net::TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();
            let Some(pki) = tls else { return over(stream).await };
            let (config, name) = trusting(pki, &["h2", "http/1.1"]);
            let stream = TlsConnector::from(config).connect(name, stream).await.unwrap();
            assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
            over(stream).await
        });
        Self { sender, runtime }
    }

    /// The same request as `Proxy::keyless`, with these headers.
    fn post(&self, headers: &[(&str, &str)]) -> Answer {
        let request = http::Request::post("http://api.test/orders")
            .header("content-type", "application/json");
        let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
        let request = request.body(r#"{"amount": 1}"#.into()).unwrap();
        let exchange = async {
            let (head, body) =
                self.sender.clone().send_request(request).await.unwrap().into_parts();
            let mut headers = Headers::default();
            for (name, value) in &head.headers {
                headers.push(name.as_str(), value.to_str().unwrap());
            }
            let body = body.collect().await.unwrap().to_bytes().into();
            Answer { status: head.status.into(), headers, body, trailers: Headers::default() }
        };
        self.runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await.unwrap() })
    }
}

const KEY: (&str, &str) = ("idempotency-key", "k");

#[test]
fn http2_and_http1_clients_share_a_port_and_a_record() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let client = Http2::connect(&proxy, None);
    let first = client.post(&[KEY, ("cookie", "a=1"), ("cookie", "b=2")]).assert_fresh(201);
    proxy.post("k").header("Cookie", "a=1; b=2").send().assert_replays(&first);
    let call = &scene.upstream.writes()[0];
    assert_eq!((&*call.target, call.header("Host")), ("/orders", Some("api.test")));
    assert_eq!(call.headers.all("Cookie"), ["a=1; b=2"]);
    assert_eq!(call.json()["amount"], 1);
}

#[test]
fn an_http2_stream_that_is_not_read_is_reset() {
    let (scene, upstream) = (Scene::embedded(), Socket::new());
    let proxy = scene.patient(&format!(
        "server.body_timeout = '200ms'\nupstream.url = 'http://127.0.0.1:{}'",
        upstream.port
    ));
    let mut client = Http2::connect(&proxy, None);
    let request = http::Request::get("http://api.test/").body(Full::default()).unwrap();
    let _unread = client.sender.send_request(request);
    upstream.assert_endless_answer_is_cut_off();
    assert!(!client.sender.is_closed());
}

#[test]
fn an_http2_request_that_names_its_host_twice_is_forwarded_with_one() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    Http2::connect(&proxy, None).post(&[("host", "api.test")]).assert_fresh(201);
    assert_eq!(scene.upstream.writes()[0].headers.all("Host"), ["api.test"]);
}

#[test]
fn a_slow_write_does_not_hold_up_the_other_streams_of_its_connection() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let client = Http2::connect(&proxy, None);
    scene.upstream.hold();
    thread::scope(|scope| {
        let slow = scope.spawn(|| client.post(&[KEY]));
        until("the write to arrive", || scene.upstream.writes().len() == 1);
        client.post(&[KEY]).assert_error(409, "in_progress");
        scene.upstream.release();
        let first = slow.join().unwrap().assert_fresh(201);
        client.post(&[KEY]).assert_replays(&first);
    });
}

#[test]
fn an_idle_http2_connection_keeps_no_answer_in_memory() {
    let scene = Scene::embedded();
    let proxy = scene.patient("server.max_memory = '16MiB'");
    scene.upstream.on(|_| {
        let noise = (0..250 << 10).map(|_| rand::random()).collect::<Vec<u8>>();
        Reply::bytes(201, noise).header("X-Id", rand::random::<u32>().to_string())
    });
    let client = Http2::connect(&proxy, None);
    // Together these are several times what reads may hold, so none may stay.
    for key in 0..40 {
        let first = proxy.post(key).send().assert_fresh(201);
        client.post(&[("idempotency-key", &key.to_string())]).assert_replays(&first);
    }
}

#[test]
fn tls_clients_may_speak_either_version() {
    let (scene, pki) = (Scene::embedded(), Pki::new());
    pki.write(&scene);
    let proxy = scene.patient(SERVE_TLS);
    Http2::connect(&proxy, Some(&pki)).post(&[]).assert_fresh(201);
    for protocols in [&["http/1.1"][..], &[]] {
        let (config, name) = trusting(&pki, protocols);
        let socket = TcpStream::connect(("127.0.0.1", proxy.port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut stream = StreamOwned::new(ClientConnection::new(config, name).unwrap(), socket);
        stream.write_all(b"DELETE /1 HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\n\r\n").unwrap();
        let answer = Answer::read(&mut BufReader::new(stream)).unwrap();
        assert_eq!((answer.status, answer.is_replay()), (201, protocols.is_empty()));
    }
    assert!(proxy.post("in the clear").try_send().is_err());
    let calls = scene.upstream.calls();
    let schemes: Vec<_> = calls.iter().map(|call| call.header("X-Forwarded-Proto")).collect();
    assert_eq!(schemes, [Some("https"); 2]);
}

/// TLS in front of the scene's upstream. Handshakes stall until [`Self::open`].
struct TlsFront {
    port: u16,
    listener: std::net::TcpListener,
    runtime: Runtime,
}

impl TlsFront {
    fn new() -> Self {
        let port = free_port();
        let listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { port, listener, runtime: runtime() }
    }

    fn config(&self) -> String {
        format!("upstream.url = 'https://localhost:{}'\n", self.port)
    }

    fn open(&self, scene: &Scene, pki: &Pki) {
        let chain = vec![CertificateDer::from_pem_slice(pki.cert.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(pki.key.as_bytes()).unwrap();
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let config = builder.with_no_client_auth().with_single_cert(chain, key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let (listener, port) = (self.listener.try_clone().unwrap(), scene.upstream.port);
        self.runtime.spawn(async move {
            let listener = net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let accepting = acceptor.accept(stream);
                tokio::spawn(async move {
                    let mut outside = accepting.await?;
                    let mut inside = net::TcpStream::connect(("127.0.0.1", port)).await?;
                    tokio::io::copy_bidirectional(&mut outside, &mut inside).await
                });
            }
        });
    }
}

#[test]
fn an_https_upstream_is_trusted_through_the_ca_file_or_the_systems_roots() {
    let (scene, pki, front) = (Scene::embedded(), Pki::new(), TlsFront::new());
    pki.write(&scene);
    front.open(&scene, &pki);
    scene.file("other.pem", Pki::new().ca);
    for (setting, system) in [("upstream.ca_file = 'ca.pem'", "other.pem"), ("", "ca.pem")] {
        let proxy = Proxy::new(&scene, &patiently(&(front.config() + setting)));
        proxy.command.lock().unwrap().env("SSL_CERT_FILE", system);
        proxy.start();
        assert_eq!(retry(proxy.keyless(), proxy.keyless()), Replayed);
    }
}

#[test]
fn nothing_is_sent_to_an_upstream_with_an_untrusted_certificate() {
    let (scene, front) = (Scene::embedded(), TlsFront::new());
    Pki::new().write(&scene);
    front.open(&scene, &Pki::new());
    let proxy = scene.patient(&(front.config() + "upstream.ca_file = 'ca.pem'"));
    // The second shows that the first has freed the key.
    for _ in 0..2 {
        proxy.post("k").send().assert_error(502, "upstream_unreachable");
    }
    scene.assert_runs(0);
}

#[test]
#[ignore = "needs redis-server; tests/run installs it"]
fn an_owner_that_lost_its_record_during_the_handshake_does_not_send() {
    let (scene, pki, front) = (Scene::redis(), Pki::new(), TlsFront::new());
    pki.write(&scene);
    let owner =
        scene.patient(&(front.config() + "upstream.ca_file = 'ca.pem'\nstore.lease = '2s'"));
    let other = scene.patient("store.lease = '2s'");
    let write = owner.post("k");
    let sending = thread::spawn(move || write.send());
    until("the claim", || !other.records("").is_empty());
    owner.signal("STOP");
    let lapsed = other.post("k").past(&["in_progress"]).assert_error(502, "outcome_unknown");
    other.admin(&format!("DELETE /records/{}", lapsed.record())).send().assert_fresh(204);
    other.post("k").send().assert_fresh(201);
    front.open(&scene, &pki);
    owner.signal("CONT");
    assert!(sending.join().unwrap().error().is_some());
    scene.assert_runs(1);
}
