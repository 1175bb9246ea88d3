use shoal_core::{self as core, Epoch, WorkerId, limits};

use crate::{Exit, Malformed, PodReport, Saved, WorkerReport, WorkerStatus};
use crate::{address, counters, each, ensure, required};

impl From<&core::PodReport> for PodReport {
    fn from(report: &core::PodReport) -> Self {
        Self {
            revision: report.revision,
            spare_address: report.spare_address.to_string(),
            leaving: report.leaving,
            workers: report.workers.iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<PodReport> for core::PodReport {
    type Error = Malformed;

    fn try_from(report: PodReport) -> Result<Self, Malformed> {
        Ok(Self {
            revision: report.revision,
            spare_address: address(&report.spare_address)?,
            leaving: report.leaving,
            workers: each(report.workers)?,
        })
    }
}

impl From<&core::WorkerReport> for WorkerReport {
    fn from(worker: &core::WorkerReport) -> Self {
        let exit = |core::Exit { attempt, success, fatal, cause, reason, log }| Exit {
            attempt,
            success,
            fatal,
            code: cause.code,
            cause: cause.reason as u32,
            reason,
            log,
        };
        Self {
            id: worker.id.0,
            local_rank: worker.local_rank,
            launched: worker.launched,
            joined: worker.joined,
            is_frozen: worker.is_frozen,
            status: worker.status.as_ref().map(Into::into),
            exit: worker.exit.clone().map(exit),
        }
    }
}

impl TryFrom<WorkerReport> for core::WorkerReport {
    type Error = Malformed;

    fn try_from(worker: WorkerReport) -> Result<Self, Malformed> {
        Ok(Self {
            id: WorkerId(worker.id),
            local_rank: worker.local_rank,
            launched: worker.launched,
            joined: worker.joined,
            is_frozen: worker.is_frozen,
            status: worker.status.map(TryInto::try_into).transpose()?,
            exit: worker.exit.map(TryInto::try_into).transpose()?,
        })
    }
}

impl TryFrom<Exit> for core::Exit {
    type Error = Malformed;

    fn try_from(exit: Exit) -> Result<Self, Malformed> {
        let Exit { attempt, success, fatal, code, cause, reason, log } = exit;
        let known = core::Reason::ALL.get(cause as usize).copied();
        let cause = core::Cause { reason: known.unwrap_or_default(), code };
        // Bytes that are not UTF-8 triple in size as they become text.
        let fits = |line: &String| line.len() <= 3 * limits::LOG_LINE_BYTES;
        ensure(log.len() <= limits::LOG_LINES && log.iter().all(fits) && fits(&reason), "log")?;
        Ok(Self { attempt, success, fatal, cause, reason, log })
    }
}

impl From<&core::WorkerStatus> for WorkerStatus {
    fn from(status: &core::WorkerStatus) -> Self {
        let core::Saving { last, trouble, is_blocking, tried, rested } = status.saving.clone();
        Self {
            useful_us: status.useful.as_micros() as u64,
            saved: last.map(|core::Saved { number, step, uri }| Saved { number, step, uri }),
            storage_trouble: trouble,
            table_figures: status.tables.figures.0.into(),
            table_trouble: status.tables.trouble.clone(),
            awaited_server: status.tables.awaited.map(|it| it.server.0),
            awaited_is_spare_in: status.tables.awaited.and_then(|it| it.is_spare_in),
            storage_is_blocking: is_blocking,
            tried_epoch: tried.0,
            rested_epoch: rested.0,
            contact: Some(status.contact.into()),
            step: status.step,
            metrics: status.metrics.clone(),
            note: status.note.clone(),
            in_collectives: status.in_collectives,
            synced_epoch: status.synced.epoch.0,
            synced_step: status.synced.step,
            begun_step: status.synced.begun,
            broken_epoch: status.broken.map(|broken| broken.epoch.0),
            suspect: status.broken.and_then(|broken| broken.suspect).map(|id| id.0),
            heard_abort: status.heard_abort.0,
            finished: status.finished,
            busy: status.busy,
        }
    }
}

impl TryFrom<WorkerStatus> for core::WorkerStatus {
    type Error = Malformed;

    fn try_from(status: WorkerStatus) -> Result<Self, Malformed> {
        let short = |name: &String| name.len() <= limits::METRIC_NAME_BYTES;
        ensure(status.metrics.len() <= limits::METRICS, "metric count")?;
        ensure(status.metrics.keys().all(short), "metric name")?;
        ensure(status.note.len() <= limits::NOTE_BYTES, "note")?;
        ensure((0.0..=1.0).contains(&status.in_collectives), "share")?;
        counters(&[status.step, status.synced_step, status.begun_step])?;
        let suspect = status.suspect.map(WorkerId);
        let mut texts = status
            .saved
            .iter()
            .map(|saved| &saved.uri)
            .chain(&status.storage_trouble)
            .chain(&status.table_trouble);
        ensure(texts.all(|text| text.len() <= limits::STORAGE_TEXT_BYTES), "word of storage")?;
        let saved = |Saved { number, step, uri }| core::Saved { number, step, uri };
        let mut figures = core::Figures::default();
        figures.0.iter_mut().zip(status.table_figures).for_each(|(own, theirs)| *own = theirs);
        let is_spare_in = status.awaited_is_spare_in;
        let awaited =
            status.awaited_server.map(|id| core::Awaited { server: WorkerId(id), is_spare_in });
        Ok(Self {
            tables: core::TableReport { figures, trouble: status.table_trouble, awaited },
            useful: std::time::Duration::from_micros(status.useful_us),
            saving: core::Saving {
                last: status.saved.map(saved),
                trouble: status.storage_trouble,
                is_blocking: status.storage_is_blocking,
                tried: Epoch(status.tried_epoch),
                rested: Epoch(status.rested_epoch),
            },
            contact: required(status.contact, "contact")?,
            step: status.step,
            metrics: status.metrics,
            note: status.note,
            in_collectives: status.in_collectives,
            synced: core::Synced {
                epoch: Epoch(status.synced_epoch),
                step: status.synced_step,
                begun: status.begun_step,
            },
            broken: status.broken_epoch.map(|epoch| core::Broken { epoch: Epoch(epoch), suspect }),
            heard_abort: Epoch(status.heard_abort),
            finished: status.finished,
            busy: status.busy,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report() -> core::PodReport {
        let address = "[::1]:7".parse().unwrap();
        let memory = core::MemoryAddress { host: 1, pid: 2, fd: 3 };
        let status = core::WorkerStatus {
            step: 4,
            metrics: [("loss".into(), 0.5)].into(),
            note: "{}".into(),
            in_collectives: 0.5,
            synced: core::Synced { epoch: Epoch(5), step: 6, begun: 7 },
            broken: Some(core::Broken { epoch: Epoch(8), suspect: Some(WorkerId(9)) }),
            heard_abort: Epoch(10),
            tables: core::TableReport {
                figures: core::Figures(std::array::from_fn(|at| at as u64)),
                trouble: Some("no room".into()),
                awaited: Some(core::Awaited { server: WorkerId(21), is_spare_in: Some(22) }),
            },
            useful: std::time::Duration::from_micros(16),
            saving: core::Saving {
                last: Some(core::Saved { number: 17, step: 18, uri: "there".into() }),
                trouble: Some("full".into()),
                is_blocking: true,
                tried: Epoch(19),
                rested: Epoch(20),
            },
            ..core::WorkerStatus::new(core::Contact { address, memory })
        };
        let exit = core::Exit {
            attempt: 11,
            success: false,
            fatal: true,
            cause: core::Cause { reason: core::Reason::Hung, code: 137 },
            reason: "died".into(),
            log: vec!["last words".into()],
        };
        let worker = core::WorkerReport {
            id: WorkerId(12),
            local_rank: 13,
            launched: 14,
            joined: true,
            is_frozen: true,
            status: Some(status),
            exit: Some(exit),
        };
        core::PodReport {
            revision: 15,
            spare_address: address,
            leaving: true,
            workers: vec![worker],
        }
    }

    #[test]
    fn a_report_survives_the_wire() {
        assert_eq!(PodReport::from(&report()).try_into(), Ok(report()));
    }

    #[test]
    fn missing_and_oversized_parts_are_named() {
        let refusal = |spoil: fn(&mut WorkerReport)| {
            let mut message = PodReport::from(&report());
            spoil(&mut message.workers[0]);
            core::PodReport::try_from(message).unwrap_err().0
        };
        assert_eq!(refusal(|w| w.status.as_mut().unwrap().contact = None), "contact");
        assert_eq!(refusal(|w| w.exit.as_mut().unwrap().log = vec![String::new(); 21]), "log");
        let long_name = |w: &mut WorkerReport| {
            w.status.as_mut().unwrap().metrics.insert("x".repeat(129), 0.0);
        };
        assert_eq!(refusal(long_name), "metric name");
    }
}
