//! Embedding servers: their pods, their status, and when to add one.

use serde_json::json;
use shoal_control::TableView;
use shoal_core::{Figure, Role};
use shoal_crds::{EmbeddingStatus, PodTemplate, TrainingJob};

use crate::edit::{default, set};
use crate::names;

/// Past these thousandths of its memory, a server is short of it.
const SHORT_OF_MEMORY: u64 = 800;
/// Time for a drained server to hand its shards on.
const GRACE_SECONDS: u32 = 300;

pub fn template(job: &TrainingJob, role: Role) -> PodTemplate {
    if let Some(federation) = &job.spec.federation {
        let own = federation.clients(role).map(|(_, template)| template.clone());
        return own.unwrap_or_else(|| crate::federation::server_template(job, federation));
    }
    let workers = &job.spec.workers.template;
    let Some(embedding) = job.spec.embedding.as_ref().filter(|_| role == Role::Server) else {
        return workers.clone();
    };
    let mut pod = embedding.template.clone().unwrap_or_default();
    default(&mut pod, &["spec", "containers"], json!([{}]));
    if let Some(main) = pod.pointer_mut("/spec/containers/0") {
        set(main, &["command"], json!(["shoal", "serve"]));
        if let Some(memory) = embedding.memory_mib {
            default(main, &["resources"], json!({"requests": {"memory": format!("{memory}Mi")}}));
        }
    }
    // Servers read and write the same storage as the workers.
    for field in ["securityContext", "serviceAccountName", "imagePullSecrets"] {
        if let Some(theirs) = workers.0["spec"].get(field) {
            default(&mut pod, &["spec", field], theirs.clone());
        }
    }
    let siblings = json!({names::JOB_LABEL: names::job_label(job), names::ROLE_LABEL: role.name()});
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": siblings}});
    let apart = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]});
    default(&mut pod, &["spec", "affinity", "podAntiAffinity"], apart);
    default(&mut pod, &["spec", "terminationGracePeriodSeconds"], GRACE_SECONDS);
    PodTemplate(pod)
}

/// Nothing for a job that has neither servers nor tables.
pub(crate) fn status(job: &TrainingJob, view: &TableView) -> Option<EmbeddingStatus> {
    let (spec, figures, servers) = (job.spec.embedding.as_ref(), &view.figures, job.servers());
    let old = job.status.as_ref().and_then(|status| status.embedding.clone());
    if spec.is_none() && figures[Figure::Copies] == 0 {
        return old;
    }
    let is_settled =
        figures[Figure::Servers] == u64::from(servers) && figures[Figure::MovingShards] == 0;
    let may_grow = spec.and_then(|spec| spec.max_servers).is_some_and(|most| most > servers as i32);
    let grows = may_grow && is_settled && figures[Figure::Fullest] > SHORT_OF_MEMORY;
    let mut status = EmbeddingStatus {
        servers: servers as i32 + i32::from(grows),
        specified_servers: spec.map_or(0, |spec| spec.servers),
        ready_servers: view.servers as i32,
        error: view.trouble.clone(),
        ..old.unwrap_or_default()
    };
    // Workers that have just started, or have gone, know less than the status does.
    if figures[Figure::Copies] > 0 {
        let signed = |figure| i64::try_from(figures[figure]).unwrap_or(i64::MAX);
        (status.copies, status.moving_shards) =
            (signed(Figure::Copies) as i32, signed(Figure::MovingShards) as i32);
        (status.rows, status.memory_bytes) = (signed(Figure::Rows), signed(Figure::MemoryBytes));
        status.disk_bytes = signed(Figure::DiskBytes);
    }
    Some(status)
}

/// The part whose change is worth a write at once, with the rest as in `old`.
pub(crate) fn without_progress(new: &EmbeddingStatus, old: &EmbeddingStatus) -> EmbeddingStatus {
    let EmbeddingStatus { rows, memory_bytes, disk_bytes, .. } = *old;
    EmbeddingStatus { rows, memory_bytes, disk_bytes, ..new.clone() }
}
