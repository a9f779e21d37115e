//! The steps for a member that runs as a static pod on this node.

use super::observation::NodeState;
use super::situation::Situation;
use super::step::{NodeStep, Rule, require, wait_for};
use crate::etcd::initial_cluster;

const HINT: &str = "`crictl logs` on the etcd container tells why not";

pub(super) fn replace(situation: Situation, state: &NodeState) -> Rule {
    // The member goes before its process, or a cluster of two would lose quorum.
    situation.remove_old()?;
    let is_set_up = is_set_up(situation, state);
    if !is_set_up {
        // On an empty directory, the old manifest could found a second cluster.
        require(!state.in_service, NodeStep::StopPod)?;
        require(!state.is_running, wait_for("the kubelet to stop etcd"))?;
        require(!state.has_data, NodeStep::SetDataAside)?;
    }
    let new = situation.add_learner()?;
    require(is_set_up, NodeStep::StartPod(new.member.id))?;
    situation.catch_up(new, HINT)?;
    situation.promote_and_verify(new)
}

/// Whether the manifest and the data belong to the new member.
fn is_set_up(situation: Situation, state: &NodeState) -> bool {
    let Some(new) = situation.successor() else { return false };
    // Once a member has started, its data is never touched.
    new.member.has_started()
        || (state.in_service
            && state.written_for == Some(new.member.id)
            && state.initial_cluster == wanted_initial_cluster(situation)
            && state.answers_as.is_none_or(|id| id == new.member.id))
}

pub fn wanted_initial_cluster(situation: Situation) -> String {
    let seat = &situation.journal.seat;
    initial_cluster(situation.seen.view.members.iter().map(|view| &view.member), &seat.name, &seat.peer_urls)
}
