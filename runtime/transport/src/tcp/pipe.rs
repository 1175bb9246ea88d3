//! A byte stream that never blocks, encrypted or not. Reads and writes return 0 for "not now".

use std::cell::OnceCell;
use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, sockopt};

use super::frame::FRAME_BYTES;
use super::loan::Loan;

pub enum Pipe {
    /// The loan is made on first use, and is then absent only if it cannot be.
    Plain(TcpStream, OnceCell<Option<Loan>>),
    /// rustls asks for one record at a time, so its reads are buffered.
    Encrypted(Box<rustls::Connection>, BufReader<TcpStream>),
}

impl Pipe {
    /// `timeout` is how long the far machine may fail to acknowledge before the pipe breaks.
    pub fn new(
        socket: TcpStream,
        tls: Option<rustls::Connection>,
        timeout: Duration,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let probe_every = (timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, probe_every)?;
        sockopt::set_tcp_keepintvl(&socket, probe_every)?;
        sockopt::set_tcp_keepcnt(&socket, 4)?;
        Ok(match tls {
            None => Self::Plain(socket, OnceCell::new()),
            Some(mut tls) => {
                tls.set_buffer_limit(Some(FRAME_BYTES / 2));
                Self::Encrypted(Box::new(tls), BufReader::with_capacity(FRAME_BYTES / 2, socket))
            }
        })
    }

    pub fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(socket, _) => socket,
            Self::Encrypted(_, socket) => socket.get_ref(),
        }
    }

    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        match self {
            Self::Plain(socket, _) => or_zero(Quiet(socket).write_vectored(parts)),
            Self::Encrypted(tls, _) => {
                let taken = tls.writer().write_vectored(parts)?;
                self.flush().map(|_| taken)
            }
        }
    }

    /// Like [`Self::write`], but `payload` may still be read until the peer has it.
    pub fn lend(&mut self, header: &[u8], payload: &[u8]) -> io::Result<usize> {
        if let Self::Plain(socket, loan) = self {
            loan.get_or_init(|| Loan::new().ok());
            if let Some(Some(loan)) = loan.get_mut() {
                let taken =
                    if loan.flush(socket)? { loan.lend(header, payload)? } else { return Ok(0) };
                return loan.flush(socket).map(|_| taken);
            }
        }
        self.write(&[IoSlice::new(header), IoSlice::new(payload)])
    }

    /// True once the kernel has everything that was written.
    #[inline]
    pub fn flush(&mut self) -> io::Result<bool> {
        let (tls, socket) = match self {
            Self::Plain(socket, loan) => {
                return loan
                    .get_mut()
                    .and_then(Option::as_mut)
                    .map_or(Ok(true), |loan| loan.flush(socket));
            }
            Self::Encrypted(tls, socket) => (tls, socket),
        };
        while tls.wants_write() {
            if or_zero(tls.write_tls(&mut Quiet(socket.get_ref())))? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `into` must not be empty.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket, _) => {
                let read = rustix::net::recv(socket, into, RecvFlags::empty());
                some_or_closed(read.map(|(count, _)| count).map_err(Into::into))
            }
            Self::Encrypted(tls, socket) => loop {
                let count = some_or_closed(tls.reader().read(into))?;
                if count > 0 || some_or_closed(tls.read_tls(socket))? == 0 {
                    return Ok(count);
                }
                tls.process_new_packets().map_err(io::Error::other)?;
            },
        }
    }

    /// Blocks until the kernel has both parts.
    pub fn write_all(&mut self, first: &[u8], second: &[u8]) -> io::Result<()> {
        let mut parts = &mut [IoSlice::new(first), IoSlice::new(second)][..];
        IoSlice::advance_slices(&mut parts, 0); // Drops empty parts at the front.
        while !parts.is_empty() {
            match self.write(parts)? {
                0 => self.block(PollFlags::OUT, None)?,
                count => IoSlice::advance_slices(&mut parts, count),
            }
        }
        while !self.flush()? {
            self.block(PollFlags::OUT, None)?;
        }
        Ok(())
    }

    /// Blocks until `into` is full, or nothing has come for `timeout`.
    pub fn read_all(&mut self, mut into: &mut [u8], timeout: Option<Duration>) -> io::Result<()> {
        while !into.is_empty() {
            match self.read(into)? {
                0 => self.block(PollFlags::IN, timeout)?,
                count => into = &mut into[count..],
            }
        }
        Ok(())
    }

    pub fn block(&self, until: PollFlags, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut [PollFd::new(self.socket(), until)], timeout.as_ref()) {
            Ok(0) => Err(ErrorKind::TimedOut.into()),
            _ => Ok(()),
        }
    }

    /// Fails if sent data has gone unacknowledged for `timeout`. Keep-alive covers only an idle
    /// socket, and `TCP_USER_TIMEOUT` would also end a link whose reader is merely busy.
    pub fn check_acknowledged(&self, timeout: Duration) -> io::Result<()> {
        // SAFETY: `tcp_info` is plain integers, and the kernel writes at most `len` bytes of it.
        let info = unsafe {
            let (mut info, fd) = (std::mem::zeroed::<libc::tcp_info>(), self.socket().as_raw_fd());
            let mut len = size_of_val(&info) as libc::socklen_t;
            libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
            info
        };
        let retrying = info.tcpi_retransmits.max(info.tcpi_probes) >= 3;
        let silent = Duration::from_millis(info.tcpi_last_ack_recv.into()) > timeout;
        if retrying && silent { Err(ErrorKind::TimedOut.into()) } else { Ok(()) }
    }
}

/// Loopback has no congestion, so pacing, as BBR does it, only adds timers. A connection that has
/// begun under BBR stays paced, so this is best done before listening or connecting.
pub fn unpace(socket: impl std::os::fd::AsFd, end: std::net::IpAddr) {
    if end.is_loopback() {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

/// Writes to a socket without raising SIGPIPE, which `writev` would.
pub struct Quiet<'a>(pub &'a TcpStream);

impl Write for Quiet<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    #[inline]
    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if let [part] = parts {
            return self.write(part);
        }
        let control = &mut SendAncillaryBuffer::default();
        Ok(rustix::net::sendmsg(self.0, parts, control, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[inline]
pub fn or_zero(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        other => other,
    }
}

#[inline]
fn some_or_closed(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        other => or_zero(other),
    }
}
