//! Certificates for fixtures, made without the product's own signing code.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

#[derive(Debug, Clone)]
pub struct PairFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Pair {
    /// A new ECDSA P-256 certificate authority.
    pub fn authority(common_name: &str) -> Result<Self> {
        let mut parameters = parameters(common_name, None, &[])?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate()?;
        Ok(Self { certificate: parameters.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Signs a certificate that is good for a server and for a client. `hosts` are names or addresses.
    pub fn issue(&self, common_name: &str, organization: Option<&str>, hosts: &[&str]) -> Result<Self> {
        let mut parameters = parameters(common_name, organization, hosts)?;
        parameters.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let key = KeyPair::generate()?;
        Ok(Self { certificate: parameters.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }

    /// Writes `NAME.crt` and `NAME.key`.
    pub fn save(&self, directory: &Path, name: &str) -> Result<PairFiles> {
        let [certificate, key] =
            ["crt", "key"].map(|extension| directory.join(format!("{name}.{extension}")));
        fs::create_dir_all(directory)?;
        fs::write(&certificate, &self.certificate)?;
        clients::files::write_atomically(&key, &self.key, 0o600)?;
        Ok(PairFiles { certificate, key })
    }
}

fn parameters(common_name: &str, organization: Option<&str>, hosts: &[&str]) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    parameters.distinguished_name = DistinguishedName::new();
    if let Some(organization) = organization {
        parameters.distinguished_name.push(DnType::OrganizationName, organization);
    }
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    parameters.not_after = OffsetDateTime::now_utc() + Duration::days(3650);
    Ok(parameters)
}
