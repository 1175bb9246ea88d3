//! `shoal logs`.

mod cluster;
pub mod file;

use std::io::{self, Write};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::site::OneJob;

/// Show the output of all a job's pods, in the order of time
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: OneJob,
    /// Go on, through restarts and new pods, until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Start from so many lines before the end
    #[arg(long, value_name = "LINES")]
    tail: Option<usize>,
    /// Only the pods with this prefix, such as 0 or "server 1"
    #[arg(long, value_name = "WHICH")]
    pod: Option<String>,
    #[arg(long)]
    timestamps: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Output {
    #[default]
    Text,
    /// An object on each line, with time, seat, pod and text
    Json,
}

#[derive(Deserialize, Serialize)]
pub struct Line {
    pub time: Timestamp,
    /// Such as "0" or "server 1". One pod after another has it.
    pub seat: String,
    pub pod: String,
    pub text: String,
}

pub fn show(arguments: &Arguments) -> anyhow::Result<()> {
    let shown =
        if arguments.job.site.local { file::show(arguments) } else { cluster::show(arguments) };
    // The reader has gone, as `head` does.
    shown.or_else(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    })
}

impl Arguments {
    fn wants(&self, seat: &str) -> bool {
        self.pod.as_ref().is_none_or(|wanted| wanted == seat)
    }

    fn has_ended(&self) -> anyhow::Result<bool> {
        Ok(self.job.site.job(&self.job.name)?.status.is_some_and(|status| status.phase.is_final()))
    }

    fn print(&self, line: &Line) -> io::Result<()> {
        let (Line { time, seat, text, .. }, mut out) = (line, io::stdout());
        match self.output {
            Output::Json => writeln!(out, "{}", serde_json::to_string(line)?),
            Output::Text if self.timestamps => writeln!(out, "{time:.3} [{seat}] {text}"),
            Output::Text => writeln!(out, "[{seat}] {text}"),
        }
    }
}
