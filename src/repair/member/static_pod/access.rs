//! Finds the other members from this node, and the credentials for them.

use std::time::Duration;

use anyhow::Result;
use futures::TryFutureExt;

use super::Node;
use crate::etcd::{Cluster, CredentialFlags, Endpoint};
use crate::kube::{Access, Client, Resource};
use crate::kubeadm::ADMIN_KUBECONFIG;
use crate::kubeadm::this_node::EtcdAccess;
use crate::repair::member::journal::Journal;
use crate::repair::member::options::Options;

const CLIENT_URLS: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";
const API_TIMEOUT: Duration = Duration::from_secs(3);

impl Node {
    /// The local member is the last way in: it is the one that has failed.
    pub async fn cluster(&self, options: &Options, journal: Option<&Journal>) -> Result<Cluster> {
        let mut endpoints = options.endpoints.clone();
        let others =
            journal.iter().flat_map(|journal| &journal.others).flat_map(|member| &member.client_urls);
        endpoints.extend(others.filter_map(|url| url.parse().ok()));
        if endpoints.is_empty() {
            endpoints = endpoints_from_kubernetes().await.unwrap_or_else(|error| {
                tracing::debug!("cannot ask Kubernetes for the other members: {error:#}");
                Vec::new()
            });
            endpoints.extend(self.endpoints_from_manifest());
            endpoints.retain(|endpoint| !self.local.contains(endpoint));
        }
        endpoints.extend(self.local.iter().cloned());

        let [cacert, cert, key] =
            ["trusted-ca-file", "peer-cert-file", "peer-key-file"].map(|flag| self.pod.file(flag));
        let files =
            if cacert.is_some() { CredentialFlags { cacert, cert, key } } else { CredentialFlags::default() };
        let mut cluster = Cluster::new(
            Vec::new(),
            EtcdAccess { files, ..EtcdAccess::default() }.credentials(&options.credentials)?,
        );
        endpoints.iter().for_each(|endpoint| cluster.add_endpoint(endpoint));
        Ok(cluster)
    }

    /// The members of the day that this one joined, supposing that they serve clients as it does.
    fn endpoints_from_manifest(&self) -> Vec<Endpoint> {
        let entries = self.pod.flag("initial-cluster").unwrap_or_default().split(',');
        let peers = entries.filter_map(|entry| entry.split_once('=')?.1.parse::<Endpoint>().ok());
        let like_ours = |mut peer: Endpoint| {
            (peer.tls, peer.port) = self.local.first().map(|own| (own.tls, own.port))?;
            Some(peer)
        };
        peers.filter_map(like_ours).collect()
    }
}

/// kubeadm's first node has only itself in its manifest, but the shared endpoint may still answer.
async fn endpoints_from_kubernetes() -> Result<Vec<Endpoint>> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None)?;
    let client = Client::new(Access { direct: true, ..access }).with_timeout(API_TIMEOUT);
    let pods = Resource::new("v1", "pods").within("kube-system");
    let list = async || client.list(&pods, &[("labelSelector", "component=etcd,tier=control-plane")]).await;
    // A load balancer may still send one try to this node's API server, which has no etcd.
    let pods = list().or_else(|_| list()).await?;
    let urls =
        pods.iter().filter_map(|pod| pod["metadata"]["annotations"][CLIENT_URLS].as_str().map(Into::into));
    Ok(Endpoint::parse_arguments(&urls.collect::<Vec<_>>())?)
}
