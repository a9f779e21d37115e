//! What `storage migrate` takes from this node, if that is a control plane of the cluster that it migrates.

use std::path::Path;

use anyhow::{Result, bail};
use clients::kube::Access;
use clients::kubeadm::encryption::EncryptionConfig;
use clients::kubeadm::this_node::{EtcdAccess, normal_prefix};
use clients::kubeadm::{ADMIN_KUBECONFIG, Component, MANIFESTS, StaticPod};

use super::key::NodeEncryption;
use super::options::Options;
use crate::output::report::UsageError;
use crate::repair::access::{self, Etcd};

pub struct ThisNode {
    etcd: Option<EtcdAccess>,
    uses_admin_conf: bool,
}

impl ThisNode {
    /// Names the node's `admin.conf` in `options`, if they name no cluster.
    pub fn find(options: &mut Options) -> Self {
        let (etcd, named) = (access::node_etcd(), &options.etcd_endpoints);
        // An etcd that this node does not use belongs to another cluster than its admin.conf.
        let may_be_here = named.is_empty() || access::names_node_etcd(named, etcd.as_ref());
        Self {
            etcd,
            uses_admin_conf: may_be_here && access::fall_back_to_admin_conf(&mut options.kubeconfig),
        }
    }

    /// The etcd to read with its prefix, and how the API server is set to encrypt.
    pub fn sources(
        self,
        options: &Options,
        cluster: &Access,
    ) -> Result<(Option<(Etcd, String)>, NodeEncryption)> {
        let is_node_cluster = self.uses_admin_conf
            || Access::from_files(&[ADMIN_KUBECONFIG.into()], None)
                .is_ok_and(|it| it.server == cluster.server);
        // A retired manifest does not count: the cluster has left its config and its etcd behind.
        let api_server = StaticPod::find(Path::new(MANIFESTS), Component::KubeApiserver).ok().flatten();
        let encryption = match api_server.filter(|_| is_node_cluster).map(|pod| EncryptionConfig::of(&pod)) {
            None => NodeEncryption::Elsewhere,
            Some(Ok(config)) => config.map_or(NodeEncryption::Off, NodeEncryption::Config),
            Some(Err(error)) => NodeEncryption::Unreadable(format!("{error:#}")),
        };
        let Options { etcd_endpoints, etcd_prefix, credentials, .. } = options;
        let needs_etcd =
            etcd_prefix.is_some() || options.expect_key.is_some() || options.snapshot_dir.is_some();
        let is_in_service = !matches!(encryption, NodeEncryption::Elsewhere);
        let etcd = match self.etcd {
            _ if options.no_etcd => None,
            node if !etcd_endpoints.is_empty() => Some((Etcd::named(etcd_endpoints, credentials, node.as_ref())?, None)),
            // The node's etcd proves nothing about any cluster but the node's.
            Some(node) if self.uses_admin_conf || is_in_service || (is_node_cluster && needs_etcd) => {
                Some((Etcd::of_node(&node, credentials)?, Some(node.prefix)))
            }
            _ if needs_etcd => bail!(UsageError(
                "--etcd-prefix, --expect-key and --snapshot-dir need --etcd-endpoints, except on a control plane of that cluster".into()
            )),
            _ => None,
        };
        Ok((
            etcd.map(|(etcd, own)| (etcd, normal_prefix(etcd_prefix.as_deref().or(own.as_deref())))),
            encryption,
        ))
    }
}
