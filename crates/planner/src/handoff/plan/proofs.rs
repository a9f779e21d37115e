//! The proofs of the data, and for how long each holds.

use super::context::{Context, Handoff, Rule, require};
use crate::etcd::{Hashes, MemberView};
use crate::handoff::model::remedy::{self, THEN_FINISH};
use crate::handoff::model::{Check, Command, Phase, Probe, Step, Wait};
use crate::rule::answer;
use crate::text;

impl Context<'_> {
    /// With `may_be_earlier`, a snapshot that an earlier run on this machine saved counts too.
    pub(super) fn has_fresh_snapshot(&self, may_be_earlier: bool) -> bool {
        let on_disk = self.local.and_then(|local| local.snapshot_written);
        let saved = on_disk
            .and_then(|written| self.run.snapshots.last().copied().or(may_be_earlier.then_some(written)));
        !self.options.wants_snapshot
            || saved.is_some_and(|at| self.observation.is_recent(at, self.options.proof_lifetime))
    }

    /// Runs a comparison, unless there is a fresh one. It leaves out the members that have gone since.
    pub(super) fn fresh_hashes(&self) -> Rule<Hashes> {
        let fresh = self
            .run
            .hashes
            .clone()
            .filter(|(at, _)| self.observation.is_recent(*at, self.options.proof_lifetime));
        let Some((_, mut hashes)) = fresh else { return answer(Step::CompareData) };
        hashes.by_member.retain(|(id, _)| self.view.member(*id).is_some());
        Ok(hashes)
    }

    /// Passes if no member's hash differs, and each of `voters` has one.
    pub(super) fn are_equal<'v>(
        &self,
        mut voters: impl Iterator<Item = &'v MemberView>,
        fix: impl FnOnce(&Hashes) -> String,
    ) -> Rule {
        let hashes = self.fresh_hashes()?;
        if !hashes.are_equal() {
            return answer(
                Check::DataEquality.refuse(format!("the members' data differs. {hashes}"), fix(&hashes)),
            );
        }
        require(
            voters.all(|voter| hashes.by_member.iter().any(|(id, _)| *id == voter.member.id)),
            Step::CompareData,
        )
    }

    pub(super) fn no_alarm_unless_waived(&self) -> Rule {
        if self.waives(Check::Alarm) { Ok(()) } else { self.no_alarm_stands() }
    }
}

impl Handoff<'_> {
    pub(super) fn may_reuse_the_first_snapshot(&self) -> bool {
        let is_newest = self.record.phase == Phase::Switched && self.own_place() == self.group.places.last();
        (self.policy.reuses_the_first_snapshot() || is_newest)
            && !matches!(self.options.command, Command::Finish | Command::Switch)
    }

    /// Passes once other control planes could join with the ConfigMap `kubeadm-config`.
    pub(super) fn kubeadm_config_is_clean(&self) -> Rule {
        require(self.ask(Probe::KubeadmConfigClean)?.is_ok(), Step::CleanKubeadmConfig)
    }

    /// Passes if every voter answers, and has the same hash.
    pub(super) fn every_voter_is_equal(&self) -> Rule {
        let ailments = text::joined(self.view.voters().filter_map(MemberView::ailment), "; ");
        if !ailments.is_empty() {
            self.wait(Wait::Members, &ailments)?;
            let remove = remedy::remove_ailing(self.view.voters());
            let fix = format!("bring it back, or remove it with {remove}; {THEN_FINISH}");
            return answer(
                Check::DataEquality.refuse(format!("not every member can be compared: {ailments}"), fix),
            );
        }
        self.no_alarm_unless_waived()?;
        self.are_equal(self.view.voters(), |_| {
            "do not finish; run `etcd-handoff abort`, find the member that differs from the others, and replace it with \
             `etcd-handoff member replace`"
                .into()
        })
    }
}
