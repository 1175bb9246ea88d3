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

/// Records of one width. The first block starts small, since a job may have thousands of small tables.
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
        let words = self.blocks.last().map_or(0, |block| block.len());
        (self.blocks.len() * (4 * words + size_of::<Block>())) as u64
    }

    /// The number of a new record, which holds anything.
    #[inline]
    pub fn push(&mut self) -> u32 {
        let (block, start) = self.place(self.len);
        if self.blocks.get(block).is_none_or(|block| start == block.len()) {
            self.grow();
        }
        self.len += 1;
        self.len - 1
    }

    fn grow(&mut self) {
        let (whole, pool) = (1 << self.shift, &mut *POOL.lock());
        let mut sizes = [whole / 16, whole / 4].into_iter();
        let block =
            pool.take(self.width * sizes.find(|&it| it > self.len).unwrap_or(whole) as usize);
        if let Some(small) = self.blocks.pop_if(|_| self.len < whole) {
            block[..small.len()].copy_from_slice(small);
            pool.give([small].into_iter());
        }
        self.blocks.push(block);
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

#[test]
fn records_are_kept_as_blocks_grow_and_few_take_little_room() {
    for width in [1, 24, 300, 5000] {
        let mut blocks = Blocks::new(width);
        for slot in 0..3000 / width as u32 + 9 {
            assert_eq!(blocks.push(), slot);
            blocks.get_mut(slot).fill(slot as f32);
            assert!(slot > 0 || blocks.bytes() <= (600).max(20 * width as u64));
        }
        assert!((0..blocks.len).all(|slot| blocks.get(slot) == vec![slot as f32; width]));
    }
}
