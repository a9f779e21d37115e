//! The flags of `storage migrate`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::etcd::{CredentialFlags, Credentials};
use crate::kube::{Access, KubeconfigFlags};
use crate::kubeadm::{ETCD_PREFIX, this_node};
use crate::repair::storage;
use crate::repair::storage::{EtcdOptions, Method, MigrationApi, Options, manifests};
use crate::report::{Outcome, Report};

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Resources as kubectl names them, such as secrets or widgets.example.com
    #[arg(value_name = "RESOURCE", value_delimiter = ',', required_unless_present = "all")]
    resources: Vec<String>,
    /// Every stored resource
    #[arg(long, conflicts_with = "resources")]
    all: bool,
    /// Who rewrites the objects
    #[arg(long, value_enum, default_value = "auto")]
    method: Method,
    /// Objects to rewrite at once
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// Most requests in a second while rewriting; 0 for no limit
    #[arg(long, value_name = "N", default_value_t = 2000)]
    qps: u32,
    /// How long to follow each StorageVersionMigration
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Show what needs migrating, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the StorageVersionMigration instead [default: in the version that the cluster serves]
    #[arg(long, value_name = "VERSION", require_equals = true, conflicts_with_all = ["dry_run", "etcd_endpoints"])]
    print_manifest: Option<Option<MigrationApi>>,
    /// etcd members, to prove the result from the stored bytes
    #[arg(long, value_name = "LIST", help_heading = "Proof from etcd")]
    etcd_endpoints: Vec<String>,
    /// The API server's --etcd-prefix
    #[arg(long, value_name = "PREFIX", default_value = ETCD_PREFIX, requires = "etcd_endpoints", help_heading = "Proof from etcd")]
    etcd_prefix: String,
    /// Fail unless every object ends up under the encryption key of this name
    #[arg(
        long,
        value_name = "NAME",
        requires = "etcd_endpoints",
        conflicts_with = "all",
        help_heading = "Proof from etcd"
    )]
    expect_key: Option<String>,
    /// Save a snapshot in this directory first
    #[arg(long, value_name = "DIR", requires = "etcd_endpoints", help_heading = "Proof from etcd")]
    snapshot_dir: Option<PathBuf>,
    #[command(flatten)]
    credentials: CredentialFlags,
    #[command(flatten)]
    kubeconfig: KubeconfigFlags,
}

impl Flags {
    pub async fn run(self, report: &Report) -> Result<Outcome> {
        if let Some(api) = self.print_manifest {
            return manifests::print(&self.resources, api, &self.kubeconfig, report).await;
        }
        let etcd = match &self.etcd_endpoints[..] {
            [] => None,
            endpoints => Some(EtcdOptions {
                endpoints: super::endpoints(endpoints, self.credentials.cacert.is_some())?,
                credentials: Credentials::from_files(&self.credentials)?,
                prefix: this_node::normal_prefix(Some(&self.etcd_prefix)),
                snapshot_dir: self.snapshot_dir,
            }),
        };
        let options = Options {
            resources: self.resources,
            access: Access::find(&self.kubeconfig)?,
            etcd,
            method: self.method,
            concurrency: self.concurrency.into(),
            requests_per_second: self.qps,
            timeout: self.timeout,
            expect_key: self.expect_key,
            dry_run: self.dry_run,
        };
        storage::run(options, report).await
    }
}
