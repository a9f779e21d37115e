//! What `open-gate` has observed.

use std::net::IpAddr;

use super::cluster_api::{KubeadmConfig, MachineTemplate};
use super::{Cluster, ControlPlane, Machine, Node, Pod, Secret, Timestamp, twin};
use crate::etcd::Member;
use crate::handoff::model::{
    FailedMachine, HandoffResult, NewMember, NewNode, Phase, ProgressConfigMap, RecordVersion, Size,
};

/// A kubeconfig Secret is the gate if it has this annotation with the value `closed`.
pub const GATE_ANNOTATION: &str = "etcd-handoff/gate";
/// `--give-up` sets this on the gate before it deletes the Cluster. The value is etcd's endpoints, for a rerun.
pub const GIVEN_UP_ANNOTATION: &str = "etcd-handoff/given-up";
/// `open-gate` sets this on the KubeadmControlPlane after it has deleted the gate.
pub const OPENED_ANNOTATION: &str = "etcd-handoff/gate-opened";

/// An observation that is made only when the planner asks for it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    Endpoint,
    Etcd,
    GatesElsewhere,
    TwinSources,
    Nodes,
    /// The pods on the named Nodes, the unscheduled pods, and what is idle.
    Pods(Vec<String>),
}

#[derive(Clone, Default)]
pub struct Observation {
    pub objects: Objects,
    pub now: Timestamp,
    pub endpoint: Option<AtEndpoint>,
    /// The progress ConfigMap. It is read together with `endpoint`, as are the next two fields.
    pub progress: Option<ProgressConfigMap>,
    /// The Nodes that have the names of the machines in `progress`.
    pub progress_nodes: Vec<Node>,
    /// The failure ConfigMap: why the last machine failed, if etcd has no record of that.
    pub failure: Option<FailedMachine>,
    pub twin_sources: Option<TwinSources>,
    pub nodes: Option<Nodes>,
    pub pods: Option<Vec<Pod>>,
    /// A pod that stands for each idle workload, each DaemonSet and each claimed local volume. It is read with `pods`.
    pub idle: Vec<Pod>,
    pub etcd: Option<InEtcd>,
    /// The namespaces that hold a gate for a Cluster of this name, as far as they can be read.
    pub gates_elsewhere: Option<Vec<String>>,
}

/// One Cluster's objects in the management cluster.
#[derive(Clone, Default)]
pub struct Objects {
    pub cluster: Cluster,
    pub control_plane: ControlPlane,
    /// The `--members` of the control plane's prekubeadm hook.
    pub members: Size,
    /// The control plane's Machines, oldest first.
    pub machines: Vec<Machine>,
    pub kubeconfig: Option<Secret>,
    pub ca: Option<Secret>,
}

/// What the Cluster's control-plane endpoint shows of a handoff's result.
#[derive(Clone)]
pub enum AtEndpoint {
    Unreachable {
        cause: String,
    },
    NoResult {
        endpoint: String,
    },
    /// There is an unsigned result, which nothing within reach confirms or refutes.
    Unconfirmed,
    Published(Box<Published>),
}

#[derive(Clone)]
pub struct Published {
    pub result: HandoffResult,
    /// When the result was written.
    pub at: Option<Timestamp>,
    pub recipients: Vec<Recipient>,
    /// The Nodes that have the names of the result's legacy Nodes.
    pub legacy_nodes: Vec<Node>,
    pub is_decommissioned: bool,
}

/// A machine that etcd was handed to.
#[derive(Clone)]
pub struct Recipient {
    pub member: NewMember,
    /// Empty if there is no Node of the member's name.
    pub node: Node,
}

#[derive(Clone, Default)]
pub struct Nodes {
    pub all: Vec<Node>,
    /// The Cluster's Machines that are no control planes.
    pub worker_machines: Vec<Machine>,
}

/// What a twin is made from.
#[derive(Clone)]
pub struct TwinSources {
    pub configs: Vec<KubeadmConfig>,
    pub template: MachineTemplate,
    /// The random part of a new twin's name.
    pub random: String,
}

#[derive(Clone)]
pub struct InEtcd {
    /// etcd's members, which can be listed without quorum. Empty if no member answers.
    pub members: Vec<Member>,
    /// The handoff's keys, or why they cannot be read.
    pub keys: Result<Keys, String>,
}

#[derive(Clone, Default)]
pub struct Keys {
    pub record: Option<RecordSummary>,
    pub closed_admission: Option<ClosedFor>,
}

#[derive(Clone)]
pub struct RecordSummary {
    pub version: RecordVersion,
    pub phase: Phase,
    pub started_at: Option<Timestamp>,
    pub first_machine: NewNode,
    /// The machines that hold a place. `None` in a handoff to one machine.
    pub participants: Option<Vec<Participant>>,
}

/// The host name and the address of a machine that holds a place in a handoff.
pub type Participant = (String, IpAddr);

/// Admission to etcd is closed until this Machine has been deleted.
#[derive(Clone)]
pub struct ClosedFor {
    pub machine: String,
    pub is_gone: bool,
}

impl Observation {
    /// The progress, unless it is that of a complete handoff, which may be an earlier one.
    pub fn under_way(&self) -> Option<&ProgressConfigMap> {
        self.progress.as_ref().filter(|progress| progress.phase != Phase::Complete)
    }

