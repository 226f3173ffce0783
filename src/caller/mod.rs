//! Works out who is calling, so that nobody gets someone else's answer.

mod jwt;
mod lookup;

use bytes::Bytes;
use http::{HeaderMap, Response, header::COOKIE};

pub use self::jwt::JwksSource;
use self::{jwt::Verifier, lookup::Directory};
use crate::{
    config::{CallerPolicy, Policy},
    digest::{CallerId, Hasher},
    upstream::Pool,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caller {
    pub id: CallerId,
    /// Whether the request had none of the credentials that its route knows.
    pub is_anonymous: bool,
}

#[derive(Clone, Debug)]
pub enum CallerError {
    /// The upstream's own 401 or 403.
    Denied(Box<Response<Bytes>>),
    Invalid(&'static str),
    /// Who the caller is cannot be found out now.
    Unavailable(String),
}

pub struct Callers {
    directory: Directory,
    verifier: Verifier,
}

impl Callers {
    pub fn new(upstream: Pool, timeout: std::time::Duration) -> Self {
        Self { directory: Directory::new(upstream, timeout), verifier: Verifier::default() }
    }

    pub async fn identify(
        &self,
        policy: &Policy,
        request: &HeaderMap,
    ) -> Result<Caller, CallerError> {
        if let Some(lookup) = &policy.caller.lookup {
            let name = Box::pin(self.directory.name(policy, lookup, request)).await?;
            Ok(Caller::named("", &name))
        } else if let Some(jwt) = &policy.caller.jwt {
            let name = Box::pin(self.verifier.name(jwt, request)).await?;
            Ok(Caller::named(&jwt.issuer, &name))
        } else {
            Ok(Caller::by_credentials(&policy.caller, request))
        }
    }
}

impl Caller {
    /// The caller that `issuer`, or without one the upstream, knows as `name`.
    pub fn named(issuer: &str, name: &str) -> Self {
        let digest = Hasher::new("named").field(issuer).field(name).finish();
        Self { id: CallerId(digest.short()), is_anonymous: false }
    }

    /// Only credentials that are present count, so listing a new one changes no other caller.
    pub fn by_credentials(policy: &CallerPolicy, request: &HeaderMap) -> Self {
        let (mut hasher, mut has_any) = (Hasher::new("caller"), false);
        let mut add = |kind: &str, name: &str, value: &[u8]| {
            if !value.is_empty() {
                hasher.field(kind).field(name).field(value);
                has_any = true;
            }
        };
        for header in &policy.headers {
            for value in request.get_all(&header.0) {
                add("header", header.0.as_str(), value.as_bytes());
            }
        }
        for wanted in &policy.cookies {
            for (_, value) in cookies(request).filter(|(name, _)| *name == wanted.as_bytes()) {
                add("cookie", wanted, value);
            }
        }
        let has_one_caller = policy.headers.is_empty() && policy.cookies.is_empty();
        Self { id: CallerId(hasher.finish().short()), is_anonymous: !has_any && !has_one_caller }
    }
}

fn cookies(request: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let lines = request.get_all(COOKIE).into_iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.filter_map(|pair| {
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair)?);
        Some((name.trim_ascii(), value[1..].trim_ascii()))
    })
}
