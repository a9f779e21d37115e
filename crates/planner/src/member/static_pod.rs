//! The steps for a member that runs on this node, as a static pod or a systemd unit.

use super::observation::NodeState;
use super::replacement::Replacement;
use super::step::{NodeStep, Rule, require, wait_for};
use crate::etcd::initial_cluster;

const HINT: &str = "etcd's log tells why not";

pub(super) fn replace(replacement: Replacement, state: &NodeState) -> Rule {
    // The member goes before its process, or a cluster of two would lose quorum.
    replacement.remove_old()?;
    let is_set_up = is_set_up(replacement, state);
    if !is_set_up {
        // On an empty directory, the old manifest could found a second cluster.
        require(!state.in_service, NodeStep::StopPod)?;
        require(!state.is_running, wait_for("etcd to stop"))?;
        require(!state.has_data, NodeStep::SetDataAside)?;
    }
    let new = replacement.add_learner()?;
    require(is_set_up, NodeStep::StartPod(new.member.id))?;
    replacement.catch_up(new, HINT)?;
    replacement.promote_and_verify(new)
}

/// Whether the manifest and the data belong to the new member.
fn is_set_up(replacement: Replacement, state: &NodeState) -> bool {
    let Some(new) = replacement.new_member() else { return false };
    // Once a member has started, its data is never touched.
    new.member.has_started()
        || (state.in_service
            && state.written_for == Some(new.member.id)
            && state.initial_cluster == wanted_initial_cluster(replacement)
            && state.answers_as.is_none_or(|id| id == new.member.id))
}

pub fn wanted_initial_cluster(replacement: Replacement) -> String {
    let identity = &replacement.journal.identity;
    initial_cluster(
        replacement.seen.view.members.iter().map(|view| &view.member),
        &identity.name,
        &identity.peer_urls,
    )
}
