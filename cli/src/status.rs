//! `shoal status`.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write as _;
use std::io::Write as _;

use kube::ResourceExt;
use shoal_crds::{EmbeddingStatus, Phase, TrainingJob, TrainingJobStatus};

use crate::site::Site;

/// Show how jobs stand, on the cluster of the current kubeconfig context
#[derive(clap::Args)]
pub struct Arguments {
    /// One job [default: a line for each]
    name: Option<String>,
    #[command(flatten)]
    site: Site,
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
    /// Show each change. For one job, end with it, and exit 0 only if it has succeeded
    #[arg(short, long)]
    watch: bool,
    /// Also show what each of the job's processes is doing
    #[arg(long, requires = "name", conflicts_with_all = ["watch", "output"])]
    stacks: bool,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Output {
    #[default]
    Text,
    /// One job's status, or an object of them by name
    Json,
}

pub fn show(arguments: &Arguments) -> anyhow::Result<u8> {
    let (Arguments { name, site, watch, .. }, mut shown) = (arguments, String::new());
    loop {
        let jobs = match name {
            Some(name) => vec![site.job(name)?],
            None => site.jobs(None)?,
        };
        let one = jobs.first().filter(|_| name.is_some()).cloned();
        let mut text = text(arguments, jobs)?;
        if let Some(job) = one.as_ref().filter(|_| arguments.stacks) {
            text += &crate::stacks::of(site, job)?;
        }
        // A table has only its new lines shown, as with kubectl.
        let is_table = name.is_none() && matches!(arguments.output, Output::Text);
        let old: HashSet<_> = shown.lines().filter(|_| is_table).collect();
        let news: String =
            text.lines().filter(|line| !old.contains(line)).flat_map(|line| [line, "\n"]).collect();
        let gap = if shown.is_empty() || is_table { "" } else { "\n" };
        // The reader may have gone, as `head` does.
        if (text != shown && write!(std::io::stdout(), "{gap}{news}").is_err()) || !watch {
            return Ok(0);
        }
        if let Some(phase) = one.map(|job| status(&job).phase).filter(|phase| phase.is_final()) {
            return Ok(u8::from(phase != Phase::Succeeded));
        }
        shown = text;
        std::thread::sleep(crate::LOOK_EVERY);
    }
}

fn text(arguments: &Arguments, mut jobs: Vec<TrainingJob>) -> anyhow::Result<String> {
    jobs.sort_by_key(ResourceExt::name_any);
    Ok(match (jobs.first().filter(|_| arguments.name.is_some()), arguments.output) {
        (Some(job), Output::Text) => describe(job),
        (Some(job), Output::Json) => serde_json::to_string_pretty(&status(job))? + "\n",
        (None, Output::Text) => table(&jobs),
        (None, Output::Json) => {
            let all: BTreeMap<_, _> =
                jobs.iter().map(|job| (job.name_any(), status(job))).collect();
            serde_json::to_string_pretty(&all)? + "\n"
        }
    })
}

fn status(job: &TrainingJob) -> TrainingJobStatus {
    let unseen = || TrainingJobStatus {
        message: "The operator has not seen it yet".into(),
        ..<_>::default()
    };
    job.status.clone().unwrap_or_else(unseen)
}

fn table(jobs: &[TrainingJob]) -> String {
    let width = jobs.iter().map(|job| job.name_any().len()).fold(4, usize::max);
    let mut text = format!("{:width$}  PHASE      READY    STEP       RESTARTS  MESSAGE\n", "NAME");
    for job in jobs {
        let TrainingJobStatus { phase, ready_workers, step, restarts, message, rounds, .. } =
            status(job);
        let step = rounds.map_or(step, |rounds| rounds.iteration);
        let (name, ready) =
            (job.name_any(), format!("{ready_workers}/{}", job.spec.workers.replicas));
        let _ = writeln!(
            text,
            "{name:width$}  {phase:9}  {ready:7}  {step:<9}  {restarts:<8}  {message}"
        );
    }
    text
}

fn describe(job: &TrainingJob) -> String {
    let status = status(job);
    let mut rows = vec![
        ("Name", job.name_any()),
        ("Phase", status.phase.to_string()),
        ("Message", status.message.clone()),
        ("Ready", format!("{} of {} pods", status.ready_workers, job.spec.workers.replicas)),
        (
            "Standbys",
            match job.spec.workers.standbys {
                0 => String::new(),
                wanted => format!("{} of {wanted} pods", status.ready_standbys),
            },
        ),
        ("Tables", status.embedding.as_ref().map(tables).unwrap_or_default()),
        (
            "Iterations",
            status
                .rounds
                .as_ref()
                .map(|it| format!("{}, and {} that failed", it.iteration, it.failed_iterations))
                .unwrap_or_default(),
        ),
        (
            "Epsilon",
            status
                .rounds
                .as_ref()
                .and_then(|it| Some(format!("{:.3}", it.epsilon?)))
                .unwrap_or_default(),
        ),
        (
            "Late clients",
            status.rounds.as_ref().map(|it| it.late_clients.join(", ")).unwrap_or_default(),
        ),
        ("Step", status.step.to_string()),
        ("Metrics", metrics(&status.metrics)),
        ("Restarts", status.restarts.to_string()),
        ("Recoveries", status.recoveries.to_string()),
        ("Lost steps", status.lost_steps.to_string()),
        (
            "Goodput",
            status.goodput.map(|share| format!("{:.1}%", share * 100.0)).unwrap_or_default(),
        ),
        (
            "Checkpoint",
            status.last_checkpoint.as_ref().map(|last| last.uri.clone()).unwrap_or_default(),
        ),
    ];
    rows.extend(
        status
            .disruption_budgets
            .values()
            .map(|it| ("Drains leave", format!("{} of {}", it.min_available, it.pods.join(", ")))),
    );
    if let Some(failure) = &status.last_failure {
        rows.push(("Last failure", failure.to_string()));
        rows.extend(failure.log.iter().map(|line| ("", format!("| {line}"))));
    }
    let filled = rows.into_iter().filter(|(_, value)| !value.is_empty());
    filled.map(|(name, value)| format!("{name:14}{value}\n")).collect()
}

fn tables(status: &EmbeddingStatus) -> String {
    let EmbeddingStatus { rows, servers, ready_servers, copies, moving_shards, .. } = status;
    let [memory, disk] = [status.memory_bytes, status.disk_bytes].map(|bytes| bytes >> 20);
    let place = match servers {
        0 => "in each worker".into(),
        _ => format!(
            "on {ready_servers} of {servers} servers, {copies} copies, {moving_shards} shards to move"
        ),
    };
    format!("{rows} rows {place}; {memory} MiB in memory, {disk} MiB on disk")
}

pub fn metrics(metrics: &BTreeMap<String, f64>) -> String {
    let pair = |(name, value): (&String, &f64)| match value.abs() {
        0.0 | 1e-3..1e6 => format!("{name} {value:.4}"),
        _ => format!("{name} {value:.3e}"),
    };
    metrics.iter().map(pair).collect::<Vec<_>>().join(", ")
}
