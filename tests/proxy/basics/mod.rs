//! Starting, routing, comparing, storing, replaying and plain proxying.

mod answers;
mod callers;
mod command_line;
mod comparison;
mod forwarding;
mod kit;
mod lifecycle;
mod protocols;
mod records;
mod refusals;
mod routes;
mod stores;
mod streaming;
mod uploads;
