//! An upstream that checks nothing itself, keeps books of what it really did, and may fail at
//! any point of a request.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use http::{HeaderMap, Method, Request, Response, StatusCode};
use tokio::time::{sleep, timeout};

use super::{
    clients::{Job, Kind},
    world::{BYTES_PER_DAY, Process, World},
};
use crate::{
    body::{self, Body},
    guard::AttemptToken,
    headers,
    record::{Answer, Record, Sealer, State, Stored},
    upstream::{Upstream, UpstreamError},
};

/// A backend's own calls to the admin port. With its other waits, it stays under `resend_after`.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Books {
    /// Each paid call.
    payments: Vec<Job>,
    /// Each saved row, with its payment's number.
    rows: Vec<(Job, usize)>,
    /// By record: how many attempts are being worked on.
    working: BTreeMap<[u8; 3], usize>,
    /// By record: whether the latest attempt was answered with a status that releases it.
    released: BTreeMap<[u8; 3], bool>,
}

impl Books {
    pub fn has_received(&self, job: Job) -> bool {
        self.released.contains_key(&job.record())
    }

    /// The job whose row an answer shows.
    pub fn job_of(&self, answer: &[u8]) -> Option<Job> {
        let row = serde_json::from_slice::<serde_json::Value>(answer).ok()?["id"].as_u64()?;
        self.rows.get(row as usize).map(|&(job, _)| job)
    }
}

impl Upstream for Process {
    type Connection = ();

    async fn connect(&self) -> Result<(), UpstreamError> {
        self.step().await;
        match self.world.fault(1, 2) {
            Some(0) => return Err(UpstreamError::NotSent("refused".into())),
            Some(_) => sleep(self.world.up_to(2_500)).await,
            None => {}
        }
        self.step().await;
        Ok(())
    }

    async fn send(&self, (): (), request: Request<Body>) -> Result<Response<Body>, UpstreamError> {
        let (head, _) = request.into_parts();
        let world = self.world.clone();
        // In a task of its own, the backend goes on whatever becomes of the proxy.
        let working = match head.extensions.get::<Job>() {
            Some(&job) if head.method == Method::POST => {
                tokio::spawn(write(world, job, head.headers))
            }
            _ => tokio::spawn(read(world, head.uri, head.headers)),
        };
        self.step().await;
        let answer = working.await.unwrap();
        self.step().await;
        let (status, content) = answer.ok_or(UpstreamError::MaybeSent("reset".into()))?;
        let mut response = Response::new(body::full(content));
        *response.status_mut() = StatusCode::from_u16(status).unwrap();
        Ok(response)
    }
}

/// A status and a body, or a reset.
type Ended = Option<(u16, String)>;

async fn write(world: Arc<World>, job: Job, request: HeaderMap) -> Ended {
    world.note("received", job);
    let (others, was_released) = {
        let books = &mut world.state().books;
        let working = books.working.entry(job.record()).or_default();
        *working += 1;
        (*working - 1, books.released.insert(job.record(), false))
    };
    world.require(others == 0, "sent again while the upstream was still working", job);
    if was_released == Some(false) {
        world.note("resent", job);
        let is_allowed = match job.kind {
            Kind::Hold => false,
            Kind::Checkpoint => request.contains_key(headers::RESUMED),
            Kind::Lookup | Kind::Resend => true,
        };
        world.require(is_allowed, "sent again against its policy", job);
    }

    let ended = work(&world, job, &request).await;
    world.note("answered", (job, &ended));
    let books = &mut world.state().books;
    *books.working.entry(job.record()).or_default() -= 1;
    books.released.insert(job.record(), matches!(ended, Some((500, _))));
    ended
}

