//! Plain proxying: what passes, and over which protocols.

pub mod connections;
mod cors;
mod headers;
mod protocols;
mod streaming;
