//! What must be proven before the legacy side goes, and for how long each proof holds.

use std::time::Duration;

use super::situation::{Rule, Situation, require};
use crate::etcd::Hashes;
use crate::etcd::MemberView;
use crate::handoff::model::facts::Command;
use crate::handoff::model::next::{Action, Concern, Delay, Question};
use crate::handoff::model::observation::Probe;
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::Phase;
use crate::handoff::model::remedy;
use crate::handoff::model::step::Step;
use crate::handoff::model::trial::{Failure, LegacyOutcome, Trial};
use crate::handoff::model::wait::Wait;
use crate::rule::answer;
use crate::text;

/// A new node's network often comes up a little after its API server.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// A guardian tries for ever, and would fill the disk of the member that is to stay.
const MOST_SNAPSHOTS: usize = 3;
/// One missing route can fail hundreds of resources.
const MOST_NAMED: usize = 5;

impl Situation<'_> {
    pub(super) fn has_fresh_snapshot(&self) -> bool {
        // An operator's `finish` ends a hold in which anything may have been written.
        let ends_a_hold = self.orders.command == Command::Finish
            && self.record().is_some_and(|record| record.phase != Phase::Removing);
        let own = self.progress.snapshots.last().copied();
        let saved = self.facts.snapshot_written.and_then(|written| own.or((!ends_a_hold).then_some(written)));
        !self.orders.wants_snapshot
            || saved.is_some_and(|at| self.facts.is_recent(at, self.orders.proof_lifetime))
    }

    /// Without those of members that have gone since.
    pub(super) fn fresh_hashes(&self) -> Option<Hashes> {
        let (at, mut hashes) = self.progress.hashes.clone()?;
        hashes.by_member.retain(|(id, _)| self.shared.view.member(*id).is_some());
        self.facts.is_recent(at, self.orders.proof_lifetime).then_some(hashes)
    }

    /// Asked before each removal, since the phase `removing` may be resumed a day after it began.
    pub(super) fn may_remove(&self) -> Rule {
        const THEN: &str = "then run `etcd-handoff finish`";
        if let Some(alarm) = self.shared.alarms.first().filter(|_| !self.waives(Check::Alarm)) {
            return answer(reason::alarm(alarm));
        }
        // Several machines can do without one.
        if self.facts.annex.group.is_none() {
            self.new_disks_have_room()?;
        }
        if let Err(cause) = self.ask(Question::Machine(Probe::LocalApiReady))? {
            self.wait(Delay::Machine(Wait::LocalApiServer), &cause)?;
            return answer(
                Check::LocalApiServer.refuse(cause, format!("fix this node's control plane, {THEN}")),
            );
        }
        let Some(hashes) = self.fresh_hashes() else { return answer(Step::CompareData) };
        let fix = format!(
            "remove the member that differs with {}, {THEN}; if it is this node's, \
             follow the manual's recovery page",
            remedy::remove_member(hashes.outvoted())
        );
        require(
            hashes.are_equal(),
            Check::DataEquality.refuse(format!("the members' data differs. {hashes}"), fix),
        )?;
        // A dead member cannot be compared, and goes first.
        let is_compared = |voter: &MemberView| hashes.by_member.iter().any(|(id, _)| *id == voter.member.id);
        require(
            self.shared.view.voters().filter(|voter| voter.is_healthy()).all(is_compared),
            Step::CompareData,
        )?;
        if self.has_fresh_snapshot() {
            return Ok(());
        }
        let observed =
            format!("the removal does not get on, and {MOST_SNAPSHOTS} snapshots have been saved for it");
        let fix = format!("see `journalctl -t etcd-handoff`, and fix the cause; {THEN}");
        require(self.progress.snapshots.len() < MOST_SNAPSHOTS, Check::DiskSpace.refuse(observed, fix))?;
        answer(Step::SaveSnapshot)
    }

    fn trial_within(&self, limit: Duration) -> Option<&Trial> {
        self.progress
            .trial
            .as_ref()
            .filter(|(at, _)| self.facts.is_recent(*at, limit))
            .map(|(_, trial)| trial)
    }

    /// Runs one, unless there is a fresh one.
    pub(super) fn trial(&self) -> Rule<&Trial> {
        self.trial_within(self.orders.proof_lifetime).map_or(answer(Action::TryApiServer), Ok)
    }

    fn waives_the_trial(&self) -> bool {
        self.orders.policy.waived.contains(&Check::NewApiServer)
    }

    pub(super) fn trial_has_passed(&self) -> bool {
        let trial = self.trial_within(self.orders.proof_lifetime);
        trial.is_some_and(|trial| self.waives_the_trial() || shortfall(trial).is_none())
    }

    pub(super) fn api_server_is_proven(&self) -> Rule {
        let trial = self.trial()?;
        match shortfall(trial) {
            Some(shortfall) if self.waives_the_trial() => self.consider(Concern::Trial, || {
                Ok(Some(format!("skipping the check new-api-server: {shortfall}")))
            })?,
            Some(shortfall) => {
                let may_try_again = !self.progress.expired.contains_key(&Delay::NewApiServer);
                require(
                    !may_try_again || self.trial_within(TRY_AGAIN_AFTER).is_some(),
                    Action::TryApiServer,
                )?;
                self.wait(Delay::NewApiServer, &shortfall)?;
                let observed = format!("a new API server is no substitute for the legacy ones: {shortfall}");
                let fix = "give the new machines the routes, firewall rules, network plugin and files that the legacy \
                           control planes have; then run `etcd-handoff finish`";
                return answer(Check::NewApiServer.refuse(observed, fix));
            }
            None => {}
        }
        self.warn_of_optional_webhooks(trial)
    }

    pub(super) fn warn_of_optional_webhooks(&self, trial: &Trial) -> Rule {
        let skipped = summary(losses(trial).filter(|failure| failure.is_optional).map(Failure::to_string));
        let warning = skipped
            .map(|them| format!("a new API server admits requests without an optional webhook: {them}"));
        self.consider(Concern::OptionalWebhooks, || Ok(warning))
    }
}

/// What fails on the legacy side too is no loss.
fn losses(trial: &Trial) -> impl Iterator<Item = &Failure> {
    trial.failures.iter().filter(|failure| failure.legacy != LegacyOutcome::Fails)
}

/// What the cluster would lose, or what would keep the handoff from completing.
pub(super) fn shortfall(trial: &Trial) -> Option<String> {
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
