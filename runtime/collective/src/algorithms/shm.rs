//! Collectives among workers that share memory. Each opens with a meeting.

use std::ops::Range;

use shoal_tensor::Reducer;
use shoal_transport::shm::{Circle, Place, STAGE_BYTES};
use shoal_transport::{Error, Signature};

use super::{LINE, part, pieces};

/// Up to this many bytes read by each worker, one meeting beats sharing the work out.
const ONE_MEETING_BYTES: usize = 16 << 10;
/// Data passes through the stages in pieces that stay in cache.
const PIECE_BYTES: usize = STAGE_BYTES;
/// With more than two workers, each block is read several times, so it should stay in L1.
const BLOCK_BYTES: usize = 8 << 10;

#[inline]
pub fn allreduce(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    if data.len() * (circle.size() - 1) <= ONE_MEETING_BYTES {
        everyone_reduces(circle, call, data, reducer)?;
    } else if lend(circle, call, data)? {
        reduce_in_place(circle, call, data, reducer)?;
    } else {
        reduce_through_stages(circle, call, data, reducer)?;
    }
    circle.confirm()
}

/// Every worker combines everyone's data, all in the same order.
#[inline]
fn everyone_reduces(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    let len = data.len();
    circle.outbox(len).copy_from_slice(data);
    circle.meet(call)?;
    // The first two operands commute, so those two workers can start from their own.
    let first = if circle.me() < 2 { circle.me() } else { 0 };
    if first != circle.me() {
        data.copy_from_slice(circle.inbox(first, len));
    }
    for worker in (0..circle.size()).filter(|&worker| worker != first) {
        reducer.fold(data, circle.inbox(worker, len));
    }
    Ok(())
}

/// Offers `data` to the others. True, for all alike, if everyone's lies in a shared buffer.
fn lend(circle: &mut Circle, call: Signature, data: &[u8]) -> Result<bool, Error> {
    let own = circle.memory().place_of(data);
    circle.outbox(size_of::<Place>()).copy_from_slice(bytemuck::bytes_of(&own));
    circle.meet(call)?;
    let place = |circle: &Circle, worker| -> Place {
        bytemuck::pod_read_unaligned(circle.inbox(worker, size_of::<Place>()))
    };
    if !(0..circle.size()).all(|worker| place(circle, worker).is_shared()) {
        return Ok(false);
    }
    for peer in circle.others() {
        let theirs = place(circle, peer);
        circle.confirm()?; // A place from another epoch would lead to a buffer that is in use.
        circle.borrow(peer, theirs, data.len())?;
    }
    Ok(true)
}

/// Each worker reduces its part of all the buffers, and writes the result to all of them.
fn reduce_in_place(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    let share = part(&(0..data.len()), circle.size(), circle.me());
    let block_bytes = if circle.size() == 2 { data.len() } else { BLOCK_BYTES };
    for block in pieces(share, block_bytes) {
        let own = &mut data[block.clone()];
        let last = circle.others().next_back().expect("a circle of one makes no calls");
        let rest = circle.others().filter(|&peer| peer != last);
        for peer in rest.clone() {
            reducer.fold(own, circle.borrowed(peer, block.clone()));
        }
        reducer.merge(own, circle.borrowed(last, block.clone()));
        for peer in rest {
            circle.borrowed(peer, block.clone()).copy_from_slice(own);
        }
    }
    circle.meet(call)
}

/// Each worker reduces its part of every piece. A stage has a cell for each worker: the owner's
/// holds its result for the last piece, and each other holds that worker's part of this one.
fn reduce_through_stages(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    let (me, size) = (circle.me(), circle.size());
    let cell_bytes = PIECE_BYTES / size / LINE * LINE;
    let cell =
        |worker: usize, part: &Range<usize>| worker * cell_bytes..worker * cell_bytes + part.len();
    let mut previous = 0..0;
    for piece in pieces(0..data.len(), cell_bytes * size).chain(std::iter::once(0..0)) {
        let stage = circle.outbox(PIECE_BYTES);
        for worker in 0..size {
            let part = part(if worker == me { &previous } else { &piece }, size, worker);
            stage[cell(worker, &part)].copy_from_slice(&data[part]);
        }
        circle.meet(call)?;
        let share = part(&piece, size, me);
        for peer in circle.others() {
            let (stage, result) = (circle.inbox(peer, PIECE_BYTES), part(&previous, size, peer));
            data[result.clone()].copy_from_slice(&stage[cell(peer, &result)]);
            reducer.fold(&mut data[share.clone()], &stage[cell(me, &share)]);
        }
        previous = piece;
    }
    Ok(())
}

/// Gives every worker the range of `data` that each other one `owns`.
pub fn share(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    owns: impl Fn(usize) -> Range<usize>,
) -> Result<(), Error> {
    let longest = (0..circle.size()).map(|worker| owns(worker).len()).max().unwrap_or(0);
    // Shorter pieces let the readers begin sooner.
    for window in pieces(0..longest.max(1), PIECE_BYTES / 4) {
        let piece = |worker| {
            let owned = owns(worker);
            owned.end.min(owned.start + window.start)..owned.end.min(owned.start + window.end)
        };
        let own = &data[piece(circle.me())];
        circle.outbox(own.len()).copy_from_slice(own);
        circle.meet(call)?;
        for peer in circle.others() {
            let theirs = &mut data[piece(peer)];
            theirs.copy_from_slice(circle.inbox(peer, theirs.len()));
        }
    }
    circle.confirm()
}

pub fn broadcast(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    root: usize,
) -> Result<(), Error> {
    let len = data.len();
    share(circle, call, data, |worker| if worker == root { 0..len } else { 0..0 })
}
