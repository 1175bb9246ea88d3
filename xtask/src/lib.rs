//! What the workspace's tests share with `cargo xtask`.

use std::fs;
use std::path::Path;

/// Set by `cargo xtask generate`.
pub const UPDATE: &str = "SHOAL_UPDATE";

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Fails unless the generated file at `path` holds `text`. Under [`UPDATE`] it writes the file first.
#[track_caller]
pub fn assert_current(path: &str, text: &str) {
    let file = root().join(path);
    if std::env::var_os(UPDATE).is_some() {
        fs::write(&file, text).expect("the checkout can be written to");
    }
    let is_current = fs::read_to_string(file).is_ok_and(|stored| stored == text);
    assert!(is_current, "{path} is stale; run `cargo xtask generate`");
}
