//! Local mode: the operator's control plane, planner and agent, with processes for pods and a file
//! for etcd. It listens on loopback only.

mod container;
mod display;
mod folder;
mod gpus;
mod keys;
mod pods;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use shoal_control::{ControlPlane, FileStore, View, Waiting};
use shoal_core::Role;
use shoal_core::env::{ControlAddress, Sharing};
use shoal_crds::{Phase, Storage, TrainingJob, TrainingJobStatus};
use shoal_federated::Issuer;
use shoal_plan::{Refusal, Seen};
use shoal_transport::Key;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use self::container::Container;
use self::display::Display;
use self::folder::Folder;
pub use self::folder::{ROOT, folders, latest_runs, request};
pub use self::keys::{keys, url};
use self::pods::{Launcher, Pods};

const TICK: Duration = Duration::from_millis(250);
/// The most processes that a local job may ask for.
const MOST_PROCESSES: u32 = 1024;
/// The name of the claim that a run's own folder stands in for.
pub const VOLUME: &str = "local";

pub struct Options {
    /// The `shoal` command.
    pub program: PathBuf,
    pub root: PathBuf,
    pub transport: Transport,
    pub resume: bool,
    /// Show only the workers' own output, and a failure.
    pub quiet: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Transport {
    /// Shared memory
    #[default]
    Shm,
    /// TCP over loopback, as between the pods of a cluster
    Tcp,
}

pub struct Ending {
    pub status: TrainingJobStatus,
    pub code: u8,
}

pub fn run(job: TrainingJob, options: &Options) -> anyhow::Result<Ending> {
    check_size(&job)?;
    shoal_agent::process::adopt_orphans()
        .context("cannot become the reaper of the job's processes")?;
    let ending = crate::runtime()?.block_on(supervise(job, options));
    shoal_agent::process::end_descendants();
    ending
}

fn check_size(job: &TrainingJob) -> anyhow::Result<()> {
    let processes = job.spec.workers.pods() * job.spec.workers.processes()
        + job.servers()
        + job.clients(Role::Client);
    anyhow::ensure!(
        processes <= MOST_PROCESSES,
        "a local job may have {MOST_PROCESSES} processes, not {processes}"
    );
    Ok(())
}

async fn supervise(mut job: TrainingJob, options: &Options) -> anyhow::Result<Ending> {
    let [interrupt, terminate, hang_up, child] = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
        SignalKind::child(),
    ]
    .map(signal);
    let (mut interrupt, mut terminate, mut hang_up, mut child) =
        (interrupt?, terminate?, hang_up?, child?);
    let own_folder = || Storage { claim_name: Some(VOLUME.into()), ..Storage::default() };
    let has_secret = job.spec.storage.get_or_insert_with(own_folder).secret_name.is_some();
    if options.resume {
        keys::keep_revocations(&options.root, &mut job)?;
    }
    let folder = Folder::create(&options.root, &options.program, &mut job, options.resume)?;
    let display = Display::new(options.quiet);
    if options.resume && !folder.is_resumed {
        display.say(&format!(
            "no job named {} was run in this folder, so it starts afresh",
            job.name_any()
        ));
    }
    let mut container = Container::of(&shoal_plan::template(&job, Role::Client));
    container.ignored.extend(has_secret.then(|| "storage.secretName".into()));
    container.ignored.extend(job.spec.scheduling.gang.map(|_| "scheduling.gang".into()));
    container
        .ignored
        .extend(job.spec.ttl_seconds_after_finished.map(|_| "ttlSecondsAfterFinished".into()));
    if !container.ignored.is_empty() {
        display.say(&format!("ignoring what needs a cluster: {}", container.ignored.join(", ")));
    }
    let root = keys(&options.root, &job).map_or_else(|_| Key::generate(), |keys| keys.root);
    let plane = ControlPlane::new(root.clone(), Arc::new(FileStore(folder.path.clone())));
    let issuer = Issuer::derive(&job.uid().unwrap_or_default(), |uid| plane.job_key(uid));
    let port = keys::settle(&options.root, &mut job, root, issuer.clone())?;
    if port.is_some() {
        folder.save(&job)?;
    }
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let launcher = Launcher {
        control: ControlAddress {
            address: listener.local_addr()?.to_string(),
            public_key: plane.public_key().to_string(),
        },
        key: plane.job_key(&job.uid().unwrap_or_default()),
        sharing: if options.transport == Transport::Shm { Sharing::Job } else { Sharing::Pod },
        folders: folders(&options.root, &job)?,
        is_resumed: folder.is_resumed,
        issuer,
        sinks: display.sinks(),
    };
    tokio::spawn(plane.clone().serve(listener));
    let changed = Arc::new(Notify::new());
    let mut run = Run {
        pods: Pods::new(launcher),
        refusal: None,
        is_interrupted: false,
        job,
        plane,
        folder,
        display,
        changed: changed.clone(),
    };
    let mut stopped_by = None;
    while run.reconcile().await {
        let stop = tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
            _ = hang_up.recv() => SignalKind::hangup(),
            _ = child.recv() => continue,
            _ = tokio::time::timeout(TICK, changed.notified()) => continue,
        };
        if stopped_by.replace(stop).is_some() {
            run.end_as_interrupted();
            break;
        }
        run.interrupt();
    }
    let status = run.job.status.unwrap_or_default();
    run.display.finish(&status);
    let code = match (status.phase, stopped_by) {
        (Phase::Succeeded, _) => 0,
        (_, Some(signal)) => 128 + signal.as_raw_value() as u8,
        _ => 1,
    };
    Ok(Ending { status, code })
}

