//! The background half of `retire`: it follows the handoff's phase.

use std::time::Duration;

use super::context::{Decision, NodeContext, Role, Rule, require};
use crate::handoff::model::{EtcdState, Goal, NodeNext, NodeStep, Phase, Record};
use crate::handoff::plan::agents::Agents;
use crate::rule::answer;
use crate::text;

/// Once the legacy side has stopped, losing the new machines leaves no API server at all.
const LOST_AFTER: Duration = Duration::from_secs(5);
/// Longer than the guardian's lease. A new machine that lives calls `retiring` off if its API server fails.
const FIREWALLED_AFTER: Duration = Duration::from_secs(20);

impl NodeContext<'_> {
    pub(super) fn follow_the_phase(&self, wants_snapshot: bool) -> Decision {
        let version = self.observation.version();
        match self.role()? {
            Role::Removed => return self.retire_for_good(),
            Role::Unknown(cause) => return answer(NodeNext::Wait(cause.into())),
            Role::Legacy(etcd, record) if record.phase.stops_the_legacy_side() => {
                if record.phase.is_reversible() {
                    self.serve_if_stranded(etcd)?;
                    require(!self.new_side_is_lost(etcd)?, NodeStep::CallOff)?;
                    require(!wants_snapshot || !self.snapshot_is_due(record), NodeStep::SaveSnapshot)?;
                    self.all_have_saved(etcd, record)?;
                }
                self.stop_once_relieved(etcd, record)?;
                return answer(NodeNext::Rest { retired_for: version, returned_for: None });
            }
            Role::Legacy(etcd, record) if wants_snapshot && self.saves_ahead(etcd, record) => {
                self.resume_unless_retired_by_hand()?;
                return answer(NodeStep::SaveSnapshot);
            }
            Role::Legacy(..) | Role::Uninvolved(_) => {}
        }
        self.resume_unless_retired_by_hand()?;
        let returned_for = version.filter(|_| self.observation.is_awaited_back());
        answer(NodeNext::Rest { retired_for: None, returned_for })
    }

    /// A large snapshot is saved while the driver makes its proofs, and not after them. Once is enough, however
    /// long they take.
    fn saves_ahead(&self, etcd: &EtcdState, record: &Record) -> bool {
        let (view, group) = (&etcd.view, &record.group);
        let voters = view.voters().filter(|it| group.place_of(&it.member).is_some()).count();
        let is_next = record.is_about_to_retire() && voters >= group.open;
        is_next && view.is_large() && etcd.alarms.is_empty() && self.run.saved_ahead.is_none()
    }

    fn snapshot_is_due(&self, record: &Record) -> bool {
        let (observation, group) = (self.observation, &record.group);
        if self.run.snapshot.is_some_and(|(version, _)| version == observation.version()) {
            return false;
        }
        // Once the last place is open, a snapshot would prolong the tie.
        let is_finishing = group.goal() == Some(Goal::Finish) && group.setback.is_none() && !group.is_opened;
        record.phase == Phase::Retiring || (is_finishing && !self.run.has_fresh_snapshot(observation))
    }

    /// The nodes stop together: a Node that is tied to the first would run out of time while the last still saves.
    fn all_have_saved(&self, etcd: &EtcdState, record: &Record) -> Rule {
        let has_stopped = self.has_stopped();
        let agents = Agents { etcd, record }.signed_in();
        let mut awaited = agents.filter(|it| !has_stopped || it.api_server == self.node.api_server);
        let have_saved = awaited.all(|it| it.saved_for == self.observation.version());
        require(record.phase != Phase::Retiring || have_saved, NodeNext::Saved)
    }

    fn resume_unless_retired_by_hand(&self) -> Rule {
        let is_aborting = self.observation.record().is_some_and(|record| record.phase == Phase::Aborting);
        if !self.node.touched || (self.node.by_hand && !(self.node.was_armed && is_aborting)) {
            return Ok(());
        }
        self.has_its_data(NodeNext::Wait)?;
        answer(NodeStep::Resume)
    }

    /// Under an alarm nobody can take the phase back, so without the new API server none would serve even reads.
    fn serve_if_stranded(&self, etcd: &EtcdState) -> Rule {
        if etcd.alarms.is_empty() || !self.is_long_unconfirmed()? {
            return Ok(());
        }
        self.resume_unless_retired_by_hand()?;
        answer(NodeNext::Wait("etcd has an alarm, and the new API server is not ready".into()))
    }

    fn is_long_unconfirmed(&self) -> Rule<bool> {
        let since = self.new_api_server()?.as_ref().err().and(self.run.unconfirmed);
        let lasted = since.and_then(|(_, since)| self.observation.now.duration_since(since).ok());
        Ok(lasted.is_some_and(|time| time >= LOST_AFTER))
    }

    fn new_side_is_lost(&self, etcd: &EtcdState) -> Rule<bool> {
        let is_new = |member| self.observation.new_nodes().iter().any(|node| node.owns(member));
        let member_answers = etcd.view.members.iter().any(|it| is_new(&it.member) && it.is_healthy());
        let is_suspect = etcd.keys.guardians.is_empty() && (self.node.touched || !member_answers);
        Ok(is_suspect && self.is_long_unconfirmed()?)
    }

    fn stop_once_relieved(&self, etcd: &EtcdState, record: &Record) -> Rule {
        if self.has_stopped() {
            return Ok(());
        }
        // An abort waits only for the nodes that it can see.
        require(self.is_signed_in(etcd), NodeNext::Wait("this node has not signed in to etcd".into()))?;
        if let Err(cause) = self.new_api_server()? {
            let would_be_called_off =
                record.phase.is_reversible() && self.run.guarded_for >= FIREWALLED_AFTER;
            let problem = format!(
                "the API server of {} is not ready, so this one stays: {cause}",
                text::joined(self.observation.new_nodes().iter().map(|node| &node.name), " or ")
            );
            require(would_be_called_off, NodeNext::Wait(problem))?;
        }
        answer(NodeStep::StopServing)
    }
}
