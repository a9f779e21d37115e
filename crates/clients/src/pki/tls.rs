//! TLS client settings that accept the certificates which Go programs accept.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
pub use rustls::ClientConfig;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::{Certificate, Identity};

/// Which server certificates to accept.
#[derive(Debug, Clone)]
pub enum Trust {
    /// Certificates signed by one of these CAs, for the host that was dialled.
    Roots(Vec<Certificate>),
    /// Certificates signed by one of these CAs, for any name. A port-forward has chosen the server already.
    RootsForAnyName(Vec<Certificate>),
    /// Any server: for looking at a certificate, or when a kubeconfig asks for it.
    Anyone,
}

pub fn client_config(trust: &Trust, identity: Option<&Identity>) -> Result<ClientConfig> {
    config_with(trust, identity, Arc::default())
}

fn config_with(
    trust: &Trust,
    identity: Option<&Identity>,
    presented: Arc<Presented>,
) -> Result<ClientConfig> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(trust, provider, presented)?));
    Ok(match identity {
        None => builder.with_no_client_auth(),
        Some(Identity { chain, key }) => {
            // The usual constructor refuses X.509 version 1, which etcd takes from clients.
            let chain = chain.iter().map(|certificate| certificate.der().clone()).collect();
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(
                chain,
                key.0.clone(),
            ))))
        }
    })
}

/// Completes a handshake on a new connection, sends nothing, and gives the server's certificate.
pub async fn served_certificate(host: &str, port: u16, timeout: Duration) -> Result<Certificate> {
    let host = host.trim_matches(['[', ']']);
    served_for(host, (host, port), timeout).await
}

/// Like [`served_certificate`], with `name` as the TLS server name.
pub async fn served_for(name: &str, (host, port): (&str, u16), timeout: Duration) -> Result<Certificate> {
    let presented = Arc::<Presented>::default();
    let connector =
        tokio_rustls::TlsConnector::from(Arc::new(config_with(&Trust::Anyone, None, presented.clone())?));
    let handshake = async {
        let socket = tokio::net::TcpStream::connect((host, port)).await?;
        match connector.connect(ServerName::try_from(name.to_owned())?, socket).await {
            Ok(mut stream) => _ = tokio::io::AsyncWriteExt::shutdown(&mut stream).await,
            // With TLS 1.2, a server that wants a client certificate fails the handshake itself.
            Err(_) if presented.get().is_some() => {}
            Err(error) => return Err(error.into()),
        }
        Certificate::from_der(presented.get().context("the server showed no certificate")?)
    };
    tokio::time::timeout(timeout, handshake).await.map_err(|_| NoAnswer)?
}

/// A handshake has timed out, and was neither refused nor reset.
#[derive(Debug, thiserror::Error)]
#[error("no answer")]
pub struct NoAnswer;

/// The first certificate that a server has presented.
type Presented = OnceLock<CertificateDer<'static>>;

#[derive(Debug)]
struct Verifier {
    presented: Arc<Presented>,
    standard: Option<Arc<WebPkiServerVerifier>>,
    roots: Vec<Certificate>,
    any_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(trust: &Trust, provider: Arc<CryptoProvider>, presented: Arc<Presented>) -> Result<Self> {
        let algorithms = provider.signature_verification_algorithms;
        let (mut standard, mut trusted) = (None, Vec::new());
        if let Trust::Roots(roots) | Trust::RootsForAnyName(roots) = trust {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().map(|root| root.der().clone()));
            let verifier = WebPkiServerVerifier::builder_with_provider(store.into(), provider).build();
            standard = Some(verifier.context("there is no usable CA certificate")?);
            trusted.clone_from(roots);
        }
        let any_name = matches!(trust, Trust::RootsForAnyName(_));
        Ok(Self { presented, standard, roots: trusted, any_name, algorithms })
    }

    /// Hand-made etcd certificates often say CA:TRUE, which Go allows a server and webpki does not.
    fn is_trusted_ca_serving(&self, der: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
        let now = SystemTime::now();
        Certificate::from_der(der).is_ok_and(|server| {
            let is_issuer =
                |root: &Certificate| *root == server || (root.is_valid_at(now) && server.is_signed_by(root));
            server.is_valid_at(now)
                && (self.any_name || server.covers(&name.to_str()))
                && self.roots.iter().any(is_issuer)
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.presented.get_or_init(|| server.clone().into_owned());
        let Some(standard) = &self.standard else { return Ok(ServerCertVerified::assertion()) };
        match standard.verify_server_cert(server, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if cause.to_string().contains("CaUsedAsEndEntity")
                    && self.is_trusted_ca_serving(server, name) =>
            {
                Ok(ServerCertVerified::assertion())
            }
            // The name is checked last, so the chain is sound.
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.any_name => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
