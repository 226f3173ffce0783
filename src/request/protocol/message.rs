//! What a protocol is, and what it makes of a request.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use crate::{
    base::{
        body::input::ReadError,
        digest::{Digest, Hasher},
        outcome::Refusal,
    },
    policy::{FieldPath, FieldPattern},
    request::{
        body::read::{ParsedBody, Reader},
        head::Head,
    },
};

/// What a field takes in memory besides its text.
pub const FIELD_SIZE: usize = 128;

/// A way to put many operations behind one URL.
pub trait Protocol: Sync {
    /// What a client writes anew for each try, and so is not compared.
    fn per_try(&self) -> Vec<FieldPattern> {
        Vec::new()
    }

    /// The fields that its other methods read.
    fn fields(&self) -> Vec<&'static FieldPath>;

    /// Takes the whole body for the message.
    fn read(&self, _head: Head<'_>, reader: Reader<'_>) -> Result<Message, ReadError> {
        reader.read().map(Message::from)
    }

    /// The message inside a wrapping, given what [`Self::read`] has made of the whole body.
    fn unwrap(&self, _: Head<'_>, _: Reader<'_>, _whole: &Message) -> Unwrapped {
        Ok(None)
    }

    /// Adds to a record's address what keeps one operation's records from another's.
    fn hash_operation(&self, request: &Asked<'_>, hasher: &mut Hasher);

    /// Who the message itself says that it is from.
    fn sender(&self, _message: &Message) -> Option<Sender> {
        None
    }

    /// Whether it is known to be no write, or must be taken for none.
    fn lets_pass(&self, _message: &Message, _needs_key: bool) -> bool {
        false
    }

    /// Whether a request with no key must be read before it can be refused.
    fn must_read(&self) -> bool {
        false
    }

    /// The messages in an answer that wraps them. Conditions are tested on each.
    fn open(&self, _answer: Answer<'_>) -> Option<Vec<Bytes>> {
        None
    }

    /// The JSON that is stored in place of an answer's body.
    fn to_store(&self, _answer: Answer<'_>) -> Option<Bytes> {
        None
    }

    /// The media type and body that a single call gets in place of the stored ones.
    fn to_replay(&self, _stored: Stored<'_>, _: &Envelope) -> Option<(&'static str, String)> {
        None
    }

    /// What one of the proxy's own answers must take over from its request.
    fn dialect(&self, _request: &HeaderMap, message: Option<&Message>) -> Dialect {
        Dialect {
            calls: message.map(|it| it.envelopes.clone()).unwrap_or_default(),
            ..Dialect::default()
        }
    }

    /// Shapes one of the proxy's own answers so that a client raises its usual error.
    fn refuse(&self, refusal: &Worded<'_>, dialect: &Dialect) -> Shaped;
}

#[derive(Clone)]
pub struct Message {
    pub body: ParsedBody,
    pub operation: Operation,
    /// Whether a retry may come without the text that names its operation.
    pub is_persisted: bool,
    pub envelopes: Envelopes,
    /// Of a batch, whose `body` and `operation` are those of all of them together.
    pub batch: Vec<Message>,
    /// Whether [`Protocol::unwrap`] has found it.
    pub is_unwrapped: bool,
}

/// `None` if the whole body is the message.
pub type Unwrapped = Result<Option<Message>, ReadError>;

/// What the answer to one call takes over from it.
#[derive(Clone, Default)]
pub struct Envelope {
    /// As JSON.
    pub id: Option<Box<str>>,
    pub is_notification: bool,
    /// Of JSON-RPC.
    pub is_version_1: bool,
    /// In MCP.
    pub is_tool_call: bool,
}

#[derive(Clone)]
pub enum Envelopes {
    One(Envelope),
    Batch(Arc<[Envelope]>),
}

/// The upstream's answer, with its body decoded.
#[derive(Clone, Copy)]
pub struct Answer<'a> {
    pub headers: &'a HeaderMap,
    pub body: &'a Bytes,
    pub to: &'a Envelopes,
}

/// The decoded body of a successful answer that is to be replayed.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Omitted,
    /// As the upstream or an operator gave it.
    Sent(&'a [u8]),
    /// The JSON that a lookup has selected.
    Found(&'a [u8]),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Operation {
    /// An unknown persisted query or a body that does not parse; or no setting asks.
    #[default]
    Unread,
    /// A GraphQL operation that is no mutation.
    Query,
    /// A mutation's root fields, or the namespace and name of the first child of a SOAP Body.
    Named(Vec<String>),
}

pub struct Asked<'a> {
    pub headers: &'a HeaderMap,
    pub message: &'a Message,
    pub has_key: bool,
}

/// Credentials in a message.
pub struct Sender {
    /// Of all that stays the same from one try to the next, a plain password apart.
    pub claim: Digest,
    pub password: Option<Digest>,
    /// What is new for each try, and cannot be checked here.
    pub proof: Option<Digest>,
    pub names_someone: bool,
    /// Whether even the claim is likely to be new for each try.
    pub is_unstable: bool,
}

#[derive(Clone, Default)]
pub struct Dialect {
    pub has_key: bool,
    pub is_soap12: bool,
    pub calls: Envelopes,
}

/// A refusal, put into words.
#[derive(Clone, Copy)]
pub struct Worded<'a> {
    pub refusal: &'a Refusal,
    /// The one that plain HTTP would have.
    pub status: u16,
    /// All that there is to say, for a format with room for one text.
    pub message: &'a str,
}

/// An answer's status, media type and body.
pub type Shaped = (u16, &'static str, String);

impl From<ParsedBody> for Message {
    fn from(body: ParsedBody) -> Self {
        let (operation, envelopes, batch) = Default::default();
        Self { body, operation, is_persisted: false, envelopes, batch, is_unwrapped: false }
    }
}

impl Default for Envelopes {
    fn default() -> Self {
        Self::One(Envelope::default())
    }
}

impl Envelopes {
    pub fn each(&self) -> &[Envelope] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Batch(all) => all,
        }
    }

    /// About how much memory they take.
    pub fn size(&self) -> usize {
        let id = |call: &Envelope| call.id.as_ref().map_or(0, |id| id.len());
        self.each().iter().map(|call| size_of::<Envelope>() + id(call)).sum()
    }

    pub fn is_batch(&self) -> bool {
        matches!(self, Self::Batch(_))
    }
}

impl Message {
    /// Each call of a batch, or else the message itself.
    pub fn calls(&self) -> &[Self] {
        if self.batch.is_empty() { std::slice::from_ref(self) } else { &self.batch }
    }

    /// About how much memory it takes, with its calls.
    pub fn size(&self) -> usize {
        let own = size_of::<Self>() + self.body.fields.count() * FIELD_SIZE + self.size_of_texts();
        own + self.batch.iter().map(Self::size).sum::<usize>()
    }

    /// The part of that which its sender decides.
    pub fn size_of_texts(&self) -> usize {
        let names = self.operation.names().iter().map(|name| size_of::<String>() + name.len());
        names.sum::<usize>() + self.envelopes.size() + self.body.fields.size_of_texts()
    }

    /// A field's value as it joins an address.
    pub fn identity_of(&self, path: &FieldPath) -> [u8; 32] {
        self.body.field(path).map_or([0; 32], |value| value.identity.0)
    }
}

impl Operation {
    pub fn names(&self) -> &[String] {
        if let Self::Named(names) = self { names } else { &[] }
    }
}
