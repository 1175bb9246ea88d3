//! State that lies outside the checkpoint, and yet follows the job's steps: embedding tables.

use std::collections::BTreeSet;

use shoal_member::Reporter;
use shoal_storage::{Archive, Bytes};

use crate::{Error, Group};

/// The name of a companion's file in a durable checkpoint.
pub const COMPANION_FILE: &str = "tables.json";

/// Writes what a snapshot needs beside its folder. Returns its file, and the annexes that it names.
pub type Writing =
    Box<dyn FnOnce(&Archive) -> Result<(Bytes, BTreeSet<String>), shoal_storage::Error> + Send>;

/// What a durable checkpoint has for a companion.
pub struct Stored {
    pub uri: String,
    pub file: Bytes,
}

/// Every rank has one, or none does. The calls that return a result are collective, but for
/// [`Self::snapshot`].
pub trait Companion: Send + Sync {
    /// Comes first.
    fn join(&self, group: &Group, reporter: Reporter);

    /// Whether it held anything at the last step that this rank applied.
    fn is_in_use(&self) -> bool;

    /// Whether it has changed since that step.
    fn is_ahead(&self) -> bool;

    /// Gets ready to go on from the donor's last step, and changes nothing that another choice
    /// would need. False if a part is lost.
    fn prepare_from_donor(&self, donor: usize) -> Result<bool, Error>;

    /// Gets ready to go on from a durable checkpoint, or from nothing.
    fn prepare_from_storage(&self, stored: Option<Stored>) -> Result<(), Error>;

    /// Takes up what it got ready for, or with nothing ready, goes back to its beginning.
    fn install(&self);

    /// The epoch has started. Returns what is wrong with the durable checkpoint, if it is damaged.
    fn start(&self, is_resting: bool) -> Result<Option<String>, Error>;

    /// Whether a checkpoint now would hold all that the program has done. This is not collective.
    fn check(&self) -> Result<(), Error>;

    /// This rank has applied a step.
    fn apply(&self);

    /// All ranks have.
    fn make_final(&self);

    /// On rank 0, between steps. What it holds now is kept until the writing is over.
    fn snapshot(&self) -> Result<Option<Writing>, Error>;
}
