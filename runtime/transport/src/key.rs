//! Ed25519 keys. The control plane keeps one root key and derives each job's key from it, so it
//! never has to read a job's Secret back.

use std::fmt;
use std::str::FromStr;

use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
pub struct Key(#[serde(with = "hex")] pub(crate) [u8; 32]);

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct PublicKey(#[serde(with = "hex")] pub(crate) [u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("a key must be 64 hexadecimal digits")]
pub struct BadKey;

impl Key {
    /// Known to all. What is derived from it is as secret as the purpose given.
    pub const PUBLIC: Self = Self([0; 32]);

    pub fn generate() -> Self {
        Self(random())
    }

    /// A key that tells nothing about this one, or about those for other purposes.
    #[must_use]
    pub fn derive(&self, purpose: &str) -> Self {
        let parent = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &self.0);
        let tag = ring::hmac::sign(&parent, purpose.as_bytes());
        Self(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair().public_key().as_ref().try_into().expect("Ed25519 keys have 32 bytes"))
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.pair().sign(message).as_ref().into()
    }

    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&self.0).expect("any 32 bytes are a seed")
    }

    /// The secret in DER, as RFC 8410 has it.
    pub fn pkcs8(&self) -> Vec<u8> {
        const PRIVATE_PREFIX: &[u8] =
            b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        [PRIVATE_PREFIX, &self.0].concat()
    }

    /// The secret itself, as text that [`FromStr`] reads.
    pub fn expose(&self) -> String {
        hex::encode(self.0)
    }
}

impl PublicKey {
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, self.0).verify(message, signature).is_ok()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Key {
    type Err = BadKey;

    fn from_str(text: &str) -> Result<Self, BadKey> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| BadKey)
    }
}

impl FromStr for PublicKey {
    type Err = BadKey;

    fn from_str(text: &str) -> Result<Self, BadKey> {
        text.parse().map(|Key(bytes)| Self(bytes))
    }
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .expect("Linux always has random numbers");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Running pods hold keys that an earlier operator derived, so the derivation may never change.
    #[test]
    fn derivation_is_pinned() {
        let root: Key = "01".repeat(32).parse().unwrap();
        assert_eq!(
            root.derive("job a").expose(),
            "ddfd8e60bcd39d7e6adc59e6722d480845d995479cba4e3ff81d88b228e0f260"
        );
        assert_eq!(format!("{root:?}"), "Key(..)");
    }
}
