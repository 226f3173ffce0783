//! Request methods, read as leniently as any backend reads them.

use http::Method;

/// Some backends accept `post`.
pub fn parse(method: &str) -> Option<Method> {
    match method.bytes().any(|byte| byte.is_ascii_lowercase()) {
        true => method.to_ascii_uppercase().parse().ok(),
        false => method.parse().ok(),
    }
}

/// Whether `[defaults]` covers it with or without a key.
pub fn is_write(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT | Method::PATCH | Method::DELETE)
}

/// Whether it is registered as changing nothing. Most of the later ones are WebDAV's.
pub fn is_safe(method: &Method) -> bool {
    method.is_safe() || matches!(method.as_str(), "PROPFIND" | "QUERY" | "REPORT" | "SEARCH")
}
