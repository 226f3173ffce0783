//! Large guarded bodies: the memory they take, and the files they wait in.

use std::{
    fs,
    io::{BufReader, Write},
    net::TcpStream,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Barrier,
};

use crate::support::*;

const MIB: usize = 1 << 20;

fn start(scene: &Scene, config: &str) -> Proxy {
    fs::create_dir(scene.folder().join("spool")).unwrap();
    scene.proxy(&format!("{PATIENT}server.spool_dir = 'spool'\n{config}"))
}

/// The files in the spool that the proxy has open.
fn spooled(scene: &Scene, proxy: &Proxy) -> Vec<fs::Metadata> {
    let spool = scene.folder().canonicalize().unwrap().join("spool");
    let is_spooled = |link: &PathBuf| fs::read_link(link).is_ok_and(|to| to.starts_with(&spool));
    let links = fs::read_dir(format!("/proc/{}/fd", proxy.id())).unwrap().flatten();
    links.map(|link| link.path()).filter(is_spooled).flat_map(fs::metadata).collect()
}

/// Leaves out the binary's own pages, since those of a debug build would decide the result.
pub fn peak_memory(proxy: &Proxy) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.id())).unwrap();
    let bytes = |name| {
        let mut words = status.split_whitespace().skip_while(|word| *word != name);
        words.nth(1).unwrap().parse::<usize>().unwrap() << 10
    };
    bytes("VmHWM:") - bytes("RssFile:")
}

/// Sends all of a body but its last byte.
fn begin(request: Request, body: &[u8]) -> BufReader<TcpStream> {
    let mut connection = request.header("Content-Length", body.len()).send_head().unwrap();
    connection.get_mut().write_all(&body[..body.len() - 1]).unwrap();
    connection
}

fn finish(mut connection: BufReader<TcpStream>, body: &[u8]) -> Answer {
    connection.get_mut().write_all(&body[body.len() - 1..]).unwrap();
    Answer::read(&mut connection).unwrap()
}

/// 20 MiB: `start`, as many of the pieces as fit, spaces, and `end`.
fn body(start: &str, piece: impl Fn(usize) -> String, end: &str) -> Vec<u8> {
    let (mut body, room) = (Vec::from(start), 20 * MIB - end.len());
    for piece in (0..).map(piece) {
        if body.len() + piece.len() > room {
            break;
        }
        body.extend_from_slice(piece.as_bytes());
    }
    body.resize(room, b' ');
    body.extend_from_slice(end.as_bytes());
    body
}

