//! The key that all others are derived from. The operator makes it, not the chart, because tools
//! that render a chart offline would make a new one at every sync.

use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use shoal_transport::Key;

const FIELD: &str = "key";

pub async fn obtain(client: &Client, name: &str) -> anyhow::Result<Key> {
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let new = Secret {
        metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
        immutable: Some(true),
        string_data: Some([(FIELD.into(), Key::generate().expose())].into()),
        ..Secret::default()
    };
    // It is read first, since a full quota refuses even a Secret that exists.
    let secret = match secrets.get_opt(name).await.transpose() {
        Some(found) => found,
        None => match secrets.create(&PostParams::default(), &new).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => secrets.get(name).await,
            created => created,
        },
    };
    let secret = secret.with_context(|| format!("cannot create or read the Secret {name}"))?;
    let bytes = secret.data.and_then(|mut data| data.remove(FIELD)).unwrap_or_default();
    String::from_utf8_lossy(&bytes.0)
        .trim()
        .parse()
        .with_context(|| format!("the Secret {name} is damaged"))
}
