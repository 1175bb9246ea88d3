//! Tables on a GPU: a tier of rows in its memory, and the work on one call's ids and gradients.
//!
//! All of it runs on one stream of Shoal's, beside the caller's. The tier has live rows only. First
//! values, admission and expiry stay with the host, which sees every id that the tier lacks.

mod batch;
mod pushes;
mod swaps;
mod tier;

use bytemuck::{Pod, Zeroable};
use shoal_collective::Error;
use shoal_cuda::{Argument, Device, Kernels, Lane, Memory, Span};

pub use self::batch::{DeviceBags, DeviceQuery, Scratch};
pub use self::pushes::{Pushes, Sums};
pub use self::swaps::WriteBack;
pub use self::tier::Tier;

const SOURCE: &str = include_str!("kernels.cu");
/// A null pointer, for what a kernel can do without.
const NONE: u64 = 0;

/// As in `kernels.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counts {
    pub misses: u32,
    pub hits: u32,
    distinct: u32,
    repeated: u32,
    taken: u32,
    faults: u32,
}

impl Counts {
    fn are_finite(&self) -> bool {
        self.faults & 1 == 0
    }

    pub fn is_query_sound(&self) -> bool {
        self.faults & 2 == 0
    }
}

pub struct Gpu {
    pub lane: Lane,
    kernels: Kernels,
    counts: Memory,
}

/// Starts the kernel of that name with the arguments that follow.
macro_rules! launch {
    ($gpu:expr, $name:literal, $threads:expr, $($argument:expr),*) => {
        // SAFETY: each use lists the kernel's parameters, with memory that was reserved for its counts.
        unsafe { $gpu.launch($name, $threads, &[$(&$argument),*]) }
    };
}
use launch;

impl Gpu {
    pub fn new(device: &'static Device) -> Result<Self, Error> {
        let source = std::ffi::CString::new(SOURCE).expect("it is text");
        let (kernels, counts) =
            (Kernels::new(device, &source)?, Memory::new(device, size_of::<Counts>())?);
        Ok(Self { lane: Lane::new(device)?, kernels, counts })
    }

    /// # Safety
    /// As for [`Kernels::launch`].
    unsafe fn launch(
        &self,
        name: &'static std::ffi::CStr,
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { self.kernels.launch(&self.lane, name, threads, arguments) }?)
    }

    pub fn start_counting(&self) -> Result<(), Error> {
        Ok(self.lane.zero(self.counts.span())?)
    }

    /// Waits for the kernels so far.
    pub fn counts(&mut self) -> Result<Counts, Error> {
        let mut counts = [Counts::zeroed()];
        self.lane.download(self.counts.span(), &mut counts)?;
        Ok(counts[0])
    }

    /// The first `bytes` of `memory`, which grows if it must and then holds anything.
    fn room<'a>(&self, memory: &'a mut Memory, bytes: usize) -> Result<Span<'a>, Error> {
        memory.reserve(&self.lane, bytes, 0)?;
        Ok(memory.span().first(bytes))
    }
}

/// The power of two of the threads for a row. Each takes about four columns, and a row's reads fill sectors.
fn spread(columns: usize) -> u32 {
    let whole = columns.next_power_of_two().ilog2();
    whole.saturating_sub(2).clamp(3, 5).min(whole)
}
