//! The commands of one link, from when they are asked for until they are answered. No I/O.
//!
//! Redis answers in order, so each reply belongs to the oldest command that is under way.

use std::collections::VecDeque;

use redis::{Cmd, Value};
use tokio::{sync::oneshot, time::Instant};

use super::{
    gate::Turn,
    reply::{RedisReply, parse},
};
use crate::store::{Line, StoreError};

/// A server that hangs leaves about this many commands in doubt, and no more.
const MAX_SENT: usize = 256;
/// What is under way has one `store.timeout` to be answered, so nothing is added to this many bytes.
pub const MAX_SENT_BYTES: usize = 1 << 20;

type Caller = oneshot::Sender<RedisReply>;

#[derive(Default)]
pub struct Queue {
    replication: Option<Replication>,
    waiting: Line<Waiting>,
    sent: VecDeque<Sent>,
    sent_bytes: usize,
    /// Replies that are kept from their callers until `WAIT` has answered.
    unconfirmed: Vec<(Caller, Value)>,
    next_ticket: Ticket,
}

/// The arguments of `WAIT`.
#[derive(Clone, Copy)]
pub struct Replication {
    pub replicas: u16,
    pub millis: i64,
}

#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// Whether the node is still importing the key's slot, and wants `ASKING` first.
    pub asking: bool,
    /// The command is sent only if the node's gate has stayed open since this turn.
    pub turn: Option<Turn>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

struct Waiting {
    ticket: Ticket,
    command: Cmd,
    terms: Terms,
    caller: Caller,
}

struct Sent {
    purpose: Purpose,
    size: usize,
    at: Instant,
}

enum Purpose {
    Caller(Caller),
    Asking,
    Wait,
}

impl Queue {
    pub fn new(replication: Option<Replication>) -> Self {
        Self { replication, ..Self::default() }
    }

    pub fn push(&mut self, command: Cmd, terms: Terms, caller: Caller) -> Ticket {
        let ticket = self.next_ticket;
        self.next_ticket.0 += 1;
        if let Err(Waiting { caller, .. }) =
            self.waiting.push(Waiting { ticket, command, terms, caller })
        {
            _ = caller.send(Err(not_sent("too many commands are waiting for Redis")));
        }
        ticket
    }

    /// Whether the command was still waiting. If so, it will never be sent.
    pub fn withdraw(&mut self, ticket: Ticket) -> bool {
        self.waiting.remove(ticket, |waiting| waiting.ticket).is_some()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// When the oldest command that has no reply yet was sent.
    pub fn unanswered_since(&self) -> Option<Instant> {
        self.sent.front().map(|sent| sent.at)
    }

    /// Appends to `out` the commands that there is room for, which then count as sent. `turn` is
    /// the gate's.
    pub fn encode(&mut self, out: &mut Vec<u8>, turn: Option<Turn>, now: Instant) {
        // Each `WAIT` holds up all that is behind it, so several in a row would outlast the timeout.
        if self.replication.is_some() && !self.sent.is_empty() {
            return;
        }
        while self.sent.len() < MAX_SENT
            && self.sent_bytes < MAX_SENT_BYTES
            && let Some(Waiting { command, terms, caller, .. }) = self.waiting.pop()
        {
            if terms.turn.is_some() && terms.turn != turn {
                _ = caller.send(Err(not_sent("the Redis primary has changed")));
            } else if !caller.is_closed() {
                if terms.asking {
                    self.append(out, &redis::cmd("ASKING"), Purpose::Asking, now);
                }
                self.append(out, &command, Purpose::Caller(caller), now);
            }
        }
        if let Some(Replication { replicas, millis }) = self.replication
            && !self.sent.is_empty()
        {
            self.append(out, redis::cmd("WAIT").arg(replicas).arg(millis), Purpose::Wait, now);
        }
    }

    /// Hands a reply to whoever it is for. Fails if no command is under way.
    pub fn answer(&mut self, reply: Value) -> Result<(), &'static str> {
        let Sent { purpose, size, .. } = self.sent.pop_front().ok_or("it spoke unasked")?;
        self.sent_bytes -= size;
        match purpose {
            Purpose::Caller(caller) if self.replication.is_some() => {
                self.unconfirmed.push((caller, reply));
            }
            Purpose::Caller(caller) => _ = caller.send(Ok(reply)),
            Purpose::Asking => {}
            Purpose::Wait => self.confirm(reply),
        }
        Ok(())
    }

    /// For when no connection can be made.
    pub fn fail_waiting(&mut self, cause: &str) {
        while let Some(waiting) = self.waiting.pop() {
            _ = waiting.caller.send(Err(not_sent(cause)));
        }
    }

    /// For when the connection is lost.
    pub fn fail_sent(&mut self, cause: &str) {
        let unanswered = self.sent.drain(..).filter_map(|sent| match sent.purpose {
            Purpose::Caller(caller) => Some(caller),
            Purpose::Asking | Purpose::Wait => None,
        });
        for caller in unanswered.chain(self.unconfirmed.drain(..).map(|(caller, _)| caller)) {
            _ = caller.send(Err(StoreError::MaybeApplied(cause.into())));
        }
        self.sent_bytes = 0;
    }

