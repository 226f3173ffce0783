//! Who may use the parts of the admin port that show or change records.

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{ACCEPT_LANGUAGE, HOST, ORIGIN, REFERER, USER_AGENT},
};

use super::{Admin, Problem};
use crate::{
    base::{digest::Digest, headers},
    telemetry::warn_throttled,
};

pub fn authorize(admin: &Admin, request: &HeaderMap) -> Result<(), Problem> {
    // Comparing digests takes no longer for a guess that is nearly right.
    let digest = |token: &str| Digest::of(token.as_bytes());
    let cause = match (&admin.token, headers::bearer(request)) {
        (Some(token), Some(given)) if digest(given) == digest(token.expose()) => return Ok(()),
        (Some(_), given) => {
            if given.is_some() {
                warn_throttled!("the admin port refused a wrong token");
            }
            "send admin.token as `Authorization: Bearer TOKEN`"
        }
        (None, _) if !admin.is_on_loopback => "set admin.token; the admin port is not on loopback",
        (None, _) if is_from_another_site(request) => {
            "call this as localhost or by its IP address, or set admin.token"
        }
        (None, _) => return Ok(()),
    };
    Err(Problem(StatusCode::UNAUTHORIZED, cause.into()))
}

/// Any web page can make a browser on this machine call loopback, also under the page's own name.
fn is_from_another_site(request: &HeaderMap) -> bool {
    let host = request.get(HOST).map_or(&b""[..], HeaderValue::as_bytes);
    let is_own = |origin: &HeaderValue| origin.as_bytes().strip_prefix(b"http://") == Some(host);
    // A script may call it by any name. No page can keep its browser from sending one of these.
    let is_browser =
        [ORIGIN, ACCEPT_LANGUAGE, REFERER].iter().any(|name| request.contains_key(name))
            || request.get(USER_AGENT).is_some_and(|it| it.as_bytes().starts_with(b"Mozilla"));
    (is_browser && !matches!(&*crate::request::site(request), b"" | b"localhost"))
        || !request.get(ORIGIN).is_none_or(is_own)
        || request.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none")
}
