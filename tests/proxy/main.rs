//! Tests of the real binary, over real sockets, against real stores.
//!
//! Those that need another program are ignored by default; `tests/run` installs it and runs them.
//! Those with `heavy_` in their names are left to `tests/run --all`.

#![allow(clippy::unwrap_used, reason = "in a test's helpers, a panic is the way to fail")]

#[macro_use]
mod support;

mod adoption;
mod forwarding;
mod held;
mod limits;
mod operating;
mod programs;
mod protocols;
mod recipes;
mod records;
mod recovery;
mod requests;
mod stores;
