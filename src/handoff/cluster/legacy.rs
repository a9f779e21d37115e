//! What the legacy cluster's stored objects say about it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::etcd::{Connection, View};
use clients::kube::{Client, server_in};
use clients::kubeadm::CONTROL_PLANE_LABELS;
use clients::kubeadm::cluster_config::extra_args;
use clients::kubeadm::init_config::text;
use clients::{network, yaml};
use futures::future::try_join_all;
use planner::handoff::model::{
    ConfigMapContents, HandoffResult, Legacy, LegacyNode, NewNode, SavedConfigMap, SavedObjects,
};
use planner::version::Version;
use serde_json::Value;

use super::api::ApiAccess;
use super::objects::{ConfigMap, Endpoints, Node, Objects, Pod};

pub const KUBEADM_CONFIG: &str = "kube-system/kubeadm-config";
pub const KUBELET_CONFIG: &str = "kube-system/kubelet-config";
pub const CLUSTER_INFO: &str = "kube-public/cluster-info";
const ROOT_CA: &str = "kube-system/kube-root-ca.crt";
pub const AUTHENTICATION: &str = "kube-system/extension-apiserver-authentication";
pub const KUBE_PROXY: &str = "kube-system/kube-proxy";
pub const BOOTSTRAP_TOKENS: &str = "secrets/kube-system/bootstrap-token-";
/// Each running API server keeps a key here.
pub const API_LEASES: &str = "masterleases/";
/// The ConfigMaps that `kubeadm init` overwrites.
const OVERWRITTEN: [&str; 3] = [KUBEADM_CONFIG, KUBELET_CONFIG, CLUSTER_INFO];
const API_TIMEOUT: Duration = Duration::from_secs(10);

pub struct LegacyCluster {
    pub objects: Objects,
    /// Whether there is a Kubernetes cluster under the prefix at all.
    pub exists: bool,
    config_maps: BTreeMap<&'static str, ConfigMap>,
    /// The ClusterConfiguration, or null.
    pub config: Value,
    pub control_planes: Vec<Node>,
    pub workers: Vec<Node>,
    pub api_servers: Vec<ApiServer>,
    pub api_addresses: Vec<SocketAddr>,
    /// A client for each of `api_addresses`, if this machine has credentials.
    pub api_clients: BTreeMap<SocketAddr, Client>,
    bootstrap_tokens: Vec<String>,
}

/// An API server as its mirror pod shows it, with any flags that were edited by hand.
pub struct ApiServer {
    pub node: String,
    pub version: Option<Version>,
    pub flags: Vec<(String, String)>,
}

impl LegacyCluster {
    pub async fn read(etcd: Connection, prefix: &str, api: Option<&ApiAccess>) -> Result<Self> {
        let mut objects = Objects { etcd, prefix: prefix.into(), api_servers: Vec::new() };
        let mut api_addresses = serving_addresses(&objects).await?;
        if let Some(api) = api {
            objects.api_servers = api.reachable_clients(&api_addresses, API_TIMEOUT).await;
        }

        let paths = OVERWRITTEN.into_iter().chain([KUBE_PROXY, ROOT_CA, AUTHENTICATION]);
        let config_maps = paths.map(async |path| anyhow::Ok(objects.get(path).await?.map(|it| (path, it))));
        let (config_maps, nodes, exists, bootstrap_tokens) = futures::try_join!(
            try_join_all(config_maps),
            objects.nodes(),
            objects.exists("namespaces/kube-system"),
            objects.names(BOOTSTRAP_TOKENS),
        )?;
        let config_maps = config_maps.into_iter().flatten().collect();
        let (control_planes, workers): (Vec<_>, Vec<_>) = nodes.into_iter().partition(is_control_plane);
        let api_server_of = async |node: &Node| {
            let pod = objects.get(&format!("kube-system/kube-apiserver-{}", node.metadata.name)).await?;
            anyhow::Ok(pod.and_then(|pod| ApiServer::of(node, &pod)))
        };
        let api_servers =
            try_join_all(control_planes.iter().map(api_server_of)).await?.into_iter().flatten().collect();

        for node in &control_planes {
            // A temporarily retired node is missing from the Service, but may serve again when an abort needs it.
            let port = api_addresses.first().map_or(6443, SocketAddr::port);
            let addresses = addresses_of(node);
            if !api_addresses.iter().any(|known| addresses.contains(&known.ip())) {
                api_addresses.extend(addresses.first().map(|address| SocketAddr::new(*address, port)));
            }
        }

        let client = |address: &SocketAddr| Some((*address, api?.client(*address, API_TIMEOUT).ok()?));
        let api_clients = api_addresses.iter().filter_map(client).collect();
        let mut cluster = Self {
            objects,
            exists,
            config_maps,
            config: Value::Null,
            control_planes,
            workers,
            api_servers,
            api_addresses,
            api_clients,
            bootstrap_tokens,
        };
        cluster.config = cluster.document(KUBEADM_CONFIG, "ClusterConfiguration");
        Ok(cluster)
    }

    pub fn entry(&self, config_map: &str, key: &str) -> Option<&str> {
        self.config_maps.get(config_map)?.data.get(key).map(String::as_str)
    }

    /// An entry that holds YAML, or null.
    pub fn document(&self, config_map: &str, key: &str) -> Value {
        let document = self.entry(config_map, key).and_then(|text| yaml::parse_mapping(text.as_bytes()).ok());
        document.map(|document| document.value).unwrap_or_default()
    }

