//! What the gate's planner can answer.

use std::fmt;

use serde_json::Value;

use super::machine::Machine;
use super::sight::Probe;
use crate::handoff::model::record::RecordVersion;
use crate::handoff::model::result::HandoffResult;
use crate::kube::name_of;
use crate::refusal::Refusal;

/// All that can be done now, in order, and where that leaves the run.
pub struct Plan {
    pub warnings: Vec<String>,
    pub steps: Vec<Step>,
    pub end: End,
}

pub enum Step {
    Protect(Machine),
    Release(Machine),
    DeleteGate {
        gate: Value,
        result: Box<HandoffResult>,
    },
    WakeControlPlane,
    DeleteNode(Value),
    /// If the record is no longer at `seen`, the rest of the plan is void.
    CloseAdmission {
        machine: String,
        seen: Option<RecordVersion>,
    },
    DeleteMachine(Machine),
    AwaitDeletion(Machine),
    OpenAdmission {
        machine: String,
    },
}

pub enum End {
    /// The plan is not complete without this observation, so none of its steps may be taken.
    Look(Probe),
    Refuse(Refusal),
    /// A refusal that time may lift.
    Await(Refusal),
    /// The gate is open, and the control plane has this shortfall.
    Growing(String),
    FullSize,
    /// This Machine was deleted.
    Retried(String),
    /// An interrupted `--retry` had deleted this Machine, and is now complete.
    RetryResumed(String),
}

impl From<Refusal> for End {
    fn from(refusal: Refusal) -> Self {
        Self::Refuse(refusal)
    }
}

impl From<Probe> for End {
    fn from(probe: Probe) -> Self {
        Self::Look(probe)
    }
}

/// Completes "going to ..." and "would ...".
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protect(machine) => write!(f, "protect the Machine {}", machine.name()),
            Self::Release(machine) => write!(f, "release the Machine {}", machine.name()),
            Self::DeleteGate { result, .. } => {
                write!(
                    f,
                    "open the gate: the handoff to {} completed at {}",
                    result.node_name, result.completed_at
                )
            }
            Self::WakeControlPlane => f.write_str("wake the KubeadmControlPlane"),
            Self::DeleteNode(node) => write!(f, "drain and delete the Node {}", name_of(node)),
            Self::CloseAdmission { machine, .. } => write!(f, "close admission until {machine} is gone"),
            Self::DeleteMachine(machine) => write!(f, "delete the Machine {}", machine.name()),
            Self::AwaitDeletion(machine) => write!(f, "wait until the Machine {} is gone", machine.name()),
            Self::OpenAdmission { machine } => write!(f, "reopen admission, which was closed for {machine}"),
        }
    }
}
