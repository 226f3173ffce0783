//! Callers, keyless writes, quotas, references and recovery.

mod caller_jwt;
mod caller_lookup;
mod checkpoints;
mod courier;
mod dedupe;
mod errors;
mod freight;
mod helpers;
mod issuer;
mod key_field;
mod observe;
mod quotas;
mod recipes;
mod recovery_lookup;
mod release_if;
mod resend;
mod second_proxy;
mod store_errors;
mod unique;
mod wait;
