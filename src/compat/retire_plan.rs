//! The released planner of `retire --on-handoff`, which was handed verdicts. `plan::legacy_node` has replaced it.

use crate::handoff::model::record::Phase;

/// What the agent sees, with a quorum of etcd answering.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sight {
    /// `None` without a handoff that takes this node's etcd.
    pub phase: Option<Phase>,
    /// This node's own member is gone, or all the external ones.
    pub etcd_removed: bool,
    /// The new member has not answered for some time.
    pub new_member_lost: bool,
    pub by_hand: bool,
    /// This agent has seen the API server stop.
    pub stopped: bool,
    /// Anything is out of service.
    pub touched: bool,
    pub needs_snapshot: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Idle,
    SaveSnapshot,
    StopServing,
    /// Tell `postkubeadm` that it may go on.
    Confirm,
    Resume,
    /// Take the phase back to `verified`, which brings every legacy API server back.
    CallOff,
    /// Move etcd's manifest aside, and end.
    Leave,
}

pub fn next(sight: &Sight) -> Action {
    match sight.phase {
        Some(_) if sight.etcd_removed => {
            if sight.stopped {
                Action::Leave
            } else {
                Action::StopServing
            }
        }
        Some(Phase::Retiring) if sight.new_member_lost => Action::CallOff,
        Some(Phase::Retiring) if sight.needs_snapshot => Action::SaveSnapshot,
        Some(Phase::Retiring | Phase::Removing) if !sight.stopped => Action::StopServing,
        Some(Phase::Retiring | Phase::Removing) => Action::Confirm,
        _ if sight.touched && !sight.by_hand => Action::Resume,
        _ => Action::Idle,
    }
}
