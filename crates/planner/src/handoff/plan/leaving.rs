//! The way back, for one machine or for all. They leave singly: dead ones first, then the newest.

use super::context::{Decision, Handoff, Rule, require};
use crate::etcd::{Alarm, MemberView};
use crate::handoff::model::reason::{self, ABORT_WAS_ASKED, LEAVING_WAS_ASKED, no_way_back};
use crate::handoff::model::{
    Change, EndpointKind, Intent, Local, Phase, Place, PlaceClaim, Probe, Step, Wait, remedy,
};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

impl<'a> Handoff<'a> {
    /// Passes once the record says what `abort` was asked for.
    pub(super) fn record_the_abort(&self) -> Rule {
        // A machine that is out, or on its way out, clears only itself up.
        let is_out = |claim: PlaceClaim| self.group.place(claim.id).is_none_or(|own| own.leaving.is_some());
        if self.record.phase == Phase::Aborting || self.options.claim.is_some_and(is_out) {
            return Ok(());
        }
        let change = match self.options.leaver.map(|leaver| self.group.place(leaver)) {
            None => Change::Abort(ABORT_WAS_ASKED.into()),
            Some(Some(place)) if place.leaving.is_none() => {
                let own_reason = self.local.and_then(|local| local.abort_reason.as_deref());
                Change::LeavePlace(place.clone().into(), own_reason.unwrap_or(LEAVING_WAS_ASKED).into())
            }
            Some(_) => return Ok(()),
        };
        require(
            self.record.phase != Phase::Complete,
            reason::nothing_left_to_abort("the handoff is complete"),
        )?;
        // If recovery has dropped every new member, there is no way forward to exclude.
        if self.options.leaver.is_some() || self.has_new_members() {
            require(self.record.phase != Phase::Removing, reason::removal_has_begun())?;
            let way_back = match &change {
                Change::LeavePlace(place, _) => self.may_go_back(place),
                _ => self.has_legacy_members().then_some(()).ok_or_else(no_way_back),
            };
            if let Err(refusal) = way_back {
                self.local.map_or(Ok(()), undo_what_an_abort_began)?;
                return answer(refusal);
            }
        }
        self.write_despite_alarms(change)
    }

    /// Without the legacy members, a new member may hold the only copy.
    pub(super) fn may_go_back(&self, place: &Place) -> Result<(), Refusal> {
        match self.member_of(place).filter(|_| !self.has_legacy_members()) {
            None => Ok(()),
            Some(view) if view.is_healthy() => Err(no_way_back()),
            Some(view) => {
                let (remove, name) = (remedy::remove_ailing([view]), &place.node.name);
                let fix = format!("if {name} is lost, remove its member with {remove}, and run this again");
                Err(Refusal { fix, ..no_way_back() })
            }
        }
    }

