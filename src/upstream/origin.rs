//! Where a server is: scheme, host and port, or a Unix socket.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    str::FromStr,
};

use http::{HeaderValue, Uri, uri::PathAndQuery};
use rustls::pki_types::ServerName;

use super::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    is_tls: bool,
    /// A Unix socket, in place of the name and port.
    pub(super) path: Option<PathBuf>,
    pub(super) name: ServerName<'static>,
    pub(super) port: u16,
    /// As the `Host` header gives it.
    pub(super) authority: HeaderValue,
}

impl Origin {
    /// Splits a URL into its origin and its target. No error repeats it: it may hold a password.
    pub fn split(url: &str) -> Result<(Self, PathAndQuery), &'static str> {
        const MALFORMED: &str = "must be an http or https URL, like http://127.0.0.1:3000";
        let uri: Uri = url.trim().parse().map_err(|_| MALFORMED)?;
        let (is_tls, authority) = match (uri.scheme_str(), uri.authority()) {
            (Some("http"), Some(authority)) => (false, authority),
            (Some("https"), Some(authority)) => (true, authority),
            _ => return Err(MALFORMED),
        };
        if authority.as_str().contains('@') {
            return Err("must not hold a user name or a password");
        }
        let host = authority.host();
        let port = match authority.port_u16() {
            Some(port) => port,
            None if host != authority.as_str() => {
                return Err("has a port that is not a number up to 65535");
            }
            None if is_tls => 443,
            None => 80,
        };
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let origin = Self {
            path: None,
            is_tls,
            name: name.map_err(|_| MALFORMED)?,
            port,
            authority: authority.as_str().parse().map_err(|_| MALFORMED)?,
        };
        let target = uri.path_and_query().cloned();
        Ok((origin, target.unwrap_or(PathAndQuery::from_static("/"))))
    }

    /// Whether connecting here would reach a socket that is bound to `address`.
    pub fn is_served_by(&self, address: SocketAddr) -> bool {
        let ip: Option<IpAddr> = match self.name.to_str() {
            name if name.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            name => name.parse().ok(),
        };
        let is_bound =
            |ip| ip == address.ip() || (address.ip().is_unspecified() && IpAddr::is_loopback(&ip));
        self.path.is_none() && self.port == address.port() && ip.is_some_and(is_bound)
    }

    pub fn resolve_path(&mut self, folder: &Path) {
        self.path = self.path.take().map(|path| folder.join(path));
    }

    pub fn is_tls(&self) -> bool {
        self.is_tls
    }
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        if let Some((scheme, path)) = url.trim().split_once(':')
            && scheme.eq_ignore_ascii_case("unix")
        {
            let path = Some(path.strip_prefix("//").unwrap_or(path)).filter(|it| !it.is_empty());
            let path = Some(path.ok_or("needs a socket's path, like unix:/run/app.sock")?.into());
            return Ok(Self { path, ..Self::split("http://localhost")?.0 });
        }
        match Self::split(url)? {
            (origin, target) if target == "/" => Ok(origin),
            _ => Err("must have no path, since the upstream gets each request's target unchanged"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            return write!(f, "unix:{}", path.display());
        }
        let scheme = if self.is_tls { "https" } else { "http" };
        write!(f, "{scheme}://{}", self.authority.as_bytes().escape_ascii())
    }
}
