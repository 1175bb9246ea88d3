//! Tables on servers, as their callers see them.

mod links;
mod mover;
mod placement;

use shoal_collective::Error;
use shoal_core::WorkerId;
use shoal_storage::Bytes;

pub use self::links::{Call, Links, Manner, lost, refused};
pub use self::mover::Mover;
pub use self::placement::Placement;
use crate::change::Change;
use crate::found::Found;
use crate::ledger::Position;
use crate::rules::Head;
use crate::shards::{Shards, runs};
use crate::store::{Parcel, Share};
use crate::wire::{Answer, Reply, Task};

/// The start of some records of one table.
pub struct Want<'a> {
    pub key: u64,
    pub words: usize,
    /// In order of shard.
    pub ids: &'a [u64],
}

impl Links {
    /// One round trip, whatever the number of tables.
    pub fn read(&mut self, at: &Position, wants: &[Want<'_>]) -> Result<Vec<Found>, Error> {
        let room = |want: &Want<'_>| Found::with_room(want.ids.len(), want.words);
        let mut fetched: Vec<_> = wants.iter().map(room).collect();
        let call = |shards: Shards| {
            let ids = wants
                .iter()
                .map(|want| pieces(bytemuck::cast_slice(want.ids), &shards.spans(want.ids), 8));
            (
                Task::Read(shards, wants.iter().map(|want| (want.key, want.words)).collect()),
                ids.collect(),
            )
        };
        let needed = wants.iter().flat_map(|want| runs(want.ids)).map(|(shard, _)| shard).collect();
        self.ask_any(at, needed, call, |shards, incoming| {
            for (want, fetched) in wants.iter().zip(&mut fetched) {
                let spans = shards.spans(want.ids);
                incoming.scatter(fetched.heads.view_mut(), &spans, size_of::<Head>())?;
                incoming.scatter(fetched.records.view_mut(), &spans, 4 * want.words)?;
            }
            Ok(())
        })?;
        Ok(fetched)
    }

    /// Stages a rank's changes on every copy. The share's `keep` is filled in for each server.
    pub fn stage(
        &mut self,
        at: &Position,
        share: &Share,
        changes: &[Change],
    ) -> Result<Vec<(WorkerId, Reply)>, Error> {
        let placement = self.placement.clone();
        let calls = placement.servers.iter().map(|server| {
            let keep = placement.on(server.id);
            let blobs = share.orders.iter().zip(changes).flat_map(|(order, change)| {
                let (pushed, born) = (keep.spans(change.ids()), keep.spans(change.births()));
                [
                    pieces(&change.ids, &pushed, 8),
                    pieces(&change.values, &pushed, 4 * order.settings.dim),
                    pieces(&change.births, &born, 8),
                ]
            });
            Call {
                server,
                task: Task::Stage(Share { keep, ..share.clone() }),
                blobs: blobs.collect(),
            }
        });
        self.replies(at, calls.collect())
    }

    /// [`Self::ask_any`] for a task with no blobs.
    pub fn gather(
        &mut self,
        at: &Position,
        shards: Shards,
        task: impl Fn(Shards) -> Task,
    ) -> Result<Vec<(Answer, Vec<Bytes>)>, Error> {
        self.ask_any(at, shards, |shards| (task(shards), Vec::new()), |_, _| Ok(()))
    }
}

fn pieces<'a>(whole: &'a [u8], spans: &[std::ops::Range<usize>], each: usize) -> Vec<&'a [u8]> {
    spans.iter().map(|span| &whole[span.start * each..span.end * each]).collect()
}

pub fn parcels(blobs: &[Bytes]) -> impl Iterator<Item = Parcel> {
    blobs.as_chunks().0.iter().cloned().map(|[heads, records]| Parcel { heads, records })
}
