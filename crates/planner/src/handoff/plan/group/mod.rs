//! The planner of a handoff to several machines. It stands above the cluster's planner, to which it shows one
//! machine at a time, and decides whose turn it is: to join, to drive, or to leave.

mod arming;
pub mod entry;
pub mod forecast;
mod forward;
mod leaving;
mod own_place;
mod removal;
mod situation;

use situation::{Decision, Situation};

use super::cluster::{self, Basis};
use super::machine;
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::{Command, Facts, Orders, Progress};
use crate::handoff::model::next::{Action, Next};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::step::{Ending, Goal};
use crate::refusal::Refusal;
use crate::rule::{answer, decided};

/// For a handoff of any size.
pub fn plan(facts: &Facts, progress: &Progress, orders: &Orders) -> Next {
    let Some(shared) = facts.shared() else { return cluster::plan(facts, progress, orders) };
    let basis = Basis { facts, progress, orders, shared };
    decided(basis.take_as_legacy().and_then(|()| match plan_by_size(facts, progress, orders) {
        Next::Do(action) => basis.may_disarm(&action).and(answer(action)),
        next => answer(next),
    }))
}

fn plan_by_size(facts: &Facts, progress: &Progress, orders: &Orders) -> Next {
    let Some(situation) = Situation::of(facts, progress, orders) else {
        return match is_stranded(facts, orders) {
            true => entry::has_ended().into(),
            false => cluster::plan(facts, progress, orders),
        };
    };
    match decided(situation.decide()) {
        open @ (Next::Look(_) | Next::Consider(..)) => open,
        _ if situation.leads_needlessly() => Action::Resign.into(),
        next => next,
    }
}

/// What a driver writes before it stops for this refusal, or for an error with this cause.
pub fn after_a_failure(
    facts: &Facts,
    progress: &Progress,
    orders: &Orders,
    cause: Result<Refusal, String>,
) -> Option<Action> {
    let situation = Situation::of(facts, progress, orders).filter(Situation::leads)?;
    let fix = "fix the cause; then run `etcd-handoff finish`";
    let refusal =
        cause.unwrap_or_else(|cause| Check::Interrupted.refuse(format!("the driver failed: {cause}"), fix));
    let is_going_on = matches!(situation.record.phase, Phase::Verified | Phase::Retiring)
        && situation.group.setback.is_none();
    is_going_on.then(|| Action::Amend(Change::NoteSetback(refusal.into()), Vec::new()))
}

/// A later machine whose handoff ended while its checks ran. It must not begin another.
fn is_stranded(facts: &Facts, orders: &Orders) -> bool {
    let is_beginning = |local| machine::is_beginning(orders.command.goal(), local);
    orders.seat.is_some_and(|seat| !seat.is_first)
        && facts.observation.local.as_ref().is_some_and(is_beginning)
}

impl Situation<'_> {
    fn decide(&self) -> Decision {
        let (command, is_aborting) = (self.orders.command, self.record.phase == Phase::Aborting);
        if command.goal() == Goal::Abort {
            self.announce_the_abort()?;
        }
        if command == Command::AskToAbort {
            return answer(Ending::Holding);
        }
        if let Some(local) = self.local {
            self.look_after_this_machine(local)?;
        }
        let is_seen_off = self.orders.leaver.is_some_and(|leaver| self.group.place(leaver).is_none());
        if is_seen_off && !is_aborting {
            return answer(Ending::Aborted);
        }
        self.see_the_leavers_off()?;
        match self.own_place() {
            Some(own) => self.go_on(own),
            None => self.restore_the_cluster(),
        }
    }
}
