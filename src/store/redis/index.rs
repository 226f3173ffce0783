//! A space's index: one sorted set, or in a cluster one under each tag.

use std::{
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::future::join_all;
use redis::Cmd;
use tracing::warn;

use super::{
    Script, Topology,
    keys::{SLOTS_PER_TAG, TAGS, slot},
    reply::{RedisReply, parse},
    request::Lane,
    scripts::{ENLIST, LIST, UNLIST},
    write_put,
};
use crate::store::{
    Address, Due, INDEX_PAGE, Listed, Place, Put, Query, RecordId, Revision, Space, StoreError,
    journal::TOMBSTONE_TTL, millis,
};

/// More places than can share one millisecond, which a page's start has to be read past.
const TIES: usize = 1000;

impl Topology {
    /// Adds the arguments that put a value in place of `replaced`, or else a tombstone.
    pub fn write_change(
        &self,
        command: &mut Cmd,
        at: Address,
        key: &[u8],
        replaced: Revision,
        put: Option<&Put>,
    ) {
        self.write_place(command, at, key, put.and_then(|put| put.due));
        match put {
            Some(put) => write_put(command.arg("put"), put),
            None => command.arg(("delete", &replaced[..], "PX", millis(TOMBSTONE_TTL))),
        };
    }

    /// Lists a value that is stored already.
    pub async fn enlist(
        self: &Arc<Self>,
        at: Address,
        key: &[u8],
        due: Option<Due>,
    ) -> Result<(), StoreError> {
        let tag = self.tag_near(key);
        let command = |form| {
            let mut command = ENLIST.call(form, &self.keys.index(at.0, tag));
            self.write_place(command.arg(""), at, key, due);
            command
        };
        match self.request(Lane::Main, tag.as_bytes(), command, |_| {}).await {
            Err(error) if !self.is_denial(&error) => {
                Err(StoreError::MaybeApplied(error.to_string()))
            }
            _ => Ok(()),
        }
    }

    pub async fn list(
        self: &Arc<Self>,
        Query { space, after, is_due_only }: Query,
    ) -> Result<Listed, StoreError> {
        let from = after.map_or(0, |after| after.due);
        let replies = self
            .ask_each(&LIST, space, |it| {
                _ = it.arg((from, u8::from(is_due_only), INDEX_PAGE + TIES))
            })
            .await;
        let (mut places, mut gap, mut has_any) = (Vec::new(), None, false);
        for reply in replies {
            match reply.and_then(parse::<Vec<(Vec<u8>, f64)>>) {
                Ok(found) => {
                    has_any = true;
                    let place = |(id, due): (Vec<u8>, f64)| {
                        Some(Place { due: due as u64, id: RecordId(id.try_into().ok()?) })
                    };
                    places
                        .extend(found.into_iter().filter_map(place).filter(|&it| Some(it) > after));
                }
                Err(error) => gap = Some(error),
            }
        }
        places.sort_unstable();
        places.truncate(INDEX_PAGE);
        match gap {
            Some(error) if self.is_denial(&error) || !has_any => Err(error),
            gap => Ok(Listed { places, gap }),
        }
    }

    pub async fn unlist(
        self: &Arc<Self>,
        space: Space,
        id: Option<RecordId>,
        due: RangeInclusive<u64>,
    ) -> Result<(), StoreError> {
        let arguments =
            |it: &mut Cmd| _ = it.arg((due.start(), due.end(), id.as_ref().map(|id| &id.0[..])));
        let error =
            self.ask_each(&UNLIST, space, arguments).await.into_iter().find_map(Result::err);
        error.filter(|error| !self.is_denial(error)).map_or(Ok(()), Err)
    }

    async fn ask_each(
        self: &Arc<Self>,
        script: &Script,
        space: Space,
        arguments: impl Fn(&mut Cmd) + Sync,
    ) -> Vec<RedisReply> {
        let (arguments, count) = (&arguments, if self.is_cluster() { TAGS.len() } else { 1 });
        let ask = |index: usize| {
            let command = move |form| {
                let mut command = script.call(form, &self.keys.index(space, &TAGS[index]));
                arguments(&mut command);
                command
            };
            self.request(Lane::Main, TAGS[index].as_bytes(), command, |_| {})
        };
        join_all((0..count).map(ask)).await
    }

    fn write_place(
        &self,
        command: &mut Cmd,
        Address(space, id): Address,
        key: &[u8],
        due: Option<Due>,
    ) {
        let is_off = space == Space::Observed || self.is_index_denied.load(Relaxed);
        let index = if is_off { Vec::new() } else { self.keys.index(space, self.tag_near(key)) };
        command.arg(&index[..]).arg(&id.0[..]);
        match due {
            None => command.arg(""),
            Some(Due::In(millis)) => command.arg(millis),
            Some(Due::At(due)) => command.arg(format!("={due}")),
        };
    }

    /// One on the same shard as `key`, unless that shard's slots are scattered.
    fn tag_near(&self, key: &[u8]) -> &'static str {
        if !self.is_cluster() {
            return &TAGS[0];
        }
        let (range, node) = (usize::from(slot(key) / SLOTS_PER_TAG), self.known_primary(key));
        let is_there = |tag: &&String| {
            self.known_primary(tag.as_bytes())
                .zip(node.as_ref())
                .is_some_and(|(a, b)| Arc::ptr_eq(&a, b))
        };
        let near =
            [range, range + 1, range.wrapping_sub(1)].into_iter().filter_map(|it| TAGS.get(it));
        near.into_iter().find(is_there).unwrap_or(&TAGS[range])
    }

    /// Turns the index off if the ACL forbids it. Each version of Redis has its own words for that.
    fn is_denial(&self, error: &StoreError) -> bool {
        let text = error.to_string().to_lowercase();
        let is_denial = ["can't run this command", "permissions to run the 'z"]
            .iter()
            .any(|it| text.contains(it));
        if is_denial && !self.is_index_denied.swap(true, Relaxed) {
            warn!(
                "held writes are not noticed, looked up in the background or kept in the history; add +zadd +zrem +zscore +zrangebyscore +zremrangebyscore to the Redis ACL, and restart the proxy"
            );
        }
        is_denial
    }
}
