//! `shoal convert`. Each field is taken out of the PyTorchJob as it is dealt with, and what is left is named.

mod command;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use shoal_crds::manifest;

/// Turn a Kubeflow PyTorchJob into a TrainingJob, and name what cannot be carried over
#[derive(clap::Args)]
pub struct Arguments {
    /// The manifest, or - for standard input
    file: PathBuf,
    /// The image's entrypoint, for a container that has no command
    #[arg(last = true)]
    entrypoint: Vec<String>,
}

pub fn run(Arguments { file, entrypoint }: &Arguments) -> anyhow::Result<()> {
    let converted =
        convert(&crate::manifest::text(file)?, entrypoint, |note| eprintln!("shoal: {note}"));
    let converted = converted.with_context(|| file.display().to_string())?;
    Ok(std::io::stdout().write_all(converted.as_bytes())?)
}

/// The same documents, with a TrainingJob for each PyTorchJob. `note` hears what was not carried over.
pub fn convert(
    text: &str,
    entrypoint: &[String],
    mut note: impl FnMut(String),
) -> anyhow::Result<String> {
    let mut documents = manifest::documents(text)?;
    ensure!(
        documents.iter().any(|it| it["kind"] == "PyTorchJob"),
        "it has no document of kind PyTorchJob"
    );
    for document in documents.iter_mut().filter(|it| it["kind"] == "PyTorchJob") {
        let name = document["metadata"]["name"].as_str().unwrap_or("PyTorchJob").to_owned();
        let mut source = Source { left: document.take(), notes: Vec::new() };
        *document = source.convert(entrypoint).with_context(|| name.clone())?;
        source.notes.iter().for_each(|text| note(format!("{name}: {text}")));
    }
    let texts: Vec<_> = documents.iter().map(manifest::to_yaml).collect();
    Ok(texts.join("---\n"))
}

struct Source {
    left: Value,
    notes: Vec<String>,
}

impl Source {
    fn take(&mut self, path: &str) -> Value {
        self.left
            .pointer_mut(&format!("/{}", path.replace('.', "/")))
            .map(Value::take)
            .unwrap_or_default()
    }

    /// From `spec.runPolicy`, or where older manifests have it.
    fn policy(&mut self, field: &str) -> Value {
        let places = [format!("spec.runPolicy.{field}"), format!("spec.{field}")];
        first(places.map(|path| self.take(&path)))
    }

    fn convert(&mut self, entrypoint: &[String]) -> anyhow::Result<Value> {
        let (replicas, restart, mut template) = self.replicas()?;
        let processes = first(
            ["spec.nprocPerNode", "spec.elasticPolicy.nProcPerNode"].map(|path| self.take(path)),
        );
        let processes = command::adapt(&mut template, entrypoint, &processes, &mut self.notes)?;
        let mut failure = json!({"maxRestarts": first([self.take("spec.elasticPolicy.maxRestarts"), self.policy("backoffLimit")])});
        match restart.as_str() {
            Some("Never") if failure["maxRestarts"].is_null() => failure["maxRestarts"] = 0.into(),
            Some("ExitCode") => {
                failure["rules"] = json!([{"action": "Fail", "reasons": ["Error"]}])
            }
            _ => {}
        }
        if failure["maxRestarts"].is_null() {
            self.notes.push(
                "it had no limit on restarts; failurePolicy.maxRestarts is 3 unless you set it"
                    .into(),
            );
        }
        if !self.take("spec.elasticPolicy").is_null() {
            self.notes.push(format!(
                "spec.elasticPolicy is not carried over: an unchanged program runs on exactly {replicas} pods, \
                 until `kubectl scale` changes that. With shoal.torch.Trainer, set workers.minReplicas"
            ));
        }
        let spec = json!({
            "scheduling": self.scheduling(&mut template),
            "workers": {"replicas": replicas, "processesPerPod": processes, "template": template},
            "failurePolicy": failure,
            "suspend": self.policy("suspend"),
            "activeDeadlineSeconds": self.policy("activeDeadlineSeconds"),
            "ttlSecondsAfterFinished": self.policy("ttlSecondsAfterFinished"),
        });
        let mut job =
            json!({"apiVersion": "shoal.dev/v1alpha1", "kind": "TrainingJob", "spec": spec});
        // Kueue admits a PyTorchJob by clearing this, and a TrainingJob through its pods.
        if self.left["metadata"]["labels"]["kueue.x-k8s.io/queue-name"].is_string() {
            job["spec"]["suspend"].take();
        }
        for field in ["name", "generateName", "namespace", "labels", "annotations"] {
            job["metadata"][field] = self.take(&format!("metadata.{field}"));
        }
        job.pointer_mut("/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration")
            .map(Value::take);
        if self.policy("cleanPodPolicy").as_str().is_some_and(|it| it != "None") {
            self.notes.push("cleanPodPolicy is not carried over: a finished job keeps its stopped pods until ttlSecondsAfterFinished".into());
        }
        let mut left = BTreeSet::new();
        differences("spec", &self.left["spec"], &Value::Null, &mut left);
        self.notes.extend(left.into_iter().map(|field| format!("{field} is not carried over")));

        manifest::drop_nulls(&mut job);
        let checked = manifest::job(job.clone(), &mut Vec::new())
            .context("the TrainingJob would be invalid")?;
        if let Some(mistake) = shoal_plan::template_mistake(&checked) {
            bail!("the TrainingJob would be invalid: {mistake}");
        }
        Ok(job)
    }

