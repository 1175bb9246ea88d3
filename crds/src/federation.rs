//! An FLInstance as the job that its servers are, which is how the planner and the commands see it.

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shoal_core::{OWNER, Role};

use crate::{FLInstance, FLInstanceSpec, FLInstanceStatus, PodTemplate, TrainingJob};

/// Servers may die often, and lose nothing by it.
const MAX_RESTARTS: u32 = 10;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Federation {
    pub spec: FLInstanceSpec,
    /// The public key that signs the clients' badges, and the servers' port. Whoever runs the job sets them.
    pub authority: String,
    pub port: u16,
}

impl Federation {
    pub fn clients(&self, role: Role) -> Option<(u32, &PodTemplate)> {
        match role {
            Role::Client => {
                self.spec.clients.as_ref().map(|it| (it.replicas.unsigned_abs(), &it.template))
            }
            Role::Owner => Some((1, self.spec.hybrid.as_ref()?.template.as_ref()?)),
            Role::Worker | Role::Server => None,
        }
    }

    pub fn client_name((role, index): (Role, u32)) -> String {
        if role == Role::Owner { OWNER.into() } else { format!("client-{index}") }
    }

    pub fn neighbours(&self) -> Option<usize> {
        self.spec.secure_aggregation.neighbours.map(|count| count.unsigned_abs() as usize)
    }
}

impl From<FLInstance> for TrainingJob {
    fn from(instance: FLInstance) -> Self {
        let (name, spec) = (instance.name_any(), instance.spec);
        let job = json!({
            "workers": {"replicas": spec.servers, "minReplicas": 1, "template": spec.template.clone().unwrap_or(json!({}))},
            "storage": spec.storage,
            // Checkpoints are the record of each iteration's model.
            "checkpoint": {"everySeconds": i32::MAX, "keep": i32::MAX},
            "suspend": spec.suspend,
            "ttlSecondsAfterFinished": spec.ttl_seconds_after_finished,
            "failurePolicy": {"maxRestarts": MAX_RESTARTS},
            "federation": Federation { spec, authority: String::new(), port: 0 },
        });
        let job = Self::new(&name, serde_json::from_value(job).expect("it has a job's fields"));
        let status = instance
            .status
            .map(|it| crate::TrainingJobStatus { rounds: Some(it.rounds), ..it.job });
        Self { metadata: instance.metadata, status, ..job }
    }
}

impl TrainingJob {
    /// What the job stands for, if that is an instance.
    pub fn instance(&self) -> Option<FLInstance> {
        let status = self
            .status
            .clone()
            .map(|mut job| FLInstanceStatus { rounds: job.rounds.take().unwrap_or_default(), job });
        Some(FLInstance {
            metadata: self.metadata.clone(),
            spec: self.spec.federation.as_ref()?.spec.clone(),
            status,
        })
    }

    /// The pods of a client's `role` that it runs itself.
    pub fn clients(&self, role: Role) -> u32 {
        self.spec.federation.as_ref().and_then(|it| it.clients(role)).map_or(0, |(count, _)| count)
    }

    /// The resource that the user made.
    pub fn kind(&self) -> &'static str {
        if self.spec.federation.is_some() { "FLInstance" } else { "TrainingJob" }
    }
}
