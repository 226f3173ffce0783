//! What `protocol` knows of the bodies of SOAP, GraphQL and JSON-RPC.

use std::sync::LazyLock;

use super::{FieldPath, FieldPattern};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Soap,
    Graphql,
    Jsonrpc,
}

/// The fields that protocols read.
pub struct Known {
    pub id: FieldPath,
    pub method: FieldPath,
    /// What stands for the document of an automatic persisted query.
    pub query_hash: FieldPath,
    pub operation_name: FieldPath,
    pub action: FieldPath,
    pub security: FieldPath,
    /// What names someone within it.
    pub tokens: [FieldPath; 3],
    pub password: FieldPath,
    pub password_type: FieldPath,
    pub signature: FieldPath,
    /// What many clients make anew for each try.
    pub one_time_tokens: [FieldPath; 5],
}

const SECURITY: &str = "Envelope.Header.Security";

pub static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    let secured = |path: &str| FieldPath::known(&format!("{SECURITY}.{path}"));
    Known {
        id: FieldPath::known("id"),
        method: FieldPath::known("method"),
        query_hash: FieldPath::known("extensions.persistedQuery.sha256Hash"),
        operation_name: FieldPath::known("operationName"),
        action: FieldPath::known("Envelope.Header.Action"),
        security: FieldPath::known(SECURITY),
        tokens: ["UsernameToken.Username", "BinarySecurityToken", "Assertion"].map(secured),
        password: secured("UsernameToken.Password"),
        password_type: secured("UsernameToken.Password.@Type"),
        signature: secured("Signature.SignatureValue"),
        one_time_tokens: [
            "Assertion",
            "EncryptedAssertion",
            "EncryptedKey",
            "EncryptedData",
            "DerivedKeyToken",
        ]
        .map(secured),
    }
});

impl Protocol {
    pub fn fields_read(self) -> Vec<&'static FieldPath> {
        let Known { method, action, security, password, password_type, signature, .. } = &*KNOWN;
        match self {
            Self::Soap => {
                let [user, binary, _assertion] = &KNOWN.tokens;
                let fields = [action, security, user, binary, password, password_type, signature];
                fields.into_iter().chain(&KNOWN.one_time_tokens).collect()
            }
            Self::Jsonrpc => vec![method],
            Self::Graphql => vec![&KNOWN.query_hash, &KNOWN.operation_name],
        }
    }

    /// What a client writes anew for each try. What is left of a security header joins the caller.
    pub fn ignored(self) -> Vec<FieldPattern> {
        // Outside the security header, an `Id` of another namespace may name an account.
        let outside = [
            "Envelope.Header.MessageID",
            "Envelope.Header.*.@wsu:Id",
            "Envelope.Body.@wsu:Id",
            SECURITY,
        ];
        let inside = [
            "Timestamp",
            "*.@Id",
            "UsernameToken.Nonce",
            "UsernameToken.Created",
            "UsernameToken.Password",
            "Signature.SignedInfo",
            "Signature.SignatureValue",
            "Signature.KeyInfo.@Id",
            "Signature.KeyInfo.SecurityTokenReference.@Id",
            "Signature.KeyInfo.SecurityTokenReference.Reference.@URI",
        ];
        let paths = match self {
            Self::Soap => {
                [&outside.map(String::from)[..], &inside.map(|it| format!("{SECURITY}.{it}"))]
                    .concat()
            }
            Self::Jsonrpc => vec!["id".into()],
            Self::Graphql => Vec::new(),
        };
        paths.iter().flat_map(|path| path.parse()).collect()
    }
}
