//! The planner: from a goal and an observation, the one next thing to do. It does no I/O.
//!
//! Each rule is a line that either holds, or ends the planning with `?` and says what to do about it.

mod back;
mod forecast;
mod forward;
mod join;

use std::convert::Infallible;

pub use back::ASKED as ABORT_WAS_ASKED;
pub use forecast::assume_done;

use super::model::observation::{Evidence, Intent, Local, Observation, Policy, Probe, Shared};
use super::model::reason::Check;
use super::model::record::{NewNode, Phase, Record, RecordVersion};
pub use super::model::step::{Ending, Goal, Plan, Step};
pub use super::model::wait::Wait;
use crate::etcd::{MemberView, Status, View};

/// `Ok` if a rule holds and planning goes on.
type Rule<T = ()> = Result<T, Plan>;
/// A sequence of rules that always comes to a decision.
type Decision = Rule<Infallible>;

pub fn plan(goal: Goal, observation: &Observation, evidence: &Evidence, policy: &Policy) -> Plan {
    let shared = match &observation.etcd {
        Ok(shared) => shared,
        Err(cause) => return without_quorum(goal, cause, evidence),
    };
    let local = observation.local.as_ref();
    let record = shared
        .record
        .as_ref()
        .filter(|(record, _)| local.is_none_or(|local| local.attempt == record.attempt));
    let situation = Situation { goal, observation, evidence, policy, shared, view: &shared.view, local };
    let Err(plan) = match (record, local) {
        (Some((record, version)), _) => situation.with_record(&Handoff { record, version: *version }),
        (None, Some(local)) if goal == Goal::Join && local.intent == Intent::Join && !local.was_recorded => {
            situation.begin()
        }
        (None, Some(local)) => situation.clear_up_without_record(local),
        (None, None) => Err(Plan::Done(Ending::Aborted)),
    };
    plan
}

fn without_quorum(goal: Goal, cause: &str, evidence: &Evidence) -> Plan {
    if goal == Goal::Guard || !evidence.expired.contains_key(&Wait::Quorum) {
        return Plan::Wait(Wait::Quorum, cause.into());
    }
    let fix = "start the missing members again; if they are lost for good, follow the manual's recovery page";
    Plan::Refuse(Check::Quorum.refuse(format!("etcd has no quorum: {cause}"), fix))
}

struct Situation<'a> {
    goal: Goal,
    observation: &'a Observation,
    evidence: &'a Evidence,
    policy: &'a Policy,
    shared: &'a Shared,
    view: &'a View,
    local: Option<&'a Local>,
}

struct Handoff<'a> {
    record: &'a Record,
    version: RecordVersion,
}

impl Situation<'_> {
    fn with_record(&self, handoff: &Handoff) -> Decision {
        let phase = handoff.record.phase;
        let Some(local) = self.local else { return self.go_back(handoff) };
        if self.goal == Goal::Abort || phase == Phase::Aborting || local.intent == Intent::Abort {
            return self.go_back(handoff);
        }
        match (self.goal, phase) {
            (_, Phase::Complete) => {
                act_unless(local.intent == Intent::Completed, Step::Tidy(Intent::Completed))?;
                Err(Plan::Done(Ending::Complete))
            }
            (Goal::Join, _) => self.join(handoff, local),
            (_, Phase::Joining) => self.verify(handoff, local),
            (_, Phase::Removing) => self.remove_legacy(handoff),
            (Goal::Finish, _) => self.retire_legacy(handoff, local),
            // Nobody is finishing any more, so the legacy API servers should come back.
            (_, Phase::Retiring) => Err(Plan::Do(Step::Enter(Phase::Verified))),
            (Goal::Guard, _) => {
                act_unless(local.intent == Intent::Hold, Step::Hold)?;
                Err(Plan::Wait(Wait::Operator, String::new()))
            }
            _ => {
                self.prove_fit(handoff)?;
                self.prove_equal(handoff)?;
                Err(Plan::Done(Ending::Holding))
            }
        }
    }

    fn probe(&self, probe: Probe) -> Rule<Result<(), String>> {
        self.observation.probes.get(&probe).cloned().ok_or(Plan::Look(probe))
    }

    /// Waits; once the deadline has passed, planning goes on.
    fn wait(&self, wait: Wait, detail: &str) -> Rule {
        if self.evidence.expired.contains_key(&wait) { Ok(()) } else { Err(Plan::Wait(wait, detail.into())) }
    }

    /// Waits; once the deadline has passed, refuses for lack of a safe quorum.
    fn wait_for_members<T>(&self, problem: &str) -> Rule<T> {
        self.wait(Wait::Members, problem)?;
        let ailments = crate::text::list(self.view.members.iter().filter_map(MemberView::ailment));
        let fix =
            "bring the members back, or repair one with `etcd-handoff member replace`; then run this again";
        Err(Plan::Refuse(Check::Quorum.refuse(format!("{problem}; unhealthy members: {ailments}"), fix)))
    }

    fn leader(&self) -> Rule<&Status> {
        self.view.leader().map_or_else(|| self.wait_for_members("the leader does not answer"), Ok)
    }

    fn waives(&self, check: Check) -> bool {
        self.policy.waived.contains(&check)
    }

    /// The new node's member. A legacy member is never that, whatever its address.
    fn own_member(&self, record: &Record) -> Option<&MemberView> {
        self.member_at(&record.new_node).filter(|view| !record.legacy.has_member(view.member.id))
    }

    fn member_at(&self, node: &NewNode) -> Option<&MemberView> {
        self.view.members.iter().find(|view| node.owns(&view.member))
    }

    fn legacy_members<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a MemberView> + Clone {
        self.view.members.iter().filter(|view| record.legacy.has_member(view.member.id))
    }

    fn has_caught_up(&self, member: &MemberView) -> bool {
        let applied = member.status.as_ref().ok().map(|status| status.applied_index);
        member.is_healthy()
            && applied.zip(self.shared.catch_up_index).is_some_and(|(applied, due)| applied >= due)
    }
}

fn act_unless(holds: bool, step: Step) -> Rule {
    if holds { Ok(()) } else { Err(Plan::Do(step)) }
}
