use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use ring::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Version};

use super::PublicKey;
use super::encoding::{pem, short_digest, without_byte_order_mark};
use crate::files;

/// An X.509 certificate that is known to parse.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificate {
    der: CertificateDer<'static>,
    pub subject: String,
    pub dns_names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    pub public_key: PublicKey,
    pub(super) key_identifier: Option<Vec<u8>>,
}

impl Certificate {
    pub(crate) fn from_der(der: &[u8]) -> Result<Self> {
        use x509_parser::extensions::ParsedExtension::SubjectKeyIdentifier;
        let (_, parsed) =
            X509Certificate::from_der(der).map_err(|error| anyhow!("bad certificate: {error}"))?;
        let names =
            parsed.subject_alternative_name().ok().flatten().map_or(&[][..], |san| &san.value.general_names);
        let time =
            |seconds: i64| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0));
        Ok(Self {
            der: der.to_vec().into(),
            subject: parsed.subject().to_string(),
            dns_names: names.iter().filter_map(dns_name).collect(),
            addresses: names.iter().filter_map(address).collect(),
            not_before: time(parsed.validity().not_before.timestamp()),
            not_after: time(parsed.validity().not_after.timestamp()),
            public_key: PublicKey(parsed.public_key().raw.to_vec()),
            key_identifier: parsed.extensions().iter().find_map(|extension| {
                match extension.parsed_extension() {
                    SubjectKeyIdentifier(identifier) => Some(identifier.0.to_vec()),
                    _ => None,
                }
            }),
        })
    }

    /// Every certificate in a PEM bundle. There is at least one.
    pub fn bundle_from_pem(pem: &[u8]) -> Result<Vec<Self>> {
        let bundle = CertificateDer::pem_slice_iter(without_byte_order_mark(pem))
            .map(|der| Self::from_der(&der.map_err(|_| anyhow!("its PEM encoding is damaged"))?))
            .collect::<Result<Vec<_>>>()?;
        ensure!(!bundle.is_empty(), "it holds no PEM certificate");
        Ok(bundle)
    }

    pub fn load_bundle(path: &Path) -> Result<Vec<Self>> {
        Self::bundle_from_pem(&files::read(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The operating system's CAs, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
    pub(crate) fn of_the_system() -> Result<Vec<Self>> {
        let found = rustls_native_certs::load_native_certs().certs;
        ensure!(!found.is_empty(), "this system has no CA bundle");
        Ok(found.iter().filter_map(|der| Self::from_der(der).ok()).collect())
    }

    /// The first certificate in a file: the leaf, if the file holds a chain.
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self::load_bundle(path)?.swap_remove(0))
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn pem(&self) -> String {
        pem("CERTIFICATE", &self.der)
    }

    /// Enough of the SHA-256 to tell certificates apart in a message.
    pub fn fingerprint(&self) -> String {
        short_digest(&self.der)
    }

    pub fn is_valid_at(&self, time: SystemTime) -> bool {
        (self.not_before..=self.not_after).contains(&time)
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        match (X509Certificate::from_der(&self.der), X509Certificate::from_der(&issuer.der)) {
            (Ok((_, this)), Ok((_, issuer))) => {
                this.issuer().as_raw() == issuer.subject().as_raw()
                    && this.verify_signature(Some(issuer.public_key())).is_ok()
            }
            _ => false,
        }
    }

    /// Whether this is a CA, and its own key has signed `message`, as [`super::Authority::sign`] does.
    pub fn is_ca_that_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        // Each kind of key fits only one of these algorithms.
        let algorithms: [&dyn VerificationAlgorithm; 4] = [
            &signature::RSA_PKCS1_2048_8192_SHA256,
            &signature::ECDSA_P256_SHA256_ASN1,
            &signature::ECDSA_P384_SHA384_ASN1,
            &signature::ED25519,
        ];
        let Ok((_, parsed)) = X509Certificate::from_der(&self.der) else { return false };
        let key = &parsed.public_key().subject_public_key.data;
        let verifies = |algorithm| UnparsedPublicKey::new(algorithm, key).verify(message, signature).is_ok();
        // An X.509 version 1 certificate cannot say that it is a CA, and Kubernetes takes it for one.
        (parsed.is_ca() || parsed.version() == X509Version::V1) && algorithms.into_iter().any(verifies)
    }

    /// Whether a SAN matches `host`, a name or an IP address.
    pub fn covers(&self, host: &str) -> bool {
        if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return self.addresses.contains(&address);
        }
        let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}")).unwrap_or_default();
        self.dns_names
            .iter()
            .any(|name| name.eq_ignore_ascii_case(host) || name.eq_ignore_ascii_case(&wildcard))
    }

    pub fn alternative_names(&self) -> Vec<String> {
        self.dns_names.iter().cloned().chain(self.addresses.iter().map(ToString::to_string)).collect()
    }
}

fn dns_name(name: &GeneralName) -> Option<String> {
    if let GeneralName::DNSName(name) = name { Some((*name).into()) } else { None }
}

fn address(name: &GeneralName) -> Option<IpAddr> {
    let GeneralName::IPAddress(bytes) = *name else { return None };
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}
