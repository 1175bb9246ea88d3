use std::process::Command;

use serde_json::{Value, json};
use shoal_crds::manifest;

use crate::check_pages;

#[test]
fn every_manifest_is_valid() {
    check_pages(8, |page| page.blocks("yaml").map(check).collect());
}

/// A block that has no `kind` must suit a job or an instance.
fn check(block: &str) -> Result<(), String> {
    let part = manifest::documents(block).map_err(|why| format!("{block}{why}"))?.remove(0);
    if part["kind"].is_string() {
        return validate(block);
    }
    let pod = json!({"spec": {"containers": [{"name": "main", "command": ["true"]}]}});
    let as_job = validate(&whole("TrainingJob", json!({"workers": {"template": pod}}), &part));
    as_job.or_else(|of_job| {
        let spec = json!({"iterations": 1, "cohort": {"size": 10}});
        validate(&whole("FLInstance", spec, &part)).map_err(|of_instance| of_job + &of_instance)
    })
}

fn whole(kind: &str, spec: Value, part: &Value) -> String {
    let mut whole = json!({
        "apiVersion": "shoal.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": "example"},
        "spec": spec,
    });
    lay_over(&mut whole, part);
    whole.to_string()
}

fn lay_over(base: &mut Value, part: &Value) {
    match part.as_object().filter(|_| base.is_object()) {
        Some(fields) => fields.iter().for_each(|(name, part)| lay_over(&mut base[name], part)),
        None => *base = part.clone(),
    }
}

fn validate(text: &str) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut shoal = Command::new(env!("CARGO_BIN_EXE_shoal"));
    let output = shoal.arg("validate").arg(file.path()).output().unwrap();
    let said = || format!("{text}\n{}", String::from_utf8_lossy(&output.stderr));
    output.status.success().then_some(()).ok_or_else(said)
}
