//! Queues of work, and points in them.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};

use crate::device::{Handle, call};
use crate::{Device, Error, Span};

pub struct Stream {
    device: &'static Device,
    pub(crate) handle: Handle<sys::CUstream_st>,
    is_own: bool,
}

/// It is over once the work that its stream had been given is.
pub struct Event {
    device: &'static Device,
    handle: Handle<sys::CUevent_st>,
}

impl Stream {
    /// It runs beside the default stream, and ahead of streams that only compute.
    pub fn new(device: &'static Device) -> Result<Self, Error> {
        let (mut handle, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        call!(device, cuStreamCreateWithPriority(&mut handle, flags, -1))?;
        Ok(Self { device, handle: Handle(handle), is_own: true })
    }

    /// # Safety
    /// `handle` must be 0, for the default stream, or one of the device's streams that outlives this.
    pub unsafe fn borrowed(device: &'static Device, handle: usize) -> Self {
        Self { device, handle: Handle(handle as _), is_own: false }
    }

    pub fn device(&self) -> &'static Device {
        self.device
    }

    pub fn mark(&self) -> Result<Event, Error> {
        let (mut handle, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        call!(self.device, cuEventCreate(&mut handle, flags))?;
        let event = Event { device: self.device, handle: Handle(handle) };
        call!(self.device, cuEventRecord(handle, self.handle.0)).map(|()| event)
    }

    /// Later work on this stream waits for the event. The thread does not.
    pub fn follow(&self, event: &Event) -> Result<(), Error> {
        call!(self.device, cuStreamWaitEvent(self.handle.0, event.handle.0, 0))
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        call!(self.device, cuStreamSynchronize(self.handle.0))
    }

    pub fn zero(&self, span: Span<'_>) -> Result<(), Error> {
        if span.is_empty() {
            return Ok(());
        }
        call!(self.device, cuMemsetD8Async(span.address(), 0, span.len(), self.handle.0))
    }

    pub fn copy(&self, from: Span<'_>, to: Span<'_>) -> Result<(), Error> {
        assert_eq!(from.len(), to.len());
        if from.is_empty() || from.address() == to.address() {
            return Ok(());
        }
        call!(
            self.device,
            cuMemcpyDtoDAsync_v2(to.address(), from.address(), from.len(), self.handle.0)
        )
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_own {
            let _ = call!(self.device, cuStreamDestroy_v2(self.handle.0));
        }
    }
}

impl Event {
    pub fn device(&self) -> &'static Device {
        self.device
    }

    pub fn is_over(&self) -> Result<bool, Error> {
        // SAFETY: the event is alive.
        match self.device.within(|| unsafe { sys::cuEventQuery(self.handle.0) })? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => self.device.check("cuEventQuery", code).map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<(), Error> {
        call!(self.device, cuEventSynchronize(self.handle.0))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = call!(self.device, cuEventDestroy_v2(self.handle.0));
    }
}
