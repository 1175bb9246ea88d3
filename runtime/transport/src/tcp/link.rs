//! Messages over a [`Pipe`]. Neither direction blocks: each call moves what it can.
//!
//! A message may be abandoned at any byte. The link then finishes the frame that it was sending
//! from a copy, and skips whatever arrives from older epochs.

use std::io::{self, IoSlice};

use super::Fold;
use super::frame::{FRAME_BYTES, HEADER_BYTES, Header, Tag};
use super::pipe::Pipe;
use crate::Signature;

/// Up to this size, copying a payload behind its header is cheaper than a second buffer.
const SMALL_BYTES: usize = 8 << 10;
/// Small enough that bytes are still in cache when they are folded.
const INBOX_BYTES: usize = 64 << 10;
/// No element is larger, so folding this many bytes at a time never splits one.
const GRAIN: usize = 8;

pub struct Link {
    pub pipe: Pipe,
    /// Bytes that must leave before any others.
    owed: Vec<u8>,
    /// `inbox[head..tail]` has arrived and is not yet used.
    inbox: Box<[u8]>,
    head: usize,
    tail: usize,
    /// Payload still to come in the current frame.
    frame_left: usize,
}

#[derive(Default)]
pub struct Outgoing {
    /// Payload that the link no longer needs from the caller.
    pub taken: usize,
    /// How far into the current frame, header included, the pipe has got.
    in_frame: usize,
    framed: bool,
    /// The payload stays as it is until the peer has it, so it need not be copied.
    lent: bool,
    pub done: bool,
}

#[derive(Default)]
pub struct Incoming {
    pub got: usize,
    /// The current frame belongs to this message.
    wanted: bool,
    pub done: bool,
}

