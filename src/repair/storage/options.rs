//! What the operator asks of `storage migrate`.

use std::path::PathBuf;
use std::time::Duration;

use crate::etcd::{Credentials, Endpoint};
use crate::kube::Access;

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
    pub dry_run: bool,
}

pub struct EtcdOptions {
    pub endpoints: Vec<Endpoint>,
    pub credentials: Credentials,
    pub prefix: String,
    pub snapshot_dir: Option<PathBuf>,
}
