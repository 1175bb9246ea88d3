//! What the operator proves itself to etcd with.
//!
//! For the bundled etcd it is its own authority. Certificates follow from the root key and the date
//! alone, so replicas agree on them, and there is nothing to store or to read back.

use std::path::PathBuf;

use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose as Usage,
    IsCa, KeyPair, KeyUsagePurpose,
};
use serde_json::json;
use shoal_transport::Key;
use time::OffsetDateTime;

/// The names in a Secret of the type `kubernetes.io/tls`.
const FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

/// As PEM. An etcd that takes any client needs no identity.
#[derive(Clone, PartialEq)]
pub struct Credentials {
    pub authority: String,
    pub identity: Option<(String, String)>,
}

pub enum Source {
    None,
    /// A mounted Secret, which somebody else renews.
    Folder(PathBuf),
    Issued {
        client: Client,
        root: Key,
        secret: String,
        hosts: Vec<String>,
        renew_seconds: i64,
    },
}

impl Source {
    /// Today's. If they are issued here and are not the `last`, etcd gets them too.
    pub async fn credentials(
        &self,
        last: Option<&Credentials>,
    ) -> anyhow::Result<Option<Credentials>> {
        match self {
            Self::None => Ok(None),
            Self::Folder(folder) => {
                let [authority, certificate, key] =
                    FILES.map(|name| std::fs::read_to_string(folder.join(name)));
                let authority = authority.context("the Secret for etcd has no ca.crt")?;
                Ok(Some(Credentials { authority, identity: certificate.ok().zip(key.ok()) }))
            }
            Self::Issued { client, root, secret, hosts, renew_seconds } => {
                let now = OffsetDateTime::now_utc().unix_timestamp();
                let [authority, certificate, key] = issue(root, hosts, now, *renew_seconds)?;
                let data = json!({FILES[0]: authority, FILES[1]: certificate, FILES[2]: key});
                let new = Credentials { authority, identity: Some((certificate, key)) };
                if last != Some(&new) {
                    let object = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": secret}, "stringData": data});
                    let (secrets, params) = (
                        Api::<Secret>::default_namespaced(client.clone()),
                        PatchParams::apply(crate::NAME).force(),
                    );
                    let written = secrets.patch(secret, &params, &Patch::Apply(object)).await;
                    written.with_context(|| format!("cannot write the Secret {secret}"))?;
                }
                Ok(Some(new))
            }
        }
    }
}

/// In the order of [`FILES`]. Each period has a new key, which is good for the one before and two after.
fn issue(root: &Key, hosts: &[String], now: i64, period: i64) -> anyhow::Result<[String; 3]> {
    let pair = |purpose: &str| KeyPair::try_from(root.derive(purpose).pkcs8());
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "Shoal's authority for etcd");
    (authority.is_ca, authority.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    let authority = CertifiedIssuer::self_signed(authority, pair("etcd authority")?)?;

    let (number, mut member) = (now / period, CertificateParams::new(hosts)?);
    member.distinguished_name.push(DnType::CommonName, "shoal");
    member.not_before = OffsetDateTime::from_unix_timestamp((number - 1) * period)?;
    member.not_after = OffsetDateTime::from_unix_timestamp((number + 3) * period)?;
    member.extended_key_usages = vec![Usage::ServerAuth, Usage::ClientAuth];
    let key = pair(&format!("etcd member {number}"))?;
    Ok([authority.pem(), member.signed_by(&key, &authority)?.pem(), key.serialize_pem()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_agree_and_each_period_has_a_new_key_under_the_same_authority() {
        let root = Key::generate();
        let [first, same, next] =
            [1000, 1099, 1100].map(|now| issue(&root, &["a".into()], now, 100).unwrap());
        assert_eq!((&first, &first[0]), (&same, &next[0]));
        assert!(first[1] != next[1] && first[2] != next[2]);
    }
}
