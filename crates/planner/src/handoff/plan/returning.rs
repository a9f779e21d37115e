//! The way back from a switch. It ends once the legacy side serves, holds the address and passes the vital signs.

use super::context::{Decision, Handoff, Rule, require};
use super::{signs, switching};
use crate::handoff::model::{
    Change, Check, Ending, Goal, Phase, Probe, Setback, Standby, Step, Subject, Wait, Warning, reason,
};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

impl Handoff<'_> {
    /// For `switch --undo`. Passes while the phase is `returning`.
    pub(super) fn undo_the_switch(&self) -> Rule {
        let (phase, has_asked) = (self.record.phase, self.run.has_stated_the_goal);
        require(phase.is_reversible(), reason::too_late_to_undo(phase))?;
        let is_set_to_go_on = self.group.goal().is_some_and(|goal| goal != Goal::Hold);
        if !has_asked && phase.is_undecided() && (phase.stops_the_legacy_side() || is_set_to_go_on) {
            require(self.has_legacy_members(), reason::no_way_back())?;
            return self.write(Change::Undo(self.options.flags.skipped.clone()));
        }
        match self.group.setback.clone() {
            _ if phase == Phase::Returning => Ok(()),
            Some(setback) if has_asked && phase == Phase::Verified => answer(Refusal::from(setback)),
            _ => answer(Ending::Holding),
        }
    }

    pub(super) fn return_to_the_hold(&self) -> Decision {
        let mut lingering = Vec::new();
        if self.has_legacy_members() {
            self.agents_have_returned()?;
            if self.api_server_answers(Probe::LegacyApiServerIsReady)? {
                lingering.extend(self.address_is_back()?);
                self.wait_until(Probe::ArmedNodesServe, Wait::ArmedNodes)?;
                lingering.extend(self.signs_are_back()?);
            }
        }
        let setback = self.group.setback.clone();
        if lingering.is_empty() {
            return self.write(Change::EndReturn(setback));
        }
        let observed = format!("with the legacy control planes back, {}", text::joined(lingering, "; "));
        self.write(Change::EndReturn(Some(match setback {
            Some(cause) => Setback { observed: format!("{}. Even {observed}", cause.observed), ..cause },
            None => {
                Check::VitalSigns.refuse(observed, "the switch is undone, so look for another cause").into()
            }
        })))
    }

    /// An abort has no setback to keep, so what still fails is a warning.
    pub(super) fn signs_are_back_after_the_abort(&self) -> Rule {
        if self.record.switch.is_none() || self.waives(Check::LegacyApiServer) {
            return Ok(());
        }
        let warning = self.signs_are_back()?.map(|it| format!("with the legacy control planes back, {it}"));
        self.consider(Warning::Lingering, || Ok(warning))
    }

    /// Gives what is still wrong when the wait has run out.
    fn address_is_back(&self) -> Rule<Option<String>> {
        let is_shared = self.record.switch.as_ref().is_some_and(|switch| switch.shares_the_address);
        let has_run_out = self.run.expired.contains_key(&Wait::LegacyBackend);
        // A new holder keeps the address for as long as it runs. It runs again if no legacy one takes over.
        if self.waives(Check::Endpoint) && !is_shared {
            return Ok(None);
        }
        let outcome = self.ask(Probe::EndpointLeadsToLegacy)?;
        let is_given_up = has_run_out && outcome.is_err();
        let mut stopped = self.record.stopped.clone();
        match (is_given_up, is_shared && !has_run_out) {
            (true, _) => stopped.remove(&Standby::AddressHolder),
            (_, is_due) => is_due && stopped.insert(Standby::AddressHolder),
        };
        if stopped != self.record.stopped {
            return self.write(Change::StopStandbys(stopped));
        }
        let Err(cause) = outcome else { return Ok(None) };
        self.wait(Wait::LegacyBackend, &cause).map(|()| Some(cause).filter(|_| !self.waives(Check::Endpoint)))
    }

    /// Gives what still fails when the wait has run out.
    fn signs_are_back(&self) -> Rule<Option<String>> {
        if let Err(cause) = self.ask(Probe::VitalSigns)? {
            return self
                .wait(Wait::Recovery, &cause)
                .map(|()| Some(format!("the vital signs cannot be read: {cause}")));
        }
        let Some(probes) = self.probes() else { return answer(Step::CreateProbes) };
        let mut signs = self.signs(Some((probes.revision, probes)));
        // A new machine that has died may be the reason for going back.
        signs.skipped.extend(
            self.group.nodes().chain([&self.record.new_node]).map(|it| Subject::Node(it.name.clone())),
        );
        let verdict = signs.verdict();
        let stopped = &signs.broken(&verdict) | &self.record.stopped;
        if stopped != self.record.stopped && self.record.phase == Phase::Returning {
            return self.write(Change::StopStandbys(stopped));
        }
        let lingering = match (verdict.failed.is_empty(), verdict.pending.is_empty()) {
            (true, true) => None,
            (true, false) => Some(format!("no proof has come from {}", switching::pending(&verdict))),
            (false, _) => Some(signs::describe(&verdict.failed)),
        };
        if let Some(lingering) = &lingering {
            // The leader has changed since it worked, so its successor needs work of its own.
            let has_successor = Standby::CONTROLLERS.into_iter().any(|it| signs.has_new_leader(it));
            require(!has_successor || self.run.expired.contains_key(&Wait::Recovery), Step::CreateProbes)?;
            self.wait(Wait::Recovery, lingering)?;
        }
        require(probes.are_deleted, Step::DeleteProbes).map(|()| lingering)
    }
}
