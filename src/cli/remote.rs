//! A client of a running proxy's admin port.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, header::AUTHORIZATION};
use tokio::{
    runtime::{Builder, Runtime},
    time::timeout,
};

use super::Failure;
use crate::{
    base::{BoxError, body, text::Secret},
    config::{Admin, Sources},
    upstream::{self, Pool, Purpose, Upstream},
};

const TIMEOUT: Duration = Duration::from_secs(60);
/// The proxy's own `drain_timeout` ends a drain long before this.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// Far more than a page of records with the longest notes, or the largest report.
const MAX_ANSWER: u64 = 256 << 20;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The admin token, unless the configuration file has it
    #[arg(long, global = true, env = "IDEMPROXY_TOKEN", hide_env_values = true)]
    token: Option<Secret>,
}

pub struct Remote {
    pool: Pool,
    token: Option<Secret>,
    runtime: Runtime,
}

impl Remote {
    pub fn new(arguments: Arguments, sources: &Sources) -> Result<Self, Failure> {
        let admin = match (sources.admin, &arguments.token) {
            (Some(listen), Some(_)) => Admin { listen, token: None },
            _ => Admin::load(sources)?,
        };
        let mut address = admin.listen.0;
        if address.ip().is_unspecified() {
            // `[::]` takes IPv4 too. Even an IPv6-only pod has 127.0.0.1, while many have no ::1.
            address = SocketAddr::from((Ipv4Addr::LOCALHOST, address.port()));
        }
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let origin = format!("http://{address}").parse().map_err(BoxError::from)?;
        let pool = runtime
            .block_on(async { Pool::new(origin, upstream::Options::occasional(TIMEOUT), None) });
        Ok(Self {
            pool: pool.map_err(BoxError::from)?,
            token: arguments.token.or(admin.token),
            runtime,
        })
    }

    pub fn drain(&self) -> Result<Bytes, BoxError> {
        self.send(Method::POST, "/drain", Vec::new(), DRAIN_TIMEOUT)
    }

    /// The body of a successful answer.
    pub fn call(&self, method: Method, target: &str, content: Vec<u8>) -> Result<Bytes, BoxError> {
        self.send(method, target, content, TIMEOUT)
    }

    /// Follows a listing to its end. `each` takes a page, and returns the cursor of the next.
    pub fn pages<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        mut each: impl FnMut(T) -> Result<Option<String>, BoxError>,
    ) -> Result<(), BoxError> {
        let mut cursor = Some(String::new());
        while let Some(from) = cursor {
            let page = self.call(method.clone(), &format!("{target}&cursor={from}"), Vec::new())?;
            cursor = each(serde_json::from_slice(&page)?)?;
        }
        Ok(())
    }

    fn send(
        &self,
        method: Method,
        target: &str,
        content: Vec<u8>,
        time_limit: Duration,
    ) -> Result<Bytes, BoxError> {
        let mut request = Request::builder().method(method).uri(target);
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose()));
        }
        let request = request.body(body::full(content))?;
        let exchange = async {
            let connection = self.pool.connect(Purpose::default()).await?;
            let (head, body) = self.pool.send(connection, request).await?.into_parts();
            let body = body::read_whole(body, MAX_ANSWER).await.ok_or("it is cut off")?;
            Ok::<_, BoxError>(Response::from_parts(head, body))
        };
        let in_time = self.runtime.block_on(async { timeout(time_limit, exchange).await });
        let response = (in_time.unwrap_or_else(|_| Err("none came in time".into())))
            .map_err(|error| format!("no answer from the admin port (see --admin): {error}"))?;
        if response.status().is_success() {
            return Ok(response.into_body());
        }
        let problem: serde_json::Value =
            serde_json::from_slice(response.body()).unwrap_or_default();
        let detail = problem["detail"].as_str().unwrap_or("is this the admin port?");
        Err(format!("{}: {detail}", response.status()).into())
    }
}

/// A query string, without the parameters that have no value.
pub fn query(parameters: &[(&str, Option<&str>)]) -> String {
    let encode =
        |value| percent_encoding::utf8_percent_encode(value, percent_encoding::NON_ALPHANUMERIC);
    let pairs =
        parameters.iter().filter_map(|(name, value)| Some(format!("{name}={}", encode((*value)?))));
    pairs.collect::<Vec<_>>().join("&")
}
