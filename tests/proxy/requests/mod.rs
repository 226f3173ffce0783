//! Which requests are the same: routes, keys, callers and bodies.

mod caller_jwt;
pub mod caller_lookup;
mod callers;
mod comparison;
mod dedupe;
pub mod issuer;
mod key_field;
mod routes;
mod uploads;
