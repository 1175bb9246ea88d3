//! TLS 1.3 in which both ends prove a raw public key (RFC 7250). There are no certificates, so
//! nothing expires and no name is checked: the key is the identity.

use std::fmt;
use std::sync::Arc;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring as backend, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ClientConfig, CommonState, DigitallySignedStruct};
use rustls::{DistinguishedName, Error, ServerConfig, SignatureScheme};

use crate::{Key, PublicKey};

// The DER that goes before an Ed25519 key's 32 bytes (RFC 8410).
const PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

pub fn client(own: &Key, server: PublicKey) -> Arc<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the provider has TLS 1.3 suites")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier(Box::new(move |key| *key == server))))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(identity(own))));
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config)
}

pub fn server(
    own: &Key,
    admits: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the provider has TLS 1.3 suites")
        .with_client_cert_verifier(Arc::new(Verifier(Box::new(admits))))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity(own))));
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

/// rustls wants a name for the server, though none is checked.
pub fn server_name() -> ServerName<'static> {
    ServerName::IpAddress(std::net::Ipv4Addr::UNSPECIFIED.into())
}

/// The key that the far end proved in a finished handshake.
pub fn peer_key(connection: &CommonState) -> Option<PublicKey> {
    public_key(connection.peer_certificates()?.first()?)
}

/// kube makes its own TLS settings, and rustls must first be told whose cryptography they use.
#[allow(deprecated)] // As for `provider`.
pub fn set_default_provider() {
    let _ = backend::default_provider().install_default();
}

/// AWS-LC seals records twice as fast as ring where there is AVX-512. The rest is ring's, though
/// rustls frowns on it, because AWS-LC takes 35 ms to draw a process's first random number.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..backend::default_provider() })
}

fn identity(key: &Key) -> Arc<CertifiedKey> {
    let private = PrivatePkcs8KeyDer::from(key.pkcs8());
    let signer = backend::sign::any_eddsa_type(&private).expect("the prefix makes valid PKCS #8");
    Arc::new(CertifiedKey::new(vec![[PUBLIC_PREFIX, &key.public().0].concat().into()], signer))
}

fn public_key(der: &[u8]) -> Option<PublicKey> {
    der.strip_prefix(PUBLIC_PREFIX)?.try_into().ok().map(PublicKey)
}

struct Verifier(Box<dyn Fn(&PublicKey) -> bool + Send + Sync>);

impl Verifier {
    fn admit(&self, der: &[u8]) -> Result<(), Error> {
        match public_key(der) {
            Some(key) if self.0(&key) => Ok(()),
            _ => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier")
    }
}

/// The methods that rustls's client and server verifiers have in common.
macro_rules! raw_key_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &(**key).into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    raw_key_signatures!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.admit(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Verifier {
    raw_key_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.admit(key).map(|()| ClientCertVerified::assertion())
    }
}
