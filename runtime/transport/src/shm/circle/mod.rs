//! Meetings. Each worker fills its stage, stamps it, and waits for everyone's stamp:
//!
//! ```text
//! outbox() ─▶ meet() ─▶ inbox(peer) ─▶ outbox() ─▶ meet() ─▶ … ─▶ confirm()
//! ```
//!
//! Nobody can pass a meeting before all have reached it, so a stage is read to the end before its
//! owner, two meetings later, fills it again. That breaks only when an owner gives the epoch up.
//! It says so first, and [`Circle::confirm`] then voids whatever was read.
//!
//! Each pair of workers also has two cells, which they trade at a [`Circle::swap`]. A worker writes
//! to the cell that it has just read, so a cache line changes cores once where a stage's does twice.
//! Cells are made anew for each epoch, because a straggler may still write to the old ones.

mod reach;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::thread::futex;
use shoal_core::{Epoch, MemoryAddress, WorkerId};

use super::buffer::{Extent, SharedBuffer};
use super::memory::{INLINE_BYTES, Mailbox, Memory, Region, STAGE_BYTES, Slot, map_range};
use crate::waiting::{NAP, Patience};
use crate::{Alarm, Error, Signature};

pub const CELL_BYTES: usize = 64 << 10;
const SPINS: u32 = 200;
/// Set in a mailbox's epoch when its owner has given up a call. Nothing there can be trusted.
const ABANDONED: u64 = 1 << 63;
/// Set when it has gone between calls. What it posted is still whole.
const CLOSED: u64 = 1 << 62;

pub struct Circle {
    memory: Arc<Memory>,
    alarm: Arc<Alarm>,
    epoch: Epoch,
    me: usize,
    /// Empty at `me`.
    peers: Vec<Option<Peer>>,
    /// The last meeting's stamp: the epoch above a count.
    stamp: u64,
    spins: u32,
    /// One for each worker, from the first epoch on.
    cells: Option<SharedBuffer<[u8; CELL_BYTES]>>,
    /// This worker holds the peers' cells, and they its.
    swapped: bool,
}

struct Peer {
    id: WorkerId,
    region: Region,
    buffers: HashMap<Extent, MmapRaw>,
    /// The slice that it lent for the current call.
    lent: Range<usize>,
    /// Its cell for this worker, from the epoch's first swap on.
    cell: Option<MmapRaw>,
}

impl Circle {
    pub fn new(memory: Arc<Memory>, alarm: Arc<Alarm>) -> Self {
        Self {
            memory,
            alarm,
            epoch: Epoch::NONE,
            me: 0,
            peers: vec![None],
            stamp: 0,
            spins: 0,
            cells: None,
            swapped: false,
        }
    }

    /// Begins an epoch as `workers[me]`. With `crowded`, there are more workers than cores.
    pub fn regroup(
        &mut self,
        epoch: Epoch,
        workers: &[(WorkerId, MemoryAddress)],
        me: usize,
        crowded: bool,
    ) -> Result<(), Error> {
        self.leave();
        let mut known: HashMap<_, _> =
            self.peers.drain(..).flatten().map(|p| (p.id, Peer { cell: None, ..p })).collect();
        for (peer, &(id, address)) in workers.iter().enumerate() {
            let open = || {
                let region = Region::open(id, address)?;
                Ok(Peer { id, region, buffers: HashMap::new(), lent: 0..0, cell: None })
            };
            let opened = (peer != me).then(|| known.remove(&id).map_or_else(open, Ok));
            self.peers.push(opened.transpose().map_err(|source| Error::Link { peer, source })?);
        }
        (self.epoch, self.me, self.stamp) = (epoch, me, epoch.0 << 40);
        self.spins = if crowded { 0 } else { SPINS };
        let cells = self
            .memory
            .allocate(workers.len())
            .map_err(|source| Error::Link { peer: me, source })?;
        let offset = self.memory.place_of(cells.as_flattened()).extent.offset;
        self.mailbox(me).cells.store(offset, Ordering::Relaxed);
        (self.cells, self.swapped) = (Some(cells), false);
        self.publish(epoch.0);
        Ok(())
    }

