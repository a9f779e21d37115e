//! From nothing to a voter whose data is proven equal: the phase `joining`.

use super::situation::{Decision, Handoff, Rule, Situation, require};
use crate::etcd::MemberView;
use crate::handoff::model::observation::{Intent, Kubeadm, Local, Probe};
use crate::handoff::model::reason;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::step::{Ending, Goal, Plan, Step};
use crate::handoff::model::wait::Wait;
use crate::rule::answer;

impl Situation<'_> {
    pub(super) fn begin(&self) -> Decision {
        if let Some((other, _)) = &self.shared.record
            && !(other.phase == Phase::Complete && self.waives(Check::HandoffComplete))
        {
            return answer(reason::other_handoff(other));
        }
        require(self.evidence.fresh_snapshot, Step::SaveSnapshot)?;
        answer(Step::WriteRecord)
    }

    pub(super) fn join(&self, handoff: &Handoff, local: &Local) -> Decision {
        // The guardian comes first, so that it cleans up after a crash in any later step.
        require(local.guardian_running, Step::StartGuardian)?;
        require(local.config_edited, Step::EditConfig)?;
        if self.own_member(handoff.record).is_none() {
            let has_run = local.etcd_in_place && !self.waives(Check::DataDirectory);
            if has_run || handoff.record.phase != Phase::Joining {
                return self.abort_because(handoff, "this node's member was removed");
            }
            return answer(Step::AddLearner);
        }
        require(!local.kubeadm_blocked, Step::UnblockKubeadm)?;
        answer(Ending::Joined)
    }

    pub(super) fn verify(&self, handoff: &Handoff, local: &Local) -> Decision {
        let unclaimed = self.goal == Goal::Guard && local.intent == Intent::Join;
        if unclaimed && local.rebooted {
            return self.abort_because(handoff, "this machine restarted before kubeadm init had finished");
        }
        self.become_voter(handoff, local, unclaimed)?;

        if local.kubeadm == Kubeadm::Running {
            self.wait(Wait::Kubeadm, "")?;
            return self.abort_because(handoff, "kubeadm init does not end");
        }
        if let Err(cause) = self.probe(Probe::LocalApiReady)? {
            if local.api_server_in_service || unclaimed {
                self.wait(Wait::LocalApiServer, &cause)?;
            }
            return self.abort_because(handoff, &format!("kubeadm init did not succeed: {cause}"));
        }
        let guarding = self.goal == Goal::Guard;
        if unclaimed {
            self.wait(Wait::Postkubeadm, "")?;
        } else if guarding && local.intent == Intent::Hold {
            return Err(Plan::Wait(Wait::Operator, String::new()));
        }
        match self.prove_fit(handoff).and_then(|()| self.prove_equal(handoff)) {
            // Trying again and again would hash the database for ever.
            Err(Plan::Refuse(_)) if guarding => answer(Step::Hold),
            proven => proven.and(answer(Step::Enter(Phase::Verified))),
        }
    }

    fn become_voter(&self, handoff: &Handoff, local: &Local, unclaimed: bool) -> Rule {
        if let Some(stray) = local.etcd.as_ref().filter(|status| status.cluster != handoff.record.cluster_id)
        {
            let reason = format!(
                "this node's etcd founded the cluster {} instead of joining {}; it started without the kubeadm patch",
                stray.cluster, handoff.record.cluster_id
            );
            return self.abort_because(handoff, &reason);
        }
        let Some(own) = self.own_member(handoff.record) else {
            if !local.kubeadm_blocked {
                return self.abort_because(handoff, "this node's member was removed");
            }
            if unclaimed {
                self.wait(Wait::LearnerStart, "prekubeadm has not finished")?;
            }
            return self.abort_because(handoff, "prekubeadm did not finish");
        };
        if let Some(alarm) = self.shared.alarms.iter().find(|alarm| alarm.member == own.member.id) {
            return self.abort_because(handoff, &format!("this node's member raised a {} alarm", alarm.kind));
        }
        if !own.member.is_learner {
            return Ok(());
        }
        if !self.membership().has_caught_up(own) {
            let reason = self.wait_for_learner(own, local, unclaimed)?;
            return self.abort_because(handoff, &reason);
        }
        if !self.membership().survives_promotion() {
            return self.wait_for_members("too few voters are healthy to add another");
        }
        answer(Step::Promote(own.member.clone()))
    }

    /// Gives the reason for an abort, once waiting is of no more use.
    fn wait_for_learner(&self, learner: &MemberView, local: &Local, unclaimed: bool) -> Rule<String> {
        if let Ok(status) = &learner.status {
            let due =
                self.shared.catch_up_index.map_or("what the leader has".into(), |index| index.to_string());
            let progress = format!("it has applied entry {} of {due}", status.applied_index);
            self.wait(Wait::CatchUp, &progress)?;
            return Ok(format!("the learner does not catch up: {progress}"));
        }
        if self.probe(Probe::MemberListens)?.is_ok() {
            let progress = "it runs, but serves no clients yet";
            self.wait(Wait::CatchUp, progress)?;
            return Ok(format!(
                "the learner stalled: {progress}; see whether the legacy members reach its peer port"
            ));
        }
        if local.kubeadm == Kubeadm::Running || (unclaimed && local.kubeadm == Kubeadm::NotSeen) {
            self.wait(Wait::LearnerStart, "")?;
        } else if unclaimed || local.etcd_in_place {
            self.wait(Wait::LocalApiServer, "kubeadm has exited, and etcd does not run")?;
        }
        let what = if learner.member.has_started() { "stopped" } else { "never started" };
        Ok(format!("the learner {what}; see the output of kubeadm, and `journalctl -u kubelet`"))
    }
}
