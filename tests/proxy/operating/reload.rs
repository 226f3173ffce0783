//! SIGHUP, and certificates that change on disk.

use std::net::TcpStream;

use rustls::{
    ClientConfig, ClientConnection, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::support::*;

fn reload(proxy: &Proxy, config: &str, expected: &str) {
    let before = proxy.log().matches(expected).count();
    std::fs::write(&proxy.file, patiently(config)).unwrap();
    proxy.signal("HUP");
    until(expected, || proxy.log().matches(expected).count() > before);
}

fn is_trusted_by(proxy: &Proxy, pki: &Pki) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pki.ca.as_bytes()).unwrap()).unwrap();
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let client =
        ClientConnection::new(config.with_no_client_auth().into(), "localhost".try_into().unwrap());
    client.unwrap().complete_io(&mut TcpStream::connect(("127.0.0.1", proxy.port)).unwrap()).is_ok()
}

#[test]
fn sighup_takes_new_routes_and_keeps_them_past_a_bad_file() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    scene.upstream.hold();
    let first = scene.in_flight(proxy.post("k"));
    reload(&proxy, "[[route]]\nmatch = 'POST /orders'\nkey.required = true", "reloaded the routes");
    scene.upstream.release();
    let first = first.join().unwrap().unwrap();
    proxy.post("k").send().assert_replays(&first);
    assert!(!proxy.log().contains("WARN"));

    reload(&proxy, "\n[defaults]\nttl = 'soon'", ".toml:5: defaults.ttl");
    proxy.keyless().send().assert_error(400, "key_required");
    until("the metric to show it", || proxy.metric("idemproxy_reload_success") == 0.0);
    reload(&proxy, "", "reloaded the routes");
    until("the metric to recover", || proxy.metric("idemproxy_reload_success") == 1.0);
}

#[test]
fn a_reload_warns_of_what_it_changes_and_of_what_it_cannot() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for config in
        ["defaults.caller.headers = ['X-User']", "[[route]]\nmatch = 'POST /a'\ndedupe_by = ['b']"]
    {
        reload(&proxy, config, "settings that address records have changed");
    }
    reload(&proxy, "upstream.timeout = '5s'", "only after a restart sections=[\"upstream\"]");
}

#[test]
fn a_certificate_is_picked_up_when_its_files_change() {
    let (scene, old, new) = (Scene::embedded(), Pki::new(), Pki::new());
    old.write(&scene);
    let proxy = scene.patient("server.tls = { cert = 'tls.crt', key = 'tls.key' }");
    scene.file("tls.crt", &new.cert);
    proxy.logs("keeping the old one");
    assert!(is_trusted_by(&proxy, &old));
    scene.file("tls.key", &new.key);
    until("the new certificate", || is_trusted_by(&proxy, &new));

    scene.file("other.pem", format!("\u{feff}{}{}", old.cert, old.key).replace('\n', "\r\n"));
    reload(&proxy, "server.tls = { cert = 'other.pem', key = 'other.pem' }", "reloaded the routes");
    until("the certificate at its new path", || is_trusted_by(&proxy, &old));
}

#[test]
fn a_new_certificate_does_not_hide_a_bad_file() {
    let scene = Scene::embedded();
    Pki::new().write(&scene);
    let proxy = scene.patient("server.tls = { cert = 'tls.crt', key = 'tls.key' }");
    reload(&proxy, "nonsense", "the reload failed");
    until("the metric to show it", || proxy.metric("idemproxy_reload_success") == 0.0);
    Pki::new().write(&scene);
    proxy.logs("reloaded the certificate");
    assert_eq!(proxy.metric("idemproxy_reload_success"), 0.0);
}
