//! Durable checkpoints. Rank 0 takes a snapshot between steps, and a thread writes it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shoal_core::env::StorageSettings;
use shoal_core::limits::STORAGE_TEXT_BYTES;
use shoal_member::Reporter;
use shoal_storage::{Archive, Bundle, Bytes, Error as StorageError, Pages, Snapshot};

use super::locals::Slots;
use super::{COMPANION_FILE, Companion, Held, Stored};
use crate::Error;

/// After a failure, the next try comes this soon if the job waits for it, and otherwise within ten
/// times as long.
pub(super) const RETRY: Duration = Duration::from_secs(3);
/// From this size, page faults would be most of a snapshot's pause.
const LARGE_BYTES: usize = 32 << 20;
const LOCAL: &str = "local-";
/// An empty file, in a checkpoint whose companion is ahead of its state.
const AHEAD: &str = "tables-are-ahead";

pub(super) struct Durable {
    settings: StorageSettings,
    reporter: Reporter,
    /// When the last checkpoint was due. Every rank knows, since any may become rank 0.
    clock: Instant,
    writer: Arc<(Mutex<Writer>, Condvar)>,
    companion: Option<Arc<dyn Companion>>,
    /// The checkpoint that was last read, and those whose annexes proved to be damaged.
    suspects: Mutex<(String, BTreeMap<String, String>)>,
    /// The damaged checkpoints that were newer than the one last read.
    pub passed_over: Mutex<u64>,
}

#[derive(Default)]
pub(super) struct Found {
    pub state: Held,
    pub locals: Slots,
    pub companion: Option<Stored>,
}

#[derive(Default)]
struct Writer {
    is_busy: bool,
    /// The version that storage has.
    saved: Option<u64>,
    failed: Option<Instant>,
    /// Memory that has been made ready for the next snapshot.
    room: Option<Pages>,
}

impl Durable {
    pub fn new(
        settings: StorageSettings,
        reporter: Reporter,
        companion: Option<Arc<dyn Companion>>,
    ) -> Self {
        Self {
            settings,
            reporter,
            clock: Instant::now(),
            writer: Arc::default(),
            companion,
            suspects: Mutex::default(),
            passed_over: Mutex::default(),
        }
    }

    pub fn is_due(&self) -> bool {
        let Writer { is_busy, failed, ref room, .. } = *self.writer.0.lock();
        let is_retry = failed.is_some_and(|failed| failed.elapsed() > 10 * RETRY);
        !is_busy && (self.age() >= self.settings.every || is_retry || room.is_some())
    }

    pub fn age(&self) -> Duration {
        self.clock.elapsed()
    }

    pub fn set_age(&mut self, age: Duration) {
        self.clock = Instant::now().checked_sub(age).unwrap_or(self.clock);
    }

    pub fn restart_the_clock(&mut self) {
        self.clock = Instant::now();
    }

    /// Says whether the job waits for storage.
    pub fn set_blocking(&self, is_blocking: bool) {
        self.reporter.saving(|saving| saving.is_blocking = is_blocking);
    }

    pub fn has_failed(&self) -> bool {
        self.writer.0.lock().failed.is_some()
    }

    /// Forgets what this worker knew of storage, because the job has gone back, or another has
    /// become rank 0.
    pub fn forget(&self) {
        let writer = &mut *self.writer.0.lock();
        (writer.saved, writer.failed, writer.room) = (None, None, None);
        self.reporter.saving(|saving| saving.trouble = None);
    }

    /// Lets the next [`Self::insist`] try at once.
    pub fn forgive(&self) {
        self.writer.0.lock().failed = None;
    }

    /// Begins a checkpoint that nothing waits for. A large lazy state first has memory made ready
    /// in the background, and is due again when it is.
    pub fn start_gently(&mut self, version: u64, held: &Held, locals: &Slots) -> Result<(), Error> {
        let len = match held {
            Held::Lazy(state) if self.writer.0.lock().room.is_none() => {
                state()?.iter().map(|part| part.len()).sum()
            }
            _ => 0,
        };
        // The margin is for the text in its header, which may grow by then.
        let Some(Ok(mut room)) = (len >= LARGE_BYTES).then(|| Pages::new(len as u64 + (1 << 20)))
        else {
            return self.start(version, held, locals);
        };
        self.in_background(move |writer| {
            room.populate();
            writer.lock().room = Some(room);
        })
    }

    fn in_background(
        &self,
        work: impl FnOnce(&Mutex<Writer>) + Send + 'static,
    ) -> Result<(), Error> {
        let (shared, mut writer) = (self.writer.clone(), self.writer.0.lock());
        let started = std::thread::Builder::new().name("shoal-saving".into()).spawn(move || {
            work(&shared.0);
            shared.0.lock().is_busy = false;
            shared.1.notify_all();
        });
        writer.is_busy = started.is_ok();
        started.map(drop).map_err(Error::during("start a thread"))
    }

