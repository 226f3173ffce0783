//! A signed JSON Web Token, and the keys that issuers publish for it.

use std::{borrow::Cow, collections::HashMap, time::SystemTime};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{
    Algorithm, DecodingKey, crypto,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::{
    base::{BoxError, one_or_many::OneOrMany},
    policy::{FieldPath, JwtPolicy, scalar_text, select},
};

/// How far ahead the issuer's clock may be, in seconds.
const CLOCK_SKEW: f64 = 30.0;

pub struct Token<'a> {
    algorithm: Algorithm,
    key_id: Option<String>,
    signed: &'a str,
    signature: &'a str,
    claims: Vec<u8>,
}

#[derive(Deserialize)]
struct Claims {
    exp: f64,
    nbf: Option<f64>,
    iss: OneOrMany<String>,
    aud: Option<OneOrMany<String>>,
}

pub struct Key {
    id: Option<String>,
    /// The key decides which are allowed, never the token.
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

impl<'a> Token<'a> {
    pub fn parse(token: &'a str) -> Option<Self> {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let header: Value = serde_json::from_slice(&decode(header)?).ok()?;
        // No extension is known here, and `crit` lists those that must be.
        header.get("crit").is_none().then_some(Self {
            algorithm: algorithm(header["alg"].as_str()?)?,
            key_id: header["kid"].as_str().map(String::from),
            signed,
            signature,
            claims: decode(claims)?,
        })
    }

    /// The caller that its claims name, or what is wrong with them.
    pub fn caller(&self, jwt: &JwtPolicy) -> Result<String, &'static str> {
        const INCOMPLETE: &str = "Its claims are incomplete, or not valid yet.";
        let claims: Claims = serde_json::from_slice(&self.claims).map_err(|_| INCOMPLETE)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as f64;
        let is_for = |wanted| claims.aud.as_ref().is_some_and(|it| it.as_slice().contains(wanted));
        if claims.exp < now {
            Err("It has expired.")
        } else if claims.nbf.is_some_and(|start| start > now + CLOCK_SKEW) {
            Err(INCOMPLETE)
        } else if !claims.iss.as_slice().contains(&jwt.issuer) {
            Err("It is from another issuer.")
        } else if !jwt.audience.as_ref().is_none_or(is_for) {
            Err("It is for another audience.")
        } else {
            self.claim(&jwt.claim).ok_or("It lacks the claim that names its caller.")
        }
    }

    /// Claims are often named by URLs, whose dots are not steps.
    fn claim(&self, path: &FieldPath) -> Option<String> {
        let by_name: HashMap<String, &RawValue> = serde_json::from_slice(&self.claims).ok()?;
        let value = by_name.get(path.as_str()).copied().map(Cow::Borrowed);
        let value = value.or_else(|| select(&self.claims, Some(path)).found());
        scalar_text(&value?).filter(|name| !name.is_empty())
    }
}

impl Key {
    pub fn is_named_by(&self, token: &Token<'_>) -> bool {
        self.id.is_some() && self.id == token.key_id
    }

    pub fn has_signed(&self, token: &Token<'_>) -> bool {
        let Token { algorithm, key_id, signed, signature, .. } = token;
        self.algorithms.contains(algorithm)
            && (self.id.is_none() || key_id.is_none() || self.id == *key_id)
            && crypto::verify(signature, signed.as_bytes(), &self.key, *algorithm).unwrap_or(false)
    }
}

/// Passes over keys that are not for signatures, or are of a kind that is not known here.
pub fn parse_keys(json: &[u8]) -> Result<Vec<Key>, BoxError> {
    let listed = select(json, Some(&"keys".parse()?)).found();
    let listed =
        listed.as_ref().and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.get()).ok());
    let keys: Vec<_> = listed.into_iter().flatten().filter_map(parse_key).collect();
    match keys.is_empty() {
        true => Err("it is not a JWKS with at least one signing key".into()),
        false => Ok(keys),
    }
}

fn parse_key(json: &RawValue) -> Option<Key> {
    use Algorithm::*;

    let mut members: serde_json::Map<_, _> = serde_json::from_str(json.get()).ok()?;
    members.get("use").is_none_or(|purpose| purpose == "sig").then_some(())?;
    let declared = members.remove("alg");
    for (name, value) in
        members.iter_mut().filter(|(name, _)| matches!(name.as_str(), "n" | "e" | "x" | "y"))
    {
        // Some issuers write plain base64, and Java's write a sign byte before the modulus.
        let bytes = decode(&value.as_str()?.replace('+', "-").replace('/', "_"))?;
        let zeros = bytes.iter().take_while(|&&byte| byte == 0 && name == "n").count();
        *value = BASE64_URL_SAFE_NO_PAD.encode(&bytes[zeros..]).into();
    }
    let jwk: Jwk = serde_json::from_value(members.into()).ok()?;
    let algorithms = match (declared.as_ref().and_then(Value::as_str), &jwk.algorithm) {
        (Some(declared), _) => vec![algorithm(declared)?],
        (None, AlgorithmParameters::RSA(_)) => vec![RS256, RS384, RS512, PS256, PS384, PS512],
        (None, AlgorithmParameters::OctetKeyPair(_)) => vec![EdDSA],
        (None, AlgorithmParameters::EllipticCurve(key)) => match key.curve {
            EllipticCurve::P256 => vec![ES256],
            EllipticCurve::P384 => vec![ES384],
            _ => return None,
        },
        (None, _) => return None,
    };
    Some(Key { key: DecodingKey::from_jwk(&jwk).ok()?, id: jwk.common.key_id, algorithms })
}

fn algorithm(name: &str) -> Option<Algorithm> {
    match name {
        // RFC 9864's name for it.
        "Ed25519" => Some(Algorithm::EdDSA),
        _ => name.parse().ok(),
    }
}

fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}
