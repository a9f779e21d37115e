//! What the planner can answer.

use crate::etcd::{Alarm, MemberId};
use crate::member::journal::Journal;
use crate::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    MoveLeader { from: MemberId, to: MemberId },
    RemoveMember(MemberId),
    DisarmAlarm(Alarm),
    AddLearner,
    Promote(MemberId),
    Verify,
    StaticPod(NodeStep),
    StatefulSet(SetStep),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    Do(Step),
    /// Completes "waiting for ...".
    Wait(String),
    Done,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeStep {
    StopPod,
    SetDataAside,
    StartPod(MemberId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum SetStep {
    PauseOwner,
    HoldUpdates,
    EditTemplate,
    CondemnClaims,
    DeleteClaims,
    DeletePod,
    RestoreTemplate,
    RestartLearner,
    ResumeUpdates,
    ResumeOwner,
}

crate::rule::rules_for!(Next);
crate::rule::answers!(Next: Do(Step));

pub fn wait_for(what: impl std::fmt::Display) -> Next {
    Next::Wait(what.to_string())
}

impl Step {
    /// In the JSON output, and as a crash point.
    pub fn name(self) -> &'static str {
        match self {
            Self::MoveLeader { .. } => "move-leader",
            Self::RemoveMember(_) => "remove-member",
            Self::DisarmAlarm(_) => "disarm-alarm",
            Self::AddLearner => "add-learner",
            Self::Promote(_) => "promote",
            Self::Verify => "verify",
            Self::StaticPod(step) => step.into(),
            Self::StatefulSet(step) => step.into(),
        }
    }

    /// A StatefulSet's launcher changes the membership whenever its pod restarts.
    pub fn may_change_membership(self) -> bool {
        matches!(self, Self::RemoveMember(_) | Self::AddLearner | Self::Promote(_) | Self::StatefulSet(_))
    }

    /// Whether the old member's data is of no use, or gone, afterwards.
    pub fn gives_up_old_data(self) -> bool {
        matches!(self, Self::RemoveMember(_) | Self::StatefulSet(SetStep::DeleteClaims))
    }

    pub fn describe(self, journal: &Journal) -> String {
        match self {
            Self::MoveLeader { to, .. } => format!("move leadership to {to}"),
            Self::RemoveMember(id) => format!("remove the member {id}"),
            Self::DisarmAlarm(alarm) => format!("disarm the {} alarm of {}", alarm.kind, alarm.member),
            Self::AddLearner => format!("add a learner at {}", text::list(&journal.identity.peer_urls)),
            Self::Promote(_) => "promote the learner".into(),
            Self::Verify => "compare the members' data".into(),
            Self::StaticPod(step) => step.describe().into(),
            Self::StatefulSet(step) => step.describe(journal),
        }
    }
}

impl NodeStep {
    fn describe(self) -> &'static str {
        match self {
            Self::StopPod => "stop etcd, and keep it from starting",
            Self::SetDataAside => "set the old data aside",
            Self::StartPod(_) => "start etcd so that it joins the cluster",
        }
    }
}

impl SetStep {
    fn describe(self, journal: &Journal) -> String {
        let Some(saved) = &journal.stateful_set else { return <&str>::from(self).into() };
        let owner = saved.owner.as_ref().map_or("", |owner| &owner.name);
        match self {
            Self::PauseOwner => format!("pause the Cluster {owner}"),
            Self::HoldUpdates => "set the update strategy to OnDelete".into(),
            Self::EditTemplate => "set the template's initial cluster state to existing".into(),
            Self::CondemnClaims => "mark the volume of a removed learner for deletion".into(),
            Self::DeleteClaims => format!("delete the volume claim {}", text::list(&saved.claims)),
            Self::DeletePod => format!("delete the pod {}", saved.pod),
            Self::RestoreTemplate => "restore the template".into(),
            Self::RestartLearner => format!("restart {} on that template, while it has no vote", saved.pod),
            Self::ResumeUpdates => "restore the update strategy".into(),
            Self::ResumeOwner => format!("unpause the Cluster {owner}"),
        }
    }
}

impl From<NodeStep> for Next {
    fn from(step: NodeStep) -> Self {
        Self::Do(Step::StaticPod(step))
    }
}

impl From<SetStep> for Next {
    fn from(step: SetStep) -> Self {
        Self::Do(Step::StatefulSet(step))
    }
}
