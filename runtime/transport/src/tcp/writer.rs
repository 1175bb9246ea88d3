//! The sending end of the messages to one rank. A caller writes what the socket takes at once, which
//! saves waking a thread, and leaves the rest to that thread.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::pipe::Pipe;
use super::post::{EAGER_BYTES, Outbound};

pub struct Letter {
    header: [u8; 40],
    message: Option<Box<dyn Outbound>>,
    written: usize,
}

pub struct Writer(Arc<Line>, mpsc::Sender<Letter>);

/// The letters that are left to the thread.
pub struct Backlog(Arc<Line>, mpsc::Receiver<Letter>);

#[derive(Default)]
struct Line {
    pipe: Mutex<Option<Pipe>>,
    /// The length of the backlog. Nothing may overtake it.
    waiting: AtomicUsize,
}

impl Letter {
    pub fn new(header: [u8; 40], message: Option<Box<dyn Outbound>>) -> Self {
        Self { header, message, written: 0 }
    }

    fn rest(&self) -> [&[u8]; 2] {
        let payload = self.message.as_ref().map_or(&[][..], |message| message.bytes());
        let of_header = self.written.min(self.header.len());
        [&self.header[of_header..], &payload[self.written - of_header..]]
    }
}

impl Writer {
    pub fn new() -> (Self, Backlog) {
        let (line, (sender, receiver)) = (Arc::<Line>::default(), mpsc::channel());
        (Self(line.clone(), sender), Backlog(line, receiver))
    }

    pub fn write(&mut self, mut letter: Letter) {
        let Self(line, backlog) = self;
        if line.waiting.load(SeqCst) == 0
            && letter.rest()[1].len() <= EAGER_BYTES
            && let Some(pipe) = &mut *line.pipe.lock()
        {
            // After an error the thread meets it too, and reports it.
            letter.written = pipe.write(&letter.rest().map(IoSlice::new)).unwrap_or(0);
            if letter.rest().iter().all(|part| part.is_empty()) && pipe.flush().unwrap_or(false) {
                return letter.message.into_iter().for_each(Outbound::sent);
            }
        }
        line.waiting.fetch_add(1, SeqCst);
        let _ = backlog.send(letter);
    }
}

impl Backlog {
    /// Runs until the writer is dropped or the pipe fails. `lose` hears of that before any letter
    /// is dropped, so that its sender learns why.
    pub fn write_all(self, pipe: io::Result<Pipe>, lose: impl Fn(&io::Error)) {
        let Self(line, letters) = self;
        let Ok(pipe) = pipe.inspect_err(&lose) else { return };
        *line.pipe.lock() = Some(pipe);
        for letter in &letters {
            let [header, payload] = letter.rest();
            let written = line.pipe.lock().as_mut().map(|pipe| pipe.write_all(header, payload));
            if let Some(Err(error)) = written {
                return lose(&error);
            }
            line.waiting.fetch_sub(1, SeqCst);
            letter.message.into_iter().for_each(Outbound::sent);
        }
        line.pipe.lock().take().map(|pipe| pipe.socket().shutdown(Shutdown::Write));
    }
}
