//! The files of a client of etcd.

use std::path::PathBuf;

/// Credentials that the operator names instead of those that would be found or signed.
#[derive(Debug, Clone, Default, PartialEq, Eq, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "etcd credentials")]
pub struct CredentialFlags {
    /// CA bundle that signed etcd's serving certificates
    #[arg(id = "etcd-cacert", long = "etcd-cacert", env = "ETCDCTL_CACERT", value_name = "FILE")]
    pub cacert: Option<PathBuf>,
    /// Client certificate for etcd
    #[arg(
        id = "etcd-cert",
        long = "etcd-cert",
        env = "ETCDCTL_CERT",
        value_name = "FILE",
        requires = "etcd-key"
    )]
    pub cert: Option<PathBuf>,
    /// Key of that certificate
    #[arg(
        id = "etcd-key",
        long = "etcd-key",
        env = "ETCDCTL_KEY",
        value_name = "FILE",
        requires = "etcd-cert"
    )]
    pub key: Option<PathBuf>,
}

impl CredentialFlags {
    /// These flags, with `found` filling in the CA or the key pair where they name none.
    #[must_use]
    pub fn or(&self, found: &Self) -> Self {
        let pair = if self.cert.is_some() { self } else { found };
        Self {
            cacert: self.cacert.clone().or(found.cacert.clone()),
            cert: pair.cert.clone(),
            key: pair.key.clone(),
        }
    }
}
