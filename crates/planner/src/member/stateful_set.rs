//! The steps for a member that runs in a StatefulSet.
//!
//! No pod but the member's own is ever restarted, and that one never as a voter: the template is
//! edited only under `OnDelete`, and is back as it was before the learner is promoted.

use super::observation::{Claims, Pod, SetState};
use super::replacement::Replacement;
use super::step::{Rule, SetStep, require, wait_for};
use crate::etcd::MemberView;
use crate::rule::answer;
use crate::text;

const CONTROLLER: &str = "the StatefulSet's controller to see the change";

pub(super) fn replace(replacement: Replacement, state: &SetState) -> Rule {
    if replacement.journal.comparison.is_none() {
        if state.has_launcher {
            leave_to_launcher(replacement, state)?
        } else {
            join_as_learner(replacement, state)?
        }
    }
    release(replacement, state)
}

fn join_as_learner(replacement: Replacement, state: &SetState) -> Rule {
    require(state.owner_pause.is_none_or(|pause| pause.now), SetStep::PauseOwner)?;
    require(state.on_delete.now, SetStep::HoldUpdates)?;
    let has_started = replacement.new_member().is_some_and(|new| new.member.has_started());
    require(has_started || state.template_joins, SetStep::EditTemplate)?;
    require(state.is_observed, wait_for(CONTROLLER))?;

    replacement.remove_old()?;
    // If someone has removed our learner, the next learner cannot use its volume.
    require(replacement.new_member().is_some() || state.claims != Claims::New, SetStep::CondemnClaims)?;
    let new = replacement.add_learner()?;
    if !has_started {
        renew_volume(state)?;
        require(state.live_pod().is_none_or(|pod| pod.joins), SetStep::DeletePod)?;
    }
    replacement.catch_up(new, state.pod_condition())?;

    // With data on its volume, a member ignores the initial state.
    require(!state.template_is_edited, SetStep::RestoreTemplate)?;
    let pod =
        state.live_pod().ok_or_else(|| wait_for(format_args!("a new pod ({})", state.pod_condition())))?;
    require(pod.is_on_template || !new.member.is_learner, SetStep::RestartLearner)?;
    replacement.promote_and_verify(new)
}

/// A launcher that finds no data replaces its own member, and would discard a learner added for it.
fn leave_to_launcher(replacement: Replacement, state: &SetState) -> Rule {
    if state.claims < Claims::Missing && state.live_pod().is_some_and(|pod| pod.is_scheduled) {
        replacement.prepare_removal()?;
    }
    renew_volume(state)?;
    let identity = &replacement.journal.identity;
    let has_joined = |view: &&MemberView| {
        (identity.matches(&view.member) || view.member.name == identity.name) && view.is_healthy()
    };
    let Some(new) = replacement.seen.view.voters().find(has_joined) else {
        return answer(wait_for(format_args!(
            "the launcher to join the cluster ({})",
            state.pod_condition()
        )));
    };
    replacement.disarm()?;
    replacement.catch_up(new, state.pod_condition())?;
    replacement.promote_and_verify(new)
}

fn renew_volume(state: &SetState) -> Rule {
    // A scheduled pod keeps its claim from being deleted. A pod that is older than the deletion may never get
    // a new claim.
    let is_in_the_way: fn(&Pod) -> bool = match state.claims {
        Claims::Old => return answer(SetStep::DeleteClaims),
        Claims::Deleting => |pod| pod.is_scheduled,
        Claims::Missing => |_| true,
        Claims::New => return Ok(()),
    };
    require(!state.live_pod().is_some_and(is_in_the_way), SetStep::DeletePod)?;
    answer(wait_for(format_args!("a new volume claim ({})", state.pod_condition())))
}

fn release(replacement: Replacement, state: &SetState) -> Rule {
    let view = &replacement.seen.view;
    let is_ready = state.live_pod().is_some_and(|pod| pod.is_ready);
    require(is_ready, wait_for(format_args!("the pod to be ready ({})", state.pod_condition())))?;
    let healthy = view.healthy_voters().count();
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
