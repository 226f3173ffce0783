//! Reads a request: its route, key, caller and body, and the digests that say which requests are
//! the same. No I/O.
//!
//! Stored records hold these digests. A change to any of them breaks retries across an upgrade,
//! which is why the tests pin them.

mod caller;
mod difference;
mod echo;
mod fields;
mod fingerprint;
mod form;
mod gaps;
mod graphql;
mod head;
mod json;
mod key;
mod media_type;
mod mime;
mod multipart;
mod operation;
mod outline;
mod question;
mod readdress;
mod reading;
mod router;
mod rules;
#[cfg(test)]
mod tests;
mod values;
mod when;
mod write;
mod xml;

pub use self::{
    caller::{Caller, lookup_headers, with_trace},
    difference::{differences, share_a_keyless_record},
    fingerprint::{Audience, Comparison, Fingerprint, Scheme, Scope, Site},
    gaps::{is_signed_anew, lacks_fields},
    head::query_digest,
    key::{InvalidKey, Key},
    media_type::{Format, as_utf8},
    operation::Operation,
    outline::Outline,
    question::{LookupInput, Question},
    reading::{ParsedBody, ReadError, Reading, read_body},
    router::{Matched, Route, Routes},
    values::{client_address, cookies, site},
    when::Trial,
    write::{Note, Realm, ReferenceLink, Write},
};