#[test]
fn heavy_two_hundred_uploads_of_20_mib_at_once_fit_in_128_mib() {
    let _alone = heavy();
    let (scene, sink) = (Scene::embedded(), Sink::start());
    let unhurried = "server.body_timeout = '10m'\nupstream.timeout = '5m'\nstore.lease = '10m'\n";
    let proxy = start(&scene, &(sink.config() + unhurried));

    let filler = |_| "0123456789abcdef".repeat(64);
    let part = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n";
    let opaque = ("application/octet-stream", body("", filler, ""));
    let multipart = ("multipart/form-data; boundary=b", body(part, filler, "\r\n--b--\r\n"));
    let document = ("application/json", body(r#"{"file":""#, filler, r#""}"#));
    // The shapes that take the most memory to compare, and long in a debug build.
    let members = ("application/json", body("{", |n| format!(r#""{n}":1,"#), r#""":1}"#));
    let numbers = ("application/json", body("[", |_| "1,".repeat(512), "1]"));

    let all_open = Barrier::new(200);
    at_once(200, |index| {
        let (media_type, body) = match index {
            0 => &members,
            1 => &numbers,
            // A debug build must parse them all within the minute that a body waits for memory.
            2..4 => &document,
            4..24 => &multipart,
            _ => &opaque,
        };
        let request = proxy.post(index).header("Content-Type", media_type);
        // A panic before the barrier would leave the others waiting there for ever.
        let begun = std::panic::catch_unwind(|| begin(request, body));
        all_open.wait();
        let connection = begun.unwrap();
        connection.get_ref().set_read_timeout(Some(10 * PATIENCE)).unwrap();
        assert_eq!(finish(connection, body).assert_fresh(201).json()["bytes"], 20 * MIB);
    });
    let peak = peak_memory(&proxy);
    println!("peak resident memory: {} MiB", peak / MIB);
    assert!(peak <= 128 * MIB, "{} MiB", peak / MIB);
    until("the spool to empty", || spooled(&scene, &proxy).is_empty());
}

#[test]
fn a_spooled_body_has_no_name_and_goes_with_its_client_or_the_proxy() {
    let scene = Scene::embedded();
    let proxy = start(&scene, "");
    let names = || fs::read_dir(scene.folder().join("spool")).unwrap().count();
    let spool_one = || {
        let connection = begin(proxy.post("k"), &vec![0; 2 * MIB]);
        let is_filled = |file: &fs::Metadata| file.len() > MIB as u64;
        let file = until_some("a file", || spooled(&scene, &proxy).pop().filter(is_filled));
        // With no name, it can be reached only through /proc, by the proxy's own user.
        assert_eq!((file.nlink(), names()), (0, 0));
        connection
    };

    drop(spool_one());
    until("the spool to empty", || spooled(&scene, &proxy).is_empty());
    let _open = spool_one();
    proxy.kill();
    assert_eq!(names(), 0);
    scene.assert_runs(0);
}

#[test]
fn waiting_bodies_have_an_eighth_of_the_memory_and_the_rest_go_to_the_spool() {
    let scene = Scene::embedded();
    let proxy = start(&scene, "server.max_memory = '16MiB'");
    let body = vec![0; 900 << 10];
    let uploads = Vec::from_iter((0..6).map(|key| begin(proxy.post(key), &body)));
    // Which of them give way depends on how their bytes arrive.
    until("all but 2 MiB to be in files", || {
        let in_files: u64 = spooled(&scene, &proxy).iter().map(fs::Metadata::len).sum();
        in_files as usize >= 6 * (body.len() - 1) - 2 * MIB
    });
    uploads.into_iter().for_each(|upload| _ = finish(upload, &body).assert_fresh(201));
    assert!(scene.upstream.writes().iter().all(|write| write.body == body));
}

#[test]
fn max_spool_refuses_the_bodies_that_do_not_fit_until_there_is_room() {
    let scene = Scene::embedded();
    let proxy = start(&scene, "server.max_spool = '5MiB'\ndefaults.max_body = '4MiB'");
    let body = vec![b'x'; 3 * MIB];
    let held = begin(proxy.post("first"), &body);
    until("a file", || spooled(&scene, &proxy).iter().any(|file| file.len() > 5 * MIB as u64 / 2));

    let sized = proxy.post("sized").body("text/plain", body.clone());
    let chunks = [format!("{:x}\r\n", body.len()).as_bytes(), &body, b"\r\n0\r\n\r\n"].concat();
    let chunked = proxy.post("chunked").chunked(chunks);
    for request in [&sized, &chunked] {
        request.send().assert_error(503, "overloaded");
    }
    assert_guards(&proxy, "small");

    finish(held, &body).assert_fresh(201);
    for request in [&sized, &chunked] {
        request.past(&["overloaded"]).assert_fresh(201);
    }
    scene.assert_runs(4);
}

#[test]
fn a_client_holds_no_room_for_what_it_has_only_announced() {
    let scene = Scene::embedded();
    let proxy = start(&scene, "server.max_spool = '5MiB'");
    let mut slow = proxy.post("slow").header("Content-Length", 5 * MIB).send_head().unwrap();
    slow.get_mut().write_all(&[0; 100_000]).unwrap();
    until("a file", || spooled(&scene, &proxy).iter().any(|file| file.len() > 0));
    proxy.post("k").body("text/plain", vec![0; 4 * MIB]).send().assert_fresh(201);
}

#[test]
fn heavy_bodies_that_have_been_sent_take_no_memory_while_their_answers_are_awaited() {
    let _alone = heavy();
    let scene = Scene::embedded();
    let proxy = start(&scene, "upstream.timeout = '5m'\nstore.lease = '10m'");
    scene.upstream.hold();
    let send = |key| scene.in_flight(proxy.post(key).body("text/plain", vec![0; MIB]));
    let sending: Vec<_> = (0..150).map(send).collect();
    assert!(peak_memory(&proxy) <= 96 * MIB, "{} MiB", peak_memory(&proxy) / MIB);
    scene.upstream.release();
    for write in sending {
        write.join().unwrap().unwrap().assert_fresh(201);
    }
}
