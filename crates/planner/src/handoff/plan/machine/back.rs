//! The way back: the phase `aborting`.

use super::situation::{Decision, Handoff, Rule, Situation, require};
use crate::etcd::{Alarm, MemberView, Status};
use crate::handoff::model::observation::{EndpointKind, Intent, Kubeadm, Local, Probe};
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::Phase;
use crate::handoff::model::step::{Ending, Goal, Plan, Step};
use crate::handoff::model::wait::Wait;
use crate::refusal::Refusal;
use crate::rule::answer;

impl Situation<'_> {
    pub(super) fn abort_because<T>(&self, handoff: &Handoff, reason: &str) -> Rule<T> {
        Err(match self.why_there_is_no_way_back(handoff) {
            Some(refusal) => {
                Plan::Refuse(Refusal { observed: format!("{reason}, but {}", refusal.observed), ..refusal })
            }
            None => Plan::Do(Step::BeginAbort(reason.into())),
        })
    }

    fn why_there_is_no_way_back(&self, handoff: &Handoff) -> Option<Refusal> {
        let (phase, node) = (handoff.record.phase, &handoff.record.new_node.name);
        let finish =
            format!("run `etcd-handoff finish` on {node}; if it is lost, follow the manual's recovery page");
        if phase == Phase::Complete {
            Some(reason::nothing_left_to_abort(format!("the handoff to {node} is complete")))
        } else if self.own_member(handoff.record).is_none() {
            // Recovery has dropped the new member, so there is no way forward to exclude.
            None
        } else if phase == Phase::Removing {
            Some(Check::TooLateToAbort.refuse("the removal of the legacy members has begun", finish))
        } else if self.legacy_members(handoff.record).next().is_none() {
            let observed = "someone else has removed every legacy member, as a KubeadmControlPlane without the gate does";
            Some(Check::NoWayBack.refuse(observed, finish))
        } else {
            None
        }
    }

    pub(super) fn go_back(&self, handoff: &Handoff) -> Decision {
        let record = handoff.record;
        if let Some(refusal) = self.why_there_is_no_way_back(handoff) {
            if let Some(local) = self.local {
                require(!local.api_server_set_aside, Step::RestartApiServer)?;
                require(record.phase != Phase::Aborting, Step::Enter(Phase::Joining))?;
                require(local.intent != Intent::Abort, Step::Hold)?;
            }
            return answer(refusal);
        }
        if self.local.is_some_and(|local| local.intent != Intent::Abort) {
            let reason = record.abort_reason.as_deref().unwrap_or(ASKED);
            return answer(Step::BeginAbort(reason.into()));
        }

        let own = self.own_member(record);
        // While an alarm stands, nobody can write, and the record cannot change. That cannot wait for kubeadm.
        let is_ours =
            |alarm: &&Alarm| self.view.member(alarm.member).is_none_or(|raiser| Some(raiser) == own);
        let own_alarm = self.shared.alarms.iter().find(is_ours);
        if own_alarm.is_none() {
            self.kubeadm_has_exited()?;
        }
        if record.phase != Phase::Aborting {
            return Err(match (own_alarm, self.shared.alarms.first()) {
                (Some(alarm), _) => Plan::Do(Step::DisarmAlarm(*alarm)),
                (None, Some(alarm)) => Plan::Refuse(reason::alarm(alarm)),
                (None, None) => Plan::Do(Step::Enter(Phase::Aborting)),
            });
        }
        // Only the new machine can stop its API server first, and see that its kubeadm has exited.
        if self.local.is_none() && self.shared.guardian_signed_in {
            self.wait(Wait::Guardian, "")?;
        }

        if let Some(own) = own {
            self.leave(handoff, own)?;
        }
        if let Some(alarm) = own_alarm {
            return answer(Step::DisarmAlarm(*alarm));
        }
        if let Some(local) = self.local {
            self.shut_down(local)?;
        }
        self.restore_objects()?;
        answer(Step::DeleteRecord)
    }

    fn restore_objects(&self) -> Rule {
        let is_due = self.probe(Probe::ObjectsAsFound)?.is_err() && self.legacy_api_server_answers()?;
        require(!is_due, Step::RestoreObjects)
    }

    fn leave(&self, handoff: &Handoff, own: &MemberView) -> Rule {
        // An API server cannot run on a learner, so only a voter's has clients to hand back.
        if !own.member.is_learner {
            if !self.membership().survives_removal_of(own.member.id) {
                return self.wait_for_members(&format!("removing {} would cost quorum", own.member));
            }
            self.retirers_have_returned(handoff)?;
            self.legacy_api_server_answers()?;
            if self.leader()?.member == own.member.id {
                let is_legacy = |view: &MemberView| handoff.record.legacy.has_member(view.member.id);
                let Some(heir) = self.membership().heir(is_legacy) else {
                    return self.wait_for_members("no legacy member is fit to lead");
                };
                return answer(Step::MoveLeader { from: own.member.id, to: heir.member.clone() });
            }
        }
        if let Some(local) = self.local {
            if local.api_server_in_service
                && !own.member.is_learner
                && self.policy.endpoint_kind == EndpointKind::Balancer
            {
                self.probe(Probe::EndpointLeadsElsewhere)?
                    .or_else(|cause| self.wait(Wait::LegacyBackend, &cause))?;
            }
            self.stop_api_server(local)?;
        }
        answer(Step::RemoveMember(own.member.clone()))
    }

    /// An API server whose manifest has just been moved still answers, so its node must speak for it.
    fn retirers_have_returned(&self, handoff: &Handoff) -> Rule {
        let away =
            self.shared.retirers.iter().filter(|retirer| retirer.returned_for != Some(handoff.version));
        let away: Vec<_> = away.map(|retirer| retirer.node.as_str()).collect();
        // Under an alarm they cannot write their answer.
        if away.is_empty() || !self.shared.alarms.is_empty() {
            Ok(())
        } else {
            self.wait(Wait::Return, &away.join(", "))
        }
    }

    /// It is `false` only if the operator has said to go on without one.
    fn legacy_api_server_answers(&self) -> Rule<bool> {
        let Err(cause) = self.probe(Probe::LegacyApiReady)? else { return Ok(true) };
        if self.waives(Check::LegacyApiServer) {
            return Ok(false);
        }
        self.wait(Wait::LegacyApiServer, &cause)?;
        let fix = "start one; on a legacy control plane that was retired, run `etcd-handoff retire --undo`";
        answer(Check::LegacyApiServer.refuse(format!("no legacy API server answers: {cause}"), fix))
    }

    fn kubeadm_has_exited(&self) -> Rule {
        let running = self.local.is_some_and(|local| local.kubeadm == Kubeadm::Running);
        if running { self.wait(Wait::Kubeadm, "") } else { Ok(()) }
    }

    fn stop_api_server(&self, local: &Local) -> Rule {
        require(!local.api_server_in_service, Step::StopApiServer)?;
        if !local.api_server_set_aside {
            return Ok(());
        }
        self.probe(Probe::LocalApiClosed)?.or_else(|cause| self.wait(Wait::ApiServerStop, &cause))
    }

    /// Only for a node that is no member.
    fn shut_down(&self, local: &Local) -> Rule {
        self.kubeadm_has_exited()?;
        self.stop_api_server(local)?;
        require(!local.etcd_in_place, Step::StopEtcd)
    }

    /// The record is gone, or is a later attempt's: someone has aborted this one.
    pub(super) fn clear_up_without_record(&self, local: &Local) -> Decision {
        if local.intent.has_ended() {
            return answer(if local.intent == Intent::Completed {
                Ending::Complete
            } else {
                Ending::Aborted
            });
        }
        let claimed = |view: &&MemberView| {
            let Some((other, _)) = &self.shared.record else { return false };
            other.new_node.owns(&view.member) || other.legacy.has_member(view.member.id)
        };
        let own = self.member_at(&local.node);
        let votes = |status: &&Status| {
            !status.is_learner && status.leader.is_some() && status.cluster == self.view.cluster
        };
        let voter = own.filter(|own| !own.member.is_learner).map(|own| own.member.id);
        if let Some(voter) = voter.or(local.etcd.as_ref().filter(votes).map(|status| status.member)) {
            // A member that has just been removed runs on for a second.
            self.wait(Wait::Members, "this node's member still votes")?;
            let observed = format!("this node is the voter {voter}, but the handoff's record is gone");
            let fix = "nothing was touched; finish or go back by hand, with `etcdctl member remove`";
            return answer(Check::RecordMissing.refuse(observed, fix));
        }
        if local.intent != Intent::Abort {
            let reason = match (local.was_recorded, self.goal) {
                (_, Goal::Abort) => ASKED,
                (true, _) => "the handoff was aborted from another node",
                (false, _) => "prekubeadm did not finish",
            };
            return answer(Step::BeginAbort(reason.into()));
        }
        if let Some(learner) = own.filter(|own| !claimed(own)) {
            return answer(Step::RemoveMember(learner.member.clone()));
        }
        self.shut_down(local)?;
        // kubeadm may have outlived an abort from elsewhere. Under a later handoff, the objects are that one's.
        if local.was_recorded && self.shared.record.is_none() {
            self.restore_objects()?;
        }
        answer(Step::Tidy(Intent::Aborted))
    }
}

pub const ASKED: &str = "`etcd-handoff abort` was run";
