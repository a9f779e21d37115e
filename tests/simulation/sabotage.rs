//! The planner with one rule taken out, to show that the simulation would notice.

use etcd_handoff::handoff::observation::{Evidence, Observation, Policy};
use etcd_handoff::handoff::plan::{Goal, Plan, Step, plan};
use etcd_handoff::handoff::record::Phase;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sabotage {
    None,
    PromoteWithoutCatchingUp,
    IgnoreDeadMembers,
    RemoveTheLeader,
    TrustUnequalHashes,
    SkipTheSnapshot,
    SkipTheRestore,
    AbortWhileRemoving,
}

impl Sabotage {
    /// A rule is taken out by showing the planner a world in which it always holds.
    pub fn plan(self, goal: Goal, observation: &Observation, evidence: &Evidence, policy: &Policy) -> Plan {
        if self == Self::None {
            return plan(goal, observation, evidence, policy);
        }
        let (mut observation, mut evidence) = (observation.clone(), evidence.clone());
        if let Ok(shared) = &mut observation.etcd {
            let leader = shared.view.leader().cloned();
            match self {
                Self::PromoteWithoutCatchingUp => shared.catch_up_index = Some(0),
                Self::IgnoreDeadMembers => {
                    for dead in shared
                        .view
                        .members
                        .iter_mut()
                        .filter(|view| view.status.is_err() && view.member.has_started())
                    {
                        dead.status = leader.clone().ok_or_else(String::new);
                    }
                }
                Self::TrustUnequalHashes => {
                    evidence
                        .hashes
                        .iter_mut()
                        .flat_map(|hashes| &mut hashes.by_member)
                        .for_each(|(_, hash)| *hash = 0);
                }
                Self::SkipTheSnapshot => evidence.fresh_snapshot = true,
                Self::AbortWhileRemoving if goal == Goal::Abort => {
                    let removing =
                        shared.record.iter_mut().filter(|(record, _)| record.phase == Phase::Removing);
                    removing.for_each(|(record, _)| record.phase = Phase::Retiring);
                }
                _ => {}
            }
        }
        match (self, plan(goal, &observation, &evidence, policy), &observation.etcd) {
            (Self::SkipTheRestore, Plan::Do(Step::RestoreObjects), _) => Plan::Do(Step::DeleteRecord),
            (Self::RemoveTheLeader, Plan::Do(Step::MoveLeader { from, .. }), Ok(shared)) => Plan::Do(
                Step::RemoveMember(shared.view.member(from).expect("the leader is a member").member.clone()),
            ),
            (_, plan, _) => plan,
        }
    }
}
