//! The steps for a member that runs in a StatefulSet.
//!
//! No pod but the member's own is ever restarted, and that one never as a voter: the template is
//! edited only under `OnDelete`, and is back as it was before the learner is promoted.

use std::ops::ControlFlow::Continue;

use super::{Situation, Stage, act, wait};
use crate::etcd::MemberView;
use crate::repair::member::journal::Journal;
use crate::text;

#[derive(Debug, Clone)]
pub struct State {
    pub has_launcher: bool,
    /// `None` without an owner.
    pub owner_pause: Option<Switch>,
    pub on_delete: Switch,
    /// Whether the template would start an empty member as `existing`.
    pub template_joins: bool,
    /// Whether it does so through our edit.
    pub template_is_edited: bool,
    /// Whether the StatefulSet's controller has seen its latest spec.
    pub is_observed: bool,
    /// Whether some pod is not on the template, so that `RollingUpdate` would restart it.
    pub rollout_is_pending: bool,
    pub ready_pods: usize,
    pub claims: Claims,
    pub pod: Option<Pod>,
}

#[derive(Debug, Clone, Copy)]
pub struct Switch {
    pub found: bool,
    pub now: bool,
}

/// The pod's data claims, by the one that is furthest behind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claims {
    Old,
    Deleting,
    Missing,
    New,
}

#[derive(Debug, Clone)]
pub struct Pod {
    pub is_scheduled: bool,
    pub is_terminating: bool,
    pub is_ready: bool,
    pub joins: bool,
    pub is_on_template: bool,
    /// For messages, such as "etcd-1 is in CrashLoopBackOff".
    pub condition: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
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

pub(super) fn decide(situation: Situation, state: &State) -> Stage {
    if situation.journal.verdict.is_none() {
        if state.has_launcher { leave_to_launcher(situation, state)? } else { replace(situation, state)? }
    }
    release(situation, state)
}

fn replace(situation: Situation, state: &State) -> Stage {
    act(state.owner_pause.is_some_and(|pause| !pause.now), Step::PauseOwner)?;
    act(!state.on_delete.now, Step::HoldUpdates)?;
    let has_started = situation.successor().is_some_and(|new| new.member.has_started());
    act(!has_started && !state.template_joins, Step::EditTemplate)?;
    wait(!state.is_observed, "the StatefulSet's controller to see the change")?;

    situation.remove_old()?;
    // Someone has removed our learner, so what it wrote is of no use to the next.
    act(situation.successor().is_none() && state.claims == Claims::New, Step::CondemnClaims)?;
    let new = situation.add_learner()?;
    if !has_started {
        renew_volume(state)?;
        act(state.live_pod().is_some_and(|pod| !pod.joins), Step::DeletePod)?;
    }
    situation.catch_up(new, state.pod_condition())?;

    // With data on its volume, a member ignores the initial state.
    act(state.template_is_edited, Step::RestoreTemplate)?;
    wait(state.live_pod().is_none(), format_args!("a new pod ({})", state.pod_condition()))?;
    act(
        new.member.is_learner && state.live_pod().is_some_and(|pod| !pod.is_on_template),
        Step::RestartLearner,
    )?;
    situation.promote_and_verify(new)
}

/// A launcher that finds no data replaces its own member, and would discard a learner added for it.
fn leave_to_launcher(situation: Situation, state: &State) -> Stage {
    if state.claims < Claims::Missing && state.live_pod().is_some_and(|pod| pod.is_scheduled) {
        // The old member goes on counting towards quorum while its pod is away.
        situation.relieve_old(situation.seen.view.voters().count())?;
    }
    renew_volume(state)?;
    let seat = &situation.journal.seat;
    let has_joined = |view: &&MemberView| {
        (seat.is_taken_by(&view.member) || view.member.name == seat.name) && view.is_healthy()
    };
    let Some(new) = situation.seen.view.voters().find(has_joined) else {
        return wait(true, format_args!("the launcher to join the cluster ({})", state.pod_condition()));
    };
    situation.disarm()?;
    situation.catch_up(new, state.pod_condition())?;
    situation.promote_and_verify(new)
}

fn renew_volume(state: &State) -> Stage {
    act(state.claims == Claims::Old, Step::DeleteClaims)?;
    // A scheduled pod holds its claim back. One made before the claim went may never get another.
    let is_in_the_way = |pod: &Pod| match state.claims {
        Claims::Deleting => pod.is_scheduled,
        Claims::Missing => true,
        Claims::Old | Claims::New => false,
    };
    act(state.live_pod().is_some_and(is_in_the_way), Step::DeletePod)?;
    wait(state.claims != Claims::New, format_args!("a new volume claim ({})", state.pod_condition()))
}

fn release(situation: Situation, state: &State) -> Stage {
    let view = &situation.seen.view;
    wait(
        !state.live_pod().is_some_and(|pod| pod.is_ready),
        format_args!("the pod to be ready ({})", state.pod_condition()),
    )?;
    wait(
        state.ready_pods < view.voters().filter(|view| view.is_healthy()).count(),
        "the other pods to be ready",
    )?;
    if state.has_launcher {
        return Continue(());
    }
    if state.on_delete.now && !state.on_delete.found {
        wait(!state.is_observed, "the StatefulSet's controller to see the change")?;
        let down: Vec<_> = view.members.iter().filter_map(MemberView::ailment).collect();
        let what =
            format_args!("every member, since a rollout from before would go on ({})", text::list(&down));
        wait(state.rollout_is_pending && !down.is_empty(), what)?;
        act(true, Step::ResumeUpdates)?;
    }
    act(state.owner_pause.is_some_and(|pause| pause.now && !pause.found), Step::ResumeOwner)
}

impl State {
    fn live_pod(&self) -> Option<&Pod> {
        self.pod.as_ref().filter(|pod| !pod.is_terminating)
    }

    fn pod_condition(&self) -> &str {
        self.pod
            .as_ref()
            .map_or("there is no pod; under OrderedReady, those before it must be ready", |pod| {
                &pod.condition
            })
    }
}

impl Step {
    pub(super) fn describe(self, journal: &Journal) -> String {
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

impl From<Step> for super::Step {
    fn from(step: Step) -> Self {
        Self::StatefulSet(step)
    }
}
