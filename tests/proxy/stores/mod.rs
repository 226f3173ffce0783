//! The stores as they are deployed, and as they fail.

mod basics;
mod chaos;
mod cluster;
mod encryption;
pub mod forward;
mod outages;
mod races;
mod replicas;
mod secured;
mod sentinel;
mod upgrade;
