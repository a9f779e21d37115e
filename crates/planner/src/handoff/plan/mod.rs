//! Every safety decision of a handoff. [`plan`] is handed one observation, and answers with the next thing to do.
//!
//! Its rules, in the order in which a handoff meets them: `join`, `own_machine`, `hold`, `retiring`, `switching` and
//! `removal`; `returning`, `leaving` and `clear_up` are the ways back. Before the loop, `start` and `entry` decide what a command sets out to
//! do. `legacy_node` plans `retire`.
//!
//! A rule passes with `Ok`, or ends planning with the answer as its `Err`, so that `?` puts rules in order.

pub mod agents;
mod arming;
mod clear_up;
mod context;
mod corruption;
pub mod details;
mod driver;
pub mod entry;
pub mod forecast;
mod hold;
mod join;
mod leaving;
pub mod legacy_node;
mod members;
mod own_machine;
mod proofs;
mod removal;
pub mod requests;
mod retiring;
mod returning;
pub mod signs;
pub mod start;
mod switching;
#[cfg(test)]
mod tests;
mod trial;
mod warnings;

use context::{Context, Decision, Handoff, Rule, require};
pub use driver::after_a_failure;

use super::model::{
    Command, Ending, Intent, Next, Observation, Phase, Place, RunOptions, RunState, Step, Wait, reason,
};
use crate::rule::{answer, decided};

pub fn plan(observation: &Observation, run: &RunState, options: &RunOptions) -> Next {
    match Context::new(observation, run, options) {
        Ok(context) => {
            decided(context.handoff().map_or_else(|| context.without_a_record(), |it| it.decide()))
        }
        // A guardian has nobody to tell, and waits for ever.
        Err(cause) if options.command == Command::Guardian || !run.expired.contains_key(&Wait::Quorum) => {
            Next::Wait(Wait::Quorum, cause.into())
        }
        Err(cause) => reason::no_quorum(cause).into(),
    }
}

/// The work that concerns all machines, which only the driver does.
enum Work<'a> {
    Retire,
    Return,
    MoveLeader(Step),
    Remove(&'a Place),
    Restore,
}

impl Context<'_> {
    /// etcd has no record, or only that of another attempt.
    fn without_a_record(&self) -> Decision {
        let Some(local) = self.local else { return answer(Ending::Aborted) };
        if self.is_beginning(local) {
            return self.begin(local);
        }
        self.stop_everything(local, self.why_the_record_is_gone(local))?;
        // kubeadm may have outlived an abort from elsewhere. Under a later handoff, the objects belong to that handoff.
        let is_as_before =
            self.keys.record.as_ref().is_none_or(|it| Some(it.attempt) == self.options.follows);
        if local.was_recorded && is_as_before {
            self.restore_objects()?;
        }
        answer(Step::Tidy(Intent::Aborted))
    }
}

impl<'a> Handoff<'a> {
    fn decide(&self) -> Decision {
        self.take_as_legacy()?;
        let next = match self.work_for_the_driver() {
            Ok(work) => decided(self.drive(work)),
            Err(open @ (Next::Ask(_) | Next::Warn(..))) => open,
            // The way back asks this of the driver's own machine too.
            Err(own @ Next::Do(Step::StopOwnStandbys(_) | Step::StartOwnStandbys(_))) => own,
            Err(_) if self.is_driver() => Step::Resign.into(),
            Err(next) => next,
        };
        if let Next::Do(step) = &next {
            self.may_disarm(step)?;
        }
        Err(next)
    }

    /// Passes once all is done that needs no driver.
    fn work_for_the_driver(&self) -> Rule<Work<'a>> {
        if self.options.command.is_abort() {
            self.record_the_abort()?;
        }
        require(self.options.command != Command::AskToAbort, Ending::Holding)?;
        if self.options.command == Command::Undo {
            return self.undo_the_switch().map(|()| Work::Return);
        }
        self.go_back_if_no_api_server_serves()?;
        if let Some(local) = self.local {
            self.own_machine_is_settled(local)?;
        }
        let has_left = self.options.leaver.is_some_and(|leaver| self.group.place(leaver).is_none());
        require(!has_left || self.record.phase == Phase::Aborting, Ending::Aborted)?;
        // Nodes run out of time during a return, so that comes first, unless a leaver's alarm holds it up.
        let is_urgent = self.record.phase == Phase::Returning && self.etcd.alarms.is_empty();
        if !is_urgent || self.own_place().is_none() {
            self.take_the_leavers_out()?;
        }
        match self.own_place() {
            Some(own) if self.record.phase == Phase::Removing => {
                require(self.options.command != Command::Switch, reason::removal_has_begun())
                    .map(|()| Work::Remove(own))
            }
            Some(own) => self.work_before_the_removal(own),
            None => self.no_trace_in_etcd().map(|()| Work::Restore),
        }
    }

    fn drive(&self, work: Work) -> Decision {
        self.become_driver()?;
        match work {
            Work::Retire => self.retire_the_legacy_side(),
            Work::Return => self.return_to_the_hold(),
            Work::MoveLeader(step) => answer(step),
            Work::Remove(own) => self.remove_legacy_members(own),
            Work::Restore => {
                self.restore_objects()?;
                self.signs_are_back_after_the_abort().and(answer(Step::DeleteRecord))
            }
        }
    }
}
