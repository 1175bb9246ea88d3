//! What the scenarios share. They drive Shoal as a user would: through its command, or through
//! kubectl and Helm.

pub mod cluster;
pub mod local;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Far longer than anything should take. It only turns a hang into a failure.
fn patience() -> Duration {
    Duration::from_secs(shoal_core::env::read("SHOAL_E2E_PATIENCE").unwrap_or(180))
}

#[track_caller]
pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(start.elapsed() < patience(), "gave up waiting for {what}");
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        );
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// A file of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// A program that was built with the running test.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{name} is not built; run `cargo test --workspace`");
    path
}

/// An interpreter that has PyTorch.
pub fn python() -> String {
    std::env::var("SHOAL_E2E_PYTHON").expect("SHOAL_E2E_PYTHON names a Python with PyTorch")
}

/// What a scanner might send.
pub const GARBAGE: [&[u8]; 4] = [
    b"GET /x HTTP/1.1\r\n\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    b"\x16\x03\x01\xff\xff",
    &[0xff; 9999],
];

/// Sends to a port on loopback, and waits to be hung up on.
pub fn send_garbage(port: u16, garbage: &[u8]) {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    let _ = socket.write_all(garbage).and_then(|()| socket.shutdown(Shutdown::Write));
    let _ = socket.read_to_end(&mut Vec::new());
}

/// Runs the manual's Rust example as a doctest.
#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
struct Manual;