    /// Gives the epoch up. Peers will trust nothing more that they read here.
    pub fn leave(&self) {
        self.publish(self.epoch.0 | ABANDONED);
    }

    /// Leaves between calls.
    pub fn close(&self) {
        self.memory.region.mailbox().epoch.fetch_or(CLOSED, Ordering::SeqCst);
    }

    fn publish(&self, word: u64) {
        self.memory.region.mailbox().epoch.store(word, Ordering::Release);
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn me(&self) -> usize {
        self.me
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// Everyone but this worker, in order.
    #[inline]
    pub fn others(&self) -> impl DoubleEndedIterator<Item = usize> + Clone + use<> {
        (0..self.me).chain(self.me + 1..self.size())
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// The `len` bytes that this worker brings to the next meeting.
    #[inline]
    pub fn outbox(&mut self, len: usize) -> &mut [u8] {
        let payload = self.slot(self.me, self.stamp + 1).payload.get();
        // SAFETY: peers have finished with this slot and will not look again before the meeting.
        unsafe { &mut (&mut *payload)[payload_range(len)] }
    }

    /// The `len` bytes that `peer` brought to the last meeting.
    #[inline]
    pub fn inbox(&self, peer: usize, len: usize) -> &[u8] {
        let payload = self.slot(peer, self.stamp).payload.get();
        // SAFETY: the owner leaves the slot alone until the next meeting, or else `confirm` fails.
        unsafe { &(&*payload)[payload_range(len)] }
    }

    /// Returns once every worker has come with the same signature.
    #[inline]
    pub fn meet(&mut self, signature: Signature) -> Result<(), Error> {
        self.stamp += 1;
        let own = self.slot(self.me, self.stamp);
        own.signature[0].store(signature[0], Ordering::Relaxed);
        own.signature[1].store(signature[1], Ordering::Relaxed);
        own.stamp.store(self.stamp, Ordering::Release);

        let mut patience = Patience::new(self.spins);
        let mut outcome = Ok(());
        for peer in self.others() {
            let slot = self.slot(peer, self.stamp);
            while slot.stamp.load(Ordering::Acquire) != self.stamp {
                self.alarm.check()?;
                if !patience.pause() {
                    self.nap(peer, patience.waited())?;
                }
            }
            let theirs = [0, 1].map(|word| slot.signature[word].load(Ordering::Relaxed));
            if theirs != signature && outcome.is_ok() {
                outcome = Err(Error::Mismatch { peer, theirs });
            }
        }
        // The last to come never sleeps, so waking can wait until here, where its fence is cheap.
        self.wake_sleepers();
        if let Err(Error::Mismatch { peer, .. }) = outcome {
            self.check_not_overtaken(peer)?;
        }
        outcome
    }

    /// The one of this worker's and `peer`'s two cells that this worker holds.
    #[inline]
    pub fn cell(&mut self, peer: usize) -> &mut [u8; CELL_BYTES] {
        if !self.swapped {
            return &mut self.cells.as_mut().expect("`regroup` made them")[peer];
        }
        let cell = self.peers[peer]
            .as_ref()
            .and_then(|peer| peer.cell.as_ref())
            .expect("`swap` mapped it");
        // SAFETY: the mapping is a cell long, and the peer leaves it alone until the next swap.
        unsafe { &mut *cell.as_mut_ptr().cast() }
    }

    /// A meeting after which each worker holds the cells that its peers held.
    #[inline]
    pub fn swap(&mut self, signature: Signature) -> Result<(), Error> {
        self.meet(signature)?;
        if self.peers.iter().flatten().any(|peer| peer.cell.is_none()) {
            self.map_cells()?;
        }
        self.swapped = !self.swapped;
        Ok(())
    }

    #[cold]
    fn map_cells(&mut self) -> Result<(), Error> {
        for peer in self.others() {
            let offset = self.mailbox(peer).cells.load(Ordering::Relaxed);
            self.confirm()?; // An offset from another epoch would lead to cells that are in use.
            let Peer { region, cell, .. } = self.peers[peer].as_mut().expect("another worker");
            let mapped = map_range(
                &region.file,
                offset.saturating_add((self.me * CELL_BYTES) as u64),
                CELL_BYTES as u64,
            );
            *cell = Some(mapped.map_err(|source| Error::Link { peer, source })?);
        }
        Ok(())
    }

    /// Fails unless everything read since the last meeting was whole.
    #[inline]
    pub fn confirm(&self) -> Result<(), Error> {
        fence(Ordering::Acquire);
        let stayed =
            |peer| self.mailbox(peer).epoch.load(Ordering::Relaxed) & !CLOSED == self.epoch.0;
        if self.others().all(stayed) { Ok(()) } else { Err(Error::Interrupted) }
    }

    /// A peer in a later epoch may have written over the stamp and signature of this one.
    fn check_not_overtaken(&self, peer: usize) -> Result<(), Error> {
        let theirs = self.mailbox(peer).epoch.load(Ordering::SeqCst);
        if theirs & !(ABANDONED | CLOSED) > self.epoch.0 { Err(Error::Interrupted) } else { Ok(()) }
    }

    #[cold]
    fn nap(&self, peer: usize, waited: Duration) -> Result<(), Error> {
        let (own, awaited) = (self.mailbox(self.me), self.slot(peer, self.stamp));
        self.alarm.check_wait(waited)?;
        let has_closed = self.mailbox(peer).epoch.load(Ordering::Acquire) == self.epoch.0 | CLOSED;
        let is_gone = has_closed
            || (waited >= NAP && self.peers[peer].as_ref().is_some_and(|p| !p.region.is_held()));
        let rung = own.bell.load(Ordering::SeqCst);
        own.asleep.store(1, Ordering::SeqCst);
        let outcome = match awaited.stamp.load(Ordering::SeqCst) == self.stamp {
            true => Ok(()),
            false if is_gone => Err(Error::Link { peer, source: io::Error::other("it has left") }),
            false => self.alarm.check().and_then(|()| self.check_not_overtaken(peer)).map(|()| {
                let _ = futex::wait(
                    &own.bell,
                    futex::Flags::empty(),
                    rung,
                    NAP.try_into().ok().as_ref(),
                );
            }),
        };
        own.asleep.store(0, Ordering::Relaxed);
        outcome
    }

    #[inline]
    fn wake_sleepers(&self) {
        fence(Ordering::SeqCst);
        for mailbox in self.others().map(|peer| self.mailbox(peer)) {
            if mailbox.asleep.load(Ordering::Relaxed) != 0 {
                mailbox.ring();
            }
        }
    }

    #[inline]
    fn mailbox(&self, worker: usize) -> &Mailbox {
        self.peers[worker].as_ref().map_or(&self.memory.region, |peer| &peer.region).mailbox()
    }

    #[inline]
    fn slot(&self, worker: usize, stamp: u64) -> &Slot {
        &self.mailbox(worker).slots[(stamp % 2) as usize]
    }
}

impl Drop for Circle {
    fn drop(&mut self) {
        // A peer may still be reading the last call's cells.
        self.cells.take().into_iter().for_each(SharedBuffer::leave_to_peers);
        self.close();
    }
}

/// A payload too long for the stamp's cache line starts on the next one.
#[inline]
fn payload_range(len: usize) -> Range<usize> {
    debug_assert!(len <= STAGE_BYTES);
    let start = if len <= INLINE_BYTES { 0 } else { INLINE_BYTES };
    start..start + len
}
