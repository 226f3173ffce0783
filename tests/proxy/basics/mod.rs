//! Starting, routing, comparing, storing, replaying and plain proxying.

mod answers;
mod callers;
mod command_line;
mod comparison;
mod kit;
mod lifecycle;
mod records;
mod refusals;
mod routes;
mod stores;
mod uploads;
