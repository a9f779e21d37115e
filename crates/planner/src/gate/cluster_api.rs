//! Cluster API's kinds, as far as the gate reads them. Each type reads both v1beta1 and v1beta2.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{NodeAddress, NodeCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{NODE_ANNOTATION, Node, Object};
use crate::etcd::Endpoint;

pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";
pub const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
/// The hook under which KubeadmControlPlane removes a Machine's etcd member.
pub const CLEANUP_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup";
/// The annotations that keep a Machine from being remediated, and from being torn down.
pub const PROTECTION: [&str; 2] = ["cluster.x-k8s.io/skip-remediation", OUR_HOOK];
const OUR_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/etcd-handoff";
/// `NAMESPACE/NAME` of a Metal3Machine's host, after which Metal3's templates name the Node.
const METAL3_HOST: &str = "metal3.io/BareMetalHost";

pub type Cluster = Object<ClusterSpec, ClusterStatus>;
pub type ControlPlane = Object<ControlPlaneSpec, ControlPlaneStatus>;
/// While the gate is closed a Machine has no nodeRef, so it is identified by its addresses.
pub type Machine = Object<MachineSpec, MachineStatus>;
/// An infrastructure provider's machine. Its provider ID and addresses are where a Machine has them.
pub type ProviderMachine = Object<ProviderMachineSpec, ProviderMachineStatus>;
/// The spec stays untyped, because a twin gets an exact copy of it.
pub type KubeadmConfig = Object<Value>;
/// An infrastructure provider's template for machines.
pub type MachineTemplate = Object<TemplateOf<Map<String, Value>>>;

