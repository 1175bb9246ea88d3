//! Reading a manifest as `kubectl apply` would, with no cluster.
//!
//! YAML goes through serde-saphyr, as in kube, because serde_yaml is archived.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

use crate::{FLInstance, PodTemplate, TrainingJob};

/// What is wrong with a manifest, a line for each mistake.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Invalid(pub Vec<String>);

#[derive(Default)]
pub struct Manifest {
    pub jobs: Vec<TrainingJob>,
    /// The kinds of the file's other documents.
    pub others: Vec<String>,
    /// Fields of pod templates that this release does not know. A newer cluster may.
    pub unknown: Vec<String>,
}

pub fn documents(text: &str) -> Result<Vec<Value>, Invalid> {
    let mut options = serde_saphyr::Options::default();
    options.legacy_octal_numbers = true; // Kubernetes reads file modes such as 0755 that way.
    let mut documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| {
            let text = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            one(text.trim_start_matches("error: ").to_owned())
        })?;
    documents.iter_mut().for_each(drop_nulls);
    // `kubectl get` puts several in a list.
    let unlisted =
        |mut document: Value| match (document["kind"] == "List", document.get_mut("items")) {
            (true, Some(Value::Array(items))) => std::mem::take(items),
            _ => vec![document],
        };
    Ok(documents.into_iter().flat_map(unlisted).collect())
}

pub fn to_yaml(document: &impl serde::Serialize) -> String {
    serde_saphyr::to_string(document).expect("it is plain data")
}

pub fn parse(text: &str) -> Result<Manifest, Invalid> {
    let mut manifest = Manifest::default();
    for document in documents(text)? {
        match (document["kind"].as_str(), document["apiVersion"].as_str()) {
            (Some("TrainingJob" | "FLInstance"), _) => {
                manifest.jobs.push(job(document, &mut manifest.unknown)?)
            }
            (Some("PyTorchJob"), _) => {
                return Err(one(
                    "kind: `shoal convert` turns a PyTorchJob into a TrainingJob".into()
                ));
            }
            (Some(kind), Some(version)) if !version.starts_with("shoal.dev") => {
                manifest.others.push(kind.into());
            }
            (Some(kind), Some(_)) => {
                return Err(one(format!(
                    "kind: {kind:?} should be \"TrainingJob\" or \"FLInstance\""
                )));
            }
            _ => return Err(one("apiVersion and kind: every document needs both".into())),
        }
    }
    if manifest.jobs.is_empty() {
        return Err(one("there is no TrainingJob or FLInstance in it".into()));
    }
    Ok(manifest)
}

pub fn as_mistakes(unknown: &[String]) -> Vec<String> {
    unknown.iter().map(|field| format!("{field}: unknown field")).collect()
}

/// Checks one TrainingJob or FLInstance. Unknown fields of its pod templates are added to `unknown`.
pub fn job(mut document: Value, unknown: &mut Vec<String>) -> Result<TrainingJob, Invalid> {
    drop_nulls(&mut document);
    let version = TrainingJob::api_version(&());
    if document["apiVersion"] != *version {
        return Err(one(format!("apiVersion: {} should be {version:?}", document["apiVersion"])));
    }
    let mut ignored = Vec::new();
    let job = if document["kind"] == "FLInstance" {
        typed::<FLInstance>(&document, "", &mut ignored).map(TrainingJob::from)
    } else {
        let own = document["spec"].as_object_mut().and_then(|spec| spec.remove("federation"));
        ignored.extend(own.map(|_| "spec.federation".into()));
        typed(&document, "", &mut ignored)
    };
    ignored.retain(|field| field != "apiVersion" && field != "kind");
    let mut mistakes = as_mistakes(&ignored);
    match &job {
        Err(mistake) => mistakes.push(mistake.clone()),
        Ok(job) => {
            mistakes.extend(name_mistake(job));
            // The rules read the templates, and so wait until those have the right shape.
            let mut are_sound = true;
            for (field, template, needs_containers) in templates(job) {
                match typed::<PodTemplateSpec>(template, &format!("{field}."), unknown) {
                    Ok(_) if needs_containers && !template["spec"]["containers"].is_array() => {
                        are_sound = false;
                        mistakes.push(format!("{field}.spec.containers: required"));
                    }
                    Ok(template) => mistakes.extend(quantity_mistakes(field, &template)),
                    Err(mistake) => {
                        are_sound = false;
                        mistakes.push(mistake);
                    }
                }
            }
            mistakes.extend(are_sound.then(|| broken_rules(job)).into_iter().flatten());
        }
    }
    // A misspelt field may be why a rule is broken.
    if !mistakes.is_empty() {
        mistakes.extend(as_mistakes(unknown));
    }
    job.ok().filter(|_| mistakes.is_empty()).ok_or(Invalid(mistakes))
}

