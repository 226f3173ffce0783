//! XML-RPC. A call is read as its JSON twin, and `system.multicall` as a batch.

use std::sync::LazyLock;

use super::{
    batch,
    message::{Asked, Dialect, Envelope, Message, Protocol, Shaped, Stored, Worded},
};
use crate::{
    base::{body::input::ReadError, digest::Hasher, xml, xmlrpc},
    policy::{FieldPath, select},
    request::{body::read::Reader, head::Head},
};

const XML: &str = "text/xml; charset=utf-8";

pub static METHOD: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("methodName"));
static CALLS: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::known("params.0"));

pub struct XmlRpc;

impl Protocol for XmlRpc {
    fn fields(&self) -> Vec<&'static FieldPath> {
        vec![&METHOD]
    }

    fn read(&self, _: Head<'_>, reader: Reader<'_>) -> Result<Message, ReadError> {
        let twin = |body: &[u8]| xmlrpc::to_json(&xml::decode(body, reader.format.encoding())?.0);
        let Some(twin) = reader.input.whole(twin)? else { return reader.read().map(Message::from) };
        let read = |json: &[u8]| reader.with_json(json, |it| it.read().map(Message::from));
        let mut message = read(twin.as_bytes())?;
        if message.body.text(&METHOD) == Some("system.multicall")
            && let Some(calls) = select(twin.as_bytes(), Some(&CALLS)).found()
        {
            message = batch::read(calls.get().as_bytes(), read)?.unwrap_or(message);
        }
        reader.as_sent_if_exact(&mut message.body)?;
        Ok(message)
    }

    fn hash_operation(&self, request: &Asked<'_>, hasher: &mut Hasher) {
        hasher.field(request.message.identity_of(&METHOD));
    }

    fn to_replay(&self, stored: Stored<'_>, _: &Envelope) -> Option<(&'static str, String)> {
        let Stored::Found(json) = stored else { return None };
        let value = xmlrpc::value(json)?;
        Some((XML, response(&format!("<params><param>{value}</param></params>"))))
    }

    /// A fault has status 200.
    fn refuse(&self, worded: &Worded<'_>, _: &Dialect) -> Shaped {
        let fault = serde_json::json!({ "faultCode": -32000, "faultString": worded.message });
        let fault = xmlrpc::value(fault.to_string().as_bytes()).unwrap_or_default();
        (200, XML, response(&format!("<fault>{fault}</fault>")))
    }
}

fn response(content: &str) -> String {
    format!("<?xml version=\"1.0\"?><methodResponse>{content}</methodResponse>")
}