    /// The cluster's CA, as PEM. A new cluster may lack kube-root-ca.crt, and then only cluster-info has it.
    pub fn published_ca(&self) -> Option<Vec<u8>> {
        self.entry(ROOT_CA, "ca.crt").map(Into::into).or_else(|| {
            let kubeconfig = self.document(CLUSTER_INFO, "kubeconfig");
            let encoded = kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"].as_str()?;
            BASE64_STANDARD.decode(encoded).ok()
        })
    }

    /// Every value of an API server flag, from the running servers or else from kubeadm's settings.
    pub fn api_server_flag(&self, name: &str) -> Vec<&str> {
        let running = self
            .api_servers
            .iter()
            .flat_map(|server| &server.flags)
            .map(|(flag, value)| (flag.as_str(), value.as_str()));
        let flags = if self.api_servers.is_empty() {
            extra_args(&self.config["apiServer"])
        } else {
            running.collect()
        };
        let mut values = Vec::new();
        for (_, value) in flags.into_iter().filter(|(flag, _)| *flag == name) {
            if !values.contains(&value) {
                values.push(value);
            }
        }
        values
    }

    pub fn kube_proxy_server(&self) -> Option<(String, u16)> {
        server_in(&self.document(KUBE_PROXY, "kubeconfig.conf"))
    }

    /// Where kube-proxy, and so presumably every worker, reaches the API.
    pub fn endpoint(&self) -> Option<(String, u16)> {
        let configured = || network::host_and_port(text(&self.config["controlPlaneEndpoint"])?, 6443);
        // A proxy on each worker's loopback tells nothing about where it leads.
        let proxy = self.kube_proxy_server().filter(|(host, _)| !network::is_loopback(host));
        proxy.or_else(configured).or_else(|| server_in(&self.document(CLUSTER_INFO, "kubeconfig")))
    }

    pub fn to_record(&self, view: &View, new_node: &NewNode) -> Legacy {
        let node = |node: &Node| LegacyNode {
            name: node.metadata.name.clone(),
            uid: node.metadata.uid.clone(),
            addresses: addresses_of(node),
        };
        Legacy {
            members: view.voters().map(|voter| voter.member.clone()).collect(),
            nodes: self.control_planes.iter().map(node).collect(),
            // The API server of an aborted attempt stays listed for a while.
            api_servers: self
                .api_addresses
                .iter()
                .copied()
                .filter(|api| *api != new_node.api_server())
                .collect(),
            endpoint: self.endpoint().as_ref().map(network::authority),
            has_workers: !self.workers.is_empty(),
            etcd_prefix: self.objects.prefix.clone(),
        }
    }

    pub fn to_saved(&self, requested_tokens: Vec<String>) -> SavedObjects {
        let saved = OVERWRITTEN.into_iter().filter_map(|path| {
            let (namespace, name) = path.split_once('/')?;
            let contents = self.config_maps.get(path).cloned().map(ConfigMapContents::from);
            Some(SavedConfigMap { namespace: namespace.into(), name: name.into(), contents })
        });
        SavedObjects {
            config_maps: saved.collect(),
            bootstrap_tokens: self.bootstrap_tokens.clone(),
            requested_tokens,
        }
    }
}

impl From<ConfigMap> for ConfigMapContents {
    fn from(ConfigMap { metadata, data }: ConfigMap) -> Self {
        Self { labels: metadata.labels, annotations: metadata.annotations, data }
    }
}

impl ApiServer {
    fn of(node: &Node, pod: &Pod) -> Option<Self> {
        let container = pod.spec.containers.first()?;
        let tag = planner::text::image_tag(&container.image)?;
        Some(Self { node: node.metadata.name.clone(), version: tag.parse().ok(), flags: container.flags() })
    }
}

fn is_control_plane(node: &Node) -> bool {
    CONTROL_PLANE_LABELS.iter().any(|label| node.metadata.labels.contains_key(*label))
}

/// The UIDs of the workers. A control plane may lack its label, so the result's machines are left out by name.
pub fn workers_among(nodes: Vec<Node>, result: &HandoffResult) -> Vec<String> {
    let new = result.members().into_iter().map(|member| member.node_name);
    let known: Vec<_> = new.chain(result.legacy_nodes.iter().map(|it| it.name.clone())).collect();
    let workers =
        nodes.into_iter().filter(|node| !is_control_plane(node) && !known.contains(&node.metadata.name));
    workers.map(|node| node.metadata.uid).collect()
}

pub fn addresses_of(node: &Node) -> Vec<IpAddr> {
    node.status.addresses.iter().filter_map(|entry| entry.address.parse().ok()).collect()
}

/// The API servers behind the Service `kubernetes`. If that is encrypted, their leases name them.
pub async fn serving_addresses(objects: &Objects) -> Result<Vec<SocketAddr>> {
    let subsets =
        objects.get::<Endpoints>("default/kubernetes").await.ok().flatten().unwrap_or_default().subsets;
    let port = subsets
        .iter()
        .flat_map(|subset| &subset.ports)
        .find_map(|entry| entry.port.try_into().ok())
        .unwrap_or(6443);
    let mut addresses: Vec<_> =
        subsets.into_iter().flat_map(|subset| subset.addresses).map(|entry| entry.ip).collect();
    if addresses.is_empty() {
        addresses = objects.names(API_LEASES).await?;
    }
    Ok(addresses
        .iter()
        .filter_map(|address| address.parse().ok())
        .map(|address| SocketAddr::new(address, port))
        .collect())
}
