//! `caller.jwt`: verifies a bearer token against its issuer's published keys.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use http::{HeaderMap, uri::PathAndQuery};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::{
    CallerError,
    token::{Key, Token, parse_keys},
};
use crate::{
    base::{BoxError, headers, sync::lock},
    policy::JwtPolicy,
    upstream::{self, Origin, Pool},
};

/// Keys are read again at this age, which is how a withdrawn key stops working.
const MAX_AGE: Duration = Duration::from_secs(60);
/// A token that no key verifies has them read again, but no more often than this.
const MIN_AGE: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Holds the keys of each `jwks` that a route has named.
#[derive(Default)]
pub struct Verifier(Mutex<HashMap<String, Arc<Jwks>>>);

#[derive(Default)]
struct Jwks {
    keys: ArcSwapOption<Vec<Key>>,
    /// Locked while they are being read.
    reader: tokio::sync::Mutex<Reader>,
}

#[derive(Default)]
struct Reader {
    read_at: Option<Instant>,
    has_failed: bool,
    /// Kept because making one loads the system's certificates.
    issuer: Option<Pool>,
}

pub enum JwksSource {
    File(PathBuf),
    Url(Origin, PathAndQuery),
}

impl Verifier {
    pub async fn name(&self, jwt: &JwtPolicy, request: &HeaderMap) -> Result<String, CallerError> {
        let token = headers::bearer(request).ok_or(CallerError::Invalid("There is none."))?;
        let token = &Token::parse(token).ok_or(CallerError::Invalid("It is malformed."))?;
        let arrived = Instant::now();
        let jwks = lock(&self.0).entry(jwt.jwks.clone()).or_default().clone();
        // One request waits for a routine refresh, and the rest go on with the keys as they are.
        if let Ok(mut reader) = jwks.reader.try_lock() {
            jwks.refresh(jwt, &mut reader, MAX_AGE).await;
        }
        if let Some(name) = jwks.verify(jwt, token)? {
            return Ok(name);
        }
        let is_known =
            jwks.keys.load().iter().flat_map(|keys| keys.iter()).any(|key| key.is_named_by(token));
        let mut reader = jwks.reader.lock().await;
        // Keys that were read before this token came say nothing about a new one, so it waits until
        // they may be read again. All that wait share that one reading.
        if let Some(at) =
            reader.read_at.filter(|&at| at < arrived && !is_known && !reader.has_failed)
        {
            sleep_until(at + MIN_AGE).await;
        }
        jwks.refresh(jwt, &mut reader, MIN_AGE).await;
        // The issuer may have published a new key that cannot be fetched now.
        jwks.verify(jwt, token)?.ok_or(match reader.has_failed && !is_known {
            true => CallerError::Unavailable("the keys of caller.jwt cannot be read".into()),
            false => CallerError::Invalid("None of the issuer's keys signed it."),
        })
    }
}

impl Jwks {
    /// Keeps the old keys if the new cannot be had.
    async fn refresh(&self, jwt: &JwtPolicy, reader: &mut Reader, max_age: Duration) {
        if reader.read_at.is_none_or(|at| at.elapsed() >= max_age) {
            let read = JwksSource::read(&jwt.jwks, &mut reader.issuer).await;
            reader.has_failed = read.is_err();
            match read {
                Ok(keys) => self.keys.store(Some(Arc::new(keys))),
                Err(error) => warn!(%error, "cannot read the keys of caller.jwt"),
            }
            reader.read_at = Some(Instant::now());
        }
    }

    /// The caller's name, or `None` if none of the keys signed the token.
    fn verify(&self, jwt: &JwtPolicy, token: &Token<'_>) -> Result<Option<String>, CallerError> {
        let keys = self.keys.load();
        let is_signed = keys.iter().flat_map(|keys| keys.iter()).any(|key| key.has_signed(token));
        is_signed.then(|| token.caller(jwt).map_err(CallerError::Invalid)).transpose()
    }
}

impl JwksSource {
    /// Does what can be done offline.
    pub fn check(jwks: &str) -> Result<(), BoxError> {
        match Self::parse(jwks)? {
            Self::Url(..) => Ok(()),
            Self::File(path) => {
                let text = std::fs::read(path).map_err(|error| format!("{jwks}: {error}"))?;
                parse_keys(&text).map(drop)
            }
        }
    }

    fn parse(jwks: &str) -> Result<Self, &'static str> {
        match jwks.contains("://") {
            true => Origin::split(jwks).map(|(origin, target)| Self::Url(origin, target)),
            false => Ok(Self::File(jwks.into())),
        }
    }

    async fn read(jwks: &str, issuer: &mut Option<Pool>) -> Result<Vec<Key>, BoxError> {
        match Self::parse(jwks)? {
            Self::File(path) => {
                parse_keys(&tokio::task::spawn_blocking(|| std::fs::read(path)).await??)
            }
            Self::Url(origin, target) => {
                let issuer = match issuer {
                    Some(issuer) => issuer,
                    none => none.insert(Pool::new(
                        origin,
                        upstream::Options::occasional(FETCH_TIMEOUT),
                        None,
                    )?),
                };
                let reply =
                    upstream::lookup(issuer, target, HeaderMap::new(), FETCH_TIMEOUT).await?;
                match reply.status() {
                    status if status.is_success() => parse_keys(reply.body()),
                    status => Err(format!("the issuer answered {status}").into()),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_issuer_is_waited_for_five_seconds() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, started) = (format!("http://{}/", silent.local_addr().unwrap()), Instant::now());
        assert!(JwksSource::read(&url, &mut None).await.is_err());
        assert_eq!(started.elapsed().as_secs(), 5);
    }
}