crate::partial_types! {
    /// An object reference. v1beta1 sets `apiVersion`, and v1beta2 sets `apiGroup`.
    #[derive(Serialize)]
    pub struct Reference {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub api_group: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub api_version: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub namespace: Option<String>,
        pub kind: String,
        pub name: String,
    }

    pub struct ClusterSpec {
        pub control_plane_ref: Reference,
        pub control_plane_endpoint: HostAndPort,
    }

    /// A control-plane endpoint. Both fields are empty until the provider sets them.
    pub struct HostAndPort {
        pub host: String,
        pub port: u16,
    }

    pub struct ClusterStatus {
        pub failure_domains: Option<FailureDomains>,
    }

    pub struct FailureDomain {
        pub name: String,
        pub control_plane: bool,
    }

    pub struct ControlPlaneSpec {
        pub replicas: Option<usize>,
        pub kubeadm_config_spec: Value,
        pub machine_template: ControlPlaneMachines,
        #[serde(alias = "machineNamingStrategy")]
        pub machine_naming: Naming,
    }

    pub struct ControlPlaneMachines {
        pub metadata: ObjectMeta,
        infrastructure_ref: Reference,
        /// v1beta2 has `infrastructureRef` in here.
        spec: Option<Box<Self>>,
    }

    pub struct Naming {
        template: Option<String>,
    }

    pub struct ControlPlaneStatus {
        pub replicas: Option<usize>,
        pub updated_replicas: Option<usize>,
    }

    /// The spec of any kind that holds a template for another, such as a ReplicaSet.
    pub struct TemplateOf<Spec: Default> {
        pub template: Object<Spec>,
    }

    pub struct MachineSpec {
        pub cluster_name: String,
        pub version: Option<String>,
        pub bootstrap: Bootstrap,
        pub infrastructure_ref: Reference,
        #[serde(rename = "providerID")]
        pub provider_id: Option<String>,
        pub failure_domain: Option<String>,
    }

    pub struct Bootstrap {
        pub config_ref: Reference,
        pub data_secret_name: Option<String>,
    }

    pub struct MachineStatus {
        /// Set once Cluster API has reached the cluster, and found the Machine's Node there.
        pub node_ref: Option<Reference>,
        pub addresses: Vec<NodeAddress>,
        /// A Machine's conditions have the same fields as a Node's, in both API versions.
        pub conditions: Vec<NodeCondition>,
        phase: Option<String>,
        failure_message: Option<String>,
        /// v1beta1 has the newer `conditions` in here.
        v1beta2: Option<Box<Self>>,
        /// The Node that was found by elimination in this observation.
        #[serde(skip)]
        pub inferred_node: Option<String>,
    }

    pub struct ProviderMachineSpec {
        #[serde(rename = "providerID")]
        provider_id: Option<String>,
    }

    pub struct ProviderMachineStatus {
        addresses: Vec<NodeAddress>,
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
pub enum FailureDomains {
    V1beta1(BTreeMap<String, FailureDomain>),
    V1beta2(Vec<FailureDomain>),
}

impl Reference {
    pub fn group(&self) -> Option<&str> {
        self.api_group.as_deref().or_else(|| self.api_version.as_deref()?.split('/').next())
    }

    /// For a reference to a provider's template: the kind of the machines that are made from it.
    pub fn machine_kind(&self) -> &str {
        self.kind.strip_suffix("Template").unwrap_or(&self.kind)
    }
}

impl ControlPlaneSpec {
    pub fn replicas(&self) -> usize {
        self.replicas.unwrap_or(1)
    }

    /// The provider's machine template.
    pub fn infrastructure_ref(&self) -> &Reference {
        let machines = &self.machine_template;
        &machines.spec.as_deref().unwrap_or(machines).infrastructure_ref
    }

    pub fn naming_template(&self) -> Option<&str> {
        self.machine_naming.template.as_deref().filter(|it| !it.is_empty())
    }
}

impl Machine {
    pub fn node_name(&self) -> Option<&str> {
        self.status.node_ref.as_ref().map(|node| node.name.as_str())
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.spec.provider_id.as_deref().filter(|id| !id.is_empty())
    }

    pub fn runs_node(&self, node: &Node) -> bool {
        self.node_name() == Some(node.name()) || self.shares_provider_id(node)
    }

    pub fn shares_provider_id(&self, node: &Node) -> bool {
        self.provider_id().is_some() && self.provider_id() == node.provider_id()
    }

    /// The pre-terminate hook shows that `open-gate` set `skip-remediation`, and not the operator.
    pub fn has_our_hook(&self) -> bool {
        self.annotation(OUR_HOOK).is_some()
    }

    /// Whether KubeadmControlPlane would make this Machine the same way now.
    pub fn is_up_to_date(&self, control_plane: &ControlPlane) -> bool {
        // Cluster API before 1.9 has no UpToDate condition, only a count of updated replicas.
        let ControlPlaneStatus { replicas, updated_replicas } = control_plane.status;
        let all_are = updated_replicas.is_some() && updated_replicas == replicas;
        self.condition("UpToDate").map_or(all_are, |it| it.status == "True")
    }

    /// The Machine's phase and provisioning error, for a message.
    pub fn provisioning(&self) -> String {
        let problem = self.condition("InfrastructureReady").filter(|it| it.status != "True");
        let message = self.status.failure_message.as_ref().or(problem.and_then(|it| it.message.as_ref()));
        let phase = format!("its phase is {}", self.status.phase.as_deref().unwrap_or("unknown"));
        message.and_then(|it| it.lines().next()).map_or(phase.clone(), |line| format!("{phase}: {line}"))
    }

    fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        let newer = self.status.v1beta2.iter().flat_map(|status| &status.conditions);
        self.status.conditions.iter().chain(newer).find(|it| it.type_ == kind)
    }

    pub fn is_healthy(&self) -> bool {
        let holds = |kind| self.status.conditions.iter().any(|it| it.type_ == kind && it.status == "True");
        !self.is_deleting()
            && ["NodeHealthy", "EtcdMemberHealthy", "APIServerPodHealthy"].into_iter().all(holds)
    }

    /// Hetzner's provider may add a prefix length to the address of a bare-metal host.
    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        self.status.addresses.iter().filter_map(|entry| entry.address.split('/').next())
    }

    pub fn lacks_addresses(&self) -> bool {
        self.status.addresses.is_empty()
    }

    /// Whether its own name is all that it could be known by.
    pub fn is_anonymous(&self) -> bool {
        self.lacks_addresses() && self.node_name().is_none() && self.presumed_node().is_none()
    }

    /// Takes what Cluster API would copy from the provider's machine, once that is provisioned.
    pub fn learn_from(&mut self, own: ProviderMachine) {
        // The addresses of a Metal3 host are those of its inspection, and its system may have others.
        let host = own.annotation(METAL3_HOST).and_then(|it| it.rsplit('/').next());
        let host = host.filter(|_| !own.status.addresses.is_empty());
        let host = host.map(|name| NodeAddress { address: name.into(), type_: "Hostname".into() });
        self.status.addresses = own.status.addresses.into_iter().chain(host).collect();
        self.spec.provider_id = self.provider_id().map(Into::into).or(own.spec.provider_id);
    }

    /// The Node that was found by elimination. What the provider says counts for more.
    fn presumed_node(&self) -> Option<&str> {
        let name = self.annotation(NODE_ANNOTATION).or(self.status.inferred_node.as_deref());
        name.filter(|_| self.lacks_addresses())
    }

    /// Whether this is the machine with that host name or address.
    pub fn is_at(&self, host_name: &str, address: Option<IpAddr>) -> bool {
        self.name() == host_name
            || self.presumed_node() == Some(host_name)
            || self.addresses().any(|own| {
                own.eq_ignore_ascii_case(host_name) || own.parse().is_ok_and(|own| Some(own) == address)
            })
    }
}

/// The address of each of an etcd member's peer URLs, or `None` for one that has a host name.
pub fn peer_addresses(peer_urls: &[String]) -> Vec<Option<IpAddr>> {
    Endpoint::parse_arguments(peer_urls).unwrap_or_default().iter().map(Endpoint::address).collect()
}
