//! The flags of `storage migrate`, and the names of its refusals.

use std::path::PathBuf;
use std::time::Duration;

use clients::etcd::CredentialFlags;
use clients::kube::KubeconfigFlags;
use planner::refusal::Reason;

use super::controller::MigrationApi;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Resources as kubectl names them, such as secrets or widgets.example.com
    #[arg(value_name = "RESOURCE", value_delimiter = ',', required_unless_present = "all")]
    pub resources: Vec<String>,
    /// Every stored resource
    #[arg(long, conflicts_with = "resources")]
    all: bool,
    /// Who rewrites the objects
    #[arg(long, value_enum, default_value = "auto")]
    pub method: Method,
    /// Objects to rewrite at once
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub concurrency: u16,
    /// Most requests in a second while rewriting; 0 for no limit
    #[arg(long, value_name = "N", default_value_t = 2000)]
    pub qps: u32,
    /// How long to follow each StorageVersionMigration
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Show what needs migrating, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go on in spite of this refusal
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub skip_check: Vec<StorageReason>,
    /// Print the StorageVersionMigration instead [default: in the version that the cluster serves]
    #[arg(long, value_name = "VERSION", require_equals = true, conflicts_with_all = ["dry_run", "etcd_endpoints", "etcd_prefix", "expect_key", "snapshot_dir"])]
    pub print_manifest: Option<Option<MigrationApi>>,
    /// etcd members, to prove the result from the stored bytes [default: this node's, on a control plane of the cluster]
    #[arg(long, value_name = "LIST", help_heading = "Proof from etcd")]
    pub etcd_endpoints: Vec<String>,
    /// The API server's --etcd-prefix [default: /registry; with this node's etcd, its API server's]
    #[arg(long, value_name = "PREFIX", help_heading = "Proof from etcd")]
    pub etcd_prefix: Option<String>,
    /// Fail unless every object ends up under the encryption key of this name [default: on a control plane, the first in its config]
    #[arg(long, value_name = "NAME", help_heading = "Proof from etcd")]
    pub expect_key: Option<String>,
    /// Save a snapshot in this directory first
    #[arg(long, value_name = "DIR", help_heading = "Proof from etcd")]
    pub snapshot_dir: Option<PathBuf>,
    /// Do not read etcd, and go by the API server's answers
    #[arg(long, conflicts_with_all = ["expect_key", "snapshot_dir"], help_heading = "Proof from etcd")]
    pub no_etcd: bool,
    #[command(flatten)]
    pub credentials: CredentialFlags,
    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
}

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

#[derive(Debug, Clone, Copy, strum::IntoStaticStr, strum::VariantNames, clap::ValueEnum)]
#[strum(serialize_all = "kebab-case")]
pub enum StorageReason {
    KeyUnproven,
    #[value(skip)]
    UnknownResource,
    #[value(skip)]
    AmbiguousResource,
    #[value(skip)]
    NoMigrationApi,
    #[value(skip)]
    NotInEtcd,
}

impl Reason for StorageReason {}
