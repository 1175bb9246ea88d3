//! What workers and servers say to each other. A message is the length of its head, the head as
//! JSON, and the blobs whose lengths that lists. Each request but [`Task::Advance`] gets one reply.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shoal_storage::Bytes;
use shoal_transport::tcp::{Line, Patience};

use crate::Settings;
use crate::buffer::Buffer;
use crate::catalog::{Catalog, Part};
use crate::ledger::{Mark, Position};
use crate::remote::Placement;
use crate::shards::{Shards, Slice};
use crate::store::{Floors, Refusal, Share, Usage};

const HEAD_BYTES: usize = 256 << 20;
pub const BLOB_BYTES: usize = 16 << 30;

#[derive(Deserialize, Serialize)]
pub struct Request {
    pub at: Position,
    pub task: Task,
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Task {
    /// Which shards could it bring to this mark? The position is ignored.
    Survey(Mark),
    /// Hold these shards only, from the catalog of the checkpoint at this URI, or with no rows.
    Restore(Shards, Option<(String, Catalog)>),
    /// Apply the tick now, and not when it is needed.
    Advance,
    /// For each table's key, this many words of each record. A blob of ids each; heads and words back.
    Read(Shards, Vec<(u64, usize)>),
    /// Parcels of the so many newest ids in each shard.
    Newest {
        shards: Shards,
        key: u64,
        most: usize,
    },
    Count {
        shards: Shards,
        key: u64,
        oldest: u32,
    },
    /// The blobs of a change for each order.
    Stage(Share),
    /// Keep this state until the connection closes.
    Pin,
    Save {
        shards: Shards,
        annex: String,
        floors: Floors,
    },
    /// Start copying these shards from the servers that have them.
    Fetch(Shards, Arc<Placement>),
    /// Bring those that have arrived up to date, and hold them.
    Adopt,
    /// A parcel for each table. Without floors it is from any tick of the epoch. Without a slice it
    /// is the first of those that the server chooses.
    Give(Shards, Option<Slice>, Option<Floors>),
}

#[derive(Deserialize, Serialize)]
pub enum Answer {
    Done,
    Holds(Shards),
    Count(u64),
    Staged(Load),
    Saved(Vec<Part>),
    /// The settings and the clock for each parcel.
    Given(Slice, Vec<(Arc<Settings>, u32)>),
}

pub type Reply = Result<Answer, Refusal>;

/// How a server stands.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Load {
    pub usage: Usage,
    /// Its room for rows in memory, and with the disk.
    pub memory: u64,
    pub capacity: u64,
    pub shards: u64,
    pub is_fetching: bool,
    pub has_arrivals: bool,
}

/// Each blob is in pieces.
pub fn send(
    line: &mut Line,
    head: &impl Serialize,
    blobs: &[Vec<&[u8]>],
    patience: Patience<'_>,
) -> io::Result<()> {
    let lens: Vec<usize> =
        blobs.iter().map(|pieces| pieces.iter().map(|piece| piece.len()).sum()).collect();
    let head = serde_json::to_vec(&(head, lens))?;
    let prefix = (head.len() as u32).to_le_bytes();
    line.write(&[&[&prefix[..], &head], &blobs.concat()[..]].concat(), patience)
}

/// A message whose blobs have yet to be read.
pub struct Incoming<'a, 'b> {
    line: &'a mut Line,
    lens: VecDeque<usize>,
    patience: Patience<'b>,
}

pub fn receive<'a, 'b, T: DeserializeOwned>(
    line: &'a mut Line,
    patience: Patience<'b>,
) -> io::Result<(T, Incoming<'a, 'b>)> {
    let mut prefix = [0; 4];
    line.read(&mut prefix, patience)?;
    let mut incoming = Incoming { line, lens: VecDeque::new(), patience };
    let head;
    (head, incoming.lens) =
        serde_json::from_slice(&incoming.blob(u32::from_le_bytes(prefix) as usize, HEAD_BYTES)?)?;
    Ok((head, incoming))
}

impl Incoming<'_, '_> {
    /// Reads the next blob straight into the `spans` of `whole`, whose items have `each` bytes.
    pub fn scatter(
        &mut self,
        whole: &mut [u8],
        spans: &[std::ops::Range<usize>],
        each: usize,
    ) -> io::Result<()> {
        if self.lens.pop_front() != Some(spans.iter().map(|span| span.len() * each).sum()) {
            return Err(ErrorKind::InvalidData.into());
        }
        spans.iter().try_for_each(|span| {
            self.line.read(&mut whole[span.start * each..span.end * each], self.patience)
        })
    }

    pub fn rest(mut self) -> io::Result<Vec<Bytes>> {
        std::mem::take(&mut self.lens).into_iter().map(|len| self.blob(len, BLOB_BYTES)).collect()
    }

    fn blob(&mut self, len: usize, most: usize) -> io::Result<Bytes> {
        let mut blob =
            Buffer::try_new(Some(len).filter(|&len| len <= most).ok_or(ErrorKind::InvalidData)?)?;
        self.line.read(blob.view_mut(), self.patience).map(|()| blob.freeze())
    }
}
