//! Requests and replies between a worker and a server, on connections that outlive epochs.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use shoal_core::{Contact, Epoch, Member};

use super::Settings;
use super::connect::{Connector, Endpoint, Purpose};
use super::pipe::Pipe;
use crate::Alarm;
use crate::shm::Memory;
use crate::waiting::NAP;

/// Callers try again, and look in between at whether the server is still wanted.
const DIALLING: Duration = Duration::from_secs(2);
/// What one system call takes.
const SLICES: usize = 1024;

/// Asked after each nap of a wait. False ends it with [`ErrorKind::Interrupted`].
pub type Patience<'a> = &'a mut dyn FnMut() -> bool;

pub struct Line(Pipe);

impl Line {
    pub fn write(&mut self, parts: &[&[u8]], patience: Patience<'_>) -> io::Result<()> {
        let mut parts: Vec<_> =
            parts.iter().filter(|it| !it.is_empty()).map(|it| IoSlice::new(it)).collect();
        let mut parts = &mut parts[..];
        while !(parts.is_empty() && self.0.flush()?) {
            match if parts.is_empty() {
                0
            } else {
                self.0.write(&parts[..parts.len().min(SLICES)])?
            } {
                0 => self.wait(PollFlags::OUT, patience)?,
                count => IoSlice::advance_slices(&mut parts, count),
            }
        }
        Ok(())
    }

    pub fn read(&mut self, mut into: &mut [u8], patience: Patience<'_>) -> io::Result<()> {
        while !into.is_empty() {
            match self.0.read(into)? {
                0 => self.wait(PollFlags::IN, patience)?,
                count => into = &mut into[count..],
            }
        }
        Ok(())
    }

    fn wait(&self, until: PollFlags, patience: Patience<'_>) -> io::Result<()> {
        match self.0.block(until, Some(NAP)) {
            Err(_) if !patience() => Err(ErrorKind::Interrupted.into()),
            _ => Ok(()),
        }
    }
}

/// Makes lines to servers.
pub struct Caller {
    endpoint: Endpoint,
    host: u64,
}

impl Caller {
    pub fn new(settings: Settings, host: u64, alarm: Arc<Alarm>) -> Self {
        Self { endpoint: Endpoint::new(settings, alarm), host }
    }

    pub fn dial(&self, server: &Member) -> io::Result<Line> {
        let purpose = Purpose::Post { is_local: server.contact.memory.host == self.host };
        self.endpoint
            .call(server.id, server.contact.address, Epoch::NONE, purpose, DIALLING)
            .map(Line)
    }
}

/// A server's port, which is open until this is dropped.
pub struct Service {
    pub contact: Contact,
    pub alarm: Arc<Alarm>,
    connector: Connector,
}

impl Service {
    pub fn open(settings: Settings, host: u64) -> io::Result<Self> {
        let memory = Memory::new(settings.me)?;
        let alarm = Arc::new(Alarm::new(memory.clone())?);
        let connector = Connector::listen(settings, alarm.clone())?;
        let contact = Contact { address: connector.address, memory: memory.address(host) };
        Ok(Self { contact, alarm, connector })
    }

    /// `answer` gets each caller that has the job's key, on a thread of its own.
    pub fn serve(&self, answer: impl Fn(Line) + Send + Sync + 'static) {
        let _ = self.connector.endpoint.service.set(Box::new(move |pipe| answer(Line(pipe))));
    }
}
