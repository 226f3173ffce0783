//! Reads Redis's replies, without ever quoting a value or a password in an error.

use redis::{FromRedisValue, ServerError, ServerErrorKind, Value};

use crate::store::StoreError;

/// An error reply is `Ok` here: it shows that the command did not run.
pub type Reply = Result<Value, StoreError>;

pub fn parse<T: FromRedisValue>(reply: Value) -> Result<T, StoreError> {
    match reply {
        Value::ServerError(error) => Err(StoreError::NotApplied(refusal(&error))),
        value => T::from_redis_value(value).map_err(|_| StoreError::Unreadable),
    }
}

pub fn refusal(error: &ServerError) -> String {
    let cause = without_arguments(error.details().unwrap_or_default());
    format!("Redis answered {} {cause}", error.code())
}

/// Whether a supposed primary has turned out to be a replica.
pub fn is_from_replica(reply: &Value) -> bool {
    use ServerErrorKind::{MasterDown, ReadOnly};
    matches!(reply, Value::ServerError(error) if matches!(error.kind(), Some(ReadOnly | MasterDown)))
}

/// Redis quotes the arguments of a command that it does not know.
pub fn without_arguments(message: &str) -> &str {
    message.split(", with args").next().unwrap_or_default()
}
