use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyPair, KeyUsagePurpose,
};
use rustls::SignatureScheme;
use rustls::sign::Signer;

use super::{Certificate, PrivateKey};

/// A new machine's clock may run ahead of the servers that verify its certificate.
const BACKDATING: Duration = Duration::from_secs(3600);

/// A certificate chain, leaf first, with the leaf's key.
#[derive(Debug, Clone)]
pub struct Identity {
    pub(super) chain: Vec<Certificate>,
    pub(super) key: PrivateKey,
}

impl Identity {
    pub fn from_pem(certificates: &[u8], key: &[u8]) -> Result<Self> {
        Self::new(Certificate::bundle_from_pem(certificates)?, PrivateKey::from_pem(key)?)
    }

    pub fn load(certificates: &Path, key: &Path) -> Result<Self> {
        Self::new(Certificate::load_bundle(certificates)?, PrivateKey::load(key)?)
            .with_context(|| format!("cannot use {} with {}", certificates.display(), key.display()))
    }

    fn new(chain: Vec<Certificate>, key: PrivateKey) -> Result<Self> {
        ensure!(chain[0].public_key == key.public_key(), "the key does not belong to the certificate");
        Ok(Self { chain, key })
    }

    pub fn certificate(&self) -> &Certificate {
        &self.chain[0]
    }
}

/// A CA with its key.
#[derive(Debug, Clone)]
pub struct Authority {
    bundle: Vec<Certificate>,
    /// The certificate in the bundle to which the key belongs.
    signer: Certificate,
    key: PrivateKey,
}

/// A signed certificate and its key. It has no `Debug`, so that the key cannot reach a log.
pub struct Issued {
    pub certificate_pem: String,
    pub key_pem: String,
}

impl Issued {
    pub fn identity(&self) -> Result<Identity> {
        Identity::from_pem(self.certificate_pem.as_bytes(), self.key_pem.as_bytes())
    }
}

impl Authority {
    pub fn from_pem(bundle: &[u8], key: &[u8]) -> Result<Self> {
        Self::new(Certificate::bundle_from_pem(bundle)?, PrivateKey::from_pem(key)?)
    }

    pub fn load(bundle: &Path, key: &Path) -> Result<Self> {
        Self::new(Certificate::load_bundle(bundle)?, PrivateKey::load(key)?)
            .with_context(|| format!("cannot use {} with {}", bundle.display(), key.display()))
    }

    fn new(bundle: Vec<Certificate>, key: PrivateKey) -> Result<Self> {
        let signer = bundle.iter().find(|certificate| certificate.public_key == key.public_key());
        let signer = signer.context("the key belongs to none of the CA certificates")?.clone();
        Ok(Self { bundle, signer, key })
    }

    pub fn bundle(&self) -> &[Certificate] {
        &self.bundle
    }

    /// Signs with the CA's own key. `message` must not begin like a certificate, or the signature would issue one.
    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        CaKey::new(&self.key)?.signer.sign(message).context("cannot sign with the CA's key")
    }

    pub fn issue_client(&self, common_name: &str, organization: &str, lifetime: Duration) -> Result<Issued> {
        self.issue(common_name, organization, Vec::new(), lifetime)
    }

    /// A client certificate that also bears `alternative_names`, as an etcd peer's does.
    pub fn issue(
        &self,
        common_name: &str,
        organization: &str,
        alternative_names: Vec<String>,
        lifetime: Duration,
    ) -> Result<Issued> {
        let mut params = CertificateParams::new(alternative_names)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, organization);
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.not_before = (SystemTime::now() - BACKDATING).into();
        params.not_after = (SystemTime::now() + lifetime).into();
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        let leaf = self.signed(params, &key)?;

        // A server that trusts only the root needs the intermediate CAs from us.
        let intermediates = self.bundle.iter().filter(|certificate| !certificate.is_signed_by(certificate));
        let certificate_pem = std::iter::once(&leaf).chain(intermediates).map(Certificate::pem).collect();
        Ok(Issued { certificate_pem, key_pem: key.serialize_pem() })
    }

    /// A server's certificate with one more name. Its key, subject, usages and expiry stay.
    pub fn with_another_name(&self, certificate: &Certificate, name: &str) -> Result<Certificate> {
        ensure!(
            certificate.is_signed_by(&self.signer),
            "the CA \"{}\" has not signed it",
            self.signer.subject
        );
        let (_, old) = x509_parser::parse_x509_certificate(certificate.der())?;
        let mut params =
            CertificateParams::new([certificate.alternative_names(), vec![name.into()]].concat())?;
        params.distinguished_name = DistinguishedName::new();
        for attribute in old.subject().iter_attributes() {
            let kind = Vec::from_iter(attribute.attr_type().iter().into_iter().flatten());
            params.distinguished_name.push(DnType::from_oid(&kind), attribute.as_str()?);
        }
        (params.not_before, params.not_after) = (certificate.not_before.into(), certificate.not_after.into());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment];
        let is_also_a_client = old.extended_key_usage()?.is_none_or(|it| it.value.client_auth);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.extended_key_usages.extend(is_also_a_client.then_some(ExtendedKeyUsagePurpose::ClientAuth));
        params.is_ca = rcgen::IsCa::ExplicitNoCa;
        self.signed(params, &rcgen::SubjectPublicKeyInfo::from_der(certificate.public_key.der())?)
    }

    fn signed(&self, mut params: CertificateParams, key: &impl rcgen::PublicKeyData) -> Result<Certificate> {
        params.use_authority_key_identifier_extension = self.signer.key_identifier.is_some();
        params.serial_number = Some(crate::random::bytes::<16>()?.to_vec().into());
        let issuer = rcgen::Issuer::from_ca_cert_der(self.signer.der(), CaKey::new(&self.key)?)
            .with_context(|| format!("cannot sign with the CA {}", self.signer.subject))?;
        let leaf = Certificate::from_der(params.signed_by(key, &issuer)?.der())?;
        // rcgen rebuilds the issuer's name, and drops an attribute that occurs twice.
        ensure!(
            leaf.is_signed_by(&self.signer),
            "cannot sign with the CA \"{}\", whose name repeats an attribute; use a ready-made client certificate",
            self.signer.subject
        );
        Ok(leaf)
    }
}

/// Signs through rustls, because rcgen itself reads only PKCS#8 and kubeadm writes PKCS#1 or SEC1.
struct CaKey {
    signer: Box<dyn Signer>,
    algorithm: &'static rcgen::SignatureAlgorithm,
}

impl CaKey {
    fn new(key: &PrivateKey) -> Result<Self> {
        let algorithms = [
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
        ];
        algorithms
            .into_iter()
            .find_map(|(scheme, algorithm)| Some(Self { signer: key.0.choose_scheme(&[scheme])?, algorithm }))
            .context("the CA key cannot sign certificates")
    }
}

impl rcgen::PublicKeyData for CaKey {
    /// rcgen reads an issuer's public key only to derive a key identifier, which ours takes from the CA.
    fn der_bytes(&self) -> &[u8] {
        &[]
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        self.algorithm
    }
}

impl rcgen::SigningKey for CaKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.sign(message).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}
