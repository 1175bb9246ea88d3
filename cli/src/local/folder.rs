//! Where runs are kept: `.shoal/NAME/UID/`, with `.shoal/NAME/latest` leading to the newest.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use shoal_control::FileStore;
use shoal_crds::TrainingJob;
use shoal_plan::render::Folders;

pub const ROOT: &str = ".shoal";
/// The resource with its status. Its `apiVersion` is the version of this format.
const JOB: &str = "job.json";
/// The resource as another command wants it, until the run has taken that in.
const REQUEST: &str = "request.json";
/// Locked for as long as the run's process lives.
const LOCK: &str = "lock";
/// Holds only a link named `shoal`, so that putting it first on the path hides no other program.
pub const BIN: &str = "bin";

pub struct Folder {
    pub path: PathBuf,
    pub is_resumed: bool,
    _lock: File,
}

impl Folder {
    /// Gives the job a new UID and a folder of its own or, to `resume`, those of its newest run.
    pub fn create(
        root: &Path,
        program: &Path,
        job: &mut TrainingJob,
        resume: bool,
    ) -> anyhow::Result<Self> {
        job.metadata.name = Some(job.name_any().trim_end_matches('-').into());
        let (now, latest) = (Timestamp::now(), root.join(job.name_any()).join("latest"));
        let earlier = fs::read_link(&latest).ok().filter(|_| resume && latest.exists());
        let uid = earlier.as_ref().map_or_else(
            || {
                format!(
                    "{}-{:08x}",
                    now.strftime("%Y%m%d-%H%M%S"),
                    shoal_transport::random_u64() as u32
                )
            },
            |uid| uid.to_string_lossy().into(),
        );
        (job.metadata.uid, job.metadata.generation) = (Some(uid.clone()), Some(1));
        (job.metadata.creation_timestamp, job.metadata.deletion_timestamp) =
            (Some(Time(now)), None);
        job.status = None;
        let create = || -> anyhow::Result<Self> {
            let path = std::path::absolute(root.join(job.name_any()).join(&uid))?;
            anyhow::ensure!(
                std::env::join_paths([&path]).is_ok(),
                "a path with ':' cannot go on PATH"
            );
            fs::create_dir_all(path.join(BIN))?;
            let folder =
                Self { _lock: File::create(path.join(LOCK))?, is_resumed: earlier.is_some(), path };
            // A command that only looks holds the lock for an instant.
            within_a_moment(|| folder._lock.try_lock().is_ok()).context("it is still running")?;
            let link = folder.path.join(BIN).join("shoal");
            let _ = [&link, &folder.path.join(REQUEST), &FileStore(folder.path.clone()).path(&uid)]
                .map(fs::remove_file);
            symlink(program, link)?;
            folder.save(job)?;
            symlink(&uid, folder.path.join("latest"))?;
            fs::rename(folder.path.join("latest"), folder.path.with_file_name("latest"))?;
            Ok(folder)
        };
        create()
            .with_context(|| format!("cannot make a folder for this run under {}", root.display()))
    }

    pub fn save(&self, job: &TrainingJob) -> anyhow::Result<()> {
        replace(&self.path.join(JOB), job)
    }

    /// Gives `take` the change that another command has asked for, if one has.
    pub fn take_request(&self, take: impl FnOnce(TrainingJob)) {
        let request = self.path.join(REQUEST);
        if let Some(job) =
            fs::read(&request).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok())
        {
            take(job);
            let _ = fs::remove_file(request);
        }
    }
}

pub fn folders(root: &Path, job: &TrainingJob) -> anyhow::Result<Folders> {
    let text = |path: PathBuf| {
        path.into_os_string().into_string().ok().context("the folder's name is not UTF-8")
    };
    let own =
        text(std::path::absolute(root.join(job.name_any()).join(job.uid().unwrap_or_default()))?)?;
    Ok(Folders { scratch: own.clone(), on_volume: own, base: text(std::env::current_dir()?)? })
}

/// Asks a running job to become `job`, and waits until it has.
pub fn request(root: &Path, job: &TrainingJob) -> anyhow::Result<()> {
    super::check_size(job)?;
    let request = Path::new(&folders(root, job)?.scratch).join(REQUEST);
    replace(&request, job)?;
    within_a_moment(|| !request.exists()).context("its shoal run does not answer")
}

fn replace(path: &Path, job: &TrainingJob) -> anyhow::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, serde_json::to_vec_pretty(job)?)?;
    Ok(fs::rename(draft, path)?)
}

fn within_a_moment(holds: impl Fn() -> bool) -> Option<()> {
    let start = Instant::now();
    while !holds() {
        (start.elapsed() < Duration::from_secs(5)).then_some(())?;
        std::thread::sleep(Duration::from_millis(10));
    }
    Some(())
}

/// The newest run of each name.
pub fn latest_runs(root: &Path) -> anyhow::Result<Vec<TrainingJob>> {
    let names = match fs::read_dir(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        names => names.with_context(|| format!("cannot read {}", root.display()))?,
    };
    let read = |run: &Path| -> anyhow::Result<TrainingJob> {
        let is_over = File::open(run.join(LOCK))?.try_lock_shared().is_ok();
        let mut job: TrainingJob = serde_json::from_slice(&fs::read(run.join(JOB))?)?;
        let status = job.status.take().unwrap_or_default();
        job.status = Some(match is_over && !status.phase.is_final() {
            true => shoal_plan::failed(status, "Its shoal run was killed", Timestamp::now()),
            false => status,
        });
        Ok(job)
    };
    let runs = names.flatten().filter_map(|name| name.path().join("latest").canonicalize().ok());
    runs.map(|run| read(&run).with_context(|| format!("cannot read {}", run.display()))).collect()
}
