//! Arrays in blocks that come from huge pages, and go back to a pool and not to the system.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::buffer::pages;
use crate::rules::Head;

/// A shard wastes half a block, and each costs a pointer.
const BLOCK_WORDS: usize = 2048;
/// Blocks start on cache lines.
const LINE_WORDS: usize = 16;
const REGION_BYTES: usize = 64 << 20;

type Block = &'static mut [f32];

static POOL: Mutex<Pool> = Mutex::new(Pool { fresh: None, free: BTreeMap::new() });

struct Pool {
    fresh: Option<Block>,
    /// By length.
    free: BTreeMap<usize, Vec<Block>>,
}

impl Pool {
    fn take(&mut self, words: usize) -> Block {
        if let Some(block) = self.free.get_mut(&words).and_then(Vec::pop) {
            return block;
        }
        let fresh = self.fresh.take().filter(|fresh| fresh.len() >= words).unwrap_or_else(|| {
            let region = pages(REGION_BYTES).unwrap_or_else(|_| {
                std::alloc::handle_alloc_error(std::alloc::Layout::new::<[u8; REGION_BYTES]>())
            });
            bytemuck::cast_slice_mut(&mut Box::leak(Box::new(region))[..])
        });
        let (block, rest) = fresh.split_at_mut(words.next_multiple_of(LINE_WORDS));
        self.fresh = Some(rest);
        &mut block[..words]
    }

    fn give(&mut self, blocks: impl Iterator<Item = Block>) {
        blocks.for_each(|block| self.free.entry(block.len()).or_default().push(block));
    }
}

/// Records of one width.
pub struct Blocks {
    width: usize,
    /// A block has two to this power of records.
    shift: u32,
    blocks: Vec<Block>,
    len: u32,
}

impl Blocks {
    pub fn new(width: usize) -> Self {
        Self { width, shift: (BLOCK_WORDS / width).max(1).ilog2(), blocks: Vec::new(), len: 0 }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn bytes(&self) -> u64 {
        (self.blocks.len() * (4 * (self.width << self.shift) + size_of::<Block>())) as u64
    }

    /// The number of a new record, which holds anything.
    #[inline]
    pub fn push(&mut self) -> u32 {
        if (self.len >> self.shift) as usize == self.blocks.len() {
            self.blocks.push(POOL.lock().take(self.width << self.shift));
        }
        self.len += 1;
        self.len - 1
    }

    #[inline]
    pub fn get(&self, slot: u32) -> &[f32] {
        let (block, start) = self.place(slot);
        &self.blocks[block][start..start + self.width]
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u32) -> &mut [f32] {
        let (block, start) = self.place(slot);
        &mut self.blocks[block][start..start + self.width]
    }

    #[inline]
    fn place(&self, slot: u32) -> (usize, usize) {
        ((slot >> self.shift) as usize, (slot & ((1 << self.shift) - 1)) as usize * self.width)
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        POOL.lock().give(self.blocks.drain(..));
    }
}

/// A fixed number of heads, which are zeros at first.
#[derive(Default)]
pub struct Heads {
    blocks: Vec<&'static mut [Head]>,
    len: usize,
}

impl Heads {
    const BLOCK: usize = 256;

    pub fn at_least(len: usize) -> Self {
        let each = len.next_power_of_two().min(Self::BLOCK);
        let block = |_| {
            let block = POOL.lock().take(each * size_of::<Head>() / 4);
            block.fill(0.0);
            bytemuck::cast_slice_mut(block)
        };
        Self {
            blocks: (0..len.div_ceil(each)).map(block).collect(),
            len: len.next_multiple_of(each),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// From `at` to the end of its block.
    #[inline]
    pub fn run(&self, at: usize) -> &[Head] {
        self.blocks.get(at / Self::BLOCK).map_or(&[], |block| &block[at % Self::BLOCK..])
    }

    #[inline]
    pub fn set(&mut self, at: usize, head: Head) {
        self.blocks[at / Self::BLOCK][at % Self::BLOCK] = head;
    }

    /// Those that are not zeros.
    pub fn taken(&self) -> impl Iterator<Item = Head> {
        self.blocks.iter().flat_map(|block| &**block).copied().filter(|head| head.state != 0)
    }
}

impl Drop for Heads {
    fn drop(&mut self) {
        POOL.lock().give(self.blocks.drain(..).map(bytemuck::cast_slice_mut));
    }
}
