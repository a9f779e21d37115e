//! Finds the other members from this node, and the credentials for them.

use std::time::Duration;

use anyhow::Result;
use clients::etcd::{Cluster, CredentialFlags, Endpoint, endpoints_in};
use clients::kube::{Access, Client, Resource};
use clients::kubeadm::ADMIN_KUBECONFIG;
use futures::TryFutureExt;
use k8s_openapi::api::core::v1::Pod;
use planner::member::Journal;

use crate::node::etcd::LocalMember;

const CLIENT_URLS: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";
const API_TIMEOUT: Duration = Duration::from_secs(3);

/// The local member is asked last, since it is the one that has failed.
pub async fn connect(
    member: &LocalMember,
    mut endpoints: Vec<Endpoint>,
    given: &CredentialFlags,
    journal: Option<&Journal>,
) -> Result<Cluster> {
    let others = journal.iter().flat_map(|journal| &journal.others);
    endpoints.extend(others.flat_map(|member| endpoints_in(&member.client_urls)));
    if endpoints.is_empty() {
        endpoints = endpoints_from_kubernetes().await.unwrap_or_else(|error| {
            tracing::debug!("cannot ask Kubernetes for the other members: {error:#}");
            Vec::new()
        });
        endpoints.extend(member.initial_endpoints());
        endpoints.retain(|endpoint| !member.client_urls.contains(endpoint));
    }
    let mut cluster = Cluster::new(Vec::new(), member.credentials(given)?);
    endpoints.iter().chain(&member.client_urls).for_each(|endpoint| cluster.add_endpoint(endpoint));
    Ok(cluster)
}

/// kubeadm's first node has only itself in its manifest, but the shared endpoint may still answer.
async fn endpoints_from_kubernetes() -> Result<Vec<Endpoint>> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None)?;
    let client = Client::new(Access { direct: true, ..access }).with_timeout(API_TIMEOUT);
    let pods = Resource::new("v1", "pods").within("kube-system");
    let list = async || {
        client.list_as::<Pod>(&pods, &[("labelSelector", "component=etcd,tier=control-plane")]).await
    };
    // A load balancer may still send one try to this node's API server, which has no etcd.
    let pods = list().or_else(|_| list()).await?;
    let urls = pods.into_iter().filter_map(|pod| pod.metadata.annotations?.remove(CLIENT_URLS));
    Ok(Endpoint::parse_arguments(&urls.collect::<Vec<_>>())?)
}
