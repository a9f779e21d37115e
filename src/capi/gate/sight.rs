//! What `open-gate` has observed. Plain data.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::drain::pods::Pod;
use super::machine::Machine;
use super::placeholder;
use crate::capi::twin_rules;
use crate::etcd::Member;
use crate::handoff::model::group::{FailedMachine, Group};
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::record::{Phase, Record, RecordVersion};
use crate::handoff::model::result::{HandoffResult, NewMember};
use crate::kube::{Resource, has_condition, is_deleting, name_of, uid_of};

/// On the KubeadmControlPlane, once `open-gate` has deleted its gate.
pub const OPENED_ANNOTATION: &str = "etcd-handoff/gate-opened";

/// An observation that is made only when the planner asks for it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    Endpoint,
    Etcd,
    GatesElsewhere,
    Materials,
    Workers,
    /// Those on the Nodes of these names, and those on none.
    Pods(Vec<String>),
}

#[derive(Clone)]
pub struct Sight {
    pub objects: Objects,
    pub now: OffsetDateTime,
    pub endpoint: Option<AtEndpoint>,
    /// Read together with `endpoint`.
    pub progress: Option<Progress>,
    /// So is this: why the last machine failed, where no record says so.
    pub failure: Option<FailedMachine>,
    pub materials: Option<Materials>,
    pub workers: Option<Workers>,
    pub pods: Option<Vec<Pod>>,
    pub etcd: Option<InEtcd>,
    /// The other namespaces that hold a gate for a Cluster of this name, as far as they can be read.
    pub gates_elsewhere: Option<Vec<String>>,
}

/// The objects in the management cluster.
#[derive(Clone)]
pub struct Objects {
    pub cluster: Value,
    pub control_plane: Value,
    /// The control plane's, oldest first.
    pub machines: Vec<Machine>,
    /// These Secrets are without their data.
    pub kubeconfig: Option<Value>,
    pub ca: Option<Value>,
}

#[derive(Clone)]
pub enum AtEndpoint {
    /// The cause.
    Unreachable(String),
    /// The endpoint that answers.
    NoResult(String),
    /// There is an unsigned result, which nothing within reach confirms or refutes.
    Unconfirmed,
    Published(Box<Published>),
}

#[derive(Clone)]
pub struct Published {
    pub result: HandoffResult,
    /// When the result was written.
    pub at: Option<OffsetDateTime>,
    pub heirs: Vec<Heir>,
    /// The Nodes that have the names of the result's legacy Nodes.
    pub legacy_nodes: Vec<Value>,
}

/// A machine that etcd was handed to.
#[derive(Clone)]
pub struct Heir {
    pub member: NewMember,
    /// If there is no such Node, it has only a name.
    pub node: Value,
}

/// How far a handoff to several machines has come.
#[derive(Clone)]
pub struct Progress {
    pub bulletin: ProgressConfigMap,
    /// The Nodes that have the names of its machines.
    pub nodes: Vec<Value>,
}

#[derive(Clone)]
pub struct Workers {
    /// Every Node, also the control planes', with only the fields that matter here.
    pub nodes: Vec<Value>,
    /// The Cluster's Machines that are no control planes.
    pub machines: Vec<Machine>,
}

/// What a twin is made from.
#[derive(Clone)]
pub struct Materials {
    /// The control plane's KubeadmConfigs.
    pub configs: Vec<Value>,
    /// The provider's machine template, and the collection of the machines that are made from it.
    pub template: Value,
    pub infrastructure: Resource,
    /// For its name.
    pub random: String,
}

#[derive(Clone)]
pub struct InEtcd {
    /// Empty if no member answers. A member lists them also without quorum.
    pub members: Vec<Member>,
    /// Or why they cannot be read.
    pub keys: Result<Keys, String>,
}

#[derive(Clone)]
pub struct Keys {
    pub record: Option<(Record, RecordVersion)>,
    pub group: Option<Group>,
    pub admission: Admission,
}

#[derive(Clone)]
pub enum Admission {
    Open,
    Closed { machine: String, machine_exists: bool },
}

impl Sight {
    pub fn of(objects: Objects) -> Self {
        let now = OffsetDateTime::now_utc();
        Self {
            objects,
            now,
            endpoint: None,
            progress: None,
            failure: None,
            materials: None,
            workers: None,
            pods: None,
            etcd: None,
            gates_elsewhere: None,
        }
    }

    /// That of the handoff under way, once the endpoint has been asked. A complete one may be an earlier one's.
    pub fn bulletin(&self) -> Option<&ProgressConfigMap> {
        self.progress.as_ref().map(|it| &it.bulletin).filter(|bulletin| bulletin.phase != Phase::Complete)
    }

    /// The result, unless it is that of an earlier handoff.
    pub fn own_result(&self) -> Option<&Published> {
        let Some(AtEndpoint::Published(published)) = &self.endpoint else { return None };
        (!self.objects.came_after(published.at)).then_some(published)
    }

    /// The next Machine may get the host name or address of one that failed.
    pub fn failure_of(&self, machine: &Machine) -> Option<&FailedMachine> {
        let is_its = |failure: &&FailedMachine| {
            machine.name() == failure.name
                || (machine.is_at(&failure.name, failure.address)
                    && !is_younger(&machine.0, moment(&failure.at)))
        };
        self.failure.iter().chain(self.bulletin().into_iter().flat_map(|it| &it.failures)).rfind(is_its)
    }

