//! Flags, variables, the file, `check`, and what is said at start.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

use crate::support::*;

const UPSTREAM: [&str; 2] = ["--upstream", "http://127.0.0.1:3000"];

struct Exit {
    code: Option<i32>,
    out: String,
    err: String,
}

/// Unlike `Command::output`, this ends a proxy that starts when it should not.
fn exit_of(command: &mut Command) -> Exit {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let started = Instant::now();
    until("an exit", || child.try_wait().unwrap().is_some() || started.elapsed() > PATIENCE / 2);
    _ = child.kill();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Exit { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

impl Exit {
    #[track_caller]
    fn assert_one_line(&self, code: i32, mentions: &[&str]) {
        let Self { out, err, .. } = self;
        assert_eq!((self.code, err.lines().count(), &**out), (Some(code), 1, ""), "{err}");
        for text in mentions {
            assert!(err.contains(text), "no {text:?} in {err:?}");
        }
    }
}

fn check(scene: &Scene, config: &str) -> Exit {
    let file = scene.file("proxy.toml", config);
    let mut command = idemproxy();
    command.args(["check", "--config"]).arg(file).args(UPSTREAM).current_dir(scene.folder());
    exit_of(command.env("HOURS", "7").env_remove("NOT_SET"))
}

fn local(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

/// Starts `command` with nothing added, and checks that it guards writes on these ports.
#[track_caller]
fn assert_guards(scene: &Scene, command: Command, [port, admin]: [u16; 2]) {
    let process = Process::new(command, scene.folder().join("log"));
    process.start(|| Request::new(admin, "GET /live").try_send().is_ok());
    let write = Request::new(port, "POST /orders").json("{}").header("Idempotency-Key", "k");
    // The default store.timeout is short for a busy machine.
    let settled = || write.past(&["store_unavailable", "in_progress"]);
    let first = settled().assert_fresh(201);
    settled().assert_replays(&first);
}

#[test]
fn flags_alone_start_a_proxy_whose_store_is_in_the_working_folder() {
    let (scene, ports) = (Scene::embedded(), [free_port(), free_port()]);
    let mut command = idemproxy();
    command.args(["--upstream", &scene.upstream.url()]).current_dir(scene.folder());
    command.args(["--listen", &local(ports[0]), "--admin", &local(ports[1])]);
    assert_guards(&scene, command, ports);
    assert!(scene.folder().join("idemproxy.db").exists());
}

#[test]
fn each_flag_has_a_variable() {
    let (scene, ports) = (Scene::embedded(), [free_port(), free_port()]);
    let mut command = idemproxy();
    command.env("IDEMPROXY_UPSTREAM", scene.upstream.url()).current_dir(scene.folder());
    command.env("IDEMPROXY_LISTEN", local(ports[0])).env("IDEMPROXY_ADMIN", local(ports[1]));
    command.env("IDEMPROXY_STORE", "named.db");
    command.env("IDEMPROXY_CONFIG", scene.file("p.toml", patiently("upstream.host = 'upstream'")));
    assert_guards(&scene, command, ports);
    assert!(scene.folder().join("named.db").exists());
    assert_eq!(scene.upstream.writes()[0].header("Host"), Some(&*local(scene.upstream.port)));
}

#[test]
fn a_file_alone_starts_a_proxy_and_its_paths_are_relative_to_it() {
    let (scene, ports) = (Scene::embedded(), [free_port(), free_port()]);
    let config = "server.listen = '127.0.0.1:${PORT}'\nadmin.listen = '${ADMIN}'
        upstream.url = '${API}'\nstore.url = 'beside.db'";
    let elsewhere = tempfile::tempdir().unwrap();
    let mut command = idemproxy();
    command.arg("--config").arg(scene.file("p.toml", patiently(config))).current_dir(&elsewhere);
    command.env("PORT", ports[0].to_string()).env("ADMIN", local(ports[1]));
    command.env("API", scene.upstream.url());
    assert_guards(&scene, command, ports);
    assert!(scene.folder().join("beside.db").exists());
}

#[test]
fn certificate_paths_are_relative_to_the_file() {
    let (scene, elsewhere) = (Scene::embedded(), tempfile::tempdir().unwrap());
    Pki::new().write(&scene);
    let config = "server.tls = { cert = 'tls.crt', key = 'tls.key' }
        upstream = { url = 'https://localhost:3000', ca_file = 'ca.pem' }";
    let file = scene.file("p.toml", config);
    let exit = exit_of(idemproxy().args(["check", "--config"]).arg(file).current_dir(&elsewhere));
    assert_eq!((exit.code, &*exit.err), (Some(0), ""));
}

#[test]
fn flags_override_both_the_file_and_the_variables() {
    let (scene, unused) = (Scene::embedded(), [free_port(), free_port(), free_port()].map(local));
    let [listen, admin, api] = &unused;
    let config = format!(
        "server.listen = '{listen}'\nadmin.listen = '{admin}'\nstore.url = 'file.db'
        upstream = {{ url = 'http://{api}' }}"
    );
    let proxy = Proxy::new(&scene, &patiently(&config));
    proxy.command.lock().unwrap().env("IDEMPROXY_STORE", "variable.db");
    proxy.start();
    assert_eq!(retry(proxy.keyless(), proxy.keyless()), Replayed);
    let exists = |name| scene.folder().join(name).exists();
    assert_eq!(["records.db", "file.db", "variable.db"].map(exists), [true, false, false]);
}

#[test]
fn check_prints_the_effective_policy_of_each_route_and_creates_nothing() {
    let scene = Scene::embedded();
    let config = "[defaults]\nttl = '${HOURS}h'\nkey.max_length = 40\nkey.headers = ['A', 'B']
        [[route]]\nmatch = 'POST /a/{id}'\nkey.required = true\nkey.headers = ['C']";
    let exit = check(&scene, config);
    assert_eq!((exit.code, &*exit.err), (Some(0), ""));
    let printed: toml::Table = exit.out.parse().unwrap();
    let (defaults, route) = (&printed["defaults"], &printed["route"][0]);
    assert_eq!(route["match"].as_str(), Some("POST /a/{id}"));
    assert_eq!(route["ttl"].as_str(), Some("7h"));
    assert_eq!(route["key"]["max_length"].as_integer(), Some(40));
    assert_eq!(route["key"]["headers"].as_array().unwrap().len(), 1);
    assert_eq!(
        [defaults, route].map(|it| it["key"]["required"].as_bool()),
        [false, true].map(Some)
    );
    assert!(!scene.folder().join("idemproxy.db").exists());
}

#[test]
fn check_names_the_file_the_line_and_the_cause() {
    let scene = Scene::embedded();
    let jwt =
        "caller.jwt = { jwks = 'http://localhost/k', issuer = 'i', audience = 'a', claim = 'c' }";
    let both = format!("[defaults]\ncaller.lookup = {{ get = '/me', select = 'id' }}\n{jwt}");
    for (config, line, cause) in [
        ("[server]\nlisen = '127.0.0.1:1'", 2, "unknown setting `lisen`"),
        ("\n[severs]", 2, "severs"),
        ("[[route]]\nmatch = 'POST /a'\nkey.requird = true", 3, "requird"),
        ("[defaults]\n\nttl = 'soon'", 3, "ttl"),
        ("[defaults]\nttl = 24", 2, "ttl"),
        ("[defaults]\nmax_body = '8 elephants'", 2, "max_body"),
        ("[defaults]\nmode = 'strict'", 2, "enforce"),
        ("[defaults]\nresponse.release = ['6xx']", 2, "response.release"),
        ("[admin]\ntoken = '${NOT_SET}'", 2, "NOT_SET"),
        ("[log]\nformat = 'json", 2, "string"),
        ("[[route]]\nmatch = '/a'", 2, "match"),
        ("[[route]]\nmatch = 'POST /a/{x}'\n[[route]]\nmatch = 'POST /A/{y}'", 4, "repeats"),
        ("[defaults]\nrecovery.on_unknown = 'resend_if_absent'", 2, "recovery.lookup"),
        (&both, 3, "caller.lookup"),
    ] {
        check(&scene, config).assert_one_line(2, &[&format!("proxy.toml:{line}: "), cause]);
    }
}

#[test]
fn durations_and_sizes_take_the_usual_units() {
    let config = "upstream.timeout = '500ms'\nupstream.late_timeout = '5m'\n[defaults]
        ttl = '24h'\nmax_body = '8MB'\nresponse.max_size = '256KiB'";
    let exit = check(&Scene::embedded(), config);
    assert_eq!((exit.code, &*exit.err), (Some(0), ""));
}

#[test]
fn a_word_is_read_in_any_letter_case() {
    let config = "log.format = 'JSON'\n[defaults]\nmode = ' Observe'\ndedupe_by = 'Request'";
    let exit = check(&Scene::embedded(), config);
    assert!(exit.code == Some(0) && exit.out.contains("mode = \"observe\""), "{}", exit.err);
}

#[test]
fn a_file_saved_on_windows_is_read_and_its_lines_are_counted() {
    let scene = Scene::embedded();
    let exit = check(&scene, "\u{feff}[defaults]\r\nttl = '3h'\r\n");
    assert!(exit.code == Some(0) && exit.out.contains("ttl = \"3h\""), "{}", exit.err);
    check(&scene, "\u{feff}[defaults]\r\n\r\ntll = '3h'\r\n").assert_one_line(2, &[":3: ", "tll"]);
}

#[test]
fn a_missing_upstream_or_file_is_a_usage_error() {
    let scene = Scene::embedded();
    let run = |arguments: &[&str]| exit_of(idemproxy().args(arguments).current_dir(scene.folder()));
    run(&[]).assert_one_line(2, &["--upstream"]);
    run(&["--config", "absent.toml"]).assert_one_line(2, &["absent.toml"]);
}

fn failed_start(proxy: &Proxy) -> Exit {
    exit_of(&mut proxy.command.lock().unwrap())
}

#[test]
fn a_wrong_setting_is_reported_before_anything_binds() {
    let scene = Scene::embedded();
    let proxy = Proxy::new(&scene, "\ndefaults.tll = '1h'");
    let _taken = std::net::TcpListener::bind(local(proxy.port)).unwrap();
    failed_start(&proxy).assert_one_line(2, &[".toml:2: ", "tll"]);
    assert!(!scene.folder().join("records.db").exists());
}

#[test]
fn a_port_in_use_is_one_clear_line() {
    let scene = Scene::embedded();
    for setting in ["server.listen", "admin.listen"] {
        let proxy = Proxy::new(&scene, "");
        let port = if setting == "server.listen" { proxy.port } else { proxy.admin_port };
        let _taken = std::net::TcpListener::bind(local(port)).unwrap();
        failed_start(&proxy).assert_one_line(1, &[&local(port), setting, "in use"]);
    }
}

#[test]
fn an_unusable_store_path_is_one_clear_line() {
    let mut scene = Scene::embedded();
    scene.file("notes.txt", "Not a database. ".repeat(100));
    // Permissions would not stop a test that runs as root.
    for path in ["notes.txt/records.db", "notes.txt", scene.folder().to_owned().to_str().unwrap()] {
        scene.store = Some(path.into());
        failed_start(&Proxy::new(&scene, "")).assert_one_line(1, &[path, "store"]);
    }
}

#[test]
fn a_bad_certificate_is_one_clear_line() {
    let scene = Scene::embedded();
    Pki::new().write(&scene);
    scene.file("other.key", Pki::new().key);
    scene.file("junk.pem", "junk");
    for (cert, key, culprit) in [
        ("absent.crt", "tls.key", "absent.crt"),
        ("junk.pem", "tls.key", "junk.pem"),
        ("tls.crt", "junk.pem", "junk.pem"),
        ("tls.crt", "other.key", "other.key"),
    ] {
        let config = format!("server.tls = {{ cert = '{cert}', key = '{key}' }}");
        failed_start(&Proxy::new(&scene, &config)).assert_one_line(2, &["server.tls", culprit]);
    }
}

on_both_stores! {
    fn the_start_up_log_on_stderr_names_the_addresses_the_store_and_the_caller(scene) {
        let proxy = Proxy::new(scene, "defaults.caller.headers = ['x-tenant']");
        proxy.command.lock().unwrap().stdout(Stdio::null());
        proxy.start();
        proxy.logs("x-tenant");
        let store = scene.store.as_deref().unwrap().trim_start_matches("redis://");
        let store = store.split_once('@').map_or(store, |(_, place)| place);
        for fact in [&local(proxy.port), &local(proxy.admin_port), &scene.upstream.url(), store] {
            assert!(proxy.log().contains(fact), "no {fact} in the log");
        }
    }
}

#[test]
fn only_the_default_store_under_kubernetes_is_warned_of() {
    for (is_default, is_in_pod) in [(true, true), (true, false), (false, true)] {
        let mut scene = Scene::embedded();
        scene.store.take_if(|_| is_default);
        let proxy = Proxy::new(&scene, "");
        let variable = is_in_pod.then_some(("KUBERNETES_SERVICE_HOST", "127.0.0.1"));
        proxy.command.lock().unwrap().env_remove("KUBERNETES_SERVICE_HOST").envs(variable);
        proxy.start();
        // Only a finished log can show that something is not in it.
        proxy.signal("TERM");
        proxy.wait();
        assert_eq!(proxy.log().contains("Kubernetes"), is_default && is_in_pod);
    }
}