pub fn broken_rules(job: &TrainingJob) -> Vec<String> {
    let checked =
        job.instance().map_or_else(|| job.validate_cel(), |instance| instance.validate_cel());
    checked.err().into_iter().flat_map(|all| all.into_vec()).map(|rule| rule.to_string()).collect()
}

/// Each with its field, and whether it runs a program of the user's.
fn templates(job: &TrainingJob) -> impl Iterator<Item = (&'static str, &Value, bool)> {
    let instance = job.spec.federation.as_ref().map(|it| &it.spec);
    let servers = [
        (
            "spec.embedding.template",
            job.spec.embedding.as_ref().and_then(|it| it.template.as_ref()),
        ),
        ("spec.template", instance.and_then(|it| it.template.as_ref())),
    ];
    let programs: [(_, Option<&PodTemplate>); 3] = [
        ("spec.workers.template", instance.is_none().then_some(&job.spec.workers.template)),
        ("spec.clients.template", instance.and_then(|it| Some(&it.clients.as_ref()?.template))),
        ("spec.hybrid.template", instance.and_then(|it| it.hybrid.as_ref()?.template.as_ref())),
    ];
    let servers =
        servers.into_iter().filter_map(|(field, template)| Some((field, template?, false)));
    servers.chain(
        programs.into_iter().filter_map(|(field, template)| Some((field, &template?.0, true))),
    )
}

fn typed<T: DeserializeOwned>(
    value: &Value,
    prefix: &str,
    ignored: &mut Vec<String>,
) -> Result<T, String> {
    let mut note = |path: Path<'_>| ignored.push(format!("{prefix}{}", &spelled(&path)[1..]));
    serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note)).map_err(
        |error| {
            let reason =
                error.inner().to_string().replace("expected i32", "expected a whole number");
            let hint =
                if reason.ends_with("expected a string") { " (put it in quotes)" } else { "" };
            format!("{prefix}{}: {reason}{hint}", error.path()).trim_start_matches(".: ").to_owned()
        },
    )
}

/// As Kubernetes writes a path, with a dot in front.
fn spelled(path: &Path<'_>) -> String {
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", spelled(parent)),
        Path::Map { parent, key } => format!("{}.{key}", spelled(parent)),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => spelled(parent),
    }
}

/// The API server's own refusal names neither the field nor the value.
fn quantity_mistakes(field: &str, template: &PodTemplateSpec) -> Vec<String> {
    const UNITS: [&str; 16] =
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "n", "u", "m", "k", "M", "G", "T", "P", "E", ""];
    let is_number = |text: &str| text.parse().is_ok_and(f64::is_finite);
    let mut mistakes = Vec::new();
    for (at, container) in template.spec.iter().flat_map(|spec| &spec.containers).enumerate() {
        let resources = container.resources.clone().unwrap_or_default();
        for (kind, amounts) in [("limits", resources.limits), ("requests", resources.requests)] {
            for (name, Quantity(amount)) in amounts.into_iter().flatten() {
                if !UNITS.iter().any(|unit| amount.strip_suffix(unit).is_some_and(is_number)) {
                    let field = format!("{field}.spec.containers[{at}].resources.{kind}.{name}");
                    mistakes.push(format!(
                        "{field}: {amount:?} is not a quantity, such as 500m, 2 or 4Gi"
                    ));
                }
            }
        }
    }
    mistakes
}

fn name_mistake(job: &TrainingJob) -> Option<String> {
    let generated = job.metadata.generate_name.as_ref().map(|prefix| format!("{prefix}x"));
    let Some(name) = job.metadata.name.clone().or(generated) else {
        return Some("metadata.name: required".into());
    };
    let is_label = |label: &str| {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty() && label.bytes().all(allowed) && label.trim_matches('-') == label
    };
    (name.len() > 253 || !name.split('.').all(is_label)).then(|| {
        format!(
            "metadata.name: {name:?} must be at most 253 lower-case letters, digits, '-' and '.', \
             and begin and end with a letter or a digit"
        )
    })
}

/// The API server treats a null field as an absent one.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn one(mistake: String) -> Invalid {
    Invalid(vec![mistake])
}

#[test]
fn a_misspelt_field_is_named_beside_the_rule_that_it_breaks() {
    let text = "{apiVersion: shoal.dev/v1alpha1, kind: TrainingJob, metadata: {name: a}, \
                spec: {workers: {template: {spec: {containers: [{name: b, comand: [c]}]}}}}}";
    let why = parse(text).err().unwrap().to_string();
    assert!(why.contains("needs a command") && why.contains("comand: unknown field"), "{why}");
}
