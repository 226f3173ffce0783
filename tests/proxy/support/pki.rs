//! A private CA, and a certificate from it for `localhost` and `127.0.0.1`.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// Each in PEM.
pub struct Pki {
    pub ca: String,
    pub cert: String,
    pub key: String,
}

impl Pki {
    pub fn new() -> Self {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, "Test CA");
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let names = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        let cert = names.signed_by(&key, &ca).unwrap();
        Self { ca: ca.pem(), cert: cert.pem(), key: key.serialize_pem() }
    }

    /// Writes `ca.pem`, `tls.crt` and `tls.key`.
    pub fn write(&self, scene: &super::Scene) {
        scene.file("ca.pem", &self.ca);
        scene.file("tls.crt", &self.cert);
        scene.file("tls.key", &self.key);
    }
}
