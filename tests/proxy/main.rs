//! Tests of the real binary, over real sockets, against real stores.
//!
//! Those that need `redis-server` are ignored by default; `tests/run` installs it and runs them.

#![allow(clippy::unwrap_used, reason = "in a test's helpers, a panic is the way to fail")]

#[macro_use]
mod support;

mod basics;
mod faults;
mod operating;
mod policies;
