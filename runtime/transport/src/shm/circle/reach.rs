//! Reaching into a peer's own buffer, which it offers for the length of one call.

use std::io;
use std::ops::Range;

use super::{Circle, Peer};
use crate::shm::Place;
use crate::shm::memory::map_range;
use crate::{Error, Signature};

/// Peers' buffers that stay mapped. Linux allows a process 65,530 mappings by default.
const MAPPED_BUFFERS: usize = 8192;

impl Circle {
    /// A meeting at which each worker says where its `data` lies. It must leave that alone until
    /// a later meeting shows that the others are done with it.
    pub fn offer(&mut self, signature: Signature, data: &[u8]) -> Result<(), Error> {
        let place = self.memory.place_of(data);
        self.outbox(size_of::<Place>()).copy_from_slice(bytemuck::bytes_of(&place));
        self.meet(signature)
    }

    pub fn offered(&self, worker: usize) -> Place {
        bytemuck::pod_read_unaligned(self.inbox(worker, size_of::<Place>()))
    }

    /// Maps the `len` shared bytes that `peer` offered, for [`Self::borrowed`].
    pub fn borrow(&mut self, peer: usize, len: usize) -> Result<(), Error> {
        let (Place { extent, start }, most) = (self.offered(peer), MAPPED_BUFFERS / self.size());
        self.confirm()?; // A place from another epoch would lead to a buffer that is in use.
        let Peer { region, buffers, lent, .. } = self.peers[peer].as_mut().expect("another worker");
        let mut map = || {
            if start.saturating_add(len as u64) > extent.len {
                return Err(io::Error::other("it lent more than its buffer holds"));
            }
            if !buffers.contains_key(&extent) {
                if buffers.len() >= most {
                    buffers.clear();
                }
                buffers.insert(extent, map_range(&region.file, extent.offset, extent.len)?);
            }
            Ok(buffers[&extent].as_mut_ptr().expose_provenance() + start as usize)
        };
        *lent = 0..0;
        let address = map().map_err(|source| Error::Link { peer, source })?;
        *lent = address..address + len;
        Ok(())
    }

    /// Part of what [`Self::borrow`] mapped. Workers must write to parts that do not overlap.
    #[inline]
    pub fn borrowed(&mut self, peer: usize, part: Range<usize>) -> &mut [u8] {
        let lent = &self.peers[peer].as_ref().expect("another worker").lent;
        assert!(part.start <= part.end && part.end <= lent.len());
        let start = std::ptr::with_exposed_provenance_mut((lent.start + part.start).max(1));
        // SAFETY: `lent` lies in a mapping that only `borrow` drops, and it resets `lent` then.
        unsafe { std::slice::from_raw_parts_mut(start, part.len()) }
    }
}
