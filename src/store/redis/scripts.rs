//! The operations that take more than one command. Each is about one key.

use std::sync::LazyLock;

use redis::Cmd;

use super::request::Form;

pub struct Script {
    source: String,
    digest: String,
}

impl Script {
    fn new(pieces: &[&str]) -> Self {
        let source = pieces.join("\n");
        let digest = redis::Script::new(&source).get_hash().to_owned();
        Self { source, digest }
    }

    /// The command, up to the script's arguments.
    pub fn call(&self, form: Form, key: &[u8]) -> Cmd {
        let mut command = Cmd::with_capacity(8, 128);
        match form {
            Form::ScriptSource => command.arg("EVAL").arg(&self.source),
            Form::Command | Form::ScriptDigest => command.arg("EVALSHA").arg(&self.digest),
        };
        command.arg("1").arg(key);
        command
    }
}

/// Leaves a script unless the value has the revision in `ARGV[1]`, padded as `revision_of` pads.
const IF_REVISION: &str = r"
    local head = redis.call('GETRANGE', KEYS[1], '0', '8')
    if head ~= ARGV[1] and (head .. string.rep('\0', 9 - #head) ~= ARGV[1]
        or redis.call('EXISTS', KEYS[1]) == 0) then return 0 end";

/// `SET NX GET`, for a server that refuses it: an old one, or one that is full or read-only but
/// has an answer to replay.
pub static INSERT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local found = redis.call('GET', KEYS[1])
        if not found then redis.call('SET', KEYS[1], unpack(ARGV)) end
        return found"])
});
pub static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local ttl, time = redis.call('PTTL', KEYS[1]), redis.call('TIME')
        if ttl == -2 then return false end
        return {redis.call('GETRANGE', KEYS[1], '0', ARGV[1]), ttl, time[1], time[2]}"])
});
pub static SWAP: LazyLock<Script> = LazyLock::new(|| {
    let swap = r"
        if ARGV[2] then redis.call('SET', KEYS[1], unpack(ARGV, 2)) else redis.call('DEL', KEYS[1]) end
        return 1";
    Script::new(&[IF_REVISION, swap])
});
/// Writes the value's revision over itself. `WAIT` covers only its own connection's writes, but
/// replicas apply writes in order, so one that has this write has the value too.
pub static TOUCH: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[IF_REVISION, "redis.call('SETRANGE', KEYS[1], '0', head) return 1"])
});
pub static CHARGE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local held = redis.call('HMGET', KEYS[1], ARGV[1], 'total')
        local more = ARGV[2] - (held[1] or 0)
        if more <= 0 then return 1 end
        local total = (held[2] or 0) + more
        if total > tonumber(ARGV[3]) then return 0 end
        redis.call('HSET', KEYS[1], ARGV[1], ARGV[2], 'total', string.format('%d', total))
        redis.call('PEXPIRE', KEYS[1], ARGV[4])
        return 1"])
});
pub static REFUND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[r"
        local held = redis.call('HGET', KEYS[1], ARGV[1])
        if not held then return 0 end
        redis.call('HDEL', KEYS[1], ARGV[1])
        redis.call('HINCRBY', KEYS[1], 'total', '-' .. held)
        return 1"])
});
