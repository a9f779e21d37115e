//! What the operator asks of `storage migrate`.

use std::path::PathBuf;
use std::time::Duration;

use super::reason::StorageReason;
use crate::etcd::{Credentials, Endpoint};
use crate::kube::Access;
use crate::kubeadm::encryption::EncryptionConfig;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// The controller where it runs, else rewrite
    Auto,
    /// Create a StorageVersionMigration and follow it
    Controller,
    /// Patch each object from here
    Rewrite,
}

pub struct Options {
    /// None means all.
    pub resources: Vec<String>,
    pub access: Access,
    pub etcd: Option<EtcdOptions>,
    pub method: Method,
    pub concurrency: usize,
    pub requests_per_second: u32,
    pub timeout: Duration,
    pub expect_key: Option<String>,
    pub node_encryption: NodeEncryption,
    pub skip_checks: Vec<StorageReason>,
    pub dry_run: bool,
}

/// How the manifest on this machine tells the cluster's API server to encrypt.
pub enum NodeEncryption {
    /// This is no control plane of that cluster.
    Elsewhere,
    Off,
    Config(EncryptionConfig),
    /// With the error.
    Unreadable(String),
}

pub struct EtcdOptions {
    pub endpoints: Vec<Endpoint>,
    pub credentials: Credentials,
    pub prefix: String,
    pub snapshot_dir: Option<PathBuf>,
}
