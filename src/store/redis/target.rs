//! Which Redis to use, and how to open a connection to any of its nodes.

use std::fmt;

use redis::{
    Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo,
    TlsCertificates, io::tcp::TcpSettings,
};

use crate::{
    base::{text::Secret, tls},
    store::Login,
};

pub struct Target {
    pub(super) layout: Layout,
    /// The server, the cluster's seed nodes or the sentinels.
    pub(super) seeds: Vec<Client>,
    /// The credentials and database of the nodes that hold data.
    data: RedisConnectionInfo,
    uses_tls: bool,
    ca: Option<Vec<u8>>,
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
        if access.login.ca_file.is_some() && !uses_tls {
            return Err("must be rediss:// when store.ca_file is set".into());
        }
        let from_url = match access.layout {
            Layout::Sentinel { .. } => RedisConnectionInfo::default(),
            Layout::Single | Layout::Cluster => seeds[0].redis_settings().clone(),
        };
        if access.layout == Layout::Cluster && from_url.db() != 0 {
            return Err("must not name a database, since a cluster has only one".into());
        }
        let mut target = Self {
            layout: access.layout.clone(),
            seeds: Vec::new(),
            data: with_credentials(from_url, &access.login.username, &access.login.password()?),
            uses_tls,
            ca: access.login.ca_file.as_deref().map(tls::read).transpose()?,
        };
        for seed in seeds {
            let credentials = match access.layout {
                Layout::Sentinel { .. } => with_credentials(
                    seed.redis_settings().clone(),
                    &None,
                    &access.sentinel_password,
                ),
                Layout::Single | Layout::Cluster => target.data.clone(),
            };
            let client = target.client(seed.addr().clone(), credentials)?;
            target.seeds.push(client);
        }
        Ok(target)
    }

    /// A client for a node that a sentinel or the cluster has named.
    pub(super) fn data_client(&self, host: &str, port: u16) -> Result<Client, String> {
        let host = host.trim_matches(['[', ']']).to_owned();
        let address = match self.uses_tls {
            false => ConnectionAddr::Tcp(host, port),
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        };
        self.client(address, self.data.clone())
    }

    fn client(
        &self,
        address: ConnectionAddr,
        redis: RedisConnectionInfo,
    ) -> Result<Client, String> {
        let client = address.into_connection_info().and_then(|info| {
            let info = (info.set_redis_settings(redis.set_skip_set_lib_name()))
                .set_tcp_settings(TcpSettings::default().set_nodelay(true));
            let certificates = TlsCertificates { client_tls: None, root_cert: self.ca.clone() };
            match self.ca {
                Some(_) => Client::build_with_tls(info, certificates),
                None => Client::open(info),
            }
        });
        client.map_err(|error| error.to_string())
    }
}

fn parse_url(url: &Secret) -> Option<ConnectionInfo> {
    let info = url.expose().trim().into_connection_info().ok()?;
    info.addr().is_supported().then_some(info)
}

fn with_credentials(
    mut info: RedisConnectionInfo,
    username: &Option<Secret>,
    password: &Option<Secret>,
) -> RedisConnectionInfo {
    // An empty variable is how deployments say that there is none.
    if let Some(username) = username.as_ref().filter(|name| !name.expose().is_empty()) {
        info = info.set_username(username.expose());
    }
    if let Some(password) = password.as_ref().filter(|word| !word.expose().is_empty()) {
        info = info.set_password(password.expose());
    }
    info
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.layout {
            Layout::Single => f.write_str("Redis at")?,
            Layout::Sentinel { master } => write!(f, "Redis {master:?}, through the sentinels")?,
            Layout::Cluster => f.write_str("Redis Cluster, through")?,
        }
        let mut addresses = self.seeds.iter().map(|c| c.get_connection_info().addr());
        addresses.try_for_each(|address| write!(f, " {address}"))
    }
}
