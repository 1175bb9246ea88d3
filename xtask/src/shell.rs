//! Running other programs.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
pub use xtask::root;

pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// `words` is split at spaces, so it is only for fixed text.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().expect("a program is named"));
    command.args(words);
    command
}

pub fn cargo(words: &str) -> Command {
    as_user(command(&format!("cargo {words}")))
}

/// Leaves out what `cargo run` set for xtask. Build scripts that watch it would run again and again.
pub fn as_user(mut command: Command) -> Command {
    let own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| own(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command
}

pub trait Run {
    fn run(&mut self) -> anyhow::Result<()>;
    /// Its standard output.
    fn read(&mut self) -> anyhow::Result<String>;
    /// Whether it succeeds, in silence.
    fn works(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> anyhow::Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> anyhow::Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot start `{name}`"))?;
        ensure!(output.status.success(), "`{name}` failed ({})", output.status);
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}
