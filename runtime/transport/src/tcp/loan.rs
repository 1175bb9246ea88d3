//! Sending without a copy: the kernel is lent the caller's pages, by way of a pipe.
//!
//! It reads them when it transmits or, over loopback, when the peer receives. So the caller must
//! leave them alone until the peer has the bytes.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use rustix::pipe::{
    IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice,
};

use super::frame::FRAME_BYTES;
use super::pipe::or_zero;

pub struct Loan {
    outlet: OwnedFd,
    inlet: OwnedFd,
    /// Bytes in the pipe, which must reach the socket before any others.
    held: usize,
}

impl Loan {
    /// Fails where lending is unsafe or forbidden, and the caller then copies.
    pub fn new() -> io::Result<Self> {
        // SAFETY: `sigaction` is plain data, and a null new action only reads the current one.
        let on_broken_pipe = unsafe {
            let mut action = std::mem::zeroed::<libc::sigaction>();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        // Nothing stops `splice` from raising it. Rust and Python both ignore it by default.
        if on_broken_pipe != libc::SIG_IGN {
            return Err(ErrorKind::Unsupported.into());
        }
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&inlet, 2 * FRAME_BYTES)?;
        let mut loan = Self { outlet, inlet, held: 0 };
        loan.lend(&[], &[0])?;
        loan.held -= rustix::io::read(&loan.outlet, &mut [0])?;
        Ok(loan)
    }

    /// Copies `header` and lends `bytes`. The pipe must be empty. Returns how much of both it took.
    pub fn lend(&mut self, header: &[u8], bytes: &[u8]) -> io::Result<usize> {
        self.held = rustix::io::write(&self.inlet, header)?;
        // SAFETY: the kernel only reads the slice, and keeps its pages alive for as long as it must.
        let taken = unsafe {
            vmsplice(&self.inlet, &[IoSliceRaw::from_slice(bytes)], SpliceFlags::NONBLOCK)
        };
        self.held += or_zero(taken.map_err(Into::into))?;
        Ok(self.held)
    }

    /// True once the socket has all that was lent.
    #[inline]
    pub fn flush(&mut self, socket: &TcpStream) -> io::Result<bool> {
        if self.held > 0 {
            let moved = splice(&self.outlet, None, socket, None, self.held, SpliceFlags::NONBLOCK);
            self.held -= or_zero(moved.map_err(Into::into))?;
        }
        Ok(self.held == 0)
    }
}