    /// Their count, their restart policy and their one template.
    fn replicas(&mut self) -> anyhow::Result<(u64, Value, Value)> {
        let specs = self.left["spec"]["pytorchReplicaSpecs"]
            .as_object()
            .context("it has no spec.pytorchReplicaSpecs")?;
        // Kubeflow takes the roles in any letter case.
        let roles = ["worker", "master"]
            .map(|role| specs.keys().find(|key| key.eq_ignore_ascii_case(role)).cloned());
        let (mut count, mut found) = (0, Vec::new());
        for role in roles.into_iter().flatten() {
            let [replicas, restart, mut template] = ["replicas", "restartPolicy", "template"]
                .map(|field| self.take(&format!("spec.pytorchReplicaSpecs.{role}.{field}")));
            let replicas = first([replicas, 1.into()])
                .as_u64()
                .with_context(|| format!("{role}.replicas is not a whole number"))?;
            let containers = template.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
            let containers =
                containers.filter(|all| !all.is_empty() && all.iter().all(Value::is_object));
            containers
                .with_context(|| format!("{role} has no template.spec.containers"))?
                .sort_by_key(|it| it["name"] != "pytorch");
            template["spec"]["restartPolicy"].take();
            count = replicas.saturating_add(count);
            found.extend(
                (replicas > 0).then(|| json!({"restartPolicy": restart, "template": template})),
            );
        }
        if let [worker, master] = &found[..] {
            let mut fields = BTreeSet::new();
            differences("Master", master, worker, &mut fields);
            self.notes.extend(
                fields.into_iter().map(|field| {
                    format!("{field} is not carried over: every pod is like the Worker")
                }),
            );
        }
        let own = found.first_mut().context("it has neither a Master nor a Worker")?;
        Ok((count, own["restartPolicy"].take(), own["template"].take()))
    }

    fn scheduling(&mut self, template: &mut Value) -> Value {
        let [queue, class] = ["queue", "priorityClass"]
            .map(|field| self.policy(&format!("schedulingPolicy.{field}")));
        let pod = &mut template["spec"];
        pod["priorityClassName"] = first([pod["priorityClassName"].take(), class]);
        match pod["schedulerName"].as_str().unwrap_or_default() {
            name if name == "volcano" || !queue.is_null() => {
                json!({"gang": "Volcano", "queue": queue})
            }
            name if name.contains("scheduler-plugins") => json!({"gang": "Coscheduling"}),
            _ => Value::Null,
        }
    }
}

fn first<const N: usize>(values: [Value; N]) -> Value {
    values.into_iter().find(|value| !value.is_null()).unwrap_or_default()
}

/// The paths at which two values differ.
fn differences(path: &str, one: &Value, other: &Value, found: &mut BTreeSet<String>) {
    match (one, other) {
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
            for key in [one, other]
                .into_iter()
                .filter_map(Value::as_object)
                .flat_map(|it| it.keys())
                .collect::<BTreeSet<_>>()
            {
                differences(&format!("{path}.{key}"), &one[key], &other[key], found);
            }
        }
        (Value::Array(ones), Value::Array(others))
            if ones.len() == others.len() && path.ends_with("ontainers") =>
        {
            (0..ones.len()).for_each(|at| {
                differences(&format!("{path}[{at}]"), &ones[at], &others[at], found)
            });
        }
        _ => found.extend((one != other).then(|| path.into())),
    }
}
