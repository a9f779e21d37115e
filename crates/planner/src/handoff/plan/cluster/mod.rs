//! The cluster's planner. It tells the planner of one machine what is proven, and holds that one's
//! step back until the rest of the cluster is ready for it.

pub mod attendance;
mod corruption;
pub mod details;
pub mod forecast;
mod members;
mod proofs;
mod retirement;
mod situation;
mod warnings;

/// The questions that the planner of several machines shares.
pub(super) use situation::Situation as Basis;
use situation::{Decision, Rule, Situation, require};

use super::{machine, opening};
use crate::etcd::Alarm;
use crate::handoff::model::facts::{Command, Facts, Orders, Progress};
use crate::handoff::model::next::{Action, Delay, Next};
use crate::handoff::model::observation::{Evidence, Local, Observation};
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::remedy::OPEN_GATE;
use crate::handoff::model::step::{Ending, Goal, Plan, Step};
use crate::rule::{answer, decided};

pub fn plan(facts: &Facts, progress: &Progress, orders: &Orders) -> Next {
    match facts.shared() {
        Some(shared) => decided(Situation { facts, progress, orders, shared }.decide()),
        None => {
            let evidence = Evidence { expired: situation::expired_waits(progress), ..Evidence::default() };
            machine::plan(orders.command.goal(), &facts.observation, &evidence, &orders.policy).into()
        }
    }
}

impl Situation<'_> {
    fn decide(&self) -> Decision {
        let plan = self.plan_for_the_machine();
        let local = self.facts.observation.local.as_ref();
        match (self.record(), local) {
            (Some(record), Some(local)) if !machine::is_going_back(self.goal(), record.phase, local) => {
                self.before_going_on(record, &plan)?
            }
            (Some(record), _) => self.before_going_back(record, &plan)?,
            (None, _) if matches!(plan, Plan::Do(Step::SaveSnapshot | Step::WriteRecord)) => {
                self.is_admitted()?
            }
            (None, _) => {}
        }
        // Under an alarm, etcd takes no change to the record.
        if matches!(plan, Plan::Do(Step::Enter(_))) {
            self.no_alarm_stands()?;
        }
        answer(plan)
    }

    fn plan_for_the_machine(&self) -> Plan {
        let (mut shared, local) = (self.shared.clone(), self.facts.observation.local.clone());
        shared.record.take_if(|(record, _)| self.ignores(record, local.as_ref()));
        if let Some(record) = self.record() {
            shared.retirers = self.attendance(record).retirers().cloned().collect();
        }
        let observation =
            Observation { etcd: Ok(shared), local, probes: self.facts.observation.probes.clone() };
        let evidence = Evidence {
            fresh_snapshot: self.has_fresh_snapshot(),
            hashes: self.fresh_hashes(),
            expired: situation::expired_waits(self.progress),
        };
        machine::plan(self.goal(), &observation, &evidence, &self.orders.policy)
    }

    /// Whether the machine should act as if there were no record.
    fn ignores(&self, record: &Record, local: Option<&Local>) -> bool {
        match local {
            // An abort has put the record of the handoff before back.
            Some(local) => {
                self.orders.follows == Some(record.attempt) && !machine::is_beginning(self.goal(), local)
            }
            None => self.record().is_none(),
        }
    }

    pub(super) fn is_admitted(&self) -> Rule {
        let closed = self.facts.annex.closed_admission.as_ref();
        let Some((closed, _)) =
            closed.filter(|_| !self.orders.policy.waived.contains(&Check::AdmissionClosed))
        else {
            return Ok(());
        };
        if closed.aborted_attempt.is_some() {
            return Ok(opening::require_no_abort(closed, self.orders.retries)?);
        }
        let observed = format!("no handoff may begin until the Machine {} is gone", closed.machine);
        self.wait(Delay::Admission, &observed)?;
        let fix = format!("run `{OPEN_GATE} --retry` again, which opens admission once that Machine is gone");
        answer(Check::AdmissionClosed.refuse(observed, fix))
    }

    fn before_going_on(&self, record: &Record, plan: &Plan) -> Rule {
        if matches!(plan, Plan::Look(_) | Plan::Do(Step::BeginAbort(_))) {
            return Ok(());
        }
        if record.phase.is_reversible() {
            self.withdraw_if_read_only(record)?;
            self.keep_the_roster(record)?;
        }
        match (record.phase, plan) {
            (_, Plan::Done(Ending::Joined)) => self.warn_of_unarmed_nodes(record),
            (_, Plan::Done(Ending::Holding)) => self.warn_at_a_hold(record),
            (
                Phase::Verified,
                Plan::Do(Step::SaveSnapshot | Step::CompareData | Step::Enter(Phase::Retiring)),
            ) if self.goal() == Goal::Finish => self.may_retire(record),
            (Phase::Retiring, Plan::Do(Step::Enter(Phase::Verified))) => Ok(()),
            (Phase::Retiring, plan) => self.may_stay_retired(record, plan),
            (Phase::Removing, Plan::Do(Step::MoveLeader { .. } | Step::RemoveMember(_))) => self.may_remove(),
            _ => Ok(()),
        }
    }

    /// With a legacy member's alarm beside ours, leaving would free no write.
    fn withdraw_if_read_only(&self, record: &Record) -> Rule {
        let alarms = &self.shared.alarms;
        let can_help = self.goal() == Goal::Guard
            && self.has_legacy_members(record)
            && alarms.iter().all(|alarm| self.is_ours(alarm, record));
        let Some(alarm) =
            alarms.iter().find(|alarm| can_help && self.shared.view.member(alarm.member).is_some())
        else {
            return Ok(());
        };
        answer(Step::BeginAbort(format!(
            "this node's member raised a {} alarm, which stopped all writes",
            alarm.kind
        )))
    }

    /// Or that of a member that is gone, which nobody will raise again.
    fn is_ours(&self, alarm: &Alarm, record: &Record) -> bool {
        self.shared.view.member(alarm.member).is_none_or(|raiser| record.new_node.owns(&raiser.member))
    }

    fn before_going_back(&self, record: &Record, plan: &Plan) -> Rule {
        match plan {
            Plan::Do(Step::DisarmAlarm(_)) if record.phase != Phase::Aborting => {
                self.announce_under_alarms(record)
            }
            Plan::Do(Step::Enter(Phase::Aborting)) => Ok(()),
            Plan::Refuse(_) if record.phase != Phase::Aborting => Ok(()),
            _ => require(self.orders.command != Command::AskToAbort, Ending::Holding),
        }
    }

    /// The new member raises its alarm again with the next write, so that one is disarmed last.
    fn announce_under_alarms(&self, record: &Record) -> Rule {
        let alarms = &self.shared.alarms;
        if let Some(foreign) = alarms.iter().find(|alarm| !self.is_ours(alarm, record)) {
            return answer(reason::alarm(foreign));
        }
        match (&alarms[..], alarms.iter().min_by_key(|alarm| self.shared.view.member(alarm.member).is_some()))
        {
            ([last], _) => answer(Action::DisarmAndAbort(*last)),
            (_, first) => first.map_or(Ok(()), |alarm| answer(Step::DisarmAlarm(*alarm))),
        }
    }
}
