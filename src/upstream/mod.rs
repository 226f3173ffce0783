//! The API behind the proxy. Every failure says whether the request can have reached it.

mod connection;
mod lookup;
mod origin;
mod pool;

use http::{Request, Response};

pub use self::{
    lookup::{MAX_JSON, fetch, lookup, lookup_headers},
    origin::Origin,
    pool::Pool,
};
use crate::body::Body;

/// Connecting is its own step so that a lease can be checked after it, just before sending.
pub trait Upstream: Send + Sync + 'static {
    type Connection: Send;

    fn connect(&self) -> impl Future<Output = Result<Self::Connection, UpstreamError>> + Send;

    /// Sends the request at most once. Dropping the future or the body closes the connection.
    fn send(
        &self,
        connection: Self::Connection,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, UpstreamError>> + Send;
}

#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    MaybeSent(String),
}
