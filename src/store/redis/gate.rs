//! Whether a node may be used. One that has restarted or been promoted may lack the last writes of
//! any proxy, so nothing that it says is trusted until they have been put back.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::base::sync::lock;

pub struct Gate {
    state: watch::Sender<State>,
    /// Names the run of the server that was last admitted.
    server: Mutex<Option<String>>,
}

#[derive(Clone, PartialEq)]
pub enum Status {
    /// With the reason why the last check failed.
    Closed(Option<String>),
    Checking,
    /// The node answers, and is being repaired.
    Paused,
    /// It answers, but for this reason cannot be repaired yet.
    Refusing(String),
    Open,
    /// It is no primary any more.
    Retired,
}

struct State {
    status: Status,
    /// Goes up each time that the gate closes.
    turn: Turn,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Turn(u64);

impl Status {
    pub fn is_under_repair(&self) -> bool {
        matches!(self, Self::Paused | Self::Refusing(_))
    }
}

impl Gate {
    pub fn new() -> Arc<Self> {
        let state = watch::Sender::new(State { status: Status::Closed(None), turn: Turn(0) });
        Arc::new(Self { state, server: Mutex::default() })
    }

    pub fn status(&self) -> Status {
        self.state.borrow().status.clone()
    }

    /// `None` unless it is open.
    pub fn turn(&self) -> Option<Turn> {
        let state = self.state.borrow();
        (state.status == Status::Open).then_some(state.turn)
    }

    pub async fn wait_while(&self, status: Status) {
        _ = self.state.subscribe().wait_for(|state| state.status != status).await;
    }

    /// Only one caller gets to check a closed gate.
    pub fn begin_check(&self) -> Option<Turn> {
        let mut turn = None;
        self.state.send_if_modified(|state| {
            if matches!(state.status, Status::Closed(_)) {
                (state.status, turn) = (Status::Checking, Some(state.turn));
            }
            turn.is_some()
        });
        turn
    }

    /// Does nothing if the gate has closed again since the check began.
    pub fn advance(&self, turn: Turn, status: Status) -> bool {
        self.state
            .send_if_modified(|state| (state.turn == turn).then(|| state.status = status).is_some())
    }

    pub fn close(&self, status: Status) {
        self.state.send_modify(|state| {
            if state.status != Status::Retired {
                *state = State { status, turn: Turn(state.turn.0 + 1) };
            }
        });
    }

    pub fn server(&self) -> Option<String> {
        lock(&self.server).clone()
    }

    pub fn set_server(&self, server: String) {
        *lock(&self.server) = Some(server);
    }

    /// Closes if what answers now is not the server that was admitted.
    pub fn expect(&self, server: &str) {
        if self.server().is_some_and(|admitted| admitted != server) && self.turn().is_some() {
            self.close(Status::Closed(None));
        }
    }
}
