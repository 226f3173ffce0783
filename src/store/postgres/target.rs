//! Which PostgreSQL to use, from a URL as libpq reads it. No error repeats any of the URL.

use std::{collections::HashMap, fmt, path::Path};

use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio_postgres::{Config, config::SslMode};

use super::transport::{self, Endpoint, Tls};
use crate::{base::tls, store::Login};

const MALFORMED: &str = "must be like postgres://user:password@host:5432/database, with one host, \
    and with any punctuation in the password percent-encoded";
const PARAMETERS: [&str; 9] = [
    "host",
    "port",
    "dbname",
    "user",
    "password",
    "sslmode",
    "sslrootcert",
    "application_name",
    "options",
];

/// The parts of a URL, by their names as parameters. None is empty.
type Parts = HashMap<&'static str, String>;

pub struct Target {
    pub(super) endpoint: Endpoint,
    config: Config,
    login: Login,
}

impl Target {
    pub fn is_meant_by(url: &str) -> bool {
        after_scheme(url).is_some()
    }

    pub fn new(url: &str, login: Login) -> Result<Self, String> {
        let parts = parse(url)?;
        let part = |name| parts.get(name).map(String::as_str);
        let user = login.username.as_ref().map(|name| name.expose()).or(part("user"));
        let user = user.ok_or("must name a user, unless store.username does")?;
        let mut config = Config::new();
        // The stream that it is given is already encrypted.
        config.ssl_mode(SslMode::Disable).user(user).dbname(part("dbname").unwrap_or(user));
        config.application_name(part("application_name").unwrap_or("idemproxy"));
        if let Some(password) = part("password") {
            config.password(password);
        }
        if let Some(options) = part("options") {
            config.options(options);
        }

        let port = part("port").map_or(Ok(5432), str::parse).map_err(|_| MALFORMED)?;
        let endpoint = match part("host").filter(|host| !host.contains(',')).ok_or(MALFORMED)? {
            folder if folder.starts_with('/') => {
                Endpoint::Unix(Path::new(folder).join(format!(".s.PGSQL.{port}")))
            }
            host => Endpoint::Tcp { host: host.into(), port, tls: secure(host, &parts, &login)? },
        };
        Ok(Self { endpoint, config, login })
    }

    /// What a new connection logs in with.
    pub(super) fn config(&self) -> Result<Config, String> {
        let mut config = self.config.clone();
        if let Some(password) = self.login.password()? {
            config.password(password.expose());
        }
        Ok(config)
    }
}

fn after_scheme(url: &str) -> Option<&str> {
    url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"))
}

fn parse(url: &str) -> Result<Parts, String> {
    fn split(text: &str, at: char) -> (&str, &str) {
        text.split_once(at).unwrap_or((text, ""))
    }

    let (rest, query) = split(after_scheme(url).ok_or(MALFORMED)?, '?');
    let (authority, database) = split(rest, '/');
    // Half of a password would otherwise be taken for a host or database, and logged.
    if database.contains('@') || (query.contains('@') && !authority.contains('@')) {
        return Err(MALFORMED.into());
    }
    let (credentials, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = split(credentials, ':');
    let (host, port) = match address.strip_prefix('[').map(|rest| split(rest, ']')) {
        Some((host, port)) => (host, port.strip_prefix(':').unwrap_or(port)),
        None => split(address, ':'),
    };

    let mut parts = Parts::new();
    let fixed = PARAMETERS.into_iter().zip([host, port, database, user, password]);
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| split(pair, '='));
    for (name, value) in fixed.chain(pairs) {
        let name = PARAMETERS.into_iter().find(|known| *known == name).ok_or_else(|| {
            let known = PARAMETERS.join(", ");
            format!("takes only the parameters {known}; for sslcert, use store.client_cert")
        })?;
        let value = percent_decode_str(value).decode_utf8().map_err(|_| MALFORMED)?;
        if !value.is_empty() {
            parts.insert(name, value.into());
        }
    }
    Ok(parts)
}

