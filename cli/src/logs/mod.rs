//! `shoal logs`.

mod cluster;
pub mod file;

use std::io::{self, Write};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use shoal_crds::TrainingJob;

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
    /// Only one pod by its name, or each that has had a number, such as 0 or "server 1"
    #[arg(long, value_name = "WHICH")]
    pod: Option<String>,
    /// Show the time of each line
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
    fn wants(&self, seat: &str, pod: &str) -> bool {
        self.pod
            .as_ref()
            .is_none_or(|wanted| wanted.trim_start_matches("worker ") == seat || wanted == pod)
    }

    /// It may have been deleted too.
    fn has_ended(&self, job: &TrainingJob) -> anyhow::Result<bool> {
        let mut all = self.job.site.jobs(Some(&job.name_any()))?.into_iter();
        Ok(all
            .find(|it| it.uid() == job.uid())
            .is_none_or(|it| it.status.is_some_and(|it| it.phase.is_final())))
    }

    /// `has_lines` says that some pod was picked. Otherwise one must be yet to come.
    fn check_choice(&self, job: &TrainingJob, has_lines: bool) -> anyhow::Result<()> {
        let is_seat =
            shoal_plan::seats(job).any(|seat| self.wants(&shoal_plan::names::seat(seat), ""));
        let wanted = self.pod.as_deref().unwrap_or_default();
        anyhow::ensure!(
            has_lines || is_seat,
            "the job has no pod {wanted:?}; give a pod's name, or a number such as 0 or \"server 1\""
        );
        Ok(())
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
