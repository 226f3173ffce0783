//! `server.cors_origins`.

use crate::support::*;

const PAGE: &str = "https://shop.test";
const CONFIG: &str = "server.cors_origins = ['https://shop.test']\n\
                      [[route]]\nmatch = 'POST /orders'\nkey = { required = true, headers = ['Order-Key'] }";

#[test]
fn a_listed_page_can_read_the_proxys_answers() {
    let scene = Scene::embedded();
    let proxy = scene.patient(CONFIG);
    let write = proxy.keyless().header("Order-Key", "k");
    write.send();
    for request in [proxy.keyless(), write] {
        let answer = request.clone().header("Origin", PAGE).send();
        assert_eq!(answer.header("Access-Control-Allow-Origin"), Some(PAGE));
        assert_eq!(
            [answer.header("Access-Control-Allow-Credentials"), answer.header("Vary")],
            [Some("true"), Some("Origin")]
        );
        let exposed = answer.header("Access-Control-Expose-Headers").unwrap();
        assert!(
            ["X-Idempotency-Error", "X-Idempotency-Replayed", "Retry-After"]
                .iter()
                .all(|it| exposed.contains(it))
        );
        let other = request.header("Origin", "https://other.test").send();
        assert!(other.headers.0.iter().all(|(name, _)| !name.starts_with("Access-Control")));
    }
}

#[test]
fn the_upstreams_own_cors_headers_are_extended() {
    let scene = Scene::embedded();
    let proxy = scene.patient(CONFIG);
    scene.upstream.on(|_| {
        let reply = Reply::bytes(204, "").header("Access-Control-Allow-Headers", "content-type");
        reply.header("Access-Control-Expose-Headers", "ETag")
    });
    let preflight =
        proxy.request("OPTIONS /orders").header("Access-Control-Request-Method", "POST");
    let answer = preflight.header("Origin", PAGE).send();
    assert_eq!(answer.headers.all("Access-Control-Allow-Headers"), ["content-type, Order-Key"]);
    let answer = proxy.keyless().header("Order-Key", "k").header("Origin", PAGE).send();
    assert!(
        answer.header("Access-Control-Expose-Headers").unwrap().starts_with("ETag, X-Idempotency-")
    );
    assert_eq!(answer.header("Access-Control-Allow-Origin"), None);
}

#[test]
fn a_wildcard_never_allows_credentials() {
    let scene = Scene::embedded();
    let answer = scene.patient(&CONFIG.replace(PAGE, "*")).keyless().header("Origin", PAGE).send();
    let headers = ["Origin", "Credentials"]
        .map(|name| answer.header(&format!("Access-Control-Allow-{name}")));
    assert_eq!(headers, [Some("*"), None]);
}

#[test]
fn a_page_can_read_the_refusal_of_a_caller_lookup() {
    let scene = Scene::embedded();
    let proxy = scene.patient(&format!("{CONFIG}\ncaller.lookup = {{ get = '/me' }}"));
    scene.upstream.on(|_| Reply::bytes(401, "expired"));
    let answer = proxy.keyless().header("Order-Key", "k").header("Origin", PAGE).send();
    assert_eq!((answer.status, answer.header("Access-Control-Allow-Origin")), (401, Some(PAGE)));
}
