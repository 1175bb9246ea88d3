//! Device memory, owned and borrowed.

use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::sys::{self, CUresult};

use crate::device::call;
use crate::{Device, Error, Stream};

/// Some bytes of device memory. They must outlive the work that is put on a stream for them.
#[derive(Clone, Copy, Default)]
pub struct Span<'a> {
    address: u64,
    len: usize,
    owner: PhantomData<&'a ()>,
}

impl Span<'_> {
    /// # Safety
    /// The bytes must be device memory for as long as the span is used.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        Self { address, len, owner: PhantomData }
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[must_use]
    pub fn slice(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len);
        Self { address: self.address + bytes.start as u64, len: bytes.len(), ..self }
    }

    #[must_use]
    pub fn first(self, bytes: usize) -> Self {
        self.slice(0..bytes)
    }

    pub fn chunks(self, bytes: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(bytes).map(move |at| self.slice(at..self.len.min(at + bytes)))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    /// All of `parts`, if they are of one length and lie one after another.
    pub fn joined(parts: &[Self]) -> Option<Self> {
        let follows =
            |pair: &[Self]| pair[0].len == pair[1].len && pair[0].end() == pair[1].address;
        let first = parts.first().filter(|_| parts.windows(2).all(follows))?;
        Some(Self { len: first.len * parts.len(), ..*first })
    }

    fn end(self) -> u64 {
        self.address + self.len as u64
    }
}

/// It holds anything at first. The default has no bytes.
#[derive(Default)]
pub struct Memory {
    device: Option<&'static Device>,
    span: Span<'static>,
}

impl Memory {
    pub fn new(device: &'static Device, len: usize) -> Result<Self, Error> {
        let mut span = Span { len, ..Span::default() };
        if len == 0 {
            return Ok(Self::default());
        }
        // SAFETY: the pointer is to one address.
        match device.within(|| unsafe { sys::cuMemAlloc_v2(&mut span.address, len) })? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::Memory { bytes: len, place: format!("on {device}") })
            }
            code => device.check("cuMemAlloc", code).map(|()| Self { device: Some(device), span }),
        }
    }

    pub fn span(&self) -> Span<'_> {
        self.span
    }

    /// Grows to at least `len` bytes, of which the first `kept` stay as they were. Only `stream` may
    /// have work on it. If this fails, nothing has changed.
    pub fn reserve(&mut self, stream: &Stream, len: usize, kept: usize) -> Result<(), Error> {
        if len > self.span.len {
            let larger = Self::new(stream.device(), len + len / 4)
                .or_else(|_| Self::new(stream.device(), len))?;
            stream.copy(self.span.first(kept), larger.span.first(kept))?;
            stream.synchronize()?;
            *self = larger;
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(device) = self.device {
            let _ = call!(device, cuMemFree_v2(self.span.address));
        }
    }
}
