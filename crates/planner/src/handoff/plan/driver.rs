//! One process at a time, the driver, does the work that concerns all machines. It holds a leased key.

use super::context::{Context, Handoff, Rule};
use crate::handoff::model::{
    Change, Check, Command, Next, Observation, Phase, RunOptions, RunState, Step, Wait,
};
use crate::refusal::Refusal;
use crate::rule::answer;

impl Handoff<'_> {
    pub(super) fn is_driver(&self) -> bool {
        self.keys.driver.as_ref().is_some_and(|(driver, _)| driver.run == self.options.id)
    }

    /// Passes once this run is the driver.
    pub(super) fn become_driver(&self) -> Rule {
        if self.is_driver() {
            return Ok(());
        }
        // This run has the only machine's lock, so a driver on that machine has died, and its lease need not run out.
        // But `switch --undo` drives the way back without that lock.
        let is_alone = !self.policy.shares_the_goal() && self.record.phase != Phase::Returning;
        let has_died = |node: &String| is_alone && self.local.is_some_and(|it| it.node.name == *node);
        if let Some((driver, _)) = self.keys.driver.as_ref().filter(|(driver, _)| !has_died(&driver.node)) {
            return Err(Next::Wait(Wait::Driver, driver.node.clone()));
        }
        // Nobody can take the key under an alarm, and a removal writes nothing. Every guardian would remove at once.
        if !self.etcd.alarms.is_empty()
            && self.options.command == Command::Finish
            && self.record.phase == Phase::Removing
            && self.waives(Check::Alarm)
        {
            return Ok(());
        }
        self.no_alarm_stands()?;
        // A command comes first, since an operator reads its output. But the last machine's hook comes before a
        // `finish` that has waited for it: it has just made the proofs, and making them again would prolong the tie.
        let is_last_in_line = match self.options.command {
            // Without a setback, the way back was asked for by a command.
            Command::Guardian if self.record.phase == Phase::Returning => self.group.setback.is_none(),
            Command::Guardian => self.policy.shares_the_goal(),
            Command::Finish => self.run.has_awaited_places && self.record.phase == Phase::Switched,
            _ => false,
        };
        if is_last_in_line {
            self.wait(Wait::Command, "")?;
        }
        answer(Step::BecomeDriver)
    }
}

/// What a driver writes before it stops for this refusal, or for an error with this cause.
pub fn after_a_failure(
    observation: &Observation,
    run: &RunState,
    options: &RunOptions,
    cause: Result<Refusal, String>,
) -> Option<Step> {
    let context = Context::new(observation, run, options).ok()?;
    let handoff = context.handoff().filter(Handoff::is_driver)?;
    let refusal = cause.unwrap_or_else(|cause| {
        Check::Interrupted
            .refuse(format!("the driver failed: {cause}"), format!("fix the cause; {}", handoff.then_again()))
    });
    let is_going_on = matches!(handoff.record.phase, Phase::Verified | Phase::Retiring | Phase::Switched)
        && handoff.group.setback.is_none();
    is_going_on.then(|| Step::Amend(Change::NoteSetback(refusal.into()), Vec::new()))
}
