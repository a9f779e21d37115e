//! The way back, for one machine or for all. They leave singly: dead ones first, then the newest.

use super::situation::{Decision, Projection, Rule, Situation};
use crate::etcd::MemberView;
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::Command;
use crate::handoff::model::group::{Place, PlaceClaim};
use crate::handoff::model::next::{Action, Delay, Next, Question};
use crate::handoff::model::observation::{Intent, Local, Probe};
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::Phase;
use crate::handoff::model::step::Step;
use crate::handoff::model::wait::Wait;
use crate::handoff::plan::machine::ABORT_WAS_ASKED;
use crate::rule::answer;

const ONE_WAS_ASKED_TO_LEAVE: &str = "`etcd-handoff abort --machine` was run";

impl<'a> Situation<'a> {
    /// Holds once the record says what `abort` was asked for.
    pub(super) fn announce_the_abort(&self) -> Rule {
        // A machine that is out, or on its way out, clears only itself up.
        let is_out = |seat: PlaceClaim| self.group.place(seat.claim).is_none_or(|own| own.leaving.is_some());
        if self.record.phase == Phase::Aborting || self.orders.seat.is_some_and(is_out) {
            return Ok(());
        }
        let change = match self.orders.leaver.map(|leaver| self.group.place(leaver)) {
            None => Change::Abort(ABORT_WAS_ASKED.into()),
            Some(Some(place)) if place.leaving.is_none() => {
                let own_reason =
                    self.facts.abort_reason.as_deref().filter(|_| self.own_place() == Some(place));
                Change::LeavePlace(place.clone().into(), own_reason.unwrap_or(ONE_WAS_ASKED_TO_LEAVE).into())
            }
            Some(_) => return Ok(()),
        };
        self.there_is_a_way_back()?;
        self.write_despite_alarms(change)
    }

    fn there_is_a_way_back(&self) -> Rule {
        const FINISH: &str = "run `etcd-handoff finish` on a new machine; if they are all lost, follow the manual's recovery page";
        // If recovery has dropped every new member, there is no way forward to exclude.
        let is_dropped =
            self.orders.leaver.is_none() && self.group.places.iter().all(|it| self.member_of(it).is_none());
        answer(match self.record.phase {
            Phase::Complete => reason::nothing_left_to_abort("the handoff is complete"),
            _ if is_dropped => return Ok(()),
            Phase::Removing => {
                Check::TooLateToAbort.refuse("the removal of the legacy members has begun", FINISH)
            }
            _ if self.has_legacy_members() => return Ok(()),
            _ => Check::NoWayBack.refuse("someone else has removed every legacy member", FINISH),
        })
    }

    /// In the order in which their members go. Two machines that see each other alive agree on it.
    pub(super) fn in_leaving_order(&self) -> Vec<&'a Place> {
        let mut places: Vec<_> = self.group.places.iter().rev().collect();
        places.sort_by_key(|place| self.votes(place));
        places
    }

    fn leavers(&self) -> Vec<&'a Place> {
        let is_leaving = |place: &&Place| place.leaving.is_some() || self.record.phase == Phase::Aborting;
        self.in_leaving_order().into_iter().filter(is_leaving).collect()
    }

    /// The machine that must be out of etcd before this one may go.
    fn ahead_of(&self, place: &Place) -> Option<&'a Place> {
        let first = self.leavers().into_iter().find(|other| self.voter_of(other).is_some());
        first.filter(|first| self.votes(place) && first.claim != place.claim)
    }

    pub(super) fn withdraw(&self, own: &Place, local: &Local) -> Decision {
        match self.ahead_of(own).filter(|_| local.intent == Intent::Abort) {
            Some(other) => self.see_off(other),
            None => self.take_out(own, self.project(Command::Abort, Phase::Aborting, own)),
        }
    }

    /// Holds once no other machine is leaving.
    pub(super) fn see_the_leavers_off(&self) -> Rule {
        let mut due: Vec<_> =
            self.leavers().into_iter().filter(|place| self.ahead_of(place).is_none()).collect();
        // Under an alarm a place cannot be freed, and that must not hold up the member that raised it.
        let is_stuck = |place| self.member_of(place).is_none() && !self.shared.alarms.is_empty();
        due.sort_by_key(|place| (is_stuck(place), !self.is_silent(place)));
        due.first().map_or(Ok(()), |place| self.see_off(place).map(drop))
    }

    /// Only its own machine can stop its API server first, so that is given time while it shows life.
    fn see_off(&self, place: &Place) -> Decision {
        if self.is_silent(place) && self.member_of(place).is_some_and(MemberView::is_healthy) {
            self.basis().wait(Delay::SilentMachine, &place.node.name)?;
        }
        let projection = self.project(Command::Abort, Phase::Aborting, place);
        self.take_out(place, projection.seen_from_elsewhere(!self.is_silent(place)))
    }

    fn take_out(&self, place: &Place, mut projection: Projection) -> Decision {
        if self.record.phase != Phase::Aborting {
            projection = projection.meaning(Probe::LegacyApiReady, Question::AnotherApiServerIsReady);
        }
        match projection.meaning(Probe::ObjectsAsFound, Question::NodeIsGone(place.claim)).plan() {
            Next::Wait(delay @ Delay::Machine(Wait::Guardian), _) => {
                Err(Next::Wait(delay, place.node.name.clone()))
            }
            next @ Next::Do(Action::Machine(Step::StopApiServer | Step::RemoveMember(_)))
                if self.votes(place) =>
            {
                self.legacy_side_has_taken_over()?;
                answer(next)
            }
            Next::Do(Action::Machine(Step::RestoreObjects)) => {
                self.alarms_have_ended()?;
                answer(Action::ClearAway(place.node.name.clone()))
            }
            Next::Do(Action::Machine(Step::DeleteRecord)) => {
                self.alarms_have_ended()?;
                self.write(Change::FreePlace(place.clone().into()))
            }
            next => answer(next),
        }
    }

    fn legacy_side_has_taken_over(&self) -> Rule {
        // One whose manifest is back may not serve yet.
        if let Err(cause) = self.basis().ask(Question::ArmedNodesServe)? {
            self.basis().wait(Delay::ArmedNodes, &cause)?;
        }
        let is_legacy = |view: &MemberView| self.record.legacy.has_member(view.member.id);
        let leader = self.place_of_the_leader().filter(|_| self.record.phase == Phase::Aborting);
        match leader.and_then(|place| self.member_of(place)).zip(self.shared.membership().heir(is_legacy)) {
            Some((from, to)) => answer(Step::MoveLeader { from: from.member.id, to: to.member.clone() }),
            None => Ok(()),
        }
    }

    /// Another new member's ends when that has left too.
    fn alarms_have_ended(&self) -> Rule {
        if self.shared.alarms.iter().any(|alarm| self.is_from_the_new_side(alarm)) {
            self.basis().wait(Delay::Machine(Wait::Members), "a new member's alarm stands")?;
        }
        self.basis().no_alarm_stands()
    }

    /// Once every place is free.
    pub(super) fn restore_the_cluster(&self) -> Decision {
        match self.project_whole(Command::Abort).seen_from_elsewhere(false).plan() {
            next @ Next::Do(Action::Machine(Step::DisarmAlarm(_))) => answer(next),
            next => self.lead().and(answer(next)),
        }
    }
}
