//! Jobs from a file or from flags, checked the same way.

use std::path::Path;

use anyhow::{Context, bail};
use kube::ResourceExt;
use serde_json::{Value, json};
use shoal_crds::TrainingJob;
use shoal_crds::manifest::{self, Manifest};

/// How a mistake is worded for someone who gave flags instead of a manifest.
const FLAGS: [(&str, &str); 9] = [
    ("spec.embedding.", "--"),
    ("spec.workers.template.spec.containers[0].command: ", ""),
    ("spec.workers.", ""),
    ("spec.checkpoint.everySeconds", "--checkpoint-every"),
    ("spec.checkpoint.resumeFrom", "--resume-from"),
    ("metadata.name", "--name"),
    ("minReplicas", "--min"),
    ("replicas", "-n"),
    ("processesPerPod", "--processes-per-pod"),
];

pub fn text(file: &Path) -> anyhow::Result<String> {
    let text = match file.to_str() {
        Some("-") => std::io::read_to_string(std::io::stdin()),
        _ => std::fs::read_to_string(file),
    };
    text.with_context(|| format!("cannot read {}", file.display()))
}

pub fn read(file: &Path) -> anyhow::Result<Manifest> {
    let manifest = manifest::parse(&text(file)?).with_context(|| file.display().to_string())?;
    if let Some(mistake) = manifest.jobs.iter().find_map(shoal_plan::template_mistake) {
        bail!("{}: {mistake}", file.display());
    }
    Ok(manifest)
}

pub fn validate(file: &Path) -> anyhow::Result<()> {
    let Manifest { jobs, others, unknown } = read(file)?;
    if !unknown.is_empty() {
        bail!(
            "{}: {}\nA cluster fails the job over such a field, unless its Kubernetes is newer than this shoal and has the field",
            file.display(),
            manifest::as_mistakes(&unknown).join("\n")
        );
    }
    for job in jobs {
        let lacks_storage = job.spec.federation.is_some() && job.spec.storage.is_none();
        let but =
            if lacks_storage { " for shoal run; a cluster needs spec.storage too" } else { "" };
        println!("{} {} is valid{but}", job.kind(), job.name_any());
    }
    others.iter().for_each(|kind| println!("A {kind} was not checked"));
    Ok(())
}

/// `spec` lacks only the pod template.
pub fn for_command(name: &str, mut spec: Value, command: &[String]) -> anyhow::Result<TrainingJob> {
    // A template's words are expanded, and these have been through a shell already.
    let command: Vec<_> = command.iter().map(|word| word.replace('$', "$$")).collect();
    spec["workers"]["template"] =
        json!({"spec": {"containers": [{"name": "main", "command": command}]}});
    let job = json!({
        "apiVersion": "shoal.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": spec,
    });
    let checked = manifest::job(job, &mut Vec::new()).map_err(|invalid| invalid.to_string());
    let checked = checked.and_then(|job| shoal_plan::template_mistake(&job).map_or(Ok(job), Err));
    let in_flags =
        |text: String| FLAGS.iter().fold(text, |text, (field, flag)| text.replace(field, flag));
    checked.map_err(|mistake| anyhow::Error::msg(in_flags(mistake)))
}

/// Holds a job whose size was changed to the rules.
pub fn check_change(job: &TrainingJob) -> anyhow::Result<()> {
    let mistakes = manifest::broken_rules(job).into_iter().chain(shoal_plan::template_mistake(job));
    let text = mistakes.collect::<Vec<_>>().join("\n").replace("spec.workers.", "");
    anyhow::ensure!(
        text.is_empty(),
        text.replace("minReplicas", "--min").replace("replicas", "--workers")
    );
    Ok(())
}
