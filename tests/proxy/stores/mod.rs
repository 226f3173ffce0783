//! The stores as they are deployed, and as they fail.

mod basics;
mod chaos;
mod cluster;
mod encryption;
mod failover;
pub mod forward;
mod health;
mod outages;
mod races;
mod replicas;
mod secured;
mod sentinel;
mod upgrade;
