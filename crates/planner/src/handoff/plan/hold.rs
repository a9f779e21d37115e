//! A hold, switched or not: a verified machine stands by until the goal lies further on, and every open place is filled.

use super::Work;
use super::context::{Decision, Handoff, Rule, require};
use crate::handoff::model::remedy::{self, THEN_FINISH};
use crate::handoff::model::{
    Change, Check, Command, Ending, Goal, Next, Phase, Place, Setback, Wait, Warning,
};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

impl<'a> Handoff<'a> {
    /// For a verified machine. Passes once there is work for a driver.
    pub(super) fn work_before_the_removal(&self, own: &Place) -> Rule<Work<'a>> {
        self.halt_unless_still_wanted()?;
        match self.record.phase {
            Phase::Returning => return Ok(Work::Return),
            Phase::Retiring if self.keys.driver.is_some() => return Ok(Work::Retire),
            Phase::Retiring => {
                let observed = "the driver stopped while the legacy API servers were retiring";
                return self.set_back(
                    Check::Interrupted.refuse(observed, format!("run {}", self.command_to_go_on())),
                );
            }
            _ => {}
        }
        self.keep_the_tie_closed()?;
        self.state_the_goal()?;
        // A `switch` leaves the rest to a `finish` that has come after it.
        let has_arrived = self.options.command == Command::Switch && self.record.phase == Phase::Switched;
        match self.lead_from_the_legacy_side() {
            Some(step) => Ok(Work::MoveLeader(step)),
            None if has_arrived => answer(Ending::Holding),
            None if self.is_due() => Ok(Work::Retire),
            None => match self.stand_by(own)? {},
        }
    }

    fn command_to_go_on(&self) -> &'static str {
        if self.group.goal() == Some(Goal::Switch) {
            "`etcd-handoff switch`"
        } else {
            "`etcd-handoff finish`"
        }
    }

    /// Ends a fix.
    pub(super) fn then_again(&self) -> String {
        format!("then run {}", self.command_to_go_on())
    }

    fn halt_unless_still_wanted(&self) -> Rule {
        if !self.record.is_going_on() || !self.etcd.alarms.is_empty() {
            return Ok(());
        }
        // A guardian runs only while no command has the machine's lock.
        let is_abandoned = self.options.command == Command::Guardian && !self.policy.shares_the_goal();
        let observed = match self.run.outage.cause() {
            // An operator may have tried to abort meanwhile, from where nothing remembers it.
            Some(cause) => format!("etcd {cause}, and could not have recorded an abort meanwhile"),
            None if is_abandoned && self.group.setback.is_none() => {
                format!("{} has stopped", self.command_to_go_on())
            }
            None => return Ok(()),
        };
        let interrupted =
            Check::Interrupted.refuse(observed, format!("to go on, run {}", self.command_to_go_on()));
        self.write(Change::Halt(self.group.setback.clone().unwrap_or(interrupted.into())))
    }

    fn is_due(&self) -> bool {
        let group = self.group;
        // With no legacy member left, there is nothing to protect by waiting for more machines.
        let is_filled = group.places.len() >= group.open || !self.has_legacy_members();
        self.record.is_going_on() && group.setback.is_none() && group.in_transit().is_none() && is_filled
    }

    pub(super) fn set_back<T>(&self, refusal: Refusal) -> Rule<T> {
        self.write(Change::NoteSetback(refusal.into()))
    }

    fn stand_by(&self, own: &Place) -> Decision {
        let is_full = self.group.places.len() == self.group.wanted.count();
        match (self.options.command, self.group.setback.clone()) {
            (Command::Guardian, _) => {
                self.shrink_if_stuck()?;
                Err(Next::Wait(Wait::Operator, String::new()))
            }
            (Command::Finish | Command::Switch, Some(setback)) => answer(Refusal::from(setback)),
            (_, Some(setback)) if is_full => answer(Refusal::from(setback)),
            (Command::Finish | Command::Switch, None) => {
                let overruled = Check::Interrupted
                    .refuse("another command has changed the goal meanwhile", "see `etcd-handoff status`");
                require(self.record.is_going_on(), overruled)?;
                self.wait(Wait::Places, &self.vacancy())?;
                let observed = format!("not every place was filled in time: {}", self.vacancy());
                let fix = "see why the other machines have not booted; the places stay open, and the handoff goes \
                           on when the last is filled";
                let refusal = Check::PlacesUnfilled.refuse(observed, fix);
                if self.beyond_the_hold() > 0 { self.set_back(refusal) } else { answer(refusal) }
            }
            (_, setback) => {
                let warning = setback
                    .map(|it| format!("the next place stays closed: {}\n  fix: {}", it.observed, it.fix));
                self.consider(Warning::Setback, || Ok(warning))?;
                // Among several machines the warnings came with the proof, since one trial must not meet another.
                if !self.policy.shares_the_goal() {
                    self.warn_at_a_hold(own)?;
                }
                answer(Ending::Holding)
            }
        }
    }

    fn vacancy(&self) -> String {
        let group = self.group;
        let verified = format!("{} of {} are verified", group.verified().count(), group.wanted);
        let in_transit = group.in_transit().map(|place| format!("{} is {}", place.node.name, place.state()));
        let silent = group.places.iter().filter(|it| it.is_proven() && self.is_silent(it));
        let silent = silent.map(|place| format!("{} is silent", place.node.name));
        let failed = self.keys.failures.iter().filter(|_| in_transit.is_none());
        let failed: Vec<_> =
            failed.map(|it| format!("earlier, {} dropped out: {}", it.name, it.cause)).collect();
        text::joined([verified].into_iter().chain(in_transit).chain(silent).chain(failed), "; ")
    }

    /// A switch may last, and a tie must not.
    pub(super) fn has_the_size_of_a_hold(&self) -> Rule {
        let newest = self.in_leaving_order().first().map(|place| place.node.name.as_str());
        let fix = format!(
            "run `etcd-handoff finish`, or take a machine out with {}",
            remedy::abort_machine(newest)
        );
        let observed =
            "the legacy members are no quorum without the new ones, so the handoff cannot stay switched";
        require(
            self.beyond_the_hold() == 0 || !self.has_legacy_members(),
            Check::Quorum.refuse(observed, fix),
        )
    }

    fn beyond_the_hold(&self) -> usize {
        self.group.beyond_the_hold(self.record, self.view)
    }

    /// With fewer legacy members, an earlier place ends their quorum.
    fn keep_the_tie_closed(&self) -> Rule {
        let due = self.group.at_a_hold(self.record, self.view);
        if self.group.is_opened || self.group.open <= due || !self.etcd.alarms.is_empty() {
            return Ok(());
        }
        self.write(Change::ClosePlaces(due))
    }

    /// At a tie, a split between the two sides would stop etcd on both.
    fn shrink_if_stuck(&self) -> Rule {
        // With no legacy member left, no machine may leave.
        let can_shrink = self.beyond_the_hold() > 0 && self.has_legacy_members();
        let Some(setback) = self.why_it_is_stuck().filter(|_| can_shrink) else {
            return Ok(());
        };
        self.wait(Wait::Tie, &setback.observed)?;
        let leavers = self.in_leaving_order().into_iter().take(self.beyond_the_hold()).cloned();
        self.write(Change::Shrink(leavers.collect(), setback.into()))
    }

    fn why_it_is_stuck(&self) -> Option<Setback> {
        let is_dead = |place: &Place| self.is_silent(place) && !self.votes(place);
        let has_failed = self.keys.has_just_failed || self.group.places.iter().any(is_dead);
        let unfilled =
            || Check::PlacesUnfilled.refuse(self.vacancy(), format!("fix the cause; {THEN_FINISH}")).into();
        let outgrown = || {
            let observed = "the legacy members are no quorum without the new ones";
            Check::Quorum
                .refuse(
                    observed,
                    format!("if a legacy member is gone, add another or leave it so; {THEN_FINISH}"),
                )
                .into()
        };
        let is_held = self.group.goal() != Some(Goal::Finish);
        self.group.setback.clone().or_else(|| has_failed.then(unfilled)).or_else(|| is_held.then(outgrown))
    }
}
