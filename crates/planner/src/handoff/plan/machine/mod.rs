//! The planner of one machine: how it joins etcd, takes over, or leaves again.

mod back;
mod forecast;
mod forward;
mod join;
mod situation;

pub use back::ASKED as ABORT_WAS_ASKED;
pub use forecast::assume_done;
use situation::{Decision, Handoff, Situation, require};

use crate::handoff::model::observation::{Evidence, Intent, Local, Observation, Policy};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::step::{Ending, Goal, Plan, Step};
use crate::handoff::model::wait::Wait;
use crate::refusal::Refusal;
use crate::rule::{answer, decided};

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
    decided(match (record, local) {
        (Some((record, version)), _) => situation.with_record(&Handoff { record, version: *version }),
        (None, Some(local)) if is_beginning(goal, local) => situation.begin(),
        (None, Some(local)) => situation.clear_up_without_record(local),
        (None, None) => answer(Ending::Aborted),
    })
}

/// Whether this machine has yet to write its record.
pub(super) fn is_beginning(goal: Goal, local: &Local) -> bool {
    goal == Goal::Join && local.intent == Intent::Join && !local.was_recorded
}

/// Whether this machine follows the way back, whatever else its goal says.
pub(super) fn is_going_back(goal: Goal, phase: Phase, local: &Local) -> bool {
    goal == Goal::Abort || phase == Phase::Aborting || local.intent == Intent::Abort
}

fn without_quorum(goal: Goal, cause: &str, evidence: &Evidence) -> Plan {
    if goal == Goal::Guard || !evidence.expired.contains_key(&Wait::Quorum) {
        return Plan::Wait(Wait::Quorum, cause.into());
    }
    Plan::Refuse(no_quorum(cause))
}

pub fn no_quorum(cause: &str) -> Refusal {
    let fix = "start the missing members again; if they are lost for good, follow the manual's recovery page";
    Check::Quorum.refuse(format!("etcd has no quorum: {cause}"), fix)
}

impl Situation<'_> {
    fn with_record(&self, handoff: &Handoff) -> Decision {
        let phase = handoff.record.phase;
        let Some(local) = self.local else { return self.go_back(handoff) };
        if is_going_back(self.goal, phase, local) {
            return self.go_back(handoff);
        }
        match (self.goal, phase) {
            (_, Phase::Complete) => {
                require(local.intent == Intent::Completed, Step::Tidy(Intent::Completed))?;
                answer(Ending::Complete)
            }
            (Goal::Join, _) => self.join(handoff, local),
            (_, Phase::Joining) => self.verify(handoff, local),
            (_, Phase::Removing) => self.remove_legacy(handoff),
            (Goal::Finish, _) => self.retire_legacy(handoff, local),
            // Nobody is finishing any more, so the legacy API servers should come back.
            (_, Phase::Retiring) => answer(Step::Enter(Phase::Verified)),
            (Goal::Guard, _) => {
                require(local.intent == Intent::Hold, Step::Hold)?;
                Err(Plan::Wait(Wait::Operator, String::new()))
            }
            _ => {
                self.prove_fit(handoff)?;
                self.prove_equal(handoff)?;
                answer(Ending::Holding)
            }
        }
    }
}
