//! What `INFO` says of a server. Managed services block `CONFIG`, and a few block this too.

use redis::{InfoDict, Value};

use super::reply::parse;

pub struct Info(Option<InfoDict>);

impl Info {
    pub fn of(reply: Value) -> Self {
        Self(parse(reply).ok())
    }

    pub fn get(&self, field: &str) -> Option<String> {
        self.0.as_ref()?.get(field)
    }

    /// Changes when the server restarts or is promoted.
    pub fn server(&self) -> String {
        ["run_id", "master_replid2"].map(|field| self.get(field).unwrap_or_default()).concat()
    }

    pub fn is_replica(&self) -> bool {
        self.get("role").is_some_and(|role| role == "slave")
    }

    pub fn was_promoted(&self) -> bool {
        self.get("second_repl_offset").is_some_and(|offset| offset != "-1")
    }
}
