//! The design's four invariants, judged on the world and not on what an actor believes.

use etcd_handoff::handoff::plan::Step;
use etcd_handoff::handoff::record::Phase;

use crate::world::World;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Invariant {
    /// No step costs quorum, and no voter is added that is not serving and caught up.
    Quorum,
    /// Members go by ID, never while leader: recorded legacy ones going forward, our own going back.
    Removal,
    /// No legacy member goes before the data is proven equal and a fresh snapshot exists.
    Proof,
    /// Before `removing`, an abort restores the cluster; `aborting` and `removing` exclude each other.
    WayBack,
    /// Once the faults stop, the handoff ends, or waits for a cause that is real.
    Ends,
}

pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

pub type Verdict = Result<(), Violation>;

pub fn demand(holds: bool, invariant: Invariant, detail: &str) -> Verdict {
    if holds { Ok(()) } else { Err(Violation { invariant, detail: detail.into() }) }
}

/// The truth just before a step, and when its observation began.
pub struct Before {
    pub etcd: crate::etcd::Etcd,
    pub phase: Option<Phase>,
    pub committed_when_observed: u64,
    /// A fault came between the observation and the step, which no planner could have known.
    pub surprised: bool,
}

/// Judges a step that has taken effect.
pub fn judge(step: &Step, before: &Before, world: &World) -> Verdict {
    use Invariant::*;
    let foreseeable = |holds: bool| holds || before.surprised;
    demand(
        foreseeable(world.etcd.has_quorum() || !before.etcd.has_quorum()),
        Quorum,
        "the step cost quorum",
    )?;
    match step {
        Step::Promote(member) => {
            let learner = before.etcd.server(member.id).expect("etcd promoted it");
            demand(foreseeable(learner.up), Quorum, "the new voter does not serve")?;
            demand(
                learner.applied >= before.committed_when_observed,
                Quorum,
                "the new voter has not caught up",
            )
        }
        Step::RemoveMember(member) => {
            demand(foreseeable(before.etcd.leader != Some(member.id)), Removal, "the leader was removed")?;
            if world.legacy.contains(&member.id) {
                demand(
                    before.phase == Some(Phase::Removing),
                    Removal,
                    "a legacy member went outside `removing`",
                )?;
                let proven =
                    world.own().is_some_and(|own| !own.diverged && world.proven == Some(own.member.id));
                demand(foreseeable(proven), Proof, "a legacy member went without proof of equal data")
            } else {
                demand(
                    member.peer_urls[0] == crate::machine::PEER_URL,
                    Removal,
                    "a foreign member was removed",
                )?;
                demand(
                    matches!(before.phase, None | Some(Phase::Aborting)),
                    Removal,
                    "our member went outside `aborting`",
                )
            }
        }
        Step::Enter(phase) => enter(before.phase, *phase, world),
        Step::StopEtcd => {
            demand(world.own().is_none_or(|own| own.member.is_learner), Quorum, "a voter's etcd was stopped")
        }
        Step::DeleteRecord => {
            demand(
                before.phase == Some(Phase::Aborting),
                WayBack,
                "the record was deleted outside `aborting`",
            )?;
            demand(
                world.own().is_none_or(|own| own.member.is_learner),
                WayBack,
                "our voter outlived the record",
            )
        }
        _ => Ok(()),
    }
}

fn enter(from: Option<Phase>, to: Phase, world: &World) -> Verdict {
    use Phase::*;
    let no_legacy_left = world.legacy.iter().all(|id| world.etcd.server(*id).is_none());
    let allowed = match (from, to) {
        (Some(Joining | Retiring), Verified) | (Some(Verified), Retiring) | (Some(Retiring), Removing) => {
            true
        }
        (Some(Joining | Verified | Retiring), Aborting) => true,
        (Some(Removing), Complete) | (Some(Aborting), Joining) => no_legacy_left,
        (Some(Removing), Aborting) => world.own().is_none(),
        _ => false,
    };
    demand(allowed, Invariant::WayBack, &format!("the phase went from {from:?} to {to:?}"))?;
    let protected = to != Removing || no_legacy_left || world.machine.has_fresh_snapshot;
    demand(protected, Invariant::Proof, "`removing` began without a fresh snapshot")
}

pub fn as_found(world: &World) -> Verdict {
    let members: Vec<_> = world.etcd.voters().map(|voter| voter.member.id).collect();
    demand(members == world.legacy, Invariant::WayBack, "the voters are not the legacy members")?;
    // An add that lands after an abort from elsewhere, just before its machine dies, leaves a learner
    // that only `check` can point out.
    demand(world.own().is_none() || world.machine.destroyed, Invariant::WayBack, "our learner is left")?;
    demand(!world.objects_changed || world.beyond_reach, Invariant::WayBack, "the objects are not restored")?;
    demand(world.etcd.alarms.is_empty(), Invariant::WayBack, "our alarm stands")?;
    demand(world.legacy_api_serves(), Invariant::WayBack, "no legacy API server serves")
}
