//! Who a client is. An instance's *authority* signs each client's name and key, and no server has it.

use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use shoal_core::env;
use shoal_transport::{Key, PublicKey};

use crate::Error;
use crate::messages::encode;

const FORMAT: u32 = 1;

/// What proves the servers to their clients, from the key of their job.
pub fn server_key(job: &Key) -> Key {
    job.derive("federated servers")
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Badge {
    pub name: String,
    pub key: PublicKey,
    pub signature: Bytes,
}

impl Badge {
    pub fn is_from(&self, authority: &PublicKey) -> bool {
        authority.has_signed(&encode(&("badge", &self.name, self.key)), &self.signature)
    }
}

/// What a client insists on, whatever the servers say.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Safeguards {
    /// It uploads only under masks, into a sum of at least so many.
    pub least_updates: usize,
    pub neighbours: Option<usize>,
}

/// Makes credentials. It holds the authority's secret.
#[derive(Clone, Deserialize, Serialize)]
pub struct Issuer {
    pub authority: Key,
    pub servers: PublicKey,
}

impl Issuer {
    /// `job_key` is the control plane's. No job has the UID that the authority's key comes from.
    pub fn derive(uid: &str, job_key: impl Fn(&str) -> Key) -> Self {
        Self {
            authority: job_key(&format!("{uid} authority")),
            servers: server_key(&job_key(uid)).public(),
        }
    }

    /// For a client that the instance runs itself. Whoever could lower its safeguards could replace its program.
    pub fn enroll_inside(
        &self,
        name: &str,
        url: &str,
        is_masked: bool,
        neighbours: Option<usize>,
    ) -> Credentials {
        let masking = is_masked.then_some(Safeguards { least_updates: 3, neighbours });
        Credentials { is_inside: true, ..self.enroll(name, url, masking) }
    }

    /// `masking` is absent for an instance that has secure aggregation off.
    pub fn enroll(&self, name: &str, url: &str, masking: Option<Safeguards>) -> Credentials {
        let key = Key::generate();
        Credentials {
            format: FORMAT,
            client: name.into(),
            url: url.into(),
            is_inside: false,
            masking,
            servers: self.servers,
            authority: self.authority.public(),
            signature: hex::encode(self.authority.sign(&encode(&("badge", name, key.public())))),
            key,
        }
    }
}

/// A credentials file. It holds the client's secret key.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    format: u32,
    pub client: String,
    pub url: String,
    /// It runs beside the servers, and uses no proxy.
    pub is_inside: bool,
    pub masking: Option<Safeguards>,
    pub servers: PublicKey,
    pub authority: PublicKey,
    signature: String,
    pub key: Key,
}

impl Credentials {
    /// Those that Shoal gives the clients that it starts.
    pub fn from_env() -> Result<Self, Error> {
        let text = env::read::<String>(env::CREDENTIALS).map_err(|_| {
            Error::Invalid("an FLInstance did not start this process, so it needs the file that `shoal enroll` writes".into())
        })?;
        Self::parse(&text).map_err(|why| Error::Invalid(format!("{}: {why}", env::CREDENTIALS)))
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        text.and_then(|text| Self::parse(&text)).map_err(|why| {
            Error::Invalid(format!("cannot read the credentials {}: {why}", path.display()))
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        let fields: serde_json::Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| format!("it is not what `shoal enroll` writes: {error}"))?;
        if fields["format"] != FORMAT {
            return Err(format!(
                "it has format {}, and this release reads {FORMAT}",
                fields["format"]
            ));
        }
        let credentials: Self =
            serde_json::from_value(fields).map_err(|error| error.to_string())?;
        let is_whole = credentials.badge().is_from(&credentials.authority);
        is_whole.then_some(credentials).ok_or("its name or its key has been changed".into())
    }

    pub fn expose(&self) -> String {
        serde_json::to_string_pretty(self).expect("it is plain data") + "\n"
    }

    pub(crate) fn badge(&self) -> Badge {
        let signature = hex::decode(&self.signature).unwrap_or_default().into();
        Badge { name: self.client.clone(), key: self.key.public(), signature }
    }
}

#[test]
fn a_file_of_format_1_opens_however_it_was_saved_unless_it_was_changed() {
    // Its key opens nothing: the instance is long gone.
    let text = include_str!("../tests/site-1.shoal");
    assert!(Credentials::parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).is_ok());
    assert!(Credentials::parse(&text.replace("north", "south")).is_err());
}
