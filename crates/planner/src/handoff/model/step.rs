//! The vocabulary of the planner of one machine.

use std::fmt;

use super::observation::{Intent, Probe};
use super::record::Phase;
use super::wait::Wait;
use crate::etcd::{Alarm, Member, MemberId};
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// `prekubeadm`.
    Join,
    /// The guardian.
    Guard,
    /// `postkubeadm --hold`.
    Hold,
    /// `postkubeadm` and `finish`.
    Finish,
    Abort,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Plan {
    /// Answer this question, and plan again on the same observation.
    Look(Probe),
    Do(Step),
    /// With what stands in the way.
    Wait(Wait, String),
    Refuse(Refusal),
    Done(Ending),
}

crate::rule::answers!(Plan: Do(Step), Refuse(Refusal), Done(Ending));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// kubeadm may start.
    Joined,
    Holding,
    Complete,
    Aborted,
}

#[derive(Debug, Clone, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    SaveSnapshot,
    WriteRecord,
    StartGuardian,
    EditConfig,
    AddLearner,
    UnblockKubeadm,
    Promote(Member),
    /// Turn an unclaimed or irreversible handoff into a hold.
    Hold,
    CleanKubeadmConfig,
    CompareData,
    Enter(Phase),
    MoveLeader {
        from: MemberId,
        to: Member,
    },
    RemoveMember(Member),
    PublishResult,
    /// Block kubeadm and note the reason, so that the abort goes on after a crash.
    BeginAbort(String),
    DisarmAlarm(Alarm),
    StopApiServer,
    RestartApiServer,
    StopEtcd,
    RestoreObjects,
    DeleteRecord,
    Tidy(Intent),
}

impl Step {
    /// The stable name in logs and JSON, such as `add-learner` or `enter-verified`.
    pub fn name(&self) -> String {
        match self {
            Self::Enter(phase) => format!("enter-{phase}"),
            other => <&str>::from(other).into(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SaveSnapshot => f.write_str("save and verify a snapshot"),
            Self::WriteRecord => f.write_str("record the handoff in etcd"),
            Self::StartGuardian => f.write_str("start the guardian, which will promote the learner"),
            Self::EditConfig => f.write_str("edit the kubeadm config and write its etcd patch"),
            Self::AddLearner => f.write_str("add this node to etcd as a learner"),
            Self::UnblockKubeadm => f.write_str("let kubeadm start"),
            Self::Promote(member) => write!(f, "promote {member} to a voter"),
            Self::Hold => f.write_str("hold, until `etcd-handoff finish` or `etcd-handoff abort`"),
            Self::CleanKubeadmConfig => f.write_str("make the ConfigMap kubeadm-config fit for later joins, and delete the join token of kubeadm init"),
            Self::CompareData => f.write_str("compare the members' data"),
            Self::Enter(Phase::Removing) => {
                f.write_str("enter the phase removing, from which there is no way back")
            }
            Self::Enter(phase) => write!(f, "enter the phase {phase}"),
            Self::MoveLeader { to, .. } => write!(f, "move leadership to {to}"),
            Self::RemoveMember(member) => write!(f, "remove the member {member}"),
            Self::PublishResult => {
                f.write_str("publish the result as the ConfigMap kube-system/etcd-handoff")
            }
            Self::BeginAbort(reason) => write!(f, "block kubeadm and go back, because {reason}"),
            Self::DisarmAlarm(alarm) => {
                write!(f, "disarm the {} alarm of member {}", alarm.kind, alarm.member)
            }
            Self::StopApiServer => {
                f.write_str("stop this node's API server, controller manager and scheduler")
            }
            Self::RestartApiServer => f.write_str("start this node's API server again"),
            Self::StopEtcd => f.write_str("stop this node's etcd and kubelet, and set etcd's data aside"),
            Self::RestoreObjects => {
                f.write_str("restore the saved ConfigMaps, and delete what the new node left")
            }
            Self::DeleteRecord => f.write_str("delete the record"),
            Self::Tidy(_) => f.write_str("remove the guardian and the kubeadm patch"),
        }
    }
}