    fn append(&mut self, out: &mut Vec<u8>, command: &Cmd, purpose: Purpose, at: Instant) {
        let start = out.len();
        command.write_packed_command(out);
        let size = out.len() - start;
        self.sent_bytes += size;
        self.sent.push_back(Sent { purpose, size, at });
    }

    /// Takes the reply to `WAIT`, and lets go of the replies before it.
    fn confirm(&mut self, reply: Value) {
        let wanted = self.replication.map_or(0, |replication| replication.replicas);
        let shortfall = match parse::<u16>(reply) {
            Ok(reached) if reached >= wanted => None,
            Ok(reached) => {
                Some(format!("{reached} of {wanted} Redis replicas acknowledged the write"))
            }
            Err(error) => Some(error.to_string()),
        };
        for (caller, reply) in self.unconfirmed.drain(..) {
            _ = caller.send(match (reply, &shortfall) {
                (reply @ Value::ServerError(_), _) | (reply, None) => Ok(reply),
                (_, Some(cause)) => Err(StoreError::MaybeApplied(cause.clone())),
            });
        }
    }
}

fn not_sent(cause: &str) -> StoreError {
    StoreError::NotApplied(cause.into())
}

#[cfg(test)]
mod tests {
    use super::{
        super::gate::{Gate, Status},
        *,
    };

    type Replied = oneshot::Receiver<RedisReply>;

    fn push(queue: &mut Queue, size: usize, terms: Terms) -> (Ticket, Replied) {
        let (caller, replied) = oneshot::channel();
        (queue.push(redis::cmd("SET").arg(vec![0_u8; size]).take(), terms, caller), replied)
    }

    fn push_small(queue: &mut Queue) -> Replied {
        push(queue, 1, Terms::default()).1
    }

    /// The names of the commands that are written.
    fn encode(queue: &mut Queue) -> Vec<String> {
        let mut out = Vec::new();
        queue.encode(&mut out, None, Instant::now());
        let lines = str::from_utf8(&out).unwrap().lines();
        lines.filter(|line| line.starts_with(char::is_uppercase)).map(String::from).collect()
    }

    #[test]
    fn only_so_many_commands_and_bytes_are_under_way_and_each_reply_makes_room() {
        for (size, limit) in [(1, MAX_SENT), (MAX_SENT_BYTES / 4, 4)] {
            let mut queue = Queue::default();
            let _callers: Vec<_> =
                (0..limit + 2).map(|_| push(&mut queue, size, Terms::default())).collect();
            assert_eq!([encode(&mut queue).len(), encode(&mut queue).len()], [limit, 0]);
            queue.answer(Value::Okay).unwrap();
            assert_eq!(encode(&mut queue).len(), 1);
        }
    }

    #[test]
    fn replies_reach_their_callers_past_asking_and_callers_that_have_left() {
        let mut queue = Queue::default();
        let (_, mut first) = push(&mut queue, 1, Terms { asking: true, turn: None });
        let leaving = push_small(&mut queue);
        assert_eq!(encode(&mut queue), ["ASKING", "SET", "SET"]);
        drop((leaving, push_small(&mut queue)));
        let mut last = push_small(&mut queue);
        assert_eq!(encode(&mut queue), ["SET"]);
        (0..4).for_each(|number| queue.answer(Value::Int(number)).unwrap());
        assert_eq!(first.try_recv().unwrap().unwrap(), Value::Int(1));
        assert_eq!(last.try_recv().unwrap().unwrap(), Value::Int(3));
        assert!(queue.answer(Value::Okay).is_err());
    }

    #[test]
    fn only_a_command_that_was_written_is_in_doubt() {
        let (mut queue, gate) = (Queue::default(), Gate::new());
        gate.advance(gate.begin_check().unwrap(), Status::Open);
        let (sent, mut in_doubt) = push(&mut queue, 1, Terms::default());
        let (_, mut shut_out) = push(&mut queue, 1, Terms { asking: false, turn: gate.turn() });
        let (unsent, _caller) = push(&mut queue, 1, Terms::default());
        assert!(queue.withdraw(unsent));
        assert_eq!(encode(&mut queue), ["SET"]);
        assert!(!queue.withdraw(sent));

        let mut late = push_small(&mut queue);
        queue.fail_sent("lost");
        queue.fail_waiting("down");
        assert!(matches!(in_doubt.try_recv(), Ok(Err(StoreError::MaybeApplied(_)))));
        for replied in [&mut shut_out, &mut late] {
            assert!(matches!(replied.try_recv(), Ok(Err(StoreError::NotApplied(_)))));
        }
    }

    #[test]
    fn a_reply_counts_only_once_enough_replicas_have_the_write() {
        for (reached, is_enough) in [(1, false), (2, true)] {
            let mut queue = Queue::new(Some(Replication { replicas: 2, millis: 900 }));
            let mut first = push_small(&mut queue);
            assert_eq!(encode(&mut queue), ["SET", "WAIT"]);
            let _second = push_small(&mut queue);
            queue.answer(Value::Okay).unwrap();
            assert!(first.try_recv().is_err() && encode(&mut queue).is_empty());
            queue.answer(Value::Int(reached)).unwrap();
            assert_eq!(first.try_recv().unwrap().is_ok(), is_enough);
            assert_eq!(encode(&mut queue), ["SET", "WAIT"]);
        }
    }
}
