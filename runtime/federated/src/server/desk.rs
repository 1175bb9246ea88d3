//! Where requests meet the thread that runs the rounds.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use shoal_storage::Bytes;
use tokio::sync::{oneshot, watch};

use super::staging::Staged;
use crate::Weights;
use crate::messages::{Instruction, Refusal, Terms};
use crate::rounds::{Event, Rounds};
use crate::settings::Settings;

/// The model that clients are working on.
pub struct Offer {
    pub terms: Terms,
    pub model: Weights,
    pub file: Vec<Bytes>,
}

pub enum Cargo {
    None,
    /// With its weight.
    Update(Staged, f64),
    Model(Bytes),
}

pub struct Pending {
    pub event: Event,
    pub cargo: Cargo,
    pub verdict: oneshot::Sender<Result<(), Refusal>>,
}

#[derive(Default)]
pub struct Board {
    pub rounds: Rounds,
    pub offer: Option<Arc<Offer>>,
    pub settings: Arc<Settings>,
}

#[derive(Default)]
pub struct Desk {
    pub board: RwLock<Board>,
    inbox: Mutex<Vec<Pending>>,
    arrived: Condvar,
    mark: watch::Sender<(u64, u8)>,
}

impl Desk {
    /// Returns once every server has the event.
    pub async fn submit(&self, event: Event, cargo: Cargo) -> Result<(), Refusal> {
        let (verdict, heard) = oneshot::channel();
        self.inbox.lock().push(Pending { event, cargo, verdict });
        self.arrived.notify_one();
        heard
            .await
            .unwrap_or_else(|_| Err(Refusal::Unavailable("the servers are regrouping".into())))
    }

    pub async fn instruction(&self, client: &str, patience: Duration) -> Instruction {
        let (mut marks, deadline) = (self.mark.subscribe(), tokio::time::Instant::now() + patience);
        loop {
            if let Some(instruction) = self.board.read().rounds.instruction(client) {
                return instruction;
            }
            if patience.is_zero()
                || tokio::time::timeout_at(deadline, marks.changed()).await.is_err()
            {
                return self.board.read().rounds.later(client);
            }
        }
    }

    pub fn take(&self, patience: Duration) -> Vec<Pending> {
        let mut inbox = self.inbox.lock();
        if inbox.is_empty() {
            self.arrived.wait_for(&mut inbox, patience);
        }
        std::mem::take(&mut inbox)
    }

    /// Wakes the clients that wait, if there is a reason to.
    pub fn announce(&self) {
        let mark = self.board.read().rounds.mark();
        self.mark.send_if_modified(|old| std::mem::replace(old, mark) != mark);
    }
}
