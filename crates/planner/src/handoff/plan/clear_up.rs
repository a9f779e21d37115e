//! What is left to do once a machine is no member: stop what runs on it, and undo what its kubeadm wrote.

use super::context::{Context, Rule, require};
use crate::etcd::{MemberView, Status};
use crate::handoff::model::reason::ABORT_WAS_ASKED;
use crate::handoff::model::{Check, Ending, Intent, Kubeadm, Local, Probe, Record, Step, Wait};
use crate::rule::answer;

impl Context<'_> {
    pub(super) fn why_the_record_is_gone(&self, local: &Local) -> &'static str {
        match (self.options.command.is_abort(), local.was_recorded) {
            (true, _) => ABORT_WAS_ASKED,
            (_, true) => "the handoff was aborted from another node",
            (_, false) => "prekubeadm did not finish",
        }
    }

    /// For a machine that no record has a place for. Passes once nothing of the handoff runs on it.
    pub(super) fn stop_everything(&self, local: &Local, reason: &str) -> Rule {
        require(local.intent != Intent::Completed, Ending::Complete)?;
        require(local.intent != Intent::Aborted, Ending::Aborted)?;
        let own = self.view.members.iter().find(|view| local.node.owns(&view.member));
        let votes = |it: &&Status| !it.is_learner && it.leader.is_some() && it.cluster == self.view.cluster;
        let voter = own.filter(|own| !own.member.is_learner).map(|own| own.member.id);
        if let Some(voter) = voter.or(local.etcd.as_ref().filter(votes).map(|status| status.member)) {
            // A member that has just been removed runs on for a second.
            self.wait(Wait::Members, "this node's member still votes")?;
            let observed = format!("this node is the voter {voter}, but the handoff's record is gone");
            let fix = "nothing was touched; finish or go back by hand, with `etcdctl member remove`";
            return answer(Check::RecordMissing.refuse(observed, fix));
        }
        require(local.intent == Intent::Abort, Step::BeginAbort(reason.into()))?;
        // The address may have passed to another machine, and then the learner is that machine's.
        let is_recorded = |view: &&MemberView| {
            let lists = |it: &Record| {
                it.group.place_of(&view.member).is_some() || it.legacy.has_member(view.member.id)
            };
            self.keys.record.as_ref().is_some_and(lists)
        };
        if let Some(learner) = own.filter(|own| !is_recorded(own)) {
            return answer(Step::RemoveMember(learner.member.clone()));
        }
        self.shut_down(local)
    }

    /// Only for a machine that is no member.
    pub(super) fn shut_down(&self, local: &Local) -> Rule {
        self.kubeadm_has_exited(local)?;
        self.stop_api_server(local)?;
        require(!local.etcd_in_place, Step::StopEtcd)
    }

    pub(super) fn kubeadm_has_exited(&self, local: &Local) -> Rule {
        if local.kubeadm == Kubeadm::Running { self.wait(Wait::Kubeadm, "") } else { Ok(()) }
    }

    pub(super) fn stop_api_server(&self, local: &Local) -> Rule {
        require(!local.api_server_in_service, Step::StopApiServer)?;
        if local.api_server_set_aside {
            self.wait_until(Probe::LocalApiClosed, Wait::ApiServerStop)
        } else {
            Ok(())
        }
    }

    pub(super) fn restore_objects(&self) -> Rule {
        let is_due = self.ask(Probe::ObjectsAsFound)?.is_err()
            && self.api_server_answers(Probe::LegacyApiServerIsReady)?;
        require(!is_due, Step::RestoreObjects)
    }

    /// Gives `false` only if the operator has said to go on without one.
    pub(super) fn api_server_answers(&self, probe: Probe) -> Rule<bool> {
        let Err(cause) = self.ask(probe)? else { return Ok(true) };
        if self.waives(Check::LegacyApiServer) {
            return Ok(false);
        }
        self.wait(Wait::LegacyApiServer, &cause)?;
        let fix = "start one; on a legacy control plane that was retired, run `etcd-handoff retire --undo`";
        answer(Check::LegacyApiServer.refuse(format!("no legacy API server answers: {cause}"), fix))
    }
}
