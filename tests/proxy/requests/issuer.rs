//! A token issuer's signing key, made afresh for each test.

use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use rcgen::KeyPair;

use crate::support::*;

pub const ISSUER: &str = "https://login.example.com/";
pub const AUDIENCE: &str = "orders-api";

pub struct Signer {
    pub id: &'static str,
    pub algorithm: Algorithm,
    pub key: EncodingKey,
}

impl Signer {
    pub fn ec(id: &'static str) -> Self {
        let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let key = EncodingKey::from_ec_der(pair.serialized_der());
        Self { id, algorithm: Algorithm::ES256, key }
    }

    pub fn rsa(id: &'static str) -> Self {
        /// What PKCS #8 puts before the PKCS #1 key that `from_rsa_der` takes.
        const WRAPPER: usize = 26;
        let pair = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        let key = EncodingKey::from_rsa_der(&pair.serialized_der()[WRAPPER..]);
        Self { id, algorithm: Algorithm::RS256, key }
    }

    pub fn ed25519(id: &'static str) -> Self {
        // `Jwk::from_encoding_key` takes only PKCS #8 version 1, which is this and then the seed.
        let prefix = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        let key = EncodingKey::from_ed_der(&[&prefix[..], &rand::random::<[u8; 32]>()].concat());
        Self { id, algorithm: Algorithm::EdDSA, key }
    }

    pub fn sign(&self, claims: &Value) -> String {
        let mut header = Header::new(self.algorithm);
        header.kid = Some(self.id.into());
        jsonwebtoken::encode(&header, claims, &self.key).unwrap()
    }

    /// A valid token that differs from every other.
    pub fn token(&self, client: &str) -> String {
        self.sign(&claims(client))
    }
}

pub fn claims(client: &str) -> Value {
    let (exp, jti) = (unix_time() + 3600, rand::random::<u32>());
    json!({"iss": ISSUER, "aud": AUDIENCE, "exp": exp, "jti": jti, "client_id": client})
}

pub fn jwks(signers: &[&Signer]) -> String {
    let public = |signer: &&Signer| {
        let mut jwk = Jwk::from_encoding_key(&signer.key, signer.algorithm).unwrap();
        jwk.common.key_id = Some(signer.id.into());
        jwk
    };
    json!({"keys": signers.iter().map(public).collect::<Vec<_>>()}).to_string()
}

/// Has `server` answer with these keys, and returns their URL.
pub fn publish(server: &Upstream, signers: &[&Signer]) -> String {
    let keys = jwks(signers);
    server.on(move |_| Reply::json(200, &keys));
    format!("{}/jwks.json", server.url())
}
