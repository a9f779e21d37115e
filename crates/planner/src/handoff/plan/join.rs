//! One machine's way in: from nothing to a voter whose data is proven equal.

use super::context::{Context, Decision, Handoff, Rule, require};
use super::entry::{self, Entry};
use super::start;
use crate::etcd::MemberView;
use crate::handoff::model::group::UNSHARE;
use crate::handoff::model::remedy::OPEN_GATE;
use crate::handoff::model::{
    Change, Check, Command, Ending, Goal, Intent, Kubeadm, Local, Next, Phase, Place, Probe, Step, Wait,
    reason,
};
use crate::refusal::Refusal;
use crate::rule::answer;

impl Context<'_> {
    /// Begins the record. A later machine whose handoff ended while its checks ran must not begin another.
    pub(super) fn begin(&self, local: &Local) -> Decision {
        require(local.claim.is_first, entry::has_ended())?;
        if let Some(other) = &self.keys.record {
            require(
                other.phase == Phase::Complete && self.waives(Check::HandoffComplete),
                reason::other_handoff(other),
            )?;
        }
        self.is_admitted()?;
        require(self.has_fresh_snapshot(true), Step::SaveSnapshot)?;
        answer(Step::WriteRecord)
    }

    fn is_admitted(&self) -> Rule {
        let Some(closed) = self.keys.closed().filter(|_| !self.waives(Check::AdmissionClosed)) else {
            return Ok(());
        };
        if closed.aborted_attempt.is_some() {
            return Ok(start::require_no_abort(closed, self.options.retries)?);
        }
        let observed = format!("no handoff may begin until the Machine {} is gone", closed.machine);
        self.wait(Wait::Admission, &observed)?;
        let fix = format!("run `{OPEN_GATE} --retry` again, which opens admission once that Machine is gone");
        answer(Check::AdmissionClosed.refuse(observed, fix))
    }
}