struct Run {
    job: TrainingJob,
    plane: Arc<ControlPlane>,
    pods: Pods,
    refusal: Option<Refusal>,
    is_interrupted: bool,
    folder: Folder,
    display: Display,
    changed: Arc<Notify>,
}

impl Run {
    /// Observes, plans and applies. False once the job has ended and its pods are gone.
    async fn reconcile(&mut self) -> bool {
        self.take_request();
        let pods = self.pods.observe().await;
        let (uid, changed) = (self.job.uid().unwrap_or_default(), self.changed.clone());
        let roster = shoal_plan::roster(&self.job, &pods, Timestamp::now());
        let control = self.plane.attend(&uid, roster, move || changed.notify_one()).view();
        let seen = Seen {
            pods: &pods,
            control,
            refusal: self.refusal.take(),
            image: None,
            now: Timestamp::now(),
        };
        let plan = shoal_plan::plan(&self.job, &seen);
        let view = seen.control.ok();
        for name in &plan.delete {
            self.pods
                .delete(name, view.as_ref().is_some_and(|view| view.ledger.lost.contains(name)));
        }
        if let Err(error) = plan.create.iter().try_for_each(|pod| self.pods.create(&self.job, pod))
        {
            self.refusal = Some(Refusal {
                what: "a process".into(),
                message: format!("{error:#}"),
                is_final: true,
            });
        }
        self.display.show(&plan, view.as_ref());
        if self.refusal.is_none() && !(plan.create.is_empty() && plan.delete.is_empty()) {
            self.changed.notify_one();
        }
        let is_suspended = plan.status.phase == Phase::Suspended;
        self.set_status(plan.status);
        if self.is_interrupted && is_suspended {
            self.end_as_interrupted();
        }
        !self.has_ended() || self.pods.any_left()
    }

    fn take_request(&mut self) {
        let Self { job, folder, is_interrupted, .. } = self;
        folder.take_request(|wanted| {
            (job.spec.embedding, job.spec.federation) =
                (wanted.spec.embedding, wanted.spec.federation);
            (job.spec.workers, job.spec.suspend) =
                (wanted.spec.workers, wanted.spec.suspend || *is_interrupted);
            job.metadata.generation = job.metadata.generation.map(|generation| generation + 1);
            // If this fails, so does the next change of status, which says so.
            let _ = folder.save(job);
        });
    }

    /// A job that has made steps is suspended first, so that `--resume` loses none.
    fn interrupt(&mut self) {
        if self.has_ended() {
            return;
        }
        if self.view().is_some_and(|view| view.step > 0 && view.waiting != Some(Waiting::Exit)) {
            self.display.say("saving a checkpoint; interrupt again to kill the workers");
            (self.is_interrupted, self.job.spec.suspend) = (true, true);
        } else {
            self.display.say("stopping the workers; interrupt again to kill them");
            self.end_as_interrupted();
        }
    }

    fn end_as_interrupted(&mut self) {
        if self.has_ended() {
            return;
        }
        let mut status = self.job.status.clone().unwrap_or_default();
        // The status lags behind, and this is its last chance.
        if let Some(view) = self.view() {
            (status.step, status.metrics) = (view.step as i64, view.metrics);
        }
        let place = status.rounds.as_ref().map(|rounds| format!("iteration {}", rounds.iteration));
        let saved = status.last_checkpoint.as_ref().map(|last| {
            format!("; --resume goes on from {}", place.unwrap_or(format!("step {}", last.step)))
        });
        let message = format!("Interrupted{}", saved.unwrap_or_default());
        self.set_status(shoal_plan::failed(status, &message, Timestamp::now()));
    }

    fn view(&self) -> Option<View> {
        self.plane.job(&self.job.uid()?)?.view().ok()
    }

    fn set_status(&mut self, status: TrainingJobStatus) {
        if self.job.status.as_ref() == Some(&status) {
            return;
        }
        self.job.status = Some(status);
        if let Err(error) = self.folder.save(&self.job) {
            self.display.say(&format!("cannot save the status: {error:#}"));
        }
        if self.has_ended() {
            // Clients may have more to do with the final model.
            let has_succeeded =
                self.job.status.as_ref().is_some_and(|it| it.phase == Phase::Succeeded);
            self.pods.delete_all(|role| has_succeeded && role.is_client());
            self.changed.notify_one();
        }
    }

    fn has_ended(&self) -> bool {
        self.job.status.as_ref().is_some_and(|status| status.phase.is_final())
    }
}