    /// The places, in the order in which their members go. Two machines that see each other alive agree on it.
    pub(super) fn in_leaving_order(&self) -> Vec<&'a Place> {
        let mut places: Vec<_> = self.group.places.iter().rev().collect();
        places.sort_by_key(|place| self.votes(place));
        places
    }

    fn leavers(&self) -> impl Iterator<Item = &'a Place> {
        self.in_leaving_order().into_iter().filter(|place| self.record.dismisses(place))
    }

    /// The machine that must be out of etcd before this one may go.
    fn ahead_of(&self, place: &Place) -> Option<&'a Place> {
        let first = self.leavers().find(|other| self.voter_of(other).is_some());
        first.filter(|first| self.votes(place) && first.claim != place.claim)
    }

    /// Takes this machine out, after any that is ahead of it.
    pub(super) fn withdraw(&self, own: &Place, local: &Local) -> Decision {
        let reason = own.leaving.as_ref().or(self.record.abort_reason.as_ref());
        require(
            local.intent == Intent::Abort,
            Step::BeginAbort(reason.map_or(ABORT_WAS_ASKED, |it| it).into()),
        )?;
        match self.ahead_of(own) {
            Some(other) => self.take_out(other, None),
            None => self.take_out(own, Some(local)),
        }
    }

    /// Passes once no other machine is leaving.
    pub(super) fn take_the_leavers_out(&self) -> Rule {
        // Under an alarm a place cannot be freed, and that must not hold up the member that raised it.
        let is_stuck = |place| self.member_of(place).is_none() && !self.etcd.alarms.is_empty();
        let due = self.leavers().filter(|place| self.ahead_of(place).is_none());
        let first = due.min_by_key(|place| (is_stuck(place), !self.is_silent(place)));
        first.map_or(Ok(()), |place| self.take_out(place, None).map(drop))
    }

    /// `local` is given if this run is on that machine.
    fn take_out(&self, place: &Place, local: Option<&Local>) -> Decision {
        let member = self.member_of(place);
        // Only the machine itself can stop its API server first, so it is given time while it shows life.
        if local.is_none() && self.is_silent(place) && member.is_some_and(MemberView::is_healthy) {
            self.wait(Wait::SilentMachine, &place.node.name)?;
        }
        self.may_go_back(place)?;
        let is_its_own =
            |alarm: &&Alarm| self.view.member(alarm.member).is_none_or(|raiser| Some(raiser) == member);
        let own_alarm = self.etcd.alarms.iter().find(is_its_own);
        match local {
            // Under this member's alarm nobody can write, so its removal must not wait for kubeadm.
            Some(local) if own_alarm.is_none() => self.kubeadm_has_exited(local)?,
            None if !self.is_silent(place) => self.wait(Wait::Guardian, &place.node.name)?,
            _ => {}
        }
        if let Some(member) = member {
            return self.remove_new_member(member, local);
        }
        if let Some(alarm) = own_alarm {
            return answer(Step::DisarmAlarm(*alarm));
        }
        local.map_or(Ok(()), |local| self.shut_down(local))?;
        let has_node =
            self.ask(Probe::NodeIsGone(place.claim))?.is_err() && self.another_api_server_answers()?;
        // Another new member's alarm ends when that has left too.
        if self.etcd.alarms.iter().any(|alarm| self.is_from_the_new_side(alarm)) {
            self.wait(Wait::Members, "a new member's alarm stands")?;
        }
        self.no_alarm_stands()?;
        require(!has_node, Step::ClearAway(place.node.name.clone()))?;
        self.write(Change::FreePlace(place.clone().into()))
    }

    fn remove_new_member(&self, leaver: &MemberView, local: Option<&Local>) -> Decision {
        // An API server cannot run on a learner, so only a voter's has clients to hand back.
        if !leaver.member.is_learner {
            self.quorum_survives_removal_of(leaver)?;
            // One machine leaves a switched handoff without ending the switch.
            let needs_the_legacy_side = self.record.phase != Phase::Switched;
            if needs_the_legacy_side {
                self.agents_have_returned()?;
            }
            self.another_api_server_answers()?;
            if self.leader()?.member == leaver.member.id {
                self.hand_leadership_back(leaver)?;
                return self.wait_for_members("no legacy member is fit to lead");
            }
            if local.is_some_and(|it| it.api_server_in_service)
                && self.options.endpoint_kind == EndpointKind::Balancer
            {
                self.wait_until(Probe::EndpointLeadsElsewhere, Wait::LegacyBackend)?;
            }
            if leaver.is_healthy() && needs_the_legacy_side {
                // An API server whose manifest is back may not serve yet.
                self.wait_until(Probe::ArmedNodesServe, Wait::ArmedNodes)?;
                let leader = self.new_leader().filter(|_| self.record.phase == Phase::Aborting);
                leader.map_or(Ok(()), |leader| self.hand_leadership_back(leader))?;
            }
        }
        local.map_or(Ok(()), |local| self.stop_api_server(local))?;
        answer(Step::RemoveMember(leaver.member.clone()))
    }

    /// Passes if no legacy member is fit to lead.
    fn hand_leadership_back(&self, leader: &MemberView) -> Rule {
        match self.etcd.membership().successor(|view| self.is_legacy(view)) {
            Some(to) => answer(Step::MoveLeader { from: leader.member.id, to: to.member.clone() }),
            None => Ok(()),
        }
    }

    /// An API server whose manifest has just been moved still answers, so its agent must say that it stays.
    pub(super) fn agents_have_returned(&self) -> Rule {
        let away = self.agents().signed_in().filter(|it| it.returned_for != self.keys.version);
        let away: Vec<_> = away.map(|agent| &agent.node).collect();
        // Under an alarm the agents cannot write their answer.
        if away.is_empty() || !self.etcd.alarms.is_empty() {
            Ok(())
        } else {
            self.wait(Wait::Return, &text::list(away))
        }
    }

    fn another_api_server_answers(&self) -> Rule<bool> {
        let do_all_leave = self.record.phase == Phase::Aborting;
        self.api_server_answers(if do_all_leave {
            Probe::LegacyApiServerIsReady
        } else {
            Probe::AnyApiServerIsReady
        })
    }

    /// A machine's request to add its learner can land even after its place was freed.
    pub(super) fn no_trace_in_etcd(&self) -> Rule {
        let is_late = |it: &&MemberView| it.member.is_learner && self.record.new_node.owns(&it.member);
        if let Some(learner) = self.view.members.iter().find(is_late) {
            return answer(Step::RemoveMember(learner.member.clone()));
        }
        let left = self.etcd.alarms.iter().find(|alarm| self.is_from_the_new_side(alarm));
        left.map_or(Ok(()), |alarm| answer(Step::DisarmAlarm(*alarm)))
    }
}

/// For a machine that must stay after all.
pub(super) fn undo_what_an_abort_began(local: &Local) -> Rule {
    require(!local.api_server_set_aside, Step::RestartApiServer)?;
    require(local.intent != Intent::Abort, Step::Hold)
}
