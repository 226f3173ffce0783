//! What the reply to a recovery lookup proves.

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::{
    policy::{Selected, scalar_text, select},
    request::Question,
};

pub enum LookupResult {
    /// The route has no lookup, or one of its placeholders has no value.
    Skipped,
    Found(Bytes),
    Absent,
    Unclear,
}

impl LookupResult {
    /// Fails with the reason why the reply proves nothing.
    pub fn of(question: &Question, reply: &Response<Bytes>) -> Result<Self, String> {
        let (status, path) = (reply.status(), question.select.as_ref());
        // With a `select`, the target is a search, and a 404 says that it is the wrong one.
        if status == StatusCode::NOT_FOUND && path.is_none() {
            return Ok(Self::Absent);
        } else if !status.is_success() {
            return Err(format!("it answered {status}"));
        }
        let found = match (select(reply.body(), path), path) {
            (Selected::Found(value), _) => value.get().as_bytes(),
            (Selected::Absent, _) => return Ok(Self::Absent),
            (Selected::Unclear, None) => return Err("its reply is not JSON".into()),
            (Selected::Unclear, Some(path)) => {
                return Err(format!("its reply is not JSON with `select` = \"{path}\""));
            }
        };
        for (field, expected) in &question.expected {
            let value = select(found, Some(field)).found();
            // A boolean has no other spelling than its JSON.
            let text = value.map(|it| scalar_text(it).unwrap_or_else(|| it.get().into()));
            if text.is_none_or(|text| text.as_bytes() != expected) {
                return Err(format!(
                    "what it found fails `verify` at \"{field}\"; check the filter in `get`"
                ));
            }
        }
        Ok(Self::Found(Bytes::copy_from_slice(found)))
    }
}
