//! Rows on their way into a GPU's tier, and out of it.

use shoal_collective::Error;
use shoal_cuda::{Device, Memory};

use super::{Gpu, NONE, Tier, launch, spread};
use crate::Settings;
use crate::found::Found;

/// What is moved at a time.
const STAGING_BYTES: usize = 8 << 20;

/// Takes rows that have left the tier. Those whose heads are rows' have updates that the host lacks.
pub type WriteBack<'a> = &'a dyn Fn(&Found) -> Result<(), Error>;

#[derive(Default)]
pub struct Staging {
    rows: usize,
    width: usize,
    chosen: Memory,
    sources: Memory,
    heads: Memory,
    records: Memory,
}

impl Staging {
    pub fn new(
        device: &'static Device,
        settings: &Settings,
        capacity: usize,
    ) -> Result<Self, Error> {
        let width = settings.width();
        let rows = STAGING_BYTES.div_ceil(4 * width + 24).min(capacity);
        let [chosen, sources, heads, records] =
            [4, 4, 16, 4 * width].map(|each| Memory::new(device, each * rows));
        Ok(Self {
            rows,
            width,
            chosen: chosen?,
            sources: sources?,
            heads: heads?,
            records: records?,
        })
    }
}

impl Tier {
    /// Takes as many of the live rows of `found` as it has room for. It must have none of them, and
    /// keeps the rows of its `recent` turns. Returns the number that came and went.
    pub fn admit(
        &mut self,
        gpu: &mut Gpu,
        found: &Found,
        (oldest, recent): (u32, u32),
        write_back: WriteBack<'_>,
    ) -> Result<u64, Error> {
        let (rows, width, mut moved) = (self.staging.rows, self.staging.width, 0);
        let parts = found
            .heads()
            .chunks(rows.max(1))
            .zip(found.records.floats().chunks(rows.max(1) * found.words));
        for (heads, records) in parts.take_while(|_| rows > 0) {
            let sources: Vec<u32> = (0..)
                .zip(heads)
                .filter(|(_, head)| head.is_live_row(oldest))
                .map(|it| it.0)
                .collect();
            let fresh = sources.len().min(self.capacity - self.filled);
            let victims = self.choose_victims(gpu, sources.len() - fresh, recent)?;
            if self.may_be_dirty {
                self.copy_out(gpu, victims, write_back)?;
            }
            let (staging, count, spread) = (&self.staging, victims + fresh, spread(width));
            if count > 0 {
                let [chosen, from, own_heads, own_records] =
                    [&staging.chosen, &staging.sources, &staging.heads, &staging.records]
                        .map(Memory::span);
                let unused = Vec::from_iter((self.filled as u32..).take(fresh));
                gpu.lane.upload(&unused, chosen.slice(4 * victims..4 * count))?;
                gpu.lane.upload(&sources, from)?;
                gpu.lane.upload(heads, own_heads)?;
                gpu.lane.upload(records, own_records)?;
                launch!(
                    gpu,
                    c"copy_in",
                    count << spread,
                    spread,
                    chosen,
                    from,
                    count,
                    own_heads,
                    own_records,
                    width,
                    self.turn,
                    self.slots.span(),
                    self.records.span()
                )?;
                (self.filled, moved) = (self.filled + fresh, moved + victims + count);
                self.enter(gpu, count)?;
            }
            if count < sources.len() {
                break;
            }
        }
        Ok(moved as u64)
    }

    /// Gives the host every update that it lacks.
    pub fn flush(&mut self, gpu: &mut Gpu, write_back: WriteBack<'_>) -> Result<(), Error> {
        let (rows, filled) =
            (self.staging.rows.max(1), if self.may_be_dirty { self.filled } else { 0 });
        for first in (0..filled).step_by(rows) {
            let window = rows.min(filled - first);
            gpu.start_counting()?;
            launch!(
                gpu,
                c"choose_dirty",
                window,
                self.slots.span(),
                first,
                window,
                self.staging.chosen.span(),
                gpu.counts.span()
            )?;
            let count = gpu.counts()?.taken as usize;
            self.copy_out(gpu, count, write_back)?;
        }
        self.may_be_dirty = false;
        Ok(())
    }

    /// Puts up to `wanted` slots at the start of the chosen, and returns how many.
    fn choose_victims(
        &mut self,
        gpu: &mut Gpu,
        wanted: usize,
        recent: u32,
    ) -> Result<usize, Error> {
        let (mut taken, mut passed, mut window) = (0, 0, wanted + wanted / 2);
        gpu.start_counting()?;
        while taken < wanted && passed < 2 * self.filled {
            window = window.min(self.filled);
            launch!(
                gpu,
                c"choose_victims",
                window,
                self.slots.span(),
                self.filled,
                self.hand,
                window,
                self.turn,
                recent,
                wanted,
                self.staging.chosen.span(),
                gpu.counts.span()
            )?;
            taken = wanted.min(gpu.counts()?.taken as usize);
            (self.hand, passed) = ((self.hand + window) % self.filled, passed + window);
            window = if 2 * taken > wanted { window / 2 + 1 } else { 2 * window };
        }
        Ok(taken)
    }

    /// Of the first `count` of the chosen.
    fn copy_out(
        &self,
        gpu: &mut Gpu,
        count: usize,
        write_back: WriteBack<'_>,
    ) -> Result<(), Error> {
        let (Staging { chosen, heads, records, width, .. }, spread) =
            (&self.staging, spread(self.staging.width));
        if count == 0 {
            return Ok(());
        }
        launch!(
            gpu,
            c"copy_out",
            count << spread,
            spread,
            chosen.span(),
            count,
            self.slots.span(),
            self.records.span(),
            *width,
            heads.span(),
            records.span()
        )?;
        let mut found = Found::with_room(count, *width);
        gpu.lane.download::<u8>(heads.span(), found.heads.view_mut())?;
        gpu.lane.download::<u8>(records.span(), found.records.view_mut())?;
        write_back(&found)
    }

    /// Puts the first `count` of the chosen in the index, or makes it afresh if it has grown crowded.
    fn enter(&mut self, gpu: &Gpu, count: usize) -> Result<(), Error> {
        let (mut chosen, mut count) = (self.staging.chosen.span().address(), count);
        if 8 * (self.entries + count) > 5 * (self.mask() + 1) {
            gpu.lane.zero(self.index.span())?;
            (chosen, count, self.entries) = (NONE, self.filled, 0);
        }
        self.entries += count;
        launch!(
            gpu,
            c"enter",
            count,
            chosen,
            count,
            self.slots.span(),
            self.index.span(),
            self.mask()
        )
    }
}
