//! Counts what the process allocates, so it has a test program of its own.

#[allow(dead_code)]
#[path = "groups/job.rs"]
mod job;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shoal_collective::{Op, bf16};

static HELD: AtomicUsize = AtomicUsize::new(0);
static MOST: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every request on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        MOST.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn scratch_memory_does_not_grow_with_the_message() {
    const PART: usize = 4 << 20;
    let most = job::Job::new(&[0, 0, 1], true).all(|group| {
        let (mut data, mut out) = (vec![1f32; 3 * PART], vec![1f32; 3 * PART]);
        group.barrier()?;
        let before = HELD.load(Relaxed);
        group.barrier()?;
        group.allreduce(&mut data, Op::Sum)?;
        group.allreduce::<bf16>(bytemuck::cast_slice_mut(&mut data), Op::Max)?;
        group.reduce(&mut data, Op::Sum, 1)?;
        group.broadcast(&mut data, 2)?;
        group.allgather_in_place(&mut data)?;
        let parts: Vec<_> = data.chunks(PART).collect();
        group.reduce_scatter(&parts, &mut out[..PART], Op::Sum)?;
        group.all_to_all(&parts, &mut out.chunks_mut(PART).collect::<Vec<_>>())?;
        Ok(MOST.load(Relaxed) - before)
    });
    assert!(most[0] < 3 * (4 << 20), "three ranks took {} bytes for 48 MiB each", most[0]);
}
