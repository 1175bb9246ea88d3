//! Lists of blobs between every pair of ranks, in two collective calls.

use shoal_collective::{Error, Group};
use shoal_storage::Bytes;

use crate::buffer::Buffer;

/// Gives each rank `r` the blobs `outgoing[r]`, and returns those that each gave this one. Every
/// list has the same length.
pub fn exchange(group: &Group, mut outgoing: Vec<Vec<Bytes>>) -> Result<Vec<Vec<Bytes>>, Error> {
    let padded = |len: u64| (len as usize).next_multiple_of(8);
    let (count, own) = (outgoing[0].len(), std::mem::take(&mut outgoing[group.rank()]));
    let lens = outgoing.iter().map(|blobs| {
        (0..count).map(|at| blobs.get(at).map_or(0, |blob| blob.len() as u64)).collect()
    });
    let (lens, mut theirs): (Vec<Vec<u64>>, _) =
        (lens.collect(), vec![vec![0; count]; group.size()]);
    group.all_to_all(
        &lens.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        &mut theirs.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
    )?;

    let room = |lens: &Vec<u64>| {
        let total =
            lens.iter().try_fold(0usize, |total, &len| total.checked_add(padded(len.min(1 << 40))));
        total
            .and_then(|total| Buffer::try_new(total).ok())
            .ok_or_else(|| Error::System("make room for the ranks' gradients".into()))
    };
    let mut packed = lens.iter().map(room).collect::<Result<Vec<_>, _>>()?;
    for (buffer, blobs) in packed.iter_mut().zip(&outgoing) {
        blobs.iter().fold(0, |start, blob| {
            buffer.view_mut()[start..start + blob.len()].copy_from_slice(blob);
            start + padded(blob.len() as u64)
        });
    }
    let mut received = theirs.iter().map(room).collect::<Result<Vec<_>, _>>()?;
    group.all_to_all::<u8>(
        &packed.iter().map(Buffer::as_ref).collect::<Vec<_>>(),
        &mut received.iter_mut().map(Buffer::view_mut).collect::<Vec<_>>(),
    )?;

    let unpack = |(buffer, lens): (Buffer, Vec<u64>)| {
        let mut rest = buffer.freeze();
        lens.into_iter().map(|len| rest.split_to(padded(len)).slice(..len as usize)).collect()
    };
    let mut incoming: Vec<_> = received.into_iter().zip(theirs).map(unpack).collect();
    incoming[group.rank()] = own;
    Ok(incoming)
}