fn secure(host: &str, parts: &Parts, login: &Login) -> Result<Option<Tls>, String> {
    let root = parts.get("sslrootcert");
    if root.is_some() && login.ca_file.is_some() {
        return Err("must not have sslrootcert when store.ca_file is set".into());
    }
    let ca_file = root.filter(|root| *root != "system").map(Path::new).or(login.ca_file.as_deref());
    let identity = login.client_cert.as_ref();
    // Whoever names a certificate does not mean to fall back on plain text.
    let expects_tls =
        root.is_some() || ca_file.is_some() || identity.is_some() || login.server_name.is_some();
    let default = if expects_tls { "verify-full" } else { "prefer" };
    let mode = parts.get("sslmode").map_or(default, String::as_str);
    let connector = match mode {
        "disable" if expects_tls => {
            return Err("must not have sslmode=disable when a certificate is named".into());
        }
        "disable" => return Ok(None),
        "verify-full" => tls::client(ca_file, identity)?,
        // Anybody can get some certificate from a public CA.
        "prefer" | "require" | "verify-ca"
            if ca_file.is_none() && (mode == "verify-ca" || root.is_some()) =>
        {
            return Err("needs sslmode=verify-full, or a CA in sslrootcert or store.ca_file".into());
        }
        "prefer" | "require" | "verify-ca" => transport::lenient(ca_file, identity)?,
        _ => {
            return Err("sslmode must be disable, prefer, require, verify-ca or verify-full".into());
        }
    };
    let name = login.server_name.as_deref().unwrap_or(host).to_owned();
    let name = ServerName::try_from(name).map_err(|_| MALFORMED)?;
    Ok(Some(Tls { connector, name, is_required: mode != "prefer" }))
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A database that is named after its user would give away `store.username`.
        let database = self.config.get_dbname().filter(|&it| Some(it) != self.config.get_user());
        match &self.endpoint {
            Endpoint::Tcp { host, port, .. } if host.contains(':') => {
                write!(f, "PostgreSQL at [{host}]:{port}")?;
            }
            Endpoint::Tcp { host, port, .. } => write!(f, "PostgreSQL at {host}:{port}")?,
            Endpoint::Unix(path) => write!(f, "PostgreSQL at {}", path.display())?,
        }
        database.map_or(Ok(()), |database| write!(f, "/{database}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_libpq_reads_them() {
        for (url, place) in [
            ("postgres://me@db/orders", "db:5432/orders"),
            ("postgresql://me:p%40ss@[::1]:6432/a%20b?sslmode=require", "[::1]:6432/a b"),
            ("postgres://db?user=me&port=1&dbname=orders", "db:1/orders"),
            ("postgres://me@/?host=/run/postgresql", "/run/postgresql/.s.PGSQL.5432"),
        ] {
            let target = Target::new(url, Login::default()).unwrap();
            assert_eq!(target.to_string(), format!("PostgreSQL at {place}"));
        }
        let target = Target::new("postgres://me:p%40:s@db", Login::default()).unwrap();
        assert_eq!(target.config().unwrap().get_password(), Some(&b"p@:s"[..]));
    }

    #[test]
    fn a_refusal_says_why_and_repeats_no_password() {
        for (url, cause) in [
            ("me:1/hunter2@db", "percent-encoded"),
            ("me:1?hunter2@db", "percent-encoded"),
            ("me:hunter2@a,b/orders", "one host"),
            ("me:hunter2", "must name a user"),
            ("me@db?password=a&hunter2", "only the parameters"),
            ("me@db?sslmode=hunter2", "sslmode must be"),
            ("me@db?sslmode=verify-ca", "a CA"),
            ("me@db?sslmode=require&sslrootcert=system", "verify-full"),
            ("me@db?sslmode=disable&sslrootcert=ca.pem", "disable"),
        ] {
            let error = Target::new(&format!("postgres://{url}"), Login::default()).err().unwrap();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
