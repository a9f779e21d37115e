//! What the gate's planner can answer.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::drain::departure::Departure;
use super::machine::Machine;
use super::refusals::GateReason;
use super::sight::{Objects, Probe};
use crate::capi::Reason;
use crate::handoff::model::record::RecordVersion;
use crate::handoff::model::result::HandoffResult;
use crate::kube::{Resource, name_of};
use crate::refusal::Refusal;
use crate::text;

/// All that can be done now, in order, and where that leaves the run.
pub struct Plan {
    pub warnings: Vec<String>,
    pub steps: Vec<Step>,
    pub end: End,
}

pub enum Step {
    Protect(Machine),
    Release(Machine),
    /// One of a twin's objects, unless it exists.
    Create {
        part: Part,
        object: Value,
    },
    /// The objects of a twin that never got its Machine.
    DiscardTwin {
        config: Value,
        infrastructure: Resource,
    },
    DeleteGate {
        gate: Value,
        result: Box<HandoffResult>,
    },
    WakeControlPlane,
    /// If a pod would be stranded after all, the rest of the plan is void.
    DeleteNode(Departure),
    /// The same, and also if no new worker is Ready meanwhile.
    ReplaceWorker(Departure),
    /// If the record is no longer at `seen`, the rest of the plan is void.
    CloseAdmission {
        machine: String,
        seen: Option<RecordVersion>,
    },
    DeleteMachine(Machine),
    /// Behind the gate, KubeadmControlPlane never takes its own hook off a Machine that is not the last.
    SkipCleanup(Machine),
    AwaitDeletion(Machine),
    OpenAdmission {
        machine: String,
    },
    MarkAsGivenUp(Value),
    DeleteCluster,
    /// What the machines have left in the legacy cluster's API.
    ForgetFailure,
}

pub enum Part {
    Config,
    /// A Secret with the data of the one that is named.
    BootstrapData {
        copied_from: String,
    },
    /// The provider's machine, in this collection.
    Infrastructure(Resource),
    Machine,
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
    /// These Machines were deleted.
    Retried(Vec<String>),
    /// An interrupted `--retry` had deleted this Machine, and is now complete.
    RetryResumed(String),
    /// The Machines are gone, and the Cluster is going.
    GivenUp,
}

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
        match &self.end {
            End::Refuse(refusal) | End::Await(refusal) => Some(refusal),
            _ => None,
        }
    }

    /// Every text that may tell the operator what to run.
    pub fn advice_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let fix = match &mut self.end {
            End::Refuse(refusal) | End::Await(refusal) => Some(&mut refusal.fix),
            _ => None,
        };
        self.warnings.iter_mut().chain(fix)
    }

    /// The refusal, unless every move meets it on its way.
    pub fn trouble(&self) -> Option<&Refusal> {
        let ordinary = [
            Reason::MachineMissing,
            Reason::EndpointUnreachable,
            Reason::HandoffIncomplete,
            Reason::NotFullSize,
        ];
        self.refusal()
            .filter(|it| !ordinary.iter().any(|reason| it.is(*reason)) && !it.is(GateReason::NoNewWorker))
    }

    pub fn gate_state(&self, objects: &Objects) -> GateState {
        match objects.gate() {
            _ if self.refusal().is_some_and(|it| it.is(GateReason::GateMissing)) => GateState::Missing,
            Some(_) => GateState::Closed,
            None => GateState::Open,
        }
    }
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
            Self::Create { object, .. } => {
                write!(f, "create the {} {}", object["kind"].as_str().unwrap_or_default(), name_of(object))
            }
            Self::DiscardTwin { config, .. } => write!(f, "discard the half-made twin {}", name_of(config)),
            Self::DeleteGate { result, .. } => {
                let machines = text::list(result.members().into_iter().map(|member| member.node_name));
                write!(f, "open the gate: the handoff to {machines} completed at {}", result.completed_at)
            }
            Self::WakeControlPlane => f.write_str("wake the KubeadmControlPlane"),
            Self::DeleteNode(it) => write!(f, "drain and delete the Node {}", name_of(&it.node)),
            Self::ReplaceWorker(it) => write!(f, "drain and delete the legacy worker {}", name_of(&it.node)),
            Self::MarkAsGivenUp(_) => f.write_str("mark the gate as given up"),
            Self::DeleteCluster => f.write_str("delete the Cluster"),
            Self::ForgetFailure => f.write_str("delete what the machines have noted in the legacy cluster"),
            Self::CloseAdmission { machine, .. } => write!(f, "close admission until {machine} is gone"),
            Self::DeleteMachine(machine) => write!(f, "delete the Machine {}", machine.name()),
            Self::SkipCleanup(machine) => write!(f, "take KubeadmControlPlane's hook off {}", machine.name()),
            Self::AwaitDeletion(machine) => write!(f, "wait until the Machine {} is gone", machine.name()),
            Self::OpenAdmission { machine } => write!(f, "reopen admission, which was closed for {machine}"),
        }
    }
}