impl Handoff<'_> {
    /// Adds a later machine to the record.
    pub(super) fn claim_a_place(&self, local: &Local) -> Decision {
        if let Entry::Wait(obstacle) = entry::entry(local.claim.wanted, self.keys, Some(local.attempt))? {
            return answer(entry::turn_never_came(&obstacle, Some(self.group)));
        }
        let closed = entry::turn_never_came("a legacy member is gone, so the next place has closed", None);
        require(self.has_room_beside(self.group.places.len()), closed)?;
        let is_alike = |it: &&Place| it.node.name == local.node.name || it.node.address == local.node.address;
        if let Some(Place { number, node, .. }) = self.group.places.iter().find(is_alike) {
            let observed =
                format!("the machine in place {number} is {} at {}, like this one", node.name, node.address);
            return answer(Check::MemberName.refuse(observed, UNSHARE));
        }
        self.is_admitted()?;
        // The last machine's hook will drive the removal, and must not save its snapshot at the tie.
        let is_last = self.group.is_opened && self.group.places.len() + 1 == self.group.wanted.count();
        require(
            !is_last || self.record.phase != Phase::Switched || self.has_fresh_snapshot(true),
            Step::SaveSnapshot,
        )?;
        self.write(Change::ClaimPlace(self.group.next_place(local.claim.id, &local.node).into()))
    }

    /// Whether one more new machine leaves the legacy members their own quorum, which they keep until the proofs.
    fn has_room_beside(&self, machines: usize) -> bool {
        self.group.is_opened || machines < self.group.at_a_hold(self.record, self.view)
    }

    /// All that `prekubeadm` does once the machine has a place.
    pub(super) fn add_learner(&self, own: &Place, local: &Local) -> Decision {
        // The guardian comes first, so that it cleans up after a crash in any later step.
        require(local.guardian_running, Step::StartGuardian)?;
        require(local.config_edited, Step::EditConfig)?;
        if self.member_of(own).is_none() {
            let has_run = local.etcd_in_place && !self.waives(Check::DataDirectory);
            require(has_run, Step::AddLearner)?;
            return self.give_up(own, "this node's member was removed");
        }
        require(!local.kubeadm_blocked, Step::UnblockKubeadm)?;
        self.warn_of_unarmed_nodes()?;
        answer(Ending::Joined)
    }

    /// Promotes this machine's member and proves its data equal. The guardian and `postkubeadm` both do it.
    pub(super) fn verify(&self, own: &Place, local: &Local) -> Decision {
        let member = match self.become_voter(own, local) {
            Err(Next::Refuse(refusal)) => return self.withdraw_or_refuse(refusal),
            member => member?,
        };
        match self.prove(own, local) {
            Err(Next::Refuse(refusal)) => return self.fail_the_proof(refusal, local),
            proof => proof?,
        }
        // The warnings come within this machine's turn, since one trial must not meet another.
        if self.options.command != Command::Guardian && self.group.goal() == Some(Goal::Hold) {
            self.warn_at_a_hold(own)?;
        }
        self.write(Change::VerifyPlace(own.claim, member.member.id))
    }

    fn fail_the_proof(&self, refusal: Refusal, local: &Local) -> Decision {
        if !self.policy.withdraws_unproven_machines() {
            // A guardian that tried again and again would hash the database for ever.
            require(self.options.command != Command::Guardian || local.intent == Intent::Hold, Step::Hold)?;
        }
        self.withdraw_or_refuse(refusal)
    }

    fn withdraw_or_refuse(&self, refusal: Refusal) -> Decision {
        if self.policy.withdraws_unproven_machines() && self.has_legacy_members() && !refusal.is(Check::Alarm)
        {
            return answer(Step::BeginAbort(refusal.observed));
        }
        answer(refusal)
    }

    /// Whether this is the guardian, and no `postkubeadm` has run.
    fn is_unattended(&self, local: &Local) -> bool {
        self.options.command == Command::Guardian && local.intent == Intent::Join
    }

    fn become_voter(&self, own: &Place, local: &Local) -> Rule<&MemberView> {
        if self.is_unattended(local) && local.rebooted {
            return self.give_up(own, "this machine restarted before kubeadm init had finished");
        }
        if let Some(stray) = local.etcd.as_ref().filter(|status| status.cluster != self.record.cluster_id) {
            let reason = format!(
                "this node's etcd founded the cluster {} instead of joining {}; it started without the kubeadm patch",
                stray.cluster, self.record.cluster_id
            );
            return self.give_up(own, &reason);
        }
        let Some(member) = self.member_of(own) else {
            if !local.kubeadm_blocked {
                return self.give_up(own, "this node's member was removed");
            }
            if self.is_unattended(local) {
                self.wait(Wait::LearnerStart, "prekubeadm has not finished")?;
            }
            return self.give_up(own, "prekubeadm did not finish");
        };
        if let Some(alarm) = self.etcd.alarms.iter().find(|alarm| alarm.member == member.member.id) {
            return self.give_up(own, &format!("this node's member raised a {} alarm", alarm.kind));
        }
        if !member.member.is_learner {
            return Ok(member);
        }
        if !self.etcd.membership().has_caught_up(member) {
            return self.give_up(own, &self.wait_for_learner(member, local)?);
        }
        if !self.etcd.membership().survives_promotion() {
            return self.wait_for_members("too few voters are healthy to add another");
        }
        let voters = self.group.places.iter().filter_map(|place| self.voter_of(place)).count();
        if !self.has_room_beside(voters) {
            return self.give_up(own, "its place has closed: with it, the legacy members would be no quorum");
        }
        answer(Step::Promote(member.member.clone()))
    }

    /// Gives the reason for an abort, once waiting is of no more use.
    fn wait_for_learner(&self, learner: &MemberView, local: &Local) -> Rule<String> {
        if let Ok(status) = &learner.status {
            let due =
                self.etcd.catch_up_index.map_or("what the leader has".into(), |index| index.to_string());
            let progress = format!("it has applied entry {} of {due}", status.applied_index);
            self.wait(Wait::CatchUp, &progress)?;
            return Ok(format!("the learner does not catch up: {progress}"));
        }
        if self.ask(Probe::MemberListens)?.is_ok() {
            let progress = "it runs, but serves no clients yet";
            self.wait(Wait::CatchUp, progress)?;
            return Ok(format!(
                "the learner stalled: {progress}; see whether the legacy members reach its peer port"
            ));
        }
        let is_unattended = self.is_unattended(local);
        if local.kubeadm == Kubeadm::Running || (is_unattended && local.kubeadm == Kubeadm::NotSeen) {
            self.wait(Wait::LearnerStart, "")?;
        } else if is_unattended || local.etcd_in_place {
            self.wait(Wait::LocalApiServer, "kubeadm has exited, and etcd does not run")?;
        }
        let what = if learner.member.has_started() { "stopped" } else { "never started" };
        Ok(format!("the learner {what}; see the output of kubeadm, and `journalctl -u kubelet`"))
    }

    /// Passes once kubeadm has succeeded, others could join this machine, and its data is equal.
    fn prove(&self, own: &Place, local: &Local) -> Rule {
        if local.kubeadm == Kubeadm::Running {
            self.wait(Wait::Kubeadm, "")?;
            return self.give_up(own, "kubeadm init does not end");
        }
        if let Err(cause) = self.ask(Probe::ApiServerIsReady(own.claim))? {
            if local.api_server_in_service || self.is_unattended(local) {
                self.wait(Wait::LocalApiServer, &cause)?;
            }
            return self.give_up(own, &format!("kubeadm init did not succeed: {cause}"));
        }
        if self.is_unattended(local) {
            self.wait(Wait::Postkubeadm, "")?;
        }
        let holds = local.intent == Intent::Hold && !self.policy.withdraws_unproven_machines();
        require(
            !holds || self.options.command != Command::Guardian,
            Next::Wait(Wait::Operator, String::new()),
        )?;
        self.kubeadm_config_is_clean()?;
        self.every_voter_is_equal()
    }

    fn give_up<T>(&self, own: &Place, reason: &str) -> Rule<T> {
        self.may_go_back(own).map_err(|refusal| Refusal {
            observed: format!("{reason}, but {}", refusal.observed),
            ..refusal
        })?;
        answer(Step::BeginAbort(reason.into()))
    }
}
