//! A worker's output: passed on line by line, with the last lines kept for the job's status.
//!
//! Plain threads do this, so a slow reader of the log holds up the worker and never a heartbeat.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shoal_core::limits::{LOG_LINE_BYTES, LOG_LINES};
use tokio::sync::watch;

/// A longer line is passed on in pieces.
const PIECE_BYTES: usize = 64 << 10;

/// The two streams are read apart, so their order is uncertain by about this much. Within it,
/// standard error goes last: that is where a program says why it failed.
const ERRORS_TRAIL_BY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Output,
    Error,
}

struct Line {
    stream: Stream,
    order: Instant,
    text: String,
}

/// The last lines of one process.
#[derive(Clone)]
pub struct Tail {
    lines: Arc<Mutex<VecDeque<Line>>>,
    /// Each forwarding thread holds a receiver.
    open: watch::Sender<()>,
}

impl Default for Tail {
    fn default() -> Self {
        Self { lines: Arc::default(), open: watch::Sender::new(()) }
    }
}

impl Tail {
    /// Gives `sink` each line of `from`, with its ending.
    pub fn forward(
        &self,
        stream: Stream,
        from: impl Read + Send + 'static,
        mut sink: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<()> {
        let (lines, open) = (self.lines.clone(), self.open.subscribe());
        let forward = move || {
            let (mut from, mut line, mut redrawn) = (BufReader::new(from), Vec::new(), false);
            while read_line(&mut from, &mut line) {
                let text = String::from_utf8_lossy(&line[..line.len().min(LOG_LINE_BYTES)]);
                if !text.trim_end().is_empty() {
                    let mut lines = lines.lock();
                    // A progress bar keeps one line, however often it is drawn.
                    let last = lines.iter().rposition(|line| line.stream == stream);
                    if let Some(last) = last.filter(|_| redrawn) {
                        lines.remove(last);
                    }
                    let trail =
                        if stream == Stream::Error { ERRORS_TRAIL_BY } else { Duration::ZERO };
                    let (order, text) = (Instant::now() + trail, text.trim_end().into());
                    let place = lines.partition_point(|line| line.order <= order);
                    lines.insert(place, Line { stream, order, text });
                    if lines.len() > LOG_LINES {
                        lines.pop_front();
                    }
                    redrawn = true;
                }
                redrawn &= line.ends_with(b"\r");
                sink(&line);
            }
            drop(open);
        };
        std::thread::Builder::new().stack_size(256 << 10).spawn(forward).map(drop)
    }

    /// Waits for the output to end, though no longer than `limit`: a stray child may keep it open.
    pub async fn drain(&self, limit: Duration) {
        let _ = tokio::time::timeout(limit, self.open.closed()).await;
    }

    pub fn is_open(&self) -> bool {
        !self.open.is_closed()
    }

    pub fn lines(&self) -> Vec<String> {
        self.lines.lock().iter().map(|line| line.text.clone()).collect()
    }
}

/// A sink that writes each line whole, after `prefix`.
pub fn prefixed(prefix: String, mut to: impl Write) -> impl FnMut(&[u8]) {
    move |line| {
        let ending: &[u8] = if prefix.is_empty() || is_ended(line) { b"" } else { b"\n" };
        // With nobody left to read the log, the program still runs.
        let _ = to.write_all(&[prefix.as_bytes(), line, ending].concat()).and_then(|()| to.flush());
    }
}

fn is_ended(line: &[u8]) -> bool {
    matches!(line.last(), Some(b'\n' | b'\r'))
}

/// Reads up to a line feed or a carriage return. False at the end of the output.
fn read_line(from: &mut impl BufRead, line: &mut Vec<u8>) -> bool {
    line.clear();
    while !is_ended(line) && line.len() < PIECE_BYTES {
        let bytes = match from.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(_) | Ok([]) => break,
            Ok(bytes) => bytes,
        };
        let end = bytes.iter().position(|&byte| byte == b'\n' || byte == b'\r');
        let count =
            end.map_or(bytes.len(), |end| end + 1 + usize::from(bytes[end..].starts_with(b"\r\n")));
        line.extend_from_slice(&bytes[..count]);
        from.consume(count);
    }
    !line.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn through(input: Vec<u8>) -> (Vec<String>, Vec<u8>) {
        let (tail, passed) = (Tail::default(), Arc::new(Mutex::new(Vec::new())));
        let sink = passed.clone();
        tail.forward(Stream::Output, io::Cursor::new(input), move |line| {
            sink.lock().extend_from_slice(line)
        })
        .unwrap();
        tail.drain(Duration::from_secs(60)).await;
        let passed = passed.lock().clone();
        (tail.lines(), passed)
    }

    #[tokio::test]
    async fn keeps_the_last_lines_and_passes_every_byte_on() {
        let mut input: Vec<u8> =
            (0..100).flat_map(|n| format!("line {n}\r\n").into_bytes()).collect();
        input.extend(b"\r10%\r20%\r100%\n\nbad \xff byte\n");
        input.extend([b'x'; 1000]);
        let (lines, passed) = through(input.clone()).await;
        assert_eq!(passed, input);
        assert_eq!(lines.len(), LOG_LINES);
        assert_eq!(
            lines[16..],
            ["line 99", "100%", "bad \u{fffd} byte", &"x".repeat(LOG_LINE_BYTES)]
        );
    }

    #[tokio::test]
    async fn an_error_stays_last_though_earlier_output_is_read_after_it() {
        let tail = Tail::default();
        for (stream, line) in [(Stream::Error, "why"), (Stream::Output, "step")] {
            tail.forward(stream, line.as_bytes(), |_| {}).unwrap();
            tail.drain(Duration::from_secs(60)).await;
        }
        assert_eq!(tail.lines(), ["step", "why"]);
    }
}
