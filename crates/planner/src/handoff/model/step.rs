//! What the planner can answer.

use std::collections::BTreeSet;
use std::fmt;

use super::{Change, Intent, Phase, Place, Probe, Roster, Standby, Wait};
use crate::etcd::{Alarm, Member, MemberId};
use crate::refusal::Refusal;
use crate::{rule, text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    /// Answer this question, and plan again on the same observation.
    Ask(Probe),
    /// Give this warning, if there is one, and plan again on the same observation.
    Warn(Warning, Option<String>),
    Do(Step),
    /// With what stands in the way.
    Wait(Wait, String),
    Refuse(Refusal),
    Done(Ending),
}

rule::answers!(Next: Do(Step), Refuse(Refusal), Done(Ending));

/// A run gives at most one warning of each kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Warning {
    Unarmed,
    RetirementSkipped,
    UnknownMembers,
    FullDisks,
    LegacyEndpoint,
    NewNode,
    AccessRules,
    Trial,
    OptionalWebhooks,
    Snapshots,
    Setback,
    NewMembers,
    FailingBefore,
    Probes,
    Lingering,
    Unproven,
    OwnRoute,
}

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
    // The handoff's keys
    WriteRecord,
    /// These alarms are disarmed just before the change, since the next write would raise them again.
    Amend(Change, Vec<Alarm>),
    Enter(Phase),
    WriteRoster(Roster),
    /// Record these voters, which someone added by hand, as legacy members.
    TakeAsLegacy(Vec<Member>),
    #[strum(serialize = "take-lead")]
    BecomeDriver,
    Resign,
    DeleteRecord,
    // Proofs
    SaveSnapshot,
    CompareData,
    /// Both at once, since each reads the whole database.
    SaveAndCompare,
    TryApiServers(Vec<Place>),
    /// Give the controller manager and the scheduler work, in place of any from before.
    CreateProbes,
    DeleteProbes,
    // etcd's membership
    AddLearner,
    Promote(Member),
    MoveLeader {
        from: MemberId,
        to: Member,
    },
    RemoveMember(Member),
    DisarmAlarm(Alarm),
    // The cluster's objects
    CleanKubeadmConfig,
    PublishResult,
    /// Delete the Node of this name, and what it left.
    ClearAway(String),
    RestoreObjects,
    // This machine
    StartGuardian,
    EditConfig,
    UnblockKubeadm,
    /// Make it this machine's intent to hold.
    Hold,
    /// Block kubeadm and note the reason, so that the abort goes on after a crash.
    BeginAbort(String),
    StopApiServer,
    RestartApiServer,
    StopEtcd,
    StopOwnStandbys(BTreeSet<Standby>),
    StartOwnStandbys(BTreeSet<Standby>),
    Tidy(Intent),
}

impl Step {
    /// The stable name in logs and JSON, such as `add-learner` or `enter-retiring`.
    pub fn name(&self) -> String {
        match self {
            Self::Enter(phase) => format!("enter-{phase}"),
            Self::Amend(change, _) => <&str>::from(change).into(),
            Self::TryApiServers(places) if places.len() == 1 => "try-api-server".into(),
            other => <&str>::from(other).into(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WriteRecord => "record the handoff in etcd",
            Self::Amend(change, alarms) => {
                alarms.iter().try_for_each(|alarm| write!(f, "{}, and ", Self::DisarmAlarm(*alarm)))?;
                return change.fmt(f);
            }
            Self::Enter(Phase::Removing) => "enter the phase removing, from which there is no way back",
            Self::Enter(phase) => return write!(f, "enter the phase {phase}"),
            Self::WriteRoster(roster) => {
                return write!(f, "record that {} must retire", text::list(roster.nodes.iter().map(|it| &it.node)));
            }
            Self::TakeAsLegacy(members) => return write!(f, "record {} as legacy", text::list(members)),
            Self::BecomeDriver => "become the handoff's driver",
            Self::Resign => "stop driving the handoff",
            Self::DeleteRecord => "delete the record",
            Self::SaveSnapshot => "save and verify a snapshot",
            Self::CompareData => "compare the members' data",
            Self::SaveAndCompare => "save and verify a snapshot, and compare the members' data",
            Self::TryApiServers(places) => {
                let names = text::list(places.iter().map(|place| &place.node.name));
                return write!(f, "test that the API server on {names} serves and admits what a legacy one does");
            }
            Self::CreateProbes => "give the controller manager and the scheduler work that starts no container",
            Self::DeleteProbes => "delete that work",
            Self::StopOwnStandbys(standbys) => return write!(f, "stop this node's {}", text::list(standbys)),
            Self::StartOwnStandbys(standbys) => return write!(f, "start this node's {}", text::list(standbys)),
            Self::AddLearner => "add this node to etcd as a learner",
            Self::Promote(member) => return write!(f, "promote {member} to a voter"),
            Self::MoveLeader { to, .. } => return write!(f, "move leadership to {to}"),
            Self::RemoveMember(member) => return write!(f, "remove the member {member}"),
            Self::DisarmAlarm(alarm) => return write!(f, "disarm the {} alarm of member {}", alarm.kind, alarm.member),
            Self::CleanKubeadmConfig => {
                "make the ConfigMap kubeadm-config fit for later joins, and delete the join token of kubeadm init"
            }
            Self::PublishResult => "publish the result as the ConfigMap kube-system/etcd-handoff",
            Self::ClearAway(name) => return write!(f, "delete the Node {name}, and what it left"),
            Self::RestoreObjects => "restore the saved ConfigMaps, and delete what the new node left",
            Self::StartGuardian => "start the guardian, which will promote the learner",
            Self::EditConfig => "edit the kubeadm config and write its etcd patch",
            Self::UnblockKubeadm => "let kubeadm start",
            Self::Hold => "hold, until `etcd-handoff switch`, `finish` or `abort`",
            Self::BeginAbort(reason) => return write!(f, "block kubeadm and go back, because {reason}"),
            Self::StopApiServer => "stop this node's API server, controller manager and scheduler",
            Self::RestartApiServer => "start this node's API server again",
            Self::StopEtcd => "stop this node's etcd and kubelet, and set etcd's data aside",
            Self::Tidy(_) => "remove the guardian and the kubeadm patch",
        })
    }
}