pub enum Fault {
    Io(io::Error),
    /// The peer has gone on to a later epoch.
    Overtaken,
    Mismatch(Signature),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Link {
    pub fn new(pipe: Pipe) -> Self {
        let inbox = vec![0; INBOX_BYTES].into();
        Self { pipe, owed: Vec::new(), inbox, head: 0, tail: 0, frame_left: 0 }
    }

    /// Sends up to one frame of `data`. True if anything moved.
    #[inline]
    pub fn send(&mut self, state: &mut Outgoing, tag: Tag, data: &[u8]) -> io::Result<bool> {
        if !state.framed && data.len() <= SMALL_BYTES {
            self.owed.extend(Header { tag, len: data.len() as u32 }.encode());
            self.owed.extend_from_slice(data);
            (state.taken, state.framed) = (data.len(), true);
        }
        let mut count = 0;
        if !self.owed.is_empty() {
            count = self.pipe.write(&[IoSlice::new(&self.owed)])?;
            self.owed.drain(..count);
        } else if !state.framed {
            let (header, payload) = state.rest_of_frame(tag, data);
            let header = &header[state.in_frame.min(HEADER_BYTES)..];
            count = match state.lent {
                true => self.pipe.lend(header, payload)?,
                false => self.pipe.write(&[IoSlice::new(header), IoSlice::new(payload)])?,
            };
            let whole = count == header.len() + payload.len();
            state.taken += count.saturating_sub(header.len());
            state.in_frame = if whole { 0 } else { state.in_frame + count };
            state.framed = state.taken == data.len();
        }
        state.done = state.framed && self.owed.is_empty() && self.pipe.flush()?;
        Ok(count > 0 || state.done)
    }

    pub fn abandon(&mut self, state: &Outgoing, tag: Tag, data: &[u8]) {
        if state.in_frame > 0 {
            let (header, payload) = state.rest_of_frame(tag, data);
            self.owed.extend(&header[state.in_frame.min(HEADER_BYTES)..]);
            self.owed.extend_from_slice(payload);
        }
    }

    /// Receives into `data`, of which only the first `free` bytes may change yet. True if anything
    /// moved.
    #[inline]
    pub fn receive(
        &mut self,
        state: &mut Incoming,
        tag: Tag,
        data: &mut [u8],
        free: usize,
        fold: Option<Fold<'_>>,
    ) -> Result<bool, Fault> {
        while !state.wanted {
            if !self.find_frame(state, tag, data.len(), fold.is_some())? {
                return Ok(false);
            }
        }
        let into = &mut data[state.got..free.clamp(state.got, state.got + self.frame_left)];
        let count = if into.is_empty() { 0 } else { self.read_payload(into, fold)? };
        state.got += count;
        self.frame_left -= count;
        state.wanted = self.frame_left > 0;
        state.done = state.got == data.len();
        Ok(count > 0 || state.done)
    }

    /// Takes one step towards the next frame of this message. False if it must wait for bytes.
    fn find_frame(
        &mut self,
        state: &mut Incoming,
        tag: Tag,
        total: usize,
        folding: bool,
    ) -> Result<bool, Fault> {
        let stale = self.frame_left.min(self.tail - self.head);
        self.head += stale;
        self.frame_left -= stale;
        let Some(&bytes) = self.inbox[self.head..self.tail].first_chunk() else {
            // A payload that is only copied is better read straight to where it belongs.
            let buffered = folding || self.frame_left > 0;
            return Ok(self.fill(if buffered {
                INBOX_BYTES
            } else {
                HEADER_BYTES + SMALL_BYTES
            })?);
        };
        let Header { tag: theirs, len } = Header::decode(bytes);
        if theirs.epoch > tag.epoch {
            return Err(Fault::Overtaken);
        }
        state.wanted = theirs.epoch == tag.epoch;
        if state.wanted && theirs.signature != tag.signature {
            return Err(Fault::Mismatch(theirs.signature));
        }
        let expected = FRAME_BYTES.min(total - state.got);
        if len as usize > FRAME_BYTES || (state.wanted && (theirs, len as usize) != (tag, expected))
        {
            return Err(io::Error::other("it sent a frame that makes no sense").into());
        }
        self.head += HEADER_BYTES;
        self.frame_left = len as usize;
        Ok(true)
    }

    #[inline]
    fn read_payload(&mut self, into: &mut [u8], fold: Option<Fold<'_>>) -> io::Result<usize> {
        if fold.is_none() && self.head == self.tail {
            return self.pipe.read(into);
        }
        while fold.is_some() && self.tail - self.head < into.len().min(GRAIN) {
            if !self.fill(INBOX_BYTES)? {
                return Ok(0);
            }
        }
        let mut count = into.len().min(self.tail - self.head);
        if fold.is_some() && count < self.frame_left {
            count -= count % GRAIN;
        }
        let (into, from) = (&mut into[..count], &self.inbox[self.head..][..count]);
        match fold {
            Some(fold) => fold(into, from),
            None => into.copy_from_slice(from),
        }
        self.head += count;
        Ok(count)
    }

    /// Reads until the inbox holds at most `limit` bytes. It must hold less than a header now.
    #[inline]
    fn fill(&mut self, limit: usize) -> io::Result<bool> {
        self.inbox.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.tail - self.head);
        let count = self.pipe.read(&mut self.inbox[self.tail..limit])?;
        self.tail += count;
        Ok(count > 0)
    }
}

impl Outgoing {
    pub fn new(lent: bool) -> Self {
        Self { lent, ..Self::default() }
    }

    fn rest_of_frame<'a>(&self, tag: Tag, data: &'a [u8]) -> ([u8; HEADER_BYTES], &'a [u8]) {
        let start = self.taken - self.in_frame.saturating_sub(HEADER_BYTES);
        let len = FRAME_BYTES.min(data.len() - start);
        (Header { tag, len: len as u32 }.encode(), &data[self.taken..start + len])
    }
}

impl Incoming {
    /// It can use no more bytes until more of the caller's buffer is free.
    pub fn is_held_back(&self, free: usize, total: usize) -> bool {
        self.wanted && free < total && free < self.got + GRAIN
    }
}
