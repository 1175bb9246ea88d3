//! Where requests meet the thread that runs the rounds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use shoal_storage::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use super::staging::Staged;
use crate::Weights;
use crate::messages::{Instruction, Refusal, Terms};
use crate::rounds::{Event, Rounds};
use crate::settings::Settings;

const UPLOADS_AT_ONCE: usize = 4;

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
    uploads: Mutex<HashMap<String, Arc<Semaphore>>>,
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

    /// A client that `knows` that it has no part is told so again only if it can be away for a while.
    pub async fn instruction(&self, client: &str, patience: Duration, knows: bool) -> Instruction {
        let (mut marks, deadline) = (self.mark.subscribe(), tokio::time::Instant::now() + patience);
        loop {
            let instruction = {
                let rounds = &self.board.read().rounds;
                let is_news =
                    |it: &_| !knows || matches!(it, Instruction::Later { seconds: 1.., .. });
                rounds.instruction(client).or_else(|| rounds.later(client).filter(is_news))
            };
            if let Some(instruction) = instruction {
                return instruction;
            }
            if patience.is_zero()
                || tokio::time::timeout_at(deadline, marks.changed()).await.is_err()
            {
                return Instruction::Later { seconds: 0, why: String::new() };
            }
        }
    }

    /// Held for the length of an upload. Earlier tries of one may linger, so a client may have a few.
    pub fn upload_slot(&self, client: &str) -> Result<OwnedSemaphorePermit, Refusal> {
        let slots = self
            .uploads
            .lock()
            .entry(client.into())
            .or_insert_with(|| Semaphore::new(UPLOADS_AT_ONCE).into())
            .clone();
        slots.try_acquire_owned().map_err(|_| {
            Refusal::Unavailable(format!("this client has {UPLOADS_AT_ONCE} uploads under way"))
        })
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
