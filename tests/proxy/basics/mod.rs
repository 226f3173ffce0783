//! Starting, routing, comparing, storing, replaying and plain proxying.

mod answers;
mod callers;
mod comparison;
mod kit;
mod lifecycle;
mod records;
mod refusals;
mod routes;
mod stores;
mod uploads;
