//! Collectives among workers that share memory. Each opens with a meeting.

use std::ops::Range;

use shoal_tensor::{Op, Reducer, claim, refill};
use shoal_transport::shm::{CELL_BYTES, Circle, STAGE_BYTES};
use shoal_transport::{Error, Signature};

use super::{part, pieces};

/// Up to this many bytes read by each worker, one meeting beats sharing the work out.
const ONE_MEETING_BYTES: usize = 16 << 10;
/// Up to this size, data travels fastest beside the meeting's stamp.
const TINY_BYTES: usize = 40;
/// With more than two workers, each block is read several times, so it should stay in L1.
const BLOCK_BYTES: usize = 8 << 10;

#[inline]
pub fn allreduce(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    let (len, size) = (data.len(), circle.size());
    if len * (size - 1) > ONE_MEETING_BYTES {
        match lend(circle, call, data)? {
            true => reduce_in_place(circle, call, data, reducer)?,
            false => reduce_through_cells(circle, call, data, reducer)?,
        }
    } else if size == 2 && len > TINY_BYTES {
        let peer = 1 - circle.me();
        circle.cell(peer)[..len].copy_from_slice(data);
        circle.swap(call)?;
        let cell = &mut circle.cell(peer)[..len];
        claim(cell);
        // Writing the result back keeps the cache lines here, ready for the next call.
        reducer.merge(data, cell);
    } else {
        everyone_reduces(circle, call, data, reducer)?;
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
    circle.offer(call, data)?;
    if !(0..circle.size()).all(|worker| circle.offered(worker).is_shared()) {
        return Ok(false);
    }
    circle.others().try_for_each(|peer| circle.borrow(peer, data.len())).map(|()| true)
}

/// Each worker reduces its part of all the buffers.
fn reduce_in_place(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    let share = part(&(0..data.len()), circle.size(), circle.me());
    let start = share.start;
    merge_all(circle, &mut data[share], reducer, |circle, peer, block| {
        circle.borrowed(peer, start + block.start..start + block.end)
    });
    circle.meet(call)
}

/// Each worker reduces its part of every piece. The cells bring it the others' data for that part,
/// and take the result back.
fn reduce_through_cells(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    reducer: Reducer,
) -> Result<(), Error> {
    let (me, size) = (circle.me(), circle.size());
    let mut previous = 0..0;
    for piece in
        pieces(0..data.len(), CELL_BYTES * size).chain(std::iter::once(data.len()..data.len()))
    {
        let (earlier, later) = data.split_at_mut(piece.start);
        for peer in circle.others() {
            let (result, next) = (part(&previous, size, peer), part(&(0..piece.len()), size, peer));
            refill(circle.cell(peer), &mut earlier[result], &later[next]);
        }
        if !piece.is_empty() {
            circle.swap(call)?;
            let share = &mut data[part(&piece, size, me)];
            merge_all(circle, share, reducer, |circle, peer, block| &mut circle.cell(peer)[block]);
            circle.swap(call)?;
        }
        previous = piece;
    }
    Ok(())
}

/// Reduces `own` with each peer's counterpart, and leaves the result in all of them.
fn merge_all(
    circle: &mut Circle,
    own: &mut [u8],
    reducer: Reducer,
    theirs: impl Fn(&mut Circle, usize, Range<usize>) -> &mut [u8],
) {
    let mut rest = circle.others();
    let last = rest.next_back().expect("a circle of one makes no calls");
    for block in
        pieces(0..own.len(), if circle.size() == 2 { own.len().max(1) } else { BLOCK_BYTES })
    {
        let own = &mut own[block.clone()];
        rest.clone().for_each(|peer| reducer.fold(own, theirs(circle, peer, block.clone())));
        reducer.merge(own, theirs(circle, last, block.clone()));
        rest.clone().for_each(|peer| theirs(circle, peer, block.clone()).copy_from_slice(own));
    }
}

/// Gives every worker the range of `data` that each other one `owns`.
pub fn share(
    circle: &mut Circle,
    call: Signature,
    data: &mut [u8],
    owns: impl Fn(usize) -> Range<usize>,
) -> Result<(), Error> {
    let longest = (0..circle.size()).map(|worker| owns(worker).len()).max().unwrap_or(0);
    let own = owns(circle.me());
    if longest > ONE_MEETING_BYTES && lend(circle, call, data)? {
        for peer in circle.others() {
            data[owns(peer)].copy_from_slice(circle.borrowed(peer, owns(peer)));
        }
        circle.meet(call)?;
    } else if circle.size() == 2 && longest > TINY_BYTES {
        let peer = 1 - circle.me();
        let [own, theirs] =
            data.get_disjoint_mut([own, owns(peer)]).expect("owners do not overlap");
        through_cells(circle, call, &[&*own; 2], &mut [(peer, theirs)], longest)?;
    } else {
        for window in pieces(0..longest.max(1), STAGE_BYTES) {
            let piece = |owned: Range<usize>| {
                owned.end.min(owned.start + window.start)..owned.end.min(owned.start + window.end)
            };
            let own = &data[piece(own.clone())];
            circle.outbox(own.len()).copy_from_slice(own);
            circle.meet(call)?;
            for peer in circle.others() {
                let theirs = &mut data[piece(owns(peer))];
                theirs.copy_from_slice(circle.inbox(peer, theirs.len()));
            }
        }
    }
    circle.confirm()
}

/// Gives `send[w]` to each other worker `w`, and fills `receive[w]` from it.
pub fn trade(
    circle: &mut Circle,
    call: Signature,
    send: &[&[u8]],
    receive: &mut [&mut [u8]],
) -> Result<(), Error> {
    let mut longest = [circle.others().map(|peer| send[peer].len() as u64).max().unwrap_or(0)];
    let most = Reducer::of_counts(Op::Max);
    everyone_reduces(circle, call, bytemuck::cast_slice_mut(&mut longest), most)?;
    circle.confirm()?;
    let me = circle.me();
    let receive = receive.iter_mut().map(|part| &mut **part).enumerate();
    let mut receive: Vec<_> = receive.filter(|&(peer, _)| peer != me).collect();
    through_cells(circle, call, send, &mut receive, longest[0] as usize)?;
    circle.confirm()
}

/// `receive` names the peers. `longest` is the most that any worker sends any other.
#[inline]
fn through_cells(
    circle: &mut Circle,
    call: Signature,
    send: &[&[u8]],
    receive: &mut [(usize, &mut [u8])],
    longest: usize,
) -> Result<(), Error> {
    let cut =
        |round: usize, len: usize| len.min(round * CELL_BYTES)..len.min((round + 1) * CELL_BYTES);
    for round in 0..=longest.div_ceil(CELL_BYTES) {
        if round > 0 {
            circle.swap(call)?;
        }
        for (peer, into) in receive.iter_mut() {
            let (arrived, next) =
                (round.checked_sub(1).map_or(0..0, |last| cut(last, into.len())), send[*peer]);
            refill(circle.cell(*peer), &mut into[arrived], &next[cut(round, next.len())]);
        }
    }
    Ok(())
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
