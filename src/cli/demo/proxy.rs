//! The real proxy, as a child process with a temporary folder for its file, store and log.

use std::{
    env,
    fs::{
        File, {self},
    },
    net::{SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    time::Duration,
};

use http::Request;
use tempfile::TempDir;
use tokio::time::sleep;

use super::{Result, client, held};

const CONFIG: &str = r#"
[store]
namespace = "demo"
timeout = "10s"               # the machine may still be busy compiling

[[route]]
match = "POST /shipments"
wait = "30s"                  # a duplicate waits for the first call's answer
recovery.checkpoints = true
recovery.resend_after = "1s"  # the longest that the API can go on working unseen
"#;

/// Stops the proxy and removes its folder when dropped.
pub struct Proxy {
    pub address: SocketAddr,
    pub admin: SocketAddr,
    child: Child,
    _folder: TempDir,
}

impl Proxy {
    pub async fn start(upstream: SocketAddr) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("idemproxy-demo-").tempdir()?;
        let (config, log) = (folder.path().join("proxy.toml"), folder.path().join("proxy.log"));
        fs::write(&config, [CONFIG, held::ROUTES].concat())?;
        let (address, admin) = free_addresses()?;

        let mut command = Command::new(env::current_exe()?);
        command.arg("--config").arg(config).current_dir(&folder);
        command.args(["--upstream", &format!("http://{upstream}")]);
        command.args(["--listen", &address.to_string(), "--admin", &admin.to_string()]);
        // The user's own settings could point the demo at a real store.
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("IDEMPROXY_") {
                command.env_remove(name);
            }
        }
        let child = command.stdin(Stdio::null()).stderr(File::create(&log)?).spawn()?;

        let mut proxy = Self { address, admin, child, _folder: folder };
        while client::send(admin, Request::get("/live"), String::new()).await.is_err() {
            if proxy.child.try_wait()?.is_some() {
                return Err(format!("the proxy stopped: {}", fs::read_to_string(log)?).into());
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(proxy)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Both are bound at once, so that they differ.
fn free_addresses() -> Result<(SocketAddr, SocketAddr)> {
    let (first, second) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    Ok((first.local_addr()?, second.local_addr()?))
}
