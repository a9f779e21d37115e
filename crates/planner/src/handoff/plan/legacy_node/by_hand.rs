//! `retire`, `retire --on-handoff` and `retire --undo`, as the operator runs them.

use super::situation::{Decision, Rule, Situation, Standing, require};
use crate::handoff::model::legacy_node::{NodeAction, NodeEnding, NodeNext, NodeQuestion};
use crate::handoff::model::observation::Shared;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::refusal::Refusal;
use crate::rule::answer;

impl<'a> Situation<'a> {
    pub(super) fn arm(&self) -> Decision {
        let shared = self.still_has_etcd()?;
        let stray = "this node's etcd is not a member of the cluster, so no handoff would retire it\n  fix: run `etcd-handoff retire`, which stops its control plane now";
        require(!self.is_stacked() || self.has_etcd_in(&shared.view), NodeNext::Fail(stray.into()))?;
        if !self.progress.started_agent {
            // A new start, since the options may have changed.
            require(!self.node.agent_installed, NodeAction::StopAgent)?;
            return answer(NodeAction::StartAgent);
        }
        self.agent_has_signed_in(shared)?;
        answer(NodeEnding::Armed)
    }

    pub(super) fn retire_now(&self) -> Decision {
        // Once it has stopped, a moment without etcd changes nothing.
        if !self.has_stopped() || !matches!(self.standing()?, Standing::Unknown(_)) {
            let shared = self.still_has_etcd()?;
            if self.node.api_server_in_service {
                require(self.progress.has_turn, NodeAction::TakeTurn)?;
                self.is_not_the_last(shared)?;
                self.still_has_its_turn()?;
            }
        }
        require(self.has_stopped(), NodeAction::StopServing)?;
        // It stops this node's etcd once that has been removed.
        require(self.node.agent_running, NodeAction::StartAgent)?;
        answer(NodeEnding::Retired)
    }

    /// A node that has lost its etcd retires for good, whichever command was given.
    fn still_has_etcd(&self) -> Rule<&'a Shared> {
        let misplaced = "this is a new machine, with a handoff under way\n  fix: run `etcd-handoff retire` on the legacy control planes";
        require(
            self.node.own_handoff.is_none_or(|intent| intent.has_ended()),
            NodeNext::Fail(misplaced.into()),
        )?;
        match self.standing()? {
            Standing::Bystander(shared) | Standing::Legacy(shared, _) => Ok(shared),
            Standing::Unknown(cause) => answer(NodeNext::Fail(cause.into())),
            Standing::Removed => match self.retire_for_good()? {},
        }
    }

    fn agent_has_signed_in(&self, shared: &Shared) -> Rule {
        let what = "etcd-handoff-retire.service to sign in to etcd; see its log";
        require(self.is_signed_in(shared), NodeNext::Wait(what.into()))
    }

    fn is_not_the_last(&self, shared: &Shared) -> Rule {
        // In these phases the others are leaving too, though they may still answer.
        let cause = match shared.record.as_ref().map(|(record, _)| record.phase) {
            Some(Phase::Retiring | Phase::Removing) => "the legacy ones are retiring",
            _ => match self
                .facts
                .other_api_server
                .as_ref()
                .ok_or(NodeNext::Look(NodeQuestion::OtherApiServerReady))?
            {
                Ok(()) => return Ok(()),
                Err(cause) => cause,
            },
        };
        // After a complete handoff, this node may be one of its machines.
        let is_new_itself =
            self.facts.new_nodes().iter().any(|node| node.api_server() == self.node.api_server);
        if let Some(record) =
            self.facts.record().filter(|_| !is_new_itself && !self.facts.a_machine_is_leaving())
            && self.new_api_server()?.is_ok()
        {
            // An abort that begins now must know to wait for this node.
            if record.phase.is_reversible() {
                require(self.node.agent_running, NodeAction::StartAgent)?;
                self.agent_has_signed_in(shared)?;
            }
            return Ok(());
        }
        let fix = "use `etcd-handoff retire --on-handoff`, which waits for the new API server";
        self.refuse_unless_waived(Check::LastApiServer, format!("no other API server is ready: {cause}"), fix)
    }

    /// Asked last: if the turn has lapsed, the API server that was seen ready may be leaving too.
    fn still_has_its_turn(&self) -> Rule {
        let turn = self.facts.turn.as_ref().ok_or(NodeNext::Look(NodeQuestion::TurnStands))?;
        let Err(cause) = turn else { return Ok(()) };
        answer(NodeNext::Fail(format!(
            "this run has lost its lock in etcd, so another node may be retiring: {cause}\n  fix: run `etcd-handoff retire` again"
        )))
    }

    pub(super) fn undo(&self) -> Decision {
        let (node, progress) = (self.node, self.progress);
        require(!progress.resumed, NodeEnding::InService)?;
        let has_work = node.touched || node.by_hand || node.etcd_set_aside || node.agent_installed;
        require(has_work || progress.stopped_agent, NodeEnding::NothingToUndo)?;
        if let Some(observed) = self.why_it_is_too_late()? {
            // The removal began while this run was stopping the agent, which has work left.
            let goes_on = progress.waived.contains(&Check::MemberRemoved);
            require(goes_on || !progress.stopped_agent || progress.started_agent, NodeAction::StartAgent)?;
            let fix =
                "leave this node retired, unless the manual's recovery page tells you to skip this check";
            self.refuse_unless_waived(Check::MemberRemoved, observed.into(), fix)?;
        }
        self.has_its_data(NodeNext::Fail)?;
        require(!node.agent_installed, NodeAction::StopAgent)?;
        // The first machine may have read this node's word already. A new version of the record voids that.
        if let Ok(shared) = &self.facts.etcd
            && shared.record.as_ref().is_some_and(|(record, _)| record.phase == Phase::Retiring)
        {
            require(progress.called_off || !shared.alarms.is_empty(), NodeAction::CallOff)?;
        }
        answer(NodeAction::Resume)
    }

    fn why_it_is_too_late(&self) -> Rule<Option<&'static str>> {
        const REMOVED: &str = "the etcd that this control plane used has been removed from the cluster";
        let view =
            self.facts.etcd.as_ref().map_or_else(|lack| lack.view.as_ref(), |shared| Some(&shared.view));
        let is_listed = view.is_some_and(|view| self.has_etcd_in(view));
        if self.node.etcd_set_aside {
            return Ok((!is_listed).then_some(REMOVED));
        }
        Ok(match self.standing()? {
            Standing::Removed => Some(REMOVED),
            Standing::Legacy(_, record) if record.phase == Phase::Removing => Some(
                "the removal of the legacy members has begun, and this control plane's etcd is among them",
            ),
            _ => None,
        })
    }

    fn refuse_unless_waived(&self, check: Check, observed: String, fix: &str) -> Rule {
        let refusal: Refusal = check.refuse(observed, fix);
        match self.progress.waived.contains(&check) {
            true => require(self.progress.warned, NodeNext::Skip(refusal)),
            false => answer(refusal),
        }
    }
}
