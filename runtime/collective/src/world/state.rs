//! A worker's copy of the job's state, and handing it to other workers.

use std::sync::Arc;

use shoal_storage::{Bytes, Pages};

use crate::{Error, Group};

/// What goes out at a time. A rank that needs no copy spends only this much memory on it.
const WINDOW_BYTES: usize = 4 << 20;

/// Gives the program's state as it is now, in parts. They need last only until the next call of
/// Shoal's returns, so they may be views of memory that training then changes.
pub type Lazy = Arc<dyn Fn() -> Result<Vec<Bytes>, Error> + Send + Sync>;

pub(crate) enum Held {
    Bytes(Bytes),
    Lazy(Lazy),
}

impl Default for Held {
    fn default() -> Self {
        Self::Bytes(Bytes::new())
    }
}

impl Held {
    pub fn bytes(&self) -> Option<&Bytes> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    /// Writes over the last state's memory, unless somebody still reads that.
    pub fn copy(&mut self, parts: &[&[u8]]) {
        let old = if let Self::Bytes(old) = std::mem::take(self) { old } else { Bytes::new() };
        let mut new = old.try_into_mut().unwrap_or_default();
        new.clear();
        new.reserve(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| new.extend_from_slice(part));
        *self = Self::Bytes(new.freeze());
    }

    /// The state, in memory that training will not change.
    pub fn snapshot(&self, room: Option<Pages>) -> Result<Bytes, Error> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.clone()),
            Self::Lazy(state) => {
                shoal_storage::joined(&state()?, room).map_err(Error::during("copy the state"))
            }
        }
    }

    /// Sends the `donor`'s state to all the ranks, of which those that `want` it get it. It arrives
    /// in new memory, so a failure halfway leaves the old state whole.
    pub fn hand_over(
        &self,
        group: &Group,
        donor: usize,
        want: bool,
    ) -> Result<Option<Bytes>, Error> {
        let parts = match self {
            _ if group.rank() != donor => Vec::new(),
            Self::Bytes(bytes) => vec![bytes.clone()],
            Self::Lazy(state) => state()?,
        };
        let mut len = [parts.iter().map(|part| part.len() as u64).sum()];
        group.broadcast(&mut len, donor)?;
        if want && group.rank() != donor {
            let mut copy = Pages::new(len[0]).map_err(Error::during("make room for the state"))?;
            copy.bytes()
                .chunks_mut(WINDOW_BYTES)
                .try_for_each(|window| group.broadcast(window, donor))?;
            return Ok(Some(copy.freeze()));
        }
        let (len, mut parts) = (len[0] as usize, parts.into_iter().peekable());
        let mut window = vec![0; len.min(WINDOW_BYTES)];
        for start in (0..len).step_by(WINDOW_BYTES) {
            let window = &mut window[..WINDOW_BYTES.min(len - start)];
            let mut room = &mut *window;
            while let Some(part) = parts.peek_mut().filter(|_| !room.is_empty()) {
                let piece = part.split_to(part.len().min(room.len()));
                room.split_off_mut(..piece.len()).expect("it fits").copy_from_slice(&piece);
                parts.next_if(Bytes::is_empty);
            }
            group.broadcast(window, donor)?;
        }
        Ok(None)
    }
}