async fn work(world: &Arc<World>, job: Job, request: &HeaderMap) -> Ended {
    if world.fault(2, 1).is_some() {
        sleep(world.up_to(8_500)).await;
    }
    let is_resumed = request.contains_key(headers::RESUMED);
    match world.fault(2, 3) {
        Some(0) => return None,
        Some(1) => return Some((500, String::new())),
        Some(_) if !is_resumed => return Some((422, String::new())),
        _ => {}
    }

    let token = request.get(headers::ATTEMPT).map(|token| token.to_str().unwrap());
    let token = token.map(|token| token.parse::<AttemptToken>().unwrap());
    let replica = world.replica();
    let payment = match token.filter(|_| is_resumed) {
        Some(token) => {
            world.note("resumed", job);
            let saved =
                timeout(CHECKPOINT_TIMEOUT, replica.process.run(replica.guard.checkpoint(token)));
            let Ok(Some(Ok(saved))) = saved.await else { return Some((500, String::new())) };
            serde_json::from_slice::<serde_json::Value>(&saved).unwrap()["payment"].as_u64()?
                as usize
        }
        None => pay(world, job),
    };
    if let Some(token) = token.filter(|_| !is_resumed) {
        let content = format!(r#"{{"payment":{payment}}}"#);
        let saving = replica.process.run(replica.guard.save_checkpoint(token, content.as_bytes()));
        if !matches!(timeout(CHECKPOINT_TIMEOUT, saving).await, Ok(Some(Ok(())))) {
            return Some((502, String::new()));
        }
    }
    match world.fault(3, 2).filter(|_| token.is_some()) {
        Some(0) => return None,
        Some(_) => return Some((500, String::new())),
        None => {}
    }

    let (row, is_repeat) = {
        let rows = &mut world.state().books.rows;
        let is_repeat = rows.iter().any(|&(_, known)| known == payment);
        rows.push((job, payment));
        (rows.len() - 1, is_repeat)
    };
    world.require(!is_repeat, "saved twice", job);
    match world.fault(2, 2) {
        Some(0) => None,
        Some(_) => Some((502, String::new())),
        None => Some((201, format!(r#"{{"id":{row}}}"#))),
    }
}

fn pay(world: &World, job: Job) -> usize {
    world.note("paid", job);
    let (earlier, number) = {
        let payments = &mut world.state().books.payments;
        let earlier = payments.iter().copied().find(|it| it.duplicates(job));
        payments.push(job);
        (earlier, payments.len() - 1)
    };
    // A route that resends blindly has declared that its backend copes with that.
    world.require(earlier.is_none() || job.kind == Kind::Resend, "paid twice", (earlier, job));
    number
}

async fn read(world: Arc<World>, target: http::Uri, request: HeaderMap) -> Ended {
    let (wanted, caller) = (target.query()?.parse::<usize>().ok()?, request.get("authorization")?);
    let matches = |(job, payment): &(Job, usize)| match target.path() {
        "/payment" => *payment == wanted,
        _ => {
            job.kind == Kind::Lookup
                && *caller == job.caller.to_string()
                && usize::from(job.reference) == wanted
        }
    };
    let row = world.state().books.rows.iter().position(matches);
    world.note("looked up", (&target, row));
    match world.fault(2, 4) {
        Some(0) => return None,
        Some(1) => return Some((500, String::new())),
        // What it found is out of date by the time it arrives.
        Some(_) => sleep(world.up_to(2_900)).await,
        None => {}
    }
    Some((200, row.map_or("[]".into(), |row| format!(r#"[{{"id":{row}}}]"#))))
}

impl World {
    pub fn check_quotas(&self) {
        let days = self.days();
        for caller in 0..Job::CALLERS {
            let paid = self.state().books.payments.clone();
            let paid = paid.into_iter().filter(|job| job.caller == caller);
            let (keys, mut bytes) = (paid.map(Job::record).collect::<BTreeSet<_>>(), 0);
            for (at, (value, _)) in &self.state().data.values {
                if let Ok(Record { facts, state: State::Done(done), .. }) =
                    Record::decode(value.clone())
                    && (facts.caller == Job::caller_id(caller).id && !done.recovered)
                {
                    let answer = Answer::from_done(&done, &Sealer::new(&[]), at.1).unwrap();
                    bytes += answer.body.map_or(0, |body| body.len() as u64);
                }
            }
            self.require(keys.len() as u64 <= self.keys_per_day * days, "over the key quota", keys);
            self.require(bytes <= BYTES_PER_DAY * days, "over the storage quota", bytes);
        }
    }
}
