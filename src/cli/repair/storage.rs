//! The flags of `storage migrate`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};

use super::access::{self, Etcd};
use crate::etcd::CredentialFlags;
use crate::kube::{Access, KubeconfigFlags};
use crate::kubeadm::encryption::EncryptionConfig;
use crate::kubeadm::this_node::EtcdAccess;
use crate::kubeadm::{Component, ETCD_PREFIX, MANIFESTS, StaticPod, this_node};
use crate::repair::storage;
use crate::repair::storage::{
    EtcdOptions, Method, MigrationApi, NodeEncryption, Options, StorageReason, manifests,
};
use crate::report::{Outcome, Report, UsageError};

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
    /// Go on in spite of this refusal
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip_check: Vec<StorageReason>,
    /// Print the StorageVersionMigration instead [default: in the version that the cluster serves]
    #[arg(long, value_name = "VERSION", require_equals = true, conflicts_with_all = ["dry_run", "etcd_endpoints", "etcd_prefix", "expect_key", "snapshot_dir"])]
    print_manifest: Option<Option<MigrationApi>>,
    /// etcd members, to prove the result from the stored bytes [default: this node's, on a control plane of the cluster]
    #[arg(long, value_name = "LIST", help_heading = "Proof from etcd")]
    etcd_endpoints: Vec<String>,
    /// The API server's --etcd-prefix [default: /registry; with this node's etcd, its API server's]
    #[arg(long, value_name = "PREFIX", help_heading = "Proof from etcd")]
    etcd_prefix: Option<String>,
    /// Fail unless every object ends up under the encryption key of this name [default: on a control plane, the first in its config]
    #[arg(long, value_name = "NAME", help_heading = "Proof from etcd")]
    expect_key: Option<String>,
    /// Save a snapshot in this directory first
    #[arg(long, value_name = "DIR", help_heading = "Proof from etcd")]
    snapshot_dir: Option<PathBuf>,
    /// Do not read etcd, and go by the API server's answers
    #[arg(long, conflicts_with_all = ["expect_key", "snapshot_dir"], help_heading = "Proof from etcd")]
    no_etcd: bool,
    #[command(flatten)]
    credentials: CredentialFlags,
    #[command(flatten)]
    kubeconfig: KubeconfigFlags,
}

impl Flags {
    pub async fn run(mut self, report: &Report) -> Result<Outcome> {
        let node = access::node_etcd();
        // An etcd that this node does not use belongs to another cluster than its admin.conf.
        let may_be_here =
            self.etcd_endpoints.is_empty() || access::names_node_etcd(&self.etcd_endpoints, node.as_ref());
        let is_here = may_be_here && access::fall_back_to_admin_conf(&mut self.kubeconfig);
        if let Some(api) = self.print_manifest {
            return manifests::print(&self.resources, api, &self.kubeconfig, report).await;
        }
        let is_node_cluster =
            is_here || Access::find(&self.kubeconfig).is_ok_and(|it| access::is_node_cluster(&it));
        // Not a retired one, whose config and etcd the cluster has left behind.
        let api_server = StaticPod::find(Path::new(MANIFESTS), Component::KubeApiserver).ok().flatten();
        let api_server = api_server.filter(|_| is_node_cluster);
        let uses_node = is_here || api_server.is_some() || (is_node_cluster && self.needs_etcd());
        let etcd = if self.no_etcd { None } else { self.etcd(node, uses_node)? };
        let options = Options {
            resources: self.resources,
            access: Access::find(&self.kubeconfig)?,
            etcd,
            method: self.method,
            concurrency: self.concurrency.into(),
            requests_per_second: self.qps,
            timeout: self.timeout,
            expect_key: self.expect_key,
            node_encryption: api_server.as_ref().map_or(NodeEncryption::Elsewhere, encryption_of),
            skip_checks: self.skip_check,
            dry_run: self.dry_run,
        };
        storage::run(options, report).await
    }

    fn needs_etcd(&self) -> bool {
        self.etcd_prefix.is_some() || self.expect_key.is_some() || self.snapshot_dir.is_some()
    }

    /// The node's etcd proves nothing about any cluster but the node's.
    fn etcd(&self, node: Option<EtcdAccess>, uses_node: bool) -> Result<Option<EtcdOptions>> {
        let (etcd, prefix) = match node {
            _ if !self.etcd_endpoints.is_empty() => {
                (Etcd::named(&self.etcd_endpoints, &self.credentials, node.as_ref())?, ETCD_PREFIX.into())
            }
            Some(node) if uses_node => {
                (Etcd::of_node(&node, &self.credentials)?, node.prefix)
            }
            _ if self.needs_etcd() => bail!(UsageError(
                "--etcd-prefix, --expect-key and --snapshot-dir need --etcd-endpoints, except on a control plane of that cluster".into()
            )),
            _ => return Ok(None),
        };
        Ok(Some(EtcdOptions {
            endpoints: etcd.endpoints,
            credentials: etcd.credentials,
            prefix: this_node::normal_prefix(Some(self.etcd_prefix.as_ref().unwrap_or(&prefix))),
            snapshot_dir: self.snapshot_dir.clone(),
        }))
    }
}

fn encryption_of(api_server: &StaticPod) -> NodeEncryption {
    match EncryptionConfig::of(api_server) {
        Ok(config) => config.map_or(NodeEncryption::Off, NodeEncryption::Config),
        Err(error) => NodeEncryption::Unreadable(format!("{error:#}")),
    }
}
