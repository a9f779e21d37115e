//! The labels and taints with which a Node registers: who sets each, and how a new machine can get it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Taint;

use crate::gate::Node;

pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
/// The label, and its name before Kubernetes 1.20.
pub const CONTROL_PLANE_LABELS: [&str; 2] = [CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master"];
/// kubeadm sets it on every control plane, and no setting prevents that.
pub const NO_BALANCER_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

const SET_BY_EVERY_KUBELET: [&str; 4] =
    ["kubernetes.io/os", "kubernetes.io/arch", "beta.kubernetes.io/os", "beta.kubernetes.io/arch"];
/// On a Node without a provider ID, the operator has set these. A kubelet may set them too.
const SET_BY_A_CLOUD: [&str; 6] = [
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "node.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "beta.kubernetes.io/instance-type",
];
/// The domains in which an agent describes the hardware that it finds.
const SET_BY_AN_AGENT: [&str; 3] = ["feature.node.kubernetes.io", "nvidia.com", "node.kubevirt.io"];
const COPIED_FROM_A_MACHINE: [&str; 2] = ["node-restriction.kubernetes.io", "node.cluster.x-k8s.io"];
/// The domains of the taints that controllers set and remove, as a Node starts, fails or leaves.
const PASSING_TAINTS: [&str; 7] = [
    "node.kubernetes.io",
    "node.cloudprovider.kubernetes.io",
    "node.cluster.x-k8s.io",
    "node.cilium.io",
    "karpenter.sh",
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
];

pub type Labels = BTreeMap<String, String>;

/// What a template gives a new Node, beyond what its kubelet, kubeadm and its cloud do.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Registration {
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

/// Who has set a label.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// It names one host, so no other may have it.
    Host,
    /// A like machine gets it by itself.
    Machine,
    Kubeadm,
    Operator,
}

/// How a template can give a label to a new Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The kubelet's `--node-labels`.
    Kubelet,
    /// A label of the Machine, which Cluster API copies once the gate is open.
    Machine,
}

impl Origin {
    pub fn of(node: &Node, key: &str, value: &str) -> Self {
        let domain = domain_of(key);
        let is_a_drivers_topology = !is_kubernetes(domain)
            && (domain.starts_with("topology.") || domain.split('.').any(|part| part == "csi"));
        match key {
            CONTROL_PLANE_LABEL | NO_BALANCER_LABEL => Self::Kubeadm,
            _ if SET_BY_EVERY_KUBELET.contains(&key) => Self::Machine,
            _ if value == node.name() || Some(value) == node.label(HOSTNAME_LABEL) => Self::Host,
            _ if is_a_drivers_topology || is_within(domain, &SET_BY_AN_AGENT) => Self::Machine,
            _ if SET_BY_A_CLOUD.contains(&key) && node.provider_id().is_some() => Self::Machine,
            _ => Self::Operator,
        }
    }

    /// The Node's labels of this origin.
    pub fn labels(self, node: &Node) -> Labels {
        let all = node.metadata.labels.iter().flatten();
        let own = all.filter(|(key, value)| Self::of(node, key, value) == self);
        own.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl Route {
    /// `None` if only an administrator can set the label. A kubelet that is given such a label does not start.
    pub fn of(key: &str) -> Option<Self> {
        let domain = domain_of(key);
        if domain == domain_of(CONTROL_PLANE_LABEL) || is_within(domain, &COPIED_FROM_A_MACHINE) {
            return Some(Self::Machine);
        }
        let is_allowed = !is_kubernetes(domain)
            || is_within(domain, &["node.kubernetes.io", "kubelet.kubernetes.io"])
            || SET_BY_A_CLOUD.contains(&key);
        is_allowed.then_some(Self::Kubelet)
    }
}

impl Registration {
    /// A control plane whose config names no taints and no labels.
    pub fn kubeadms_default() -> Self {
        let taint =
            Taint { key: CONTROL_PLANE_LABEL.into(), effect: "NoSchedule".into(), ..Taint::default() };
        Self { labels: Labels::new(), taints: vec![taint] }
    }

    /// What the operator has given this Node.
    pub fn of(node: &Node) -> Self {
        let lasting = node.spec.taints.iter().flatten().filter(|taint| !is_passing(taint));
        let plain = |taint: &Taint| Taint {
            value: taint.value.clone().filter(|value| !value.is_empty()),
            time_added: None,
            ..taint.clone()
        };
        Self { labels: Origin::Operator.labels(node), taints: lasting.map(plain).collect() }
    }

    /// What all of these Nodes have been given, as far as a template can give it too.
    pub fn shared_by(nodes: &[Node]) -> Self {
        let both = |mut shared: Self, other: Self| {
            shared.labels.retain(|key, value| other.labels.get(key) == Some(value));
            shared.taints.retain(|taint| other.taints.contains(taint));
            shared
        };
        let mut shared = nodes.iter().map(Self::of).reduce(both).unwrap_or_else(Self::kubeadms_default);
        shared.labels.retain(|key, _| Route::of(key).is_some());
        shared
    }

    /// The taints that last, as `kubectl taint` writes them.
    pub fn lasting_taints(&self) -> BTreeSet<String> {
        self.taints.iter().filter(|taint| !is_passing(taint)).map(written).collect()
    }
}

pub fn is_passing(taint: &Taint) -> bool {
    PASSING_TAINTS.contains(&taint.key.split('/').next().unwrap_or_default())
}

/// As `kubectl taint` writes it.
pub fn written(Taint { key, value, effect, .. }: &Taint) -> String {
    match value.as_deref().unwrap_or_default() {
        "" => format!("{key}:{effect}"),
        value => format!("{key}={value}:{effect}"),
    }
}

pub fn is_control_plane(node: &Node) -> bool {
    CONTROL_PLANE_LABELS.iter().any(|label| node.label(label).is_some())
}

fn domain_of(key: &str) -> &str {
    key.split_once('/').map_or("", |(domain, _)| domain)
}

fn is_kubernetes(domain: &str) -> bool {
    is_within(domain, &["kubernetes.io", "k8s.io"])
}

fn is_within(domain: &str, parents: &[&str]) -> bool {
    let mut heads = parents.iter().filter_map(|parent| domain.strip_suffix(parent));
    heads.any(|head| head.is_empty() || head.ends_with('.'))
}
