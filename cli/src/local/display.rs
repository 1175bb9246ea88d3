//! What `shoal run` shows: the workers' lines, each after its pod's number, and the job's progress
//! on standard error. A terminal gets a live line, and anything else a line for each change.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use shoal_control::View;
use shoal_crds::{Phase, TrainingJobStatus};
use shoal_plan::{NewPod, Plan, names};

use crate::status::metrics;

const LASTING: Duration = Duration::from_secs(5);

pub struct Display {
    sinks: Sinks,
    /// A thread of its own writes, so that a paused terminal never holds up the control plane.
    updates: mpsc::Sender<Update>,
    writer: std::thread::JoinHandle<()>,
    shown: String,
    /// The status's message, and since when.
    last: (String, Instant),
}

/// Makes the writers for the workers' output.
#[derive(Clone)]
pub struct Sinks {
    bar: ProgressBar,
    quiet: bool,
}

enum Update {
    Line(String),
    Progress(String),
}

impl Display {
    pub fn new(quiet: bool) -> Self {
        // Output that reaches the terminal by way of a pipe would be drawn over.
        let bar = if quiet || !std::io::stdout().is_terminal() {
            ProgressBar::hidden()
        } else {
            ProgressBar::new_spinner()
        };
        bar.set_style(
            ProgressStyle::with_template("{spinner} {elapsed} {msg}{prefix}")
                .expect("a valid template"),
        );
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        let (sinks, (updates, received)) = (Sinks { bar: bar.clone(), quiet }, mpsc::channel());
        let writer = std::thread::spawn(move || {
            for update in received {
                match update {
                    Update::Line(line) => {
                        drop(bar.suspend(|| std::io::stderr().write_all(line.as_bytes())))
                    }
                    Update::Progress(text) => bar.set_message(text),
                }
            }
            bar.finish_and_clear();
        });
        Self { sinks, updates, writer, shown: String::new(), last: (String::new(), Instant::now()) }
    }

    pub fn sinks(&self) -> Sinks {
        self.sinks.clone()
    }

    pub fn say(&self, text: &str) {
        let _ = self.updates.send(Update::Line(format!("shoal: {text}\n")));
    }

    pub fn show(&mut self, Plan { status, events, .. }: &Plan, view: Option<&View>) {
        if self.sinks.quiet || status.phase.is_final() {
            return;
        }
        // Workers say for themselves what is wrong with storage.
        events
            .iter()
            .filter(|event| event.is_warning && event.reason != "StorageFailed")
            .for_each(|event| self.say(&event.note));
        let progress = view.map_or_else(String::new, |view| match view.step {
            0 => metrics(&view.metrics),
            _ if status.rounds.is_some() => metrics(&view.metrics),
            step => format!("step {step}  {}", metrics(&view.metrics)),
        });
        let _ = self.updates.send(Update::Progress(format!("{}  {progress}", status.message)));
        let is_settled = status.waiting_for.as_deref() == Some("Servers") && status.step > 0
            || (status.waiting_for.is_none() && status.ready_workers > 0)
            || status.phase == Phase::Suspended
            || status.last_failure.is_some();
        // An instance's servers log each iteration, so its message is news only if it lasts.
        if self.last.0 != status.message {
            self.last = (status.message.clone(), Instant::now());
        }
        let is_passing = status.rounds.is_some()
            && status.phase == Phase::Running
            && self.last.1.elapsed() < LASTING;
        if is_settled && !is_passing && self.shown != status.message {
            self.shown.clone_from(&status.message);
            if !matches!(status.waiting_for.as_deref(), Some("State" | "Exit")) {
                self.say(&status.message);
            }
        }
    }

    pub fn finish(self, status: &TrainingJobStatus) {
        let figures = Some(metrics(&status.metrics)).filter(|text| !text.is_empty());
        if status.phase != Phase::Succeeded {
            self.say(&format!("{}: {}", status.phase, status.message));
        } else if !self.sinks.quiet {
            let figures = figures.map(|text| format!(" ({text})")).unwrap_or_default();
            self.say(&format!("{}: {}{figures}", status.phase, status.message));
        }
        drop(self.updates);
        let _ = self.writer.join();
    }
}

impl Sinks {
    pub fn for_pod<W: Write>(
        &self,
        pod: &NewPod,
        folder: &Path,
        to: W,
    ) -> impl FnMut(&[u8]) + use<W> {
        let index = names::seat(pod.seat);
        let mut keep = crate::logs::file::keeper(folder, index.clone(), pod.name.clone());
        let prefix = if self.quiet { String::new() } else { format!("[{index}] ") };
        let (bar, mut write) = (self.bar.clone(), shoal_agent::output::prefixed(prefix, to));
        let mut is_drawing = false;
        move |line| {
            keep(line);
            // A worker's own progress bar would be wiped at once, so it gets a line under this one.
            if line.ends_with(b"\r") && !bar.is_hidden() {
                if line.len() > 1 {
                    is_drawing = true;
                    bar.set_prefix(format!(
                        "\n[{index}] {}",
                        String::from_utf8_lossy(line).trim_end()
                    ));
                }
                return;
            }
            if std::mem::take(&mut is_drawing) {
                bar.set_prefix("");
            }
            bar.suspend(|| write(line));
        }
    }
}
