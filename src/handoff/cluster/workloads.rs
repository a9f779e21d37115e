//! What runs in the legacy cluster, as far as the move depends on it.

use anyhow::Result;
use clients::kubeadm::flags::Flags;
use clients::kubeadm::{CONTROL_PLANE_LABELS, Component};
use clients::network;
use planner::gate::ControllerKind;

use super::legacy::LegacyCluster;
use super::network_add_ons::NetworkAddOns;
use super::objects::{ConfigMap, Container, Pod, PodSpec, Requirement};
use super::scheduling::collection_of;
use super::scheduling::kinds::{DaemonSet, Replicated};

/// Static pods with which installers give each worker a way to the API on its loopback.
pub const WORKER_PROXIES: [&str; 2] = ["nginx-proxy", "haproxy"];
pub const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
pub const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";
/// Where network plugins are told the API's host and port, since they start before the `kubernetes` Service works.
const HOST_SETTINGS: [(&str, [&str; 2]); 3] = [
    ("kube-system/kubernetes-services-endpoint", [HOST_VARIABLE, PORT_VARIABLE]),
    ("tigera-operator/kubernetes-services-endpoint", [HOST_VARIABLE, PORT_VARIABLE]),
    ("kube-system/cilium-config", ["k8s-service-host", "k8s-service-port"]),
];

/// Where the API's host is named. A path is `NAMESPACE/NAME`.
pub enum HostSetting {
    ConfigMap { path: &'static str, keys: [&'static str; 2] },
    Variable { kind: ControllerKind, path: String },
}

impl std::fmt::Display for HostSetting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::ConfigMap { path, keys: [host, _] } => write!(f, "{host} in the ConfigMap {path}"),
            Self::Variable { kind, path } => {
                write!(f, "{HOST_VARIABLE} in the {} {path}", <&str>::from(kind))
            }
        }
    }
}

#[derive(Default)]
pub struct Workloads {
    /// The control planes' static pods.
    pub mirror_pods: Vec<MirrorPod>,
    /// The names of the workers' pods that proxy the API on loopback.
    pub worker_proxies: Vec<String>,
    /// Each setting that names the API's host, and that host.
    pub api_hosts: Vec<(HostSetting, String)>,
    pub kube_proxy_image: Option<String>,
    /// Empty if the Deployment `coredns` has no container of that name.
    pub core_dns_image: Option<String>,
    pub network_add_ons: NetworkAddOns,
}

pub struct MirrorPod {
    pub component: Component,
    pub node: String,
    pub flags: Flags,
}

impl Workloads {
    pub async fn read(legacy: &LegacyCluster) -> Result<Self> {
        let (objects, mut found) = (&legacy.objects, Self::default());
        for node in legacy.control_planes.iter().map(|node| &node.metadata.name) {
            use Component::*;
            for component in [KubeApiserver, KubeControllerManager, KubeScheduler, Etcd] {
                let pod: Option<Pod> = objects.get(&format!("kube-system/{component}-{node}")).await?;
                let flags = pod.as_ref().and_then(|pod| pod.spec.containers.first()).map(Container::flags);
                found.mirror_pods.extend(flags.map(|flags| MirrorPod {
                    component,
                    node: node.clone(),
                    flags,
                }));
            }
        }
        for proxy in WORKER_PROXIES {
            let is_on_a_worker = |pod: &String| {
                legacy.workers.iter().any(|it| *pod == format!("{proxy}-{}", it.metadata.name))
            };
            let pods = objects.names(&format!("pods/kube-system/{proxy}-")).await?;
            found.worker_proxies.extend(pods.into_iter().filter(is_on_a_worker));
        }

        for (path, keys) in HOST_SETTINGS {
            let host = objects.get::<ConfigMap>(path).await?.and_then(|mut it| it.data.remove(keys[0]));
            found.api_hosts.extend(host.map(|host| (HostSetting::ConfigMap { path, keys }, host)));
        }
        let [daemon_sets, deployments] =
            [ControllerKind::DaemonSet, ControllerKind::Deployment].map(collection_of);
        for (path, set) in objects.all(&daemon_sets, "", |set: DaemonSet| set.spec.template.spec).await? {
            if path == "kube-system/kube-proxy" {
                found.kube_proxy_image = image_in(&set, "kube-proxy");
            }
            found.note_host(ControllerKind::DaemonSet, &path, &set);
            found.network_add_ons.note(&path, &set);
        }
        let pods_of = |deployment: Replicated| deployment.spec.template.spec;
        for (path, pods) in objects.all(&deployments, "kube-system/", pods_of).await? {
            if path == "kube-system/coredns" {
                found.core_dns_image = Some(image_in(&pods, "coredns").unwrap_or_default());
            }
            found.note_host(ControllerKind::Deployment, &path, &pods);
        }
        found.api_hosts.retain(|(_, host)| !host.is_empty());
        Ok(found)
    }

    fn note_host(&mut self, kind: ControllerKind, path: &str, pods: &PodSpec) {
        let mut variables = pods.containers.iter().flat_map(|container| &container.env);
        let host = variables.find(|variable| variable.name == HOST_VARIABLE);
        // Loopback stays right for a pod that runs only on control planes, since the new ones serve there too.
        let host = host.filter(|host| !(network::is_loopback(&host.value) && is_for_control_planes(pods)));
        self.api_hosts
            .extend(host.map(|host| (HostSetting::Variable { kind, path: path.into() }, host.value.clone())));
    }

    pub fn of(&self, component: Component) -> impl Iterator<Item = &MirrorPod> {
        self.mirror_pods.iter().filter(move |pod| pod.component == component)
    }
}

fn image_in(pods: &PodSpec, container: &str) -> Option<String> {
    pods.containers.iter().find(|it| it.name == container).map(|it| it.image.clone())
}

fn is_for_control_planes(pods: &PodSpec) -> bool {
    let is_role = |key: &str| CONTROL_PLANE_LABELS.contains(&key);
    let limits =
        &pods.affinity.node_affinity.required_during_scheduling_ignored_during_execution.node_selector_terms;
    let requires_it = |it: &Requirement| is_role(&it.key) && ["Exists", "In"].contains(&it.operator.as_str());
    pods.node_selector.keys().any(|key| is_role(key))
        || (!limits.is_empty() && limits.iter().all(|term| term.match_expressions.iter().any(requires_it)))
}
