//! `caller.jwt`: verifies a bearer token against its issuer's published keys.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use http::{HeaderMap, uri::PathAndQuery};
use jsonwebtoken::{
    Algorithm, DecodingKey, Validation,
    errors::ErrorKind,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk, PublicKeyUse},
};
use serde_json::value::RawValue;
use tokio::time::Instant;
use tracing::warn;

use super::CallerError;
use crate::{
    base::{BoxError, headers, sync::lock},
    policy::{JwtPolicy, scalar_text, select},
    upstream::{
        Origin, Pool, {self},
    },
};

/// Keys are read again at this age, which is how a withdrawn key stops working.
const MAX_AGE: Duration = Duration::from_secs(60);
/// A token that no key verifies has them read again, but no more often than this.
const MIN_AGE: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// How far ahead the issuer's clock may be, in seconds.
const CLOCK_SKEW: u64 = 30;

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
    /// Kept because making one loads the system's certificates.
    issuer: Option<Pool>,
}

struct Key {
    id: Option<String>,
    algorithm: Algorithm,
    key: DecodingKey,
}

pub enum JwksSource {
    File(PathBuf),
    Url(Origin, PathAndQuery),
}

impl Verifier {
    pub async fn name(&self, jwt: &JwtPolicy, request: &HeaderMap) -> Result<String, CallerError> {
        let token = headers::bearer(request).ok_or(CallerError::Invalid("There is none."))?;
        let jwks = lock(&self.0).entry(jwt.jwks.clone()).or_default().clone();
        // One request waits for a routine refresh, and the rest go on with the keys as they are.
        if let Ok(mut reader) = jwks.reader.try_lock() {
            jwks.refresh(jwt, &mut reader, MAX_AGE).await;
        }
        if let Some(name) = jwks.verify(jwt, token)? {
            return Ok(name);
        }
        jwks.refresh(jwt, &mut *jwks.reader.lock().await, MIN_AGE).await;
        jwks.verify(jwt, token)?.ok_or(match *jwks.keys.load() {
            Some(_) => CallerError::Invalid("None of the issuer's keys signed it."),
            None => CallerError::Unavailable("the keys of caller.jwt cannot be read".into()),
        })
    }
}

impl Jwks {
    /// Keeps the old keys if the new cannot be had.
    async fn refresh(&self, jwt: &JwtPolicy, reader: &mut Reader, max_age: Duration) {
        if reader.read_at.is_none_or(|at| at.elapsed() >= max_age) {
            match JwksSource::read(&jwt.jwks, &mut reader.issuer).await {
                Ok(keys) => self.keys.store(Some(Arc::new(keys))),
                Err(error) => warn!(%error, "cannot read the keys of caller.jwt"),
            }
            reader.read_at = Some(Instant::now());
        }
    }

    /// The caller's name, or `None` if none of the keys signed the token.
    fn verify(&self, jwt: &JwtPolicy, token: &str) -> Result<Option<String>, CallerError> {
        let invalid = CallerError::Invalid;
        let header = jsonwebtoken::decode_header(token).map_err(|_| invalid("It is malformed."))?;
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&jwt.issuer]);
        validation.set_audience(&[&jwt.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        // Together these allow for skew on `nbf`, and for none on `exp`.
        validation.leeway = CLOCK_SKEW;
        validation.reject_tokens_expiring_in_less_than = CLOCK_SKEW;

        let keys = self.keys.load();
        let fits = |key: &&Key| {
            key.algorithm == header.alg
                && (key.id.is_none() || header.kid.is_none() || key.id == header.kid)
        };
        for key in keys.iter().flat_map(|keys| keys.iter()).filter(fits) {
            let decoded = jsonwebtoken::decode::<Box<RawValue>>(token, &key.key, &validation);
            return match decoded.map_err(|error| error.into_kind()) {
                Ok(token) => (claim(&token.claims, jwt).map(Some))
                    .ok_or(invalid("It lacks the claim that names its caller.")),
                Err(ErrorKind::InvalidSignature) => continue,
                Err(ErrorKind::ExpiredSignature) => Err(invalid("It has expired.")),
                Err(ErrorKind::InvalidIssuer) => Err(invalid("It is from another issuer.")),
                Err(ErrorKind::InvalidAudience) => Err(invalid("It is for another audience.")),
                Err(_) => Err(invalid("Its claims are incomplete, or not valid yet.")),
            };
        }
        Ok(None)
    }
}

/// Claims are often named by URLs, whose dots are not steps.
fn claim(claims: &RawValue, jwt: &JwtPolicy) -> Option<String> {
    let by_name: HashMap<String, &RawValue> = serde_json::from_str(claims.get()).ok()?;
    let value = (by_name.get(jwt.claim.as_str()).copied())
        .or_else(|| select(claims.get().as_bytes(), Some(&jwt.claim)).found());
    scalar_text(value?).filter(|name| !name.is_empty())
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

/// Passes over keys that are not for signatures, or are of a kind that is not known here.
fn parse_keys(json: &[u8]) -> Result<Vec<Key>, BoxError> {
    let listed = select(json, Some(&"keys".parse()?)).found();
    let listed = listed.and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.get()).ok());
    let keys: Vec<_> = listed.into_iter().flatten().filter_map(parse_key).collect();
    match keys.is_empty() {
        true => Err("it is not a JWKS with at least one signing key".into()),
        false => Ok(keys),
    }
}

fn parse_key(json: &RawValue) -> Option<Key> {
    let jwk: Jwk = serde_json::from_str(json.get()).ok()?;
    matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature)).then_some(())?;
    // The key decides the algorithm, never the token. One that names none has its type's default.
    let algorithm = match (jwk.common.key_algorithm, &jwk.algorithm) {
        (Some(declared), _) => declared.try_into().ok()?,
        (None, AlgorithmParameters::RSA(_)) => Algorithm::RS256,
        (None, AlgorithmParameters::OctetKeyPair(_)) => Algorithm::EdDSA,
        (None, AlgorithmParameters::EllipticCurve(key)) => match key.curve {
            EllipticCurve::P256 => Algorithm::ES256,
            EllipticCurve::P384 => Algorithm::ES384,
            _ => return None,
        },
        (None, _) => return None,
    };
    Some(Key { key: DecodingKey::from_jwk(&jwk).ok()?, id: jwk.common.key_id, algorithm })
}