    /// Whether `machine` is the one that takes part in the handoff under this name and address.
    pub fn is_known_as(&self, machine: &Machine, name: &str, address: Option<IpAddr>) -> bool {
        let mut nodes = self.progress.iter().flat_map(|progress| &progress.nodes);
        machine.is_at(name, address)
            || nodes.any(|node| name_of(node) == name && machine.shares_provider_id(node))
    }
}

impl Workers {
    /// The Nodes that a Machine runs.
    pub fn new_ones(&self) -> impl Iterator<Item = &Value> {
        self.nodes
            .iter()
            .filter(|node| self.machines.iter().any(|it| it.runs_node(node) && !it.is_deleting()))
    }

    pub fn has_room(&self) -> bool {
        self.new_ones().any(|node| has_condition(node, "Ready") && node["spec"]["unschedulable"] != true)
    }

    /// The Nodes that a pod can count on: neither those with these UIDs, nor those whose Machine is being deleted.
    pub fn remaining(&self, going: &BTreeSet<String>) -> Vec<&Value> {
        let deleting: Vec<_> = self.machines.iter().filter(|machine| machine.is_deleting()).collect();
        let stays =
            |node: &&Value| !going.contains(uid_of(node)) && !deleting.iter().any(|it| it.runs_node(node));
        self.nodes.iter().filter(stays).collect()
    }

    /// The Nodes with these UIDs, unless a Machine runs them.
    pub fn legacy_ones<'a>(&'a self, uids: &'a [String]) -> impl Iterator<Item = &'a Value> {
        let recorded = self.nodes.iter().filter(|node| uids.iter().any(|uid| uid == uid_of(node)));
        recorded.filter(|node| !self.machines.iter().any(|machine| machine.runs_node(node)))
    }
}

impl Published {
    pub fn node_names(&self) -> String {
        crate::text::list(self.heirs.iter().map(|heir| &heir.member.node_name))
    }
}

impl Heir {
    pub fn is(&self, machine: &Machine) -> bool {
        machine.is_behind(&self.node, self.member.node_address)
    }
}

impl Keys {
    pub fn phase(&self) -> Option<Phase> {
        self.record.as_ref().map(|(record, _)| record.phase)
    }

    pub fn group_under_way(&self) -> Option<&Group> {
        self.group.as_ref().filter(|_| self.phase() != Some(Phase::Complete))
    }

    pub fn version(&self) -> Option<RecordVersion> {
        self.record.as_ref().map(|(_, version)| *version)
    }
}

impl Objects {
    /// The placeholder Secret, while the gate is closed.
    pub fn gate(&self) -> Option<&Value> {
        self.kubeconfig.as_ref().filter(|secret| placeholder::is_gate(secret))
    }

    /// Someone has applied the gate again, after Cluster API was let in.
    pub fn has_returned_gate(&self) -> bool {
        self.gate().is_some() && (self.is_marked_as_opened() || self.machines.iter().any(Machine::has_node))
    }

    pub fn is_being_deleted(&self) -> bool {
        is_deleting(&self.cluster) || self.gate().is_some_and(placeholder::is_given_up)
    }

    /// Whether a handoff at this time was not this Cluster's. `clusterctl move` creates a Cluster anew, later.
    pub fn came_after(&self, at: Option<OffsetDateTime>) -> bool {
        is_younger(&self.cluster, at) && !self.is_marked_as_opened() && self.shortfall().is_some()
    }

    pub fn config_spec(&self) -> &Value {
        &self.control_plane["spec"]["kubeadmConfigSpec"]
    }

    pub fn is_marked_as_opened(&self) -> bool {
        self.control_plane["metadata"]["annotations"][OPENED_ANNOTATION].is_string()
    }

    /// KubeadmControlPlane makes a CA if it finds none. It also adopts some that were there before it.
    pub fn has_generated_ca(&self) -> bool {
        self.ca.as_ref().is_some_and(|ca| {
            let owners = crate::kube::items(&ca["metadata"]["ownerReferences"]);
            owners.iter().any(|owner| owner["kind"] == "KubeadmControlPlane")
                && created(ca) >= created(&self.control_plane)
        })
    }

    /// Why the control plane is not at full size yet.
    pub fn shortfall(&self) -> Option<String> {
        let wanted = twin_rules::replicas(&self.control_plane);
        let healthy = self.healthy_machines();
        (healthy < wanted.max(1)).then(|| format!("{healthy} of {wanted} control-plane Machines are healthy"))
    }

    pub fn healthy_machines(&self) -> usize {
        self.machines.iter().filter(|machine| machine.is_healthy()).count()
    }

    pub fn has_twins(&self) -> bool {
        self.machines.iter().any(Machine::is_twin)
    }

    pub fn machine_names(&self) -> Vec<String> {
        self.machines.iter().map(|machine| machine.name().into()).collect()
    }
}

pub fn moment(text: &str) -> Option<OffsetDateTime> {
    OffsetDateTime::parse(text, &Rfc3339).ok()
}

pub fn created(object: &Value) -> Option<OffsetDateTime> {
    moment(object["metadata"]["creationTimestamp"].as_str()?)
}

/// Whether `object` is known to have been created after `moment`.
pub fn is_younger(object: &Value, moment: Option<OffsetDateTime>) -> bool {
    created(object).zip(moment).is_some_and(|(created, moment)| created > moment)
}
