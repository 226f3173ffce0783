//! Starting, routing, comparing, storing, replaying and plain proxying.

mod answers;
mod kit;
mod lifecycle;
mod records;
mod refusals;
mod stores;
