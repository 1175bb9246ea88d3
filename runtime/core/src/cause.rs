//! Why a process or a pod failed, in the terms that failure rules match.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum Reason {
    /// It exited by itself, or could not be started.
    #[default]
    Error,
    /// A signal ended it.
    Killed,
    OutOfMemory,
    Frozen,
    Hung,
}

impl Reason {
    /// In the order of their numbers on the wire.
    pub const ALL: [Self; 5] =
        [Self::Error, Self::Killed, Self::OutOfMemory, Self::Frozen, Self::Hung];
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cause {
    pub reason: Reason,
    /// As a shell gives it: 128 and the number, for a signal.
    pub code: i32,
}

impl Cause {
    /// A shell or a container passes a signal on only as a code.
    pub fn of_code(code: i32) -> Self {
        let is_signal = (129..=192).contains(&code);
        Self { reason: if is_signal { Reason::Killed } else { Reason::Error }, code }
    }
}
