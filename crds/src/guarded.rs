//! Reading resources so that one which cannot be read spoils neither a list nor a watch.
//!
//! The API server takes templates that are nested deeper than serde_json reads. kube's own guard
//! stumbles over those too, since it first builds a tree.

use std::borrow::Cow;
use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::Resource;
use kube::core::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::json;
use serde_json::value::RawValue;

use crate::{FLInstance, TrainingJob, TrainingJobStatus};

/// The resources that run as jobs.
pub trait JobKind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Into<TrainingJob>
    + DeserializeOwned
    + Clone
    + Debug
    + Send
    + Sync
    + 'static
{
}

impl JobKind for TrainingJob {}
impl JobKind for FLInstance {}

/// A resource of the kind `K`, as a job.
#[derive(Clone, Debug)]
pub struct Guarded<K> {
    /// If it cannot be read, this has only its identity, and a status that says why.
    pub job: TrainingJob,
    pub is_broken: bool,
    kind: std::marker::PhantomData<K>,
}

#[derive(Deserialize)]
struct Remains {
    metadata: Identity,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
}

impl<'de, K: JobKind> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(from)?;
        let (mut job, is_broken) = match serde_json::from_str::<K>(raw.get()) {
            Ok(resource) => (resource.into(), false),
            Err(error) => (stand_in(raw.get(), &error).map_err(D::Error::custom)?, true),
        };
        job.metadata.managed_fields = None;
        Ok(Self { job, is_broken, kind: <_>::default() })
    }
}

fn stand_in(text: &str, error: &serde_json::Error) -> serde_json::Result<TrainingJob> {
    let Remains { metadata: Identity { name, namespace, uid, resource_version } } =
        serde_json::from_str(text)?;
    // The place changes with every write, and so would the status.
    let why = error.to_string().replace("recursion limit exceeded", "it is nested over 128 deep");
    let message = format!(
        "Shoal cannot read this resource: {}",
        why.split(" at line ").next().unwrap_or(&why)
    );
    Ok(TrainingJob {
        metadata: ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() },
        spec: serde_json::from_value(json!({"workers": {"template": {}}}))?,
        status: Some(TrainingJobStatus { message, ..TrainingJobStatus::default() }),
    })
}

impl<K: JobKind> Resource for Guarded<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(of: &()) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &()) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &()) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &()) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.job.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.job.metadata
    }
}
