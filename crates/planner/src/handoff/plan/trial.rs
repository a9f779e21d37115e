//! The trial: each new API server is asked what a legacy one is, and must do as well.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::context::{Handoff, Rule, require};
use crate::handoff::model::{Check, LegacyOutcome, Place, Step, Trial, Wait, Warning};
use crate::rule::answer;
use crate::text;

/// A new node's network often comes up a little after its API server.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// A network plugin that has just lost its API server gets so long to settle.
const SETTLES_WITHIN: Duration = Duration::from_secs(20);
/// One missing route can fail hundreds of resources.
const MOST_NAMED: usize = 5;

impl Handoff<'_> {
    /// The latest trial, if it covered all of `places`.
    fn trial_within(&self, limit: Duration, places: &[Place]) -> Option<&Trial> {
        let (at, trial) = self.run.trial.as_ref()?;
        let covers = places.iter().all(|place| self.run.tried.contains(&place.claim));
        (covers && self.observation.is_recent(*at, limit)).then_some(trial)
    }

    /// Runs a trial, unless there is a fresh one.
    fn trial(&self, places: &[Place]) -> Rule<&Trial> {
        self.trial_within(self.options.proof_lifetime, places)
            .ok_or_else(|| Step::TryApiServers(places.into()).into())
    }

    pub(super) fn trial_has_passed(&self) -> bool {
        self.trial(&self.group.places)
            .is_ok_and(|trial| self.waives(Check::NewApiServer) || self.shortfall(trial).is_none())
    }

    pub(super) fn api_servers_pass_the_trial(&self) -> Rule {
        let places = &self.group.places;
        let trial = self.trial(places)?;
        match self.shortfall(trial) {
            Some(shortfall) if self.waives(Check::NewApiServer) => {
                self.warn(Warning::Trial, format!("skipping the check new-api-server: {shortfall}"))?
            }
            Some(shortfall) => {
                let is_final = self.run.expired.contains_key(&Wait::NewApiServer);
                let is_recent = self.trial_within(TRY_AGAIN_AFTER, places).is_some();
                require(is_final || is_recent, Step::TryApiServers(places.clone()))?;
                self.wait(Wait::NewApiServer, &shortfall)?;
                let observed = format!("a new API server is no substitute for the legacy ones: {shortfall}");
                let fix = "give the new machines the routes, firewall rules, network plugin and files that the legacy \
                           control planes have";
                return answer(Check::NewApiServer.refuse(observed, format!("{fix}; {}", self.then_again())));
            }
            None => {}
        }
        self.warn_of_optional_webhooks(trial)
    }

    /// For `retiring`: what falls short for good, in a trial after the legacy side has stopped.
    pub(super) fn shortfall_since(&self, stop: SystemTime) -> Rule<Option<String>> {
        if self.waives(Check::NewApiServer) {
            return Ok(None);
        }
        let places = &self.group.places;
        let Some(shortfall) = self.shortfall(self.trial(places)?) else { return Ok(None) };
        if self.run.trial.as_ref().is_some_and(|(at, _)| *at < stop + SETTLES_WITHIN) {
            require(
                self.trial_within(TRY_AGAIN_AFTER, places).is_some(),
                Step::TryApiServers(places.clone()),
            )?;
            self.wait(Wait::NewApiServer, &shortfall)?;
        }
        Ok(Some(shortfall))
    }

    /// The baseline for the trials in which no legacy API server can be asked.
    pub(super) fn tasks_that_fail_on_both_sides(&self) -> BTreeSet<String> {
        let failures = self.run.trial.iter().flat_map(|(_, trial)| &trial.failures);
        failures.filter(|(_, it)| it.legacy == LegacyOutcome::Fails).map(|(_, it)| it.task.clone()).collect()
    }

    /// For a hold: what `finish` would refuse is a warning.
    pub(super) fn warn_of_the_trial(&self, own: &Place) -> Rule {
        let trial = self.trial(std::slice::from_ref(own))?;
        let warning = |lack| {
            format!("`etcd-handoff finish` will refuse while this node's API server falls short: {lack}")
        };
        self.consider(Warning::Trial, || Ok(self.shortfall(trial).map(warning)))?;
        self.warn_of_optional_webhooks(trial)
    }

    fn warn_of_optional_webhooks(&self, trial: &Trial) -> Rule {
        let skipped = summary(self.losses(trial, true));
        let warning = skipped
            .map(|them| format!("a new API server admits requests without an optional webhook: {them}"));
        self.consider(Warning::OptionalWebhooks, || Ok(warning))
    }

    /// What fails on the legacy side too, or did before the switch, is no loss.
    fn losses(&self, trial: &Trial, are_optional: bool) -> impl Iterator<Item = String> {
        let failed_before =
            |task| self.record.switch.as_ref().is_some_and(|it| it.excused_tasks.contains(task));
        let losses = trial.failures.iter().filter(move |(_, it)| {
            it.is_optional == are_optional && it.legacy != LegacyOutcome::Fails && !failed_before(&it.task)
        });
        losses.map(|(machine, failure)| failure.describe(machine.as_deref()))
    }

    /// What the cluster would lose, or what would keep the handoff from completing.
    fn shortfall(&self, trial: &Trial) -> Option<String> {
        let rejected = trial
            .result_rejected
            .iter()
            .map(|cause| format!("it would reject the handoff's result: {cause}"));
        summary(self.losses(trial, false).chain(rejected))
    }
}

fn summary(problems: impl Iterator<Item = String>) -> Option<String> {
    Some(text::first(problems, MOST_NAMED, "; ")).filter(|summary| !summary.is_empty())
}
