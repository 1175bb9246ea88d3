//! A local run's log: a line of JSON for each line of its pods'.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;

use super::{Arguments, Line};
use crate::local;

const NAME: &str = "log.jsonl";

/// Keeps each line that it is given, other than a progress bar's, in a run's `folder`.
pub fn keeper(folder: &Path, seat: String, pod: String) -> impl FnMut(&[u8]) + use<> {
    let mut file = File::options().create(true).append(true).open(folder.join(NAME)).ok();
    move |text| {
        let Some(file) = file.as_mut().filter(|_| !text.ends_with(b"\r")) else { return };
        let text = String::from_utf8_lossy(text).trim_end_matches(['\r', '\n']).into();
        let line = Line { time: Timestamp::now(), seat: seat.clone(), pod: pod.clone(), text };
        // One write, since all pods append. A full disk must not stop the job.
        let _ = serde_json::to_string(&line).map(|line| file.write_all((line + "\n").as_bytes()));
    }
}

pub(super) fn show(arguments: &Arguments) -> anyhow::Result<()> {
    let job = arguments.job.site.job(&arguments.job.name)?;
    let path = Path::new(&local::folders(local::ROOT.as_ref(), &job)?.scratch).join(NAME);
    let mut file = BufReader::new(File::open(path).context("the run has no log yet")?);
    let (mut text, mut tail, mut last) = (Vec::new(), arguments.tail, VecDeque::new());
    let mut has_lines = false;
    loop {
        let is_last = !arguments.follow || arguments.has_ended(&job)?;
        while file.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            let line = serde_json::from_slice::<Line>(&std::mem::take(&mut text)).ok();
            let Some(line) = line.filter(|line| arguments.wants(&line.seat, &line.pod)) else {
                continue;
            };
            has_lines = true;
            let Some(most) = tail else {
                arguments.print(&line)?;
                continue;
            };
            last.push_back(line);
            last.drain(..last.len().saturating_sub(most));
        }
        arguments.check_choice(&job, has_lines)?;
        last.drain(..).try_for_each(|line| arguments.print(&line))?;
        if is_last {
            return Ok(());
        }
        tail = None;
        std::thread::sleep(crate::LOOK_EVERY / 5);
    }
}