    /// The result, unless it is that of an earlier handoff.
    pub fn own_result(&self) -> Option<&Published> {
        let Some(AtEndpoint::Published(published)) = &self.endpoint else { return None };
        (!self.objects.came_after(published.at)).then_some(published)
    }

    /// The Machine's latest failure. Host names and addresses are reused, so creation times are compared too.
    pub fn failure_of(&self, machine: &Machine) -> Option<&FailedMachine> {
        let may_be = |it: &FailedMachine| match machine.is_anonymous() {
            true => !self.objects.machines.iter().any(|other| other.is_at(&it.name, it.address)),
            false => machine.is_at(&it.name, it.address),
        };
        let is_its = |it: &&FailedMachine| {
            machine.name() == it.name || (may_be(it) && !machine.was_created_after(it.at.parse().ok()))
        };
        self.failure.iter().chain(self.under_way().into_iter().flat_map(|it| &it.failures)).rfind(is_its)
    }

    /// Whether `machine` is the one that takes part in the handoff under this name and address.
    pub fn is_known_as(&self, machine: &Machine, name: &str, address: Option<IpAddr>) -> bool {
        machine.is_at(name, address)
            || self.progress_nodes.iter().any(|node| node.name() == name && machine.shares_provider_id(node))
    }
}

impl Nodes {
    pub fn with_uid(&self, uid: &str) -> Option<&Node> {
        self.all.iter().find(|node| node.uid() == uid)
    }

    pub fn new_workers(&self) -> impl Iterator<Item = &Node> {
        self.all
            .iter()
            .filter(|node| self.worker_machines.iter().any(|it| it.runs_node(node) && !it.is_deleting()))
    }

    /// The Nodes with these UIDs, unless a worker Machine has taken them over.
    pub fn legacy_workers<'a>(&'a self, uids: &'a [String]) -> impl Iterator<Item = &'a Node> {
        let recorded = self.all.iter().filter(|node| uids.iter().any(|uid| uid == node.uid()));
        recorded.filter(|node| !self.worker_machines.iter().any(|machine| machine.runs_node(node)))
    }
}

impl Published {
    pub fn node_names(&self) -> String {
        crate::text::list(self.recipients.iter().map(|it| &it.member.node_name))
    }

    pub fn recipient_that_is(&self, machine: &Machine) -> Option<&Recipient> {
        self.recipients.iter().find(|recipient| recipient.is(machine))
    }
}

impl Recipient {
    /// Compares provider IDs if both sides have one, since a new machine may reuse a name or an address.
    pub fn is(&self, machine: &Machine) -> bool {
        match machine.provider_id().zip(self.node.provider_id()) {
            Some((machines, nodes)) => machines == nodes,
            None => machine.is_at(&self.member.node_name, Some(self.member.node_address)),
        }
    }
}

impl Secret {
    pub fn is_gate(&self) -> bool {
        self.annotation(GATE_ANNOTATION) == Some("closed")
    }
}

impl Objects {
    /// The kubeconfig Secret, if it is the gate.
    pub fn gate(&self) -> Option<&Secret> {
        self.kubeconfig.as_ref().filter(|secret| secret.is_gate())
    }

    /// Whether someone has applied the gate again, after Cluster API was let in.
    pub fn has_returned_gate(&self) -> bool {
        self.gate().is_some() && (self.is_marked_as_opened() || self.has_a_node())
    }

    /// Whether Cluster API has ever reached the cluster.
    pub fn has_a_node(&self) -> bool {
        self.machines.iter().any(|machine| machine.node_name().is_some())
    }

    pub fn is_being_deleted(&self) -> bool {
        self.cluster.is_deleting()
            || self.gate().is_some_and(|it| it.annotation(GIVEN_UP_ANNOTATION).is_some())
    }

    /// Whether a handoff at the time `at` belongs to an earlier Cluster. The creation time alone is not enough,
    /// because `clusterctl move` recreates the Cluster.
    pub fn came_after(&self, at: Option<Timestamp>) -> bool {
        self.cluster.was_created_after(at) && !self.is_marked_as_opened() && self.shortfall().is_some()
    }

    pub fn is_marked_as_opened(&self) -> bool {
        self.control_plane.annotation(OPENED_ANNOTATION).is_some()
    }

    /// Why the control plane is not at full size yet.
    pub fn shortfall(&self) -> Option<String> {
        let (healthy, wanted) = (self.healthy_machines(), self.control_plane.spec.replicas());
        (healthy < wanted.max(1)).then(|| format!("{healthy} of {wanted} control-plane Machines are healthy"))
    }

    pub fn healthy_machines(&self) -> usize {
        self.machines.iter().filter(|machine| machine.is_healthy()).count()
    }

    pub fn has_twins(&self) -> bool {
        self.machines.iter().any(|machine| machine.label(twin::PLACE_LABEL).is_some())
    }

    pub fn machine_names(&self) -> Vec<String> {
        self.machines.iter().map(|machine| machine.name().into()).collect()
    }

    pub fn machine_that_runs(&self, node: &Node) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.runs_node(node))
    }
}

impl AtEndpoint {
    /// Whether the endpoint leaves it unknown if a handoff has completed.
    pub fn is_inconclusive(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Unconfirmed)
    }
}
