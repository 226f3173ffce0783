//! Small parts that every layer uses: ids, bodies, header names, outcomes, sockets and TLS.

pub mod body;
pub mod digest;
pub mod headers;
pub mod json;
pub mod memory;
pub mod method;
pub mod number;
pub mod offload;
pub mod one_or_many;
pub mod outcome;
pub mod pace;
pub mod revision;
pub mod socket;
pub mod sync;
pub mod text;
pub mod tls;
pub mod xml;
pub mod xmlrpc;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