    /// Returns once the state is copied. A failure to write it shows only in the status.
    fn start(&mut self, version: u64, held: &Held, locals: &Slots) -> Result<(), Error> {
        let room = self.writer.0.lock().room.take();
        let state = held.snapshot(room)?;
        let locals =
            locals.held.iter().map(|(slot, bytes)| (format!("{LOCAL}{slot}"), bytes.clone()));
        let mut files: BTreeMap<_, _> = locals.collect();
        let (settings, reporter) = (self.settings.clone(), self.reporter.clone());
        let mut writing = None;
        if let Some(companion) = &self.companion {
            files.extend(companion.is_ahead().then(|| (AHEAD.into(), Bytes::new())));
            writing = companion.snapshot()?;
        }
        self.in_background(move |writer| {
            files
                .insert(Snapshot::STATE[usize::from(Bundle::parse(&state).is_err())].into(), state);
            let archive = Archive::new(&settings.uri, &settings.s3);
            let saved = writing.map(|write| write(&archive)).transpose().and_then(|written| {
                let (file, annexes) = written.unzip();
                files.extend(file.map(|file| (COMPANION_FILE.into(), file)));
                archive.save_with(version, &files, &annexes.unwrap_or_default(), settings.keep)
            });
            drop(files);
            match &saved {
                Ok(saved) => reporter
                    .saving(|saving| (saving.last, saving.trouble) = (Some(saved.clone()), None)),
                Err(error) => complain(
                    &reporter,
                    format!("Cannot write a checkpoint to {}: {error}", settings.uri),
                ),
            }
            let (saved, failed) =
                (saved.is_ok().then_some(version), saved.is_err().then(Instant::now));
            *writer.lock() = Writer { is_busy: true, saved, failed, room: None };
        })
    }

    /// Takes a step towards having `version` in storage, and says whether it is there. With
    /// `is_stale`, what is there already does not count.
    pub fn insist(
        &mut self,
        version: u64,
        held: &Held,
        locals: &Slots,
        is_stale: &mut bool,
    ) -> Result<bool, Error> {
        let Writer { is_busy, saved, failed, .. } = *self.writer.0.lock();
        if !is_busy && saved == Some(version) && !*is_stale {
            return Ok(true);
        }
        if !is_busy && failed.is_none_or(|failed| failed.elapsed() > RETRY) {
            *is_stale = false;
            self.start(version, held, locals)?;
        }
        Ok(false)
    }

    /// Waits until a write ends, or for `limit`.
    pub fn await_writer(&self, limit: Duration) {
        let mut writer = self.writer.0.lock();
        if writer.is_busy || writer.failed.is_some() {
            self.writer.1.wait_for(&mut writer, limit);
        }
    }

    /// The checkpoint that was last read is to be passed over from now on.
    pub fn condemn(&self, why: String) {
        let (last, damaged) = &mut *self.suspects.lock();
        damaged.insert(last.clone(), why);
    }

    fn vet(&self, snapshot: Snapshot) -> Result<Snapshot, StorageError> {
        let (last, damaged) = &mut *self.suspects.lock();
        if let Some(why) = damaged.get(&snapshot.saved.uri) {
            return Err(StorageError::Damaged(why.clone()));
        }
        if snapshot.files.contains_key(AHEAD) && snapshot.saved.step > 0 {
            return Err(StorageError::Damaged(
                "its tables took steps after the program's last checkpoint()".into(),
            ));
        }
        last.clone_from(&snapshot.saved.uri);
        Ok(snapshot)
    }

    /// The newest checkpoint of the job's own or else, if it names one, of the job that it resumes.
    /// The inner error has been reported, and may pass.
    pub fn read(&self, has_started: bool) -> Result<Result<Option<Found>, ()>, Error> {
        let StorageSettings { uri, s3, resume_from, is_used, .. } = &self.settings;
        let (mut damage, mut count) = (None, 0);
        let mut newest = |uri: &str| {
            let passed_over = |why| {
                let text = format!("Passed over {why}");
                eprintln!("shoal: {text}");
                damage.get_or_insert(text);
                count += 1;
            };
            Archive::new(uri, s3).newest_that(passed_over, |snapshot| self.vet(snapshot))
        };
        let mut found = if has_started || *is_used { newest(uri) } else { Ok(None) };
        // A program that has made no checkpoint starts again, and so must its tables.
        if found.as_mut().is_ok_and(|found| found.take_if(|it| it.saved.step == 0).is_some()) {
            eprintln!("shoal: starting again, since the program had never called checkpoint()");
        }
        let own = found.as_ref().ok().and_then(|found| Some(found.as_ref()?.saved.clone()));
        if let (Ok(None), Some(from)) = (&found, resume_from) {
            let missing = || StorageError::Invalid(format!("there is none at {from}"));
            found = newest(from).and_then(|found| found.ok_or_else(missing)).map(Some);
        }
        let found = match found {
            Err(StorageError::Unreachable(error)) => {
                complain(
                    &self.reporter,
                    format!("Cannot read the checkpoint to go on from: {error}"),
                );
                return Ok(Err(()));
            }
            found => found?,
        };
        *self.passed_over.lock() = count;
        self.writer.0.lock().saved = own.as_ref().map(|saved| saved.step);
        self.reporter.saving(|saving| (saving.last, saving.trouble) = (own, damage.map(cut)));
        let Some(snapshot) = found else { return Ok(Ok(None)) };
        eprintln!("shoal: going on from the checkpoint {}", snapshot.saved.uri);
        let state = Held::Bytes(snapshot.state()?.clone());
        let slot =
            |(name, bytes): (String, _)| Some((name.strip_prefix(LOCAL)?.parse().ok()?, bytes));
        let Snapshot { saved, mut files } = snapshot;
        let companion = files.remove(COMPANION_FILE).map(|file| Stored { uri: saved.uri, file });
        let locals = Slots::of(saved.step, files.into_iter().filter_map(slot).collect());
        Ok(Ok(Some(Found { state, locals, companion })))
    }
}

fn complain(reporter: &Reporter, text: String) {
    let (text, mut is_news) = (cut(text), false);
    reporter.saving(|saving| is_news = saving.trouble.replace(text.clone()).is_none());
    if is_news {
        eprintln!("shoal: {text}");
    }
}

fn cut(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(STORAGE_TEXT_BYTES / 4));
    text
}
