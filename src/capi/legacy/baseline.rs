//! The legacy cluster as one control plane sees it: what a template is made from, and compared with.

use anyhow::{Context, Result};
use clients::etcd::{Credentials, Endpoint, View};
use clients::kubeadm::flags::{self, Flags};
use clients::kubeadm::standard::Networks;
use clients::network;
use serde_json::Value;

use super::control_plane::ControlPlane;
use super::etcd::LegacyEtcd;
use super::{address, running};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::comparison::{LegacyPods, other_pods_on_this_node};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::workloads::Workloads;
use crate::virtual_ip::Holder;

pub struct Baseline<'a> {
    pub node: &'a ControlPlane,
    pub cluster: &'a LegacyCluster,
    pub workloads: &'a Workloads,
    pub etcd: LegacyEtcd,
    pub kubelet: Flags,
    /// The `controlPlaneEndpoint` in `kubeadm-config`.
    pub endpoint: Option<ApiEndpoint>,
    /// The name and the addresses of the endpoint's host.
    pub host: Vec<String>,
    /// What holds the endpoint's address, if that is a program on this node or a DaemonSet.
    pub holder: Option<Holder>,
    /// Warnings about processes that differ from their manifests, and about control planes that differ.
    pub drift: Vec<String>,
}

impl<'a> Baseline<'a> {
    pub async fn read(
        node: &'a ControlPlane,
        (cluster, workloads): &'a (LegacyCluster, Workloads),
        (view, endpoints, credentials): (&View, &[Endpoint], &Credentials),
    ) -> Result<Self> {
        let drift = [node.drift.clone(), running::compare_control_planes(cluster, workloads)].concat();
        let endpoint = cluster.config["controlPlaneEndpoint"].as_str().filter(|text| !text.is_empty());
        let endpoint: Option<ApiEndpoint> = endpoint
            .map(str::parse)
            .transpose()
            .context("cannot use the controlPlaneEndpoint in kubeadm-config")?;
        let (holder, host) = match &endpoint {
            Some(endpoint) => {
                let host = network::spellings_of(&endpoint.host).await;
                (address::holder_of(&host, &workloads.network_add_ons)?, host)
            }
            None => (None, Vec::new()),
        };
        let etcd = LegacyEtcd::read(node, view, endpoints, credentials).await?;
        let kubelet = flags::of_kubelet()?;
        Ok(Self { node, cluster, workloads, etcd, kubelet, endpoint, host, holder, drift })
    }

    /// This node's static pods, without the endpoint's holder, which is a change of its own.
    pub fn pods(&self) -> Result<LegacyPods> {
        let holders = self.node.holder_setups(&mut Vec::new())?.map(|setup| setup.pods).concat();
        let mut others = other_pods_on_this_node()?;
        others.retain(|pod| !holders.contains(&pod.path));
        Ok(LegacyPods {
            identity: self.node.identity(),
            all: self.node.pods().map(|(component, pod)| (component, pod.clone())).collect(),
            others,
            external_etcd: self.etcd.external(self.node),
            is_this_node: true,
            has_only_flags: false,
        })
    }

    pub fn configuration(&self) -> &Value {
        &self.cluster.config
    }

    pub fn dns_domain(&self) -> &str {
        Networks::of(self.configuration()).dns_domain
    }

    /// The Kubernetes version, such as v1.34.3.
    pub fn version(&self) -> Result<String> {
        let (_, tag) = super::etcd::split_image(self.node.api_server.image());
        let tag = tag.filter(|_| self.node.version().is_some());
        let version = tag.or(self.configuration()["kubernetesVersion"].as_str());
        // An image tag has "_" where the version has "+".
        Ok(version
            .context("neither the API server's image nor kubeadm-config has a version")?
            .replace('_', "+"))
    }
}
