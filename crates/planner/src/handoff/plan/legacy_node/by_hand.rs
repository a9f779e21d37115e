//! `retire`, `retire --on-handoff` and `retire --undo`, as the operator runs them.

use super::context::{Decision, NodeContext, Role, Rule, require};
use crate::handoff::model::{Check, EtcdState, NodeEnding, NodeNext, NodeProbe, NodeStep, Phase};
use crate::refusal::Refusal;
use crate::rule::answer;

impl<'a> NodeContext<'a> {
    pub(super) fn arm(&self) -> Decision {
        let etcd = self.still_has_etcd()?;
        let stray = "this node's etcd is not a member of the cluster, so no handoff would retire it\n  fix: run `etcd-handoff retire`, which stops its control plane now";
        require(!self.is_stacked() || self.has_etcd_in(&etcd.view), NodeNext::Fail(stray.into()))?;
        if !self.run.started_agent {
            // A new start, since the options may have changed.
            require(!self.node.agent_installed, NodeStep::StopAgent)?;
            return answer(NodeStep::StartAgent);
        }
        self.agent_has_signed_in(etcd)?;
        answer(NodeEnding::Armed)
    }

    pub(super) fn retire_now(&self) -> Decision {
        // Once the API server has stopped, a moment without etcd changes nothing.
        if !self.has_stopped() || !matches!(self.role()?, Role::Unknown(_)) {
            let etcd = self.still_has_etcd()?;
            if self.node.api_server_in_service {
                require(self.run.has_turn, NodeStep::TakeTurn)?;
                self.is_not_the_last(etcd)?;
                self.still_has_its_turn()?;
            }
        }
        require(self.has_stopped(), NodeStep::StopServing)?;
        // The agent stops this node's etcd once that has been removed.
        require(self.node.agent_running, NodeStep::StartAgent)?;
        answer(NodeEnding::Retired)
    }

    /// A node that has lost its etcd retires for good, whichever command was given.
    fn still_has_etcd(&self) -> Rule<&'a EtcdState> {
        let misplaced = "this is a new machine, with a handoff under way\n  fix: run `etcd-handoff retire` on the legacy control planes";
        require(
            self.node.own_handoff.is_none_or(|intent| intent.has_ended()),
            NodeNext::Fail(misplaced.into()),
        )?;
        match self.role()? {
            Role::Uninvolved(etcd) | Role::Legacy(etcd, _) => Ok(etcd),
            Role::Unknown(cause) => answer(NodeNext::Fail(cause.into())),
            Role::Removed => match self.retire_for_good()? {},
        }
    }

    fn agent_has_signed_in(&self, etcd: &EtcdState) -> Rule {
        let what = "etcd-handoff-retire.service to sign in to etcd; see its log";
        require(self.is_signed_in(etcd), NodeNext::Wait(what.into()))
    }

    fn is_not_the_last(&self, etcd: &EtcdState) -> Rule {
        // In these phases the others are leaving too, though they may still answer.
        let cause = match etcd.keys.record.as_ref().map(|record| record.phase) {
            Some(phase) if phase.stops_the_legacy_side() => "the legacy ones are retiring",
            _ => match self
                .observation
                .other_api_server
                .as_ref()
                .ok_or(NodeNext::Ask(NodeProbe::OtherApiServerReady))?
            {
                Ok(()) => return Ok(()),
                Err(cause) => cause,
            },
        };
        // After a complete handoff, this node may be one of its machines.
        let is_new_itself =
            self.observation.new_nodes().iter().any(|node| node.api_server() == self.node.api_server);
        if let Some(record) =
            self.observation.record().filter(|_| !is_new_itself && !self.observation.is_awaited_back())
            && self.new_api_server()?.is_ok()
        {
            // An abort that begins now must know to wait for this node.
            if record.phase.is_reversible() {
                require(self.node.agent_running, NodeStep::StartAgent)?;
                self.agent_has_signed_in(etcd)?;
            }
            return Ok(());
        }
        let fix = "use `etcd-handoff retire --on-handoff`, which waits for the new API server";
        self.refuse_unless_waived(Check::LastApiServer, format!("no other API server is ready: {cause}"), fix)
    }

    /// Asked last: if the turn has lapsed, the API server that was seen ready may be leaving too.
    fn still_has_its_turn(&self) -> Rule {
        let turn = self.observation.turn.as_ref().ok_or(NodeNext::Ask(NodeProbe::TurnStands))?;
        let Err(cause) = turn else { return Ok(()) };
        answer(NodeNext::Fail(format!(
            "this run has lost its lock in etcd, so another node may be retiring: {cause}\n  fix: run `etcd-handoff retire` again"
        )))
    }

    pub(super) fn undo(&self) -> Decision {
        let (node, run) = (self.node, self.run);
        require(!run.resumed, NodeEnding::InService)?;
        let has_work = node.touched || node.by_hand || node.etcd_set_aside || node.agent_installed;
        require(has_work || run.stopped_agent, NodeEnding::NothingToUndo)?;
        if let Some(observed) = self.why_it_is_too_late()? {
            // The removal began while this run was stopping the agent, which has work left.
            let goes_on = run.waived.contains(&Check::MemberRemoved);
            require(goes_on || !run.stopped_agent || run.started_agent, NodeStep::StartAgent)?;
            let fix = "leave this node retired; if the new machines are lost, run `etcd-handoff recover`";
            self.refuse_unless_waived(Check::MemberRemoved, observed.into(), fix)?;
        }
        self.has_its_data(NodeNext::Fail)?;
        require(!node.agent_installed, NodeStep::StopAgent)?;
        // The driver may have read this node's status already. A new version of the record voids that.
        if let Ok(etcd) = &self.observation.etcd
            && etcd
                .keys
                .record
                .as_ref()
                .is_some_and(|record| matches!(record.phase, Phase::Retiring | Phase::Switched))
        {
            require(run.called_off || !etcd.alarms.is_empty(), NodeStep::CallOff)?;
        }
        answer(NodeStep::Resume)
    }

    fn why_it_is_too_late(&self) -> Rule<Option<&'static str>> {
        const REMOVED: &str = "the etcd that this control plane used has been removed from the cluster";
        let view =
            self.observation.etcd.as_ref().map_or_else(|lack| lack.view.as_ref(), |etcd| Some(&etcd.view));
        let is_listed = view.is_some_and(|view| self.has_etcd_in(view));
        if self.node.etcd_set_aside {
            return Ok((!is_listed).then_some(REMOVED));
        }
        Ok(match self.role()? {
            Role::Removed => Some(REMOVED),
            Role::Legacy(_, record) if record.phase == Phase::Removing => Some(
                "the removal of the legacy members has begun, and this control plane's etcd is among them",
            ),
            _ => None,
        })
    }

    fn refuse_unless_waived(&self, check: Check, observed: String, fix: &str) -> Rule {
        let refusal: Refusal = check.refuse(observed, fix);
        match self.run.waived.contains(&check) {
            true => require(self.run.warned, NodeNext::Skip(refusal)),
            false => answer(refusal),
        }
    }
}
