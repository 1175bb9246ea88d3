//! Which state the tables are in. Every worker has the same ledger between ticks.
//!
//! A *tick* is one agreed change: a step of some tables, or a load. It becomes final with the
//! world's next checkpoint, and is undone if the job goes back to the last.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shoal_core::Epoch;

use crate::Settings;

/// Names the state after a tick. No two states of a job have the same.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Mark {
    /// The one in which the tick was made.
    pub epoch: Epoch,
    pub tick: u64,
}

impl Mark {
    /// There are no rows.
    pub const ORIGIN: Self = Self { epoch: Epoch::NONE, tick: 0 };
}

/// Where a worker stands. Every request carries one, so a server needs no other word of the job.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Position {
    /// It has started.
    pub epoch: Epoch,
    /// What it started from.
    pub opening: Mark,
    /// The last final tick.
    pub base: Mark,
    /// The last tick.
    pub mark: Mark,
}

impl Position {
    /// Whether the job may yet need rows as they were before the last tick. To go back to the
    /// origin it needs none.
    pub fn needs_undo(&self) -> bool {
        self.base != self.mark && self.base != Mark::ORIGIN
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Ledger {
    pub mark: Mark,
    /// Those that have had a tick, by key.
    pub tables: BTreeMap<u64, Account>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Account {
    pub settings: Arc<Settings>,
    /// Its steps.
    pub clock: u32,
    /// Those in which it had a gradient.
    pub updates: u64,
}

impl Ledger {
    /// For one that comes from a peer or from storage.
    pub fn check(&self) -> Result<(), String> {
        for (&key, Account { settings, .. }) in &self.tables {
            settings.check()?;
            if key != settings.key() {
                return Err(format!("{settings} is listed under another's key"));
            }
        }
        let mut counts = self.tables.values().map(|it| it.updates).chain([self.mark.tick]);
        let have_room = counts.all(|count| count < u64::MAX / 2);
        have_room.then_some(()).ok_or_else(|| "they have had too many steps".into())
    }

    pub fn clock(&self, key: u64) -> u32 {
        self.tables.get(&key).map_or(0, |account| account.clock)
    }
}
