//! Plain proxying: what passes, and over which protocols.

mod cors;
mod headers;
mod protocols;
mod streaming;
