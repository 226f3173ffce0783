//! Which Redis to use, and how to open a connection to any of its nodes.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo,
    IntoConnectionInfo, RedisConnectionInfo, RedisFuture, RedisResult, TlsCertificates,
    aio::MultiplexedConnection,
    io::{AsyncDNSResolver, tcp::TcpSettings},
};

use crate::{
    base::{text::Secret, tls},
    store::{Login, PathBuf},
};

pub struct Target {
    pub(super) layout: Layout,
    /// The server, the cluster's seed nodes or the sentinels.
    pub(super) seeds: Vec<Endpoint>,
    /// The credentials and database of the nodes that hold data.
    data: RedisConnectionInfo,
    login: Arc<Login>,
    uses_tls: bool,
}

/// One node. Its files are read for each connection, so that they can be rotated.
#[derive(Clone)]
pub struct Endpoint {
    pub address: ConnectionAddr,
    /// From its URL. The login overrides it.
    settings: RedisConnectionInfo,
    login: Arc<Login>,
    pub is_sentinel: bool,
}

/// Where Redis is, and what it takes to be let in.
pub struct Access {
    pub layout: Layout,
    pub urls: Vec<Secret>,
    pub login: Login,
    pub sentinel_password: Option<Secret>,
}

#[derive(Clone, PartialEq)]
pub enum Layout {
    Single,
    Sentinel { master: String },
    Cluster,
}

impl Target {
    /// No error repeats a URL, which may hold a password.
    pub fn new(access: &Access) -> Result<Self, String> {
        let seeds: Option<Vec<ConnectionInfo>> = access.urls.iter().map(parse_url).collect();
        let seeds = seeds.filter(|seeds| !seeds.is_empty()).ok_or(
            "must be like redis://host:6379 or rediss://user:password@host:6380/0, \
             with any punctuation in the password percent-encoded",
        )?;
        let uses_tls = matches!(seeds[0].addr(), ConnectionAddr::TcpTls { .. });
        let Login { ca_file, client_cert, server_name, .. } = &access.login;
        if !uses_tls && (ca_file.is_some() || client_cert.is_some() || server_name.is_some()) {
            return Err(
                "must be rediss:// when store.ca_file, client_cert or server_name is set".into()
            );
        }
        let from_url = match access.layout {
            Layout::Sentinel { .. } => RedisConnectionInfo::default(),
            Layout::Single | Layout::Cluster => seeds[0].redis_settings().clone(),
        };
        if access.layout == Layout::Cluster && from_url.db() != 0 {
            return Err("must not name a database, since a cluster has only one".into());
        }
        let login = Arc::new(access.login.clone());
        let is_sentinel = matches!(access.layout, Layout::Sentinel { .. });
        let endpoint = |seed: &ConnectionInfo| {
            let (settings, login) = match is_sentinel {
                false => (from_url.clone(), login.clone()),
                true => {
                    let password = access.sentinel_password.clone();
                    let login = Login {
                        username: None,
                        password,
                        password_file: None,
                        ..access.login.clone()
                    };
                    (seed.redis_settings().clone(), login.into())
                }
            };
            Endpoint { address: seed.addr().clone(), settings, login, is_sentinel }
        };
        let seeds = seeds.iter().map(endpoint).collect();
        Ok(Self { layout: access.layout.clone(), seeds, data: from_url, login, uses_tls })
    }

    /// A node that a sentinel or the cluster has named.
    pub(super) fn data_node(&self, host: &str, port: u16) -> Endpoint {
        let host = host.trim_matches(['[', ']']).to_owned();
        let address = match self.uses_tls {
            false => ConnectionAddr::Tcp(host, port),
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        };
        Endpoint {
            address,
            settings: self.data.clone(),
            login: self.login.clone(),
            is_sentinel: false,
        }
    }
}

impl Endpoint {
    pub async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let Login { username, ca_file, client_cert, server_name, .. } = &*self.login;
        let mut settings = self.settings.clone().set_skip_set_lib_name();
        if let Some(username) = username {
            settings = settings.set_username(username.expose());
        }
        if let Some(password) = self.login.password().map_err(io::Error::other)? {
            settings = settings.set_password(password.expose());
        }
        let mut address = self.address.clone();
        let mut config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        if let (ConnectionAddr::TcpTls { host, .. }, Some(name)) = (&mut address, server_name)
            && let Ok(ip) = host.parse()
        {
            config = config.set_dns_resolver(Fixed(ip));
            host.clone_from(name);
        }
        let info = (address.into_connection_info()?.set_redis_settings(settings))
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let read = |path: &PathBuf| tls::read(path).map_err(io::Error::other);
        let client_tls = match client_cert {
            Some(files) => Some(ClientTlsConfig {
                client_cert: read(&files.cert)?,
                client_key: read(&files.key)?,
            }),
            None => None,
        };
        let client = match (client_tls, ca_file.as_ref().map(read).transpose()?) {
            (None, None) => Client::open(info)?,
            (client_tls, root_cert) => {
                Client::build_with_tls(info, TlsCertificates { client_tls, root_cert })?
            }
        };
        client.get_multiplexed_async_connection_with_config(&config).await
    }
}

/// Leads `server_name` to the address that a node has announced.
struct Fixed(IpAddr);

impl AsyncDNSResolver for Fixed {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

fn parse_url(url: &Secret) -> Option<ConnectionInfo> {
    let info = url.expose().trim().into_connection_info().ok()?;
    info.addr().is_supported().then_some(info)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.layout {
            Layout::Single => f.write_str("Redis at")?,
            Layout::Sentinel { master } => write!(f, "Redis {master:?}, through the sentinels")?,
            Layout::Cluster => f.write_str("Redis Cluster, through")?,
        }
        let mut addresses = self.seeds.iter().map(|seed| &seed.address);
        addresses.try_for_each(|address| write!(f, " {address}"))
    }
}
