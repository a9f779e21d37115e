//! The steps for a member that runs as a static pod on this node.

use super::{Situation, Stage, act, wait};
use crate::etcd::{MemberId, initial_cluster};

const HINT: &str = "`crictl logs` on the etcd container tells why not";

#[derive(Debug, Clone)]
pub struct State {
    /// Whether the kubelet has etcd's manifest.
    pub in_service: bool,
    /// The member for which we wrote that manifest.
    pub written_for: Option<MemberId>,
    pub initial_cluster: String,
    pub is_running: bool,
    /// Who the local etcd says it is.
    pub answers_as: Option<MemberId>,
    pub has_data: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    StopPod,
    SetDataAside,
    StartPod(MemberId),
}

pub(super) fn decide(situation: Situation, state: &State) -> Stage {
    // The member goes before its process, or a cluster of two would lose quorum.
    situation.remove_old()?;
    let is_set_up = is_set_up(situation, state);
    if !is_set_up {
        // On an empty directory, the old manifest could found a second cluster.
        act(state.in_service, Step::StopPod)?;
        wait(state.is_running, "the kubelet to stop etcd")?;
        act(state.has_data, Step::SetDataAside)?;
    }
    let new = situation.add_learner()?;
    act(!is_set_up, Step::StartPod(new.member.id))?;
    situation.catch_up(new, HINT)?;
    situation.promote_and_verify(new)
}

/// Whether the manifest and the data belong to the new member.
fn is_set_up(situation: Situation, state: &State) -> bool {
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

impl Step {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::StopPod => "take etcd's manifest away from the kubelet",
            Self::SetDataAside => "set the old data aside",
            Self::StartPod(_) => "write a manifest that joins the cluster",
        }
    }
}

impl From<Step> for super::Step {
    fn from(step: Step) -> Self {
        Self::StaticPod(step)
    }
}
