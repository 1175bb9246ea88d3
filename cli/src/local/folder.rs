//! Where runs are kept: `.shoal/NAME/UID/`, with `.shoal/NAME/latest` leading to the newest.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use shoal_crds::TrainingJob;

pub const ROOT: &str = ".shoal";
/// The resource with its status. Its `apiVersion` is the version of this format.
const JOB: &str = "job.json";
/// Locked for as long as the run's process lives.
const LOCK: &str = "lock";
/// Holds only a link named `shoal`, so that putting it first on the path hides no other program.
pub const BIN: &str = "bin";

pub struct Folder {
    pub path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Gives the job a new UID, and a folder of its own.
    pub fn create(root: &Path, program: &Path, job: &mut TrainingJob) -> anyhow::Result<Self> {
        let now = Timestamp::now();
        let uid = format!(
            "{}-{:08x}",
            now.strftime("%Y%m%d-%H%M%S"),
            shoal_transport::random_u64() as u32
        );
        job.metadata.name = Some(job.name_any().trim_end_matches('-').into());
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
            symlink(program, path.join(BIN).join("shoal"))?;
            let folder = Self { _lock: File::create(path.join(LOCK))?, path };
            folder._lock.lock()?;
            folder.save(job)?;
            symlink(&uid, folder.path.join("latest"))?;
            fs::rename(folder.path.join("latest"), folder.path.with_file_name("latest"))?;
            Ok(folder)
        };
        create()
            .with_context(|| format!("cannot make a folder for this run under {}", root.display()))
    }

    pub fn save(&self, job: &TrainingJob) -> anyhow::Result<()> {
        let draft = self.path.join(JOB).with_extension("new");
        fs::write(&draft, serde_json::to_vec_pretty(job)?)?;
        Ok(fs::rename(draft, self.path.join(JOB))?)
    }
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
