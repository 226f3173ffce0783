//! Tests of the real binary, over real sockets, against real stores.
//!
//! Those that need Redis or PostgreSQL are ignored by default; `tests/run` installs and runs them.
//! Those with `heavy_` in their names are left to `tests/run --all`.

#![allow(clippy::unwrap_used, reason = "in a test's helpers, a panic is the way to fail")]

#[macro_use]
mod support;

mod forwarding;
mod limits;
mod operating;
mod recipes;
mod records;
mod recovery;
mod requests;
mod stores;
