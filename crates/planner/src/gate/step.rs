//! The plan that the planner of `open-gate` returns.

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use serde::Serialize;
use serde_json::Value;

use super::{Id, Objects, Probe, Reason};
use crate::handoff::model::{HandoffResult, RecordVersion};
use crate::refusal::Refusal;
use crate::text;

/// The steps that can be taken now, in order, and the state of the run after them.
pub struct Plan {
    pub warnings: Vec<String>,
    pub steps: Vec<Step>,
    pub end: End,
}

pub enum Step {
    Protect(Id),
    Release(Id),
    /// Annotates a Machine with the Node that was found by elimination.
    NoteNode {
        machine: Id,
        node: String,
    },
    /// Creates one of a twin's objects, unless it exists.
    Create {
        part: Part,
        name: String,
        object: Value,
    },
    /// Deletes the objects of a twin that never got its Machine. The ID is its KubeadmConfig's.
    DiscardTwin(Id),
    DeleteGate {
        gate: Id,
        result: Box<HandoffResult>,
    },
    /// Annotates the KubeadmControlPlane. It does not watch the gate Secret, and would miss its deletion.
    WakeControlPlane,
    /// If the drain is cancelled, the remaining steps are skipped.
    Drain(Drain),
    /// Takes the role labels off a legacy control plane that stays. KubeadmControlPlane counts every Node that has them.
    MakeWorker(Id),
    /// If etcd's record has changed since version `seen`, the remaining steps are skipped.
    CloseAdmission {
        machine: String,
        seen: Option<RecordVersion>,
    },
    OpenAdmission {
        machine: String,
    },
    DeleteMachine(Id),
    /// Removes KubeadmControlPlane's cleanup hook. While the gate is closed, it does so only for the last Machine.
    SkipCleanup(Id),
    AwaitDeletion(Id),
    MarkAsGivenUp {
        gate: Id,
    },
    DeleteCluster,
    /// Deletes the failure notice and the requests in the legacy cluster's API.
    DeleteFailureNotice,
}

pub enum Part {
    Config,
    /// The bootstrap Secret, whose data comes from the Secret `copied_from`.
    BootstrapData {
        copied_from: String,
    },
    /// The provider's machine.
    Infrastructure,
    Machine,
}

/// A legacy Node that is to be drained and deleted.
pub struct Drain {
    pub node: Id,
    pub is_worker: bool,
    /// The UIDs of the Nodes that evicted pods cannot move to, including this one.
    pub going: Rc<BTreeSet<String>>,
    /// The operator has waived `stranded-pod`.
    pub may_strand: bool,
}

pub enum End {
    /// The planner needs this observation first. None of the plan's steps may be taken.
    Look(Probe),
    Refuse(Refusal),
    /// A refusal that may clear by itself, so `--wait` plans again.
    Await(Refusal),
    /// The gate is open, and the control plane is not at full size. The text says why.
    Growing(String),
    FullSize,
    /// These Machines were deleted.
    Retried(Vec<String>),
    /// An interrupted `--retry` had deleted this Machine, and is now complete.
    RetryResumed(String),
    /// The Machines are gone, and the Cluster is being deleted.
    GivenUp,
}

crate::rule::answers!(End: Look(Probe), Refuse(Refusal));

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum GateState {
    Closed,
    Open,
    Missing,
}

impl Plan {
    pub fn refusal(&self) -> Option<&Refusal> {
        let (End::Refuse(refusal) | End::Await(refusal)) = &self.end else { return None };
        Some(refusal)
    }

    /// The refusal, unless it is one of the waits that every move goes through.
    pub fn problem(&self) -> Option<&Refusal> {
        use Reason::*;
        let ordinary = [MachineMissing, EndpointUnreachable, HandoffIncomplete, NotFullSize, NoNewWorker];
        self.refusal().filter(|it| !ordinary.iter().any(|reason| it.is(*reason)))
    }

    pub fn gate_state(&self, objects: &Objects) -> GateState {
        match objects.gate() {
            _ if self.refusal().is_some_and(|it| it.is(Reason::GateMissing)) => GateState::Missing,
            Some(_) => GateState::Closed,
            None => GateState::Open,
        }
    }
}

/// Completes "going to ..." and "would ...".
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protect(machine) => write!(f, "protect the Machine {machine}"),
            Self::Release(machine) => write!(f, "release the Machine {machine}"),
            Self::NoteNode { machine, node } => write!(f, "note that the Machine {machine} runs {node}"),
            Self::Create { name, object, .. } => {
                write!(f, "create the {} {name}", object["kind"].as_str().unwrap_or_default())
            }
            Self::DiscardTwin(twin) => write!(f, "discard the half-made twin {twin}"),
            Self::DeleteGate { result, .. } => {
                let machines = text::list(result.members().into_iter().map(|member| member.node_name));
                let at = &result.completed_at;
                write!(f, "open the gate: the handoff to {machines} completed at {at}")
            }
            Self::WakeControlPlane => f.write_str("wake the KubeadmControlPlane"),
            Self::Drain(it) if it.is_worker => write!(f, "drain and delete the legacy worker {}", it.node),
            Self::Drain(it) => write!(f, "drain and delete the Node {}", it.node),
            Self::MakeWorker(node) => write!(f, "take the control-plane role off the Node {node}"),
            Self::CloseAdmission { machine, .. } => write!(f, "close admission until {machine} is gone"),
            Self::OpenAdmission { machine } => write!(f, "reopen admission, which was closed for {machine}"),
            Self::DeleteMachine(machine) => write!(f, "delete the Machine {machine}"),
            Self::SkipCleanup(machine) => write!(f, "take KubeadmControlPlane's hook off {machine}"),
            Self::AwaitDeletion(machine) => write!(f, "wait until the Machine {machine} is gone"),
            Self::MarkAsGivenUp { .. } => f.write_str("mark the gate as given up"),
            Self::DeleteCluster => f.write_str("delete the Cluster"),
            Self::DeleteFailureNotice => {
                f.write_str("delete what the machines have noted in the legacy cluster")
            }
        }
    }
}
