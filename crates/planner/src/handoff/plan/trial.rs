//! The trial: each new API server is asked what a legacy one is, and must do as well.

use std::time::Duration;

use super::context::{Handoff, Rule, require};
use crate::handoff::model::{Check, Failure, LegacyOutcome, Place, Step, Trial, Wait, Warning};
use crate::rule::answer;
use crate::text;

/// A new node's network often comes up a little after its API server.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(5);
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
            .is_ok_and(|trial| self.waives(Check::NewApiServer) || shortfall(trial).is_none())
    }

    pub(super) fn api_servers_pass_the_trial(&self) -> Rule {
        let places = &self.group.places;
        let trial = self.trial(places)?;
        match shortfall(trial) {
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
                           control planes have; then run `etcd-handoff finish`";
                return answer(Check::NewApiServer.refuse(observed, fix));
            }
            None => {}
        }
        self.warn_of_optional_webhooks(trial)
    }

    /// For a hold: what `finish` would refuse is a warning.
    pub(super) fn warn_of_the_trial(&self, own: &Place) -> Rule {
        let trial = self.trial(std::slice::from_ref(own))?;
        let warning = |lack| {
            format!("`etcd-handoff finish` will refuse while this node's API server falls short: {lack}")
        };
        self.consider(Warning::Trial, || Ok(shortfall(trial).map(warning)))?;
        self.warn_of_optional_webhooks(trial)
    }

    fn warn_of_optional_webhooks(&self, trial: &Trial) -> Rule {
        let skipped = summary(losses(trial).filter(|failure| failure.is_optional).map(Failure::to_string));
        let warning = skipped
            .map(|them| format!("a new API server admits requests without an optional webhook: {them}"));
        self.consider(Warning::OptionalWebhooks, || Ok(warning))
    }
}

/// What fails on the legacy side too is no loss.
fn losses(trial: &Trial) -> impl Iterator<Item = &Failure> {
    trial.failures.iter().filter(|failure| failure.legacy != LegacyOutcome::Fails)
}

/// What the cluster would lose, or what would keep the handoff from completing.
fn shortfall(trial: &Trial) -> Option<String> {
    let rejected =
        trial.result_rejected.iter().map(|cause| format!("it would reject the handoff's result: {cause}"));
    summary(losses(trial).filter(|failure| !failure.is_optional).map(Failure::to_string).chain(rejected))
}

fn summary(problems: impl Iterator<Item = String>) -> Option<String> {
    let mut problems: Vec<_> = problems.collect();
    if problems.len() > MOST_NAMED {
        let others = problems.split_off(MOST_NAMED).len();
        problems.push(format!("and {others} more"));
    }
    (!problems.is_empty()).then(|| text::joined(problems, "; "))
}
