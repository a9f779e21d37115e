//! The steps for a member that runs in a StatefulSet.
//!
//! No pod but the member's own is ever restarted, and that one never as a voter: the template is
//! edited only under `OnDelete`, and is back as it was before the learner is promoted.

use super::observation::{Claims, Pod, SetState};
use super::situation::Situation;
use super::step::{Rule, SetStep, require, wait_for};
use crate::etcd::MemberView;
use crate::rule::answer;
use crate::text;

const CONTROLLER: &str = "the StatefulSet's controller to see the change";

pub(super) fn replace(situation: Situation, state: &SetState) -> Rule {
    if situation.journal.verdict.is_none() {
        if state.has_launcher {
            leave_to_launcher(situation, state)?
        } else {
            join_as_learner(situation, state)?
        }
    }
    release(situation, state)
}

fn join_as_learner(situation: Situation, state: &SetState) -> Rule {
    require(state.owner_pause.is_none_or(|pause| pause.now), SetStep::PauseOwner)?;
    require(state.on_delete.now, SetStep::HoldUpdates)?;
    let has_started = situation.successor().is_some_and(|new| new.member.has_started());
    require(has_started || state.template_joins, SetStep::EditTemplate)?;
    require(state.is_observed, wait_for(CONTROLLER))?;

    situation.remove_old()?;
    // If someone has removed our learner, what it wrote is of no use to the next.
    require(situation.successor().is_some() || state.claims != Claims::New, SetStep::CondemnClaims)?;
    let new = situation.add_learner()?;
    if !has_started {
        renew_volume(state)?;
        require(state.live_pod().is_none_or(|pod| pod.joins), SetStep::DeletePod)?;
    }
    situation.catch_up(new, state.pod_condition())?;

    // With data on its volume, a member ignores the initial state.
    require(!state.template_is_edited, SetStep::RestoreTemplate)?;
    let pod =
        state.live_pod().ok_or_else(|| wait_for(format_args!("a new pod ({})", state.pod_condition())))?;
    require(pod.is_on_template || !new.member.is_learner, SetStep::RestartLearner)?;
    situation.promote_and_verify(new)
}

/// A launcher that finds no data replaces its own member, and would discard a learner added for it.
fn leave_to_launcher(situation: Situation, state: &SetState) -> Rule {
    if state.claims < Claims::Missing && state.live_pod().is_some_and(|pod| pod.is_scheduled) {
        situation.relieve_old()?;
    }
    renew_volume(state)?;
    let seat = &situation.journal.seat;
    let has_joined = |view: &&MemberView| {
        (seat.is_taken_by(&view.member) || view.member.name == seat.name) && view.is_healthy()
    };
    let Some(new) = situation.seen.view.voters().find(has_joined) else {
        return answer(wait_for(format_args!(
            "the launcher to join the cluster ({})",
            state.pod_condition()
        )));
    };
    situation.disarm()?;
    situation.catch_up(new, state.pod_condition())?;
    situation.promote_and_verify(new)
}

fn renew_volume(state: &SetState) -> Rule {
    // A scheduled pod holds its claim back. One made before the claim went may never get another.
    let is_in_the_way: fn(&Pod) -> bool = match state.claims {
        Claims::Old => return answer(SetStep::DeleteClaims),
        Claims::Deleting => |pod| pod.is_scheduled,
        Claims::Missing => |_| true,
        Claims::New => return Ok(()),
    };
    require(!state.live_pod().is_some_and(is_in_the_way), SetStep::DeletePod)?;
    answer(wait_for(format_args!("a new volume claim ({})", state.pod_condition())))
}

fn release(situation: Situation, state: &SetState) -> Rule {
    let view = &situation.seen.view;
    let is_ready = state.live_pod().is_some_and(|pod| pod.is_ready);
    require(is_ready, wait_for(format_args!("the pod to be ready ({})", state.pod_condition())))?;
    let healthy = view.voters().filter(|view| view.is_healthy()).count();
    require(state.ready_pods >= healthy, wait_for("the other pods to be ready"))?;
    if state.has_launcher {
        return Ok(());
    }
    if state.on_delete.is_ours() {
        require(state.is_observed, wait_for(CONTROLLER))?;
        let down: Vec<_> = view.members.iter().filter_map(MemberView::ailment).collect();
        let everyone =
            format!("every member, since a rollout from before would go on ({})", text::list(&down));
        require(down.is_empty() || !state.rollout_is_pending, wait_for(everyone))?;
        return answer(SetStep::ResumeUpdates);
    }
    require(!state.owner_pause.is_some_and(|pause| pause.is_ours()), SetStep::ResumeOwner)
}
