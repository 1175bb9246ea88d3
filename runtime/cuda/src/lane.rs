//! A stream with pinned memory, through which bytes go to and from the host.
//!
//! The memory has two halves, so that one is on the bus while the host works on the other.

use std::ops::Deref;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};

use crate::device::{Handle, call};
use crate::{Device, Error, Event, Span, Stream};

const HALF_BYTES: usize = 4 << 20;

pub struct Lane {
    stream: Stream,
    pinned: Handle<u8>,
    /// The last copy to or from each half.
    copies: [Option<Event>; 2],
    turn: usize,
}

impl Deref for Lane {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Lane {
    pub fn new(device: &'static Device) -> Result<Self, Error> {
        let (stream, mut pinned, bytes) =
            (Stream::new(device)?, std::ptr::null_mut(), 2 * HALF_BYTES);
        // SAFETY: the pointer is to one address.
        match device.within(|| unsafe { sys::cuMemHostAlloc(&mut pinned, bytes, 0) })? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::Memory { bytes, place: "of pinned memory".into() })
            }
            code => device.check("cuMemHostAlloc", code),
        }?;
        Ok(Self { stream, pinned: Handle(pinned.cast()), copies: [None, None], turn: 0 })
    }

    /// Returns once `values` may change, which is before the device has them.
    pub fn upload<T: Pod>(&mut self, values: &[T], to: Span<'_>) -> Result<(), Error> {
        let bytes = bytemuck::cast_slice::<_, u8>(values);
        for (bytes, to) in bytes.chunks(HALF_BYTES).zip(to.first(bytes.len()).chunks(HALF_BYTES)) {
            self.turn ^= 1;
            self.half(self.turn, to)?.copy_from_slice(bytes);
            self.send(self.turn, to)?;
        }
        Ok(())
    }

    pub fn download<T: Pod>(&mut self, from: Span<'_>, values: &mut [T]) -> Result<(), Error> {
        let mut rest = bytemuck::cast_slice_mut::<_, u8>(values);
        self.visit(from.first(rest.len()), |window| {
            rest.split_off_mut(..window.len()).expect("it is as long").copy_from_slice(window);
            Ok(false)
        })
    }

    pub fn to_vec<T: Pod>(&mut self, from: Span<'_>) -> Result<Vec<T>, Error> {
        let mut values = bytemuck::zeroed_vec(from.len() / size_of::<T>());
        self.download(from, &mut values).map(|()| values)
    }

    /// Gives `each` the span's bytes, a window at a time. Those that it returns true for go back.
    pub fn visit<E: From<Error>>(
        &mut self,
        span: Span<'_>,
        mut each: impl FnMut(&mut [u8]) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut windows = span.chunks(HALF_BYTES).enumerate().peekable();
        windows.peek().map(|&(_, first)| self.fetch(0, first)).transpose()?;
        while let Some((number, window)) = windows.next() {
            windows.peek().map(|&(number, next)| self.fetch(number % 2, next)).transpose()?;
            if each(self.half(number % 2, window)?)? {
                self.send(number % 2, window)?;
            }
        }
        Ok(())
    }

    /// As many bytes of a half as `like` has, once the device is done with it.
    fn half(&mut self, half: usize, like: Span<'_>) -> Result<&mut [u8], Error> {
        self.copies[half].take().map(|copy| copy.wait()).transpose()?;
        // SAFETY: a window is no longer than a half, which no copy is using, and `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start(half), like.len()) })
    }

    fn start(&self, half: usize) -> *mut u8 {
        self.pinned.0.wrapping_add(half * HALF_BYTES)
    }

    fn fetch(&mut self, half: usize, from: Span<'_>) -> Result<(), Error> {
        let to = self.start(half).cast();
        call!(self.device(), cuMemcpyDtoHAsync_v2(to, from.address(), from.len(), self.handle.0))?;
        self.mark().map(|copy| self.copies[half] = Some(copy))
    }

    fn send(&mut self, half: usize, to: Span<'_>) -> Result<(), Error> {
        let from = self.start(half).cast();
        call!(self.device(), cuMemcpyHtoDAsync_v2(to.address(), from, to.len(), self.handle.0))?;
        self.mark().map(|copy| self.copies[half] = Some(copy))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let _ = self.synchronize();
        let _ = call!(self.device(), cuMemFreeHost(self.pinned.0.cast()));
    }
}
