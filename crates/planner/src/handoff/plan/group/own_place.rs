//! This machine's own way: into a place, to a verified voter, and out again.

use super::entry::{self, Entry};
use super::situation::{Decision, Rule, Situation, require};
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::Command;
use crate::handoff::model::group::{Aim, GroupGoal, Place, UNSHARE};
use crate::handoff::model::next::{Action, Next, Question};
use crate::handoff::model::observation::{Intent, Local};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{AttemptId, Phase};
use crate::handoff::model::step::{Ending, Step};
use crate::handoff::plan::machine::{self, ABORT_WAS_ASKED};
use crate::rule::answer;

impl Situation<'_> {
    /// Holds once this machine is verified, or has left a handoff that is being aborted.
    pub(super) fn look_after_this_machine(&self, local: &Local) -> Rule {
        let (phase, command) = (self.record.phase, self.orders.command);
        let own = self.own_place().filter(|own| phase.is_reversible() || self.member_of(own).is_some());
        let Some(own) = own else { return self.without_a_place(local) };
        let is_leaving = own.leaving.is_some() || phase == Phase::Aborting;
        let must_stay =
            !phase.is_reversible() || (!self.has_legacy_members() && self.member_of(own).is_some());
        if must_stay {
            if is_leaving {
                let staying = self.group.places.iter().filter(|place| self.member_of(place).is_some());
                return self.write(Change::Stay(staying.map(|place| place.claim).collect()));
            }
            require(!local.api_server_set_aside, Step::RestartApiServer)?;
            require(local.intent != Intent::Abort, Step::Hold)?;
        } else if is_leaving {
            match self.withdraw(own, local)? {}
        } else {
            self.withdraw_if_failed(own, local)?;
        }

        if command == Command::Prekubeadm || phase == Phase::Complete {
            let phase = if own.verified_member.is_some() { phase } else { Phase::Joining };
            return answer(self.project(command, phase, own).plan());
        }
        if own.verified_member.is_none() {
            self.state_the_goal()?;
            match self.verify(own, local)? {}
        }
        require(local.intent != Intent::Join, Step::Hold)
    }

    fn withdraw_if_failed(&self, own: &Place, local: &Local) -> Rule {
        if local.intent == Intent::Abort {
            let reason = self.facts.abort_reason.as_deref().unwrap_or(ABORT_WAS_ASKED);
            return self.write_despite_alarms(Change::LeavePlace(own.clone().into(), reason.into()));
        }
        let Some(member) = self.member_of(own) else {
            return require(own.verified_member.is_none(), Step::BeginAbort("its member was removed".into()));
        };
        // With a legacy member's alarm beside ours, leaving would free no write.
        let can_help = self.shared.alarms.iter().all(|alarm| self.is_from_the_new_side(alarm));
        match self.shared.alarms.iter().find(|alarm| can_help && alarm.member == member.member.id) {
            Some(alarm) => answer(Step::BeginAbort(format!(
                "its member raised a {} alarm, which stopped all writes",
                alarm.kind
            ))),
            None => Ok(()),
        }
    }

    /// The first `postkubeadm` sets it, and after that only `finish`.
    pub(super) fn state_the_goal(&self) -> Rule {
        let aim = match self.orders.command {
            Command::Finish if !self.progress.has_stated_the_goal => Aim::Finish,
            Command::Postkubeadm { hold: true } if self.group.goal.is_none() => Aim::Hold,
            Command::Postkubeadm { hold: false } if self.group.goal.is_none() => Aim::Finish,
            _ => return Ok(()),
        };
        self.write(Change::StateGoal(GroupGoal { aim, wishes: self.orders.wishes.clone() }.into()))
    }

    fn verify(&self, own: &Place, local: &Local) -> Decision {
        const HOLD: Command = Command::Postkubeadm { hold: true };
        let plan_as = |command, phase| {
            let mut projection = self.project(command, phase, own);
            // An unverified machine blocks the others, so it has no hold of its own.
            let intent = if local.intent == Intent::Hold { Intent::Finish } else { local.intent };
            projection.facts.observation.local = Some(Local { intent, ..local.clone() });
            projection.plan()
        };
        let will_hold = self.orders.command != Command::Guardian && self.group.aim() == Some(Aim::Hold);
        let next = match plan_as(self.orders.command, Phase::Joining) {
            // The guardian does that in place of a refusal.
            Next::Do(Action::Machine(Step::Hold)) => plan_as(HOLD, Phase::Joining),
            // The warnings come within this machine's turn, since a trial must not meet another.
            Next::Do(Action::Machine(Step::Enter(_))) if will_hold => plan_as(HOLD, Phase::Verified),
            next => next,
        };
        let voters = self.group.places.iter().filter_map(|place| self.voter_of(place)).count();
        match (next, self.member_of(own)) {
            (Next::Do(Action::Machine(Step::Enter(_))) | Next::Done(Ending::Holding), Some(view)) => {
                self.write(Change::VerifyPlace(own.claim, view.member.id))
            }
            (Next::Do(Action::Machine(Step::Promote(_))), _) if self.has_no_room_beside(voters) => {
                answer(Step::BeginAbort(
                    "its place has closed: with it, the legacy members would be no quorum".into(),
                ))
            }
            (Next::Refuse(refusal), _) if self.has_legacy_members() && !refusal.is(Check::Alarm) => {
                answer(Step::BeginAbort(refusal.observed))
            }
            (next, _) => answer(next),
        }
    }

    fn without_a_place(&self, local: &Local) -> Rule {
        if machine::is_beginning(self.orders.command.goal(), local) {
            match self.claim(local)? {}
        }
        // To the planner of one machine it is a later attempt's record, with the successor to this address in it.
        let successor = self.group.places.iter().find(|place| place.node.peer_urls == local.node.peer_urls);
        let mut projection = self.project_whole(self.orders.command);
        projection.orders.follows = None;
        if let Some(record) = projection.record() {
            record.attempt = AttemptId(!record.attempt.0);
            record.new_node.peer_urls =
                successor.map(|place| place.node.peer_urls.clone()).unwrap_or_default();
        }
        match projection.plan() {
            Next::Do(Action::Machine(Step::BeginAbort(_))) if local.was_recorded => {
                answer(Step::BeginAbort(self.why_it_was_taken_out(local)))
            }
            tidy @ Next::Do(Action::Machine(Step::Tidy(_))) => {
                self.has_left_no_node(local)?;
                // Someone must stay to put the cluster back.
                require(self.record.phase == Phase::Aborting, tidy)
            }
            next => answer(next),
        }
    }

    fn why_it_was_taken_out(&self, local: &Local) -> String {
        let noted = self.facts.annex.failures.iter().find(|failure| failure.name == local.node.name);
        let cause = noted.map(|failure| &failure.cause).or(self.record.abort_reason.as_ref());
        cause.map_or("its member was removed".into(), Clone::clone)
    }

    /// A kubeadm that was only cut off can register it after the others have cleared it away.
    fn has_left_no_node(&self, local: &Local) -> Rule {
        let has_namesake = self.group.places.iter().any(|place| place.node.name == local.node.name);
        if !local.was_recorded || has_namesake || self.basis().waives(Check::LegacyApiServer) {
            return Ok(());
        }
        require(
            self.basis().ask(Question::OwnNodeIsGone)?.is_ok(),
            Action::ClearAway(local.node.name.clone()),
        )
    }

    fn claim(&self, local: &Local) -> Decision {
        let Some(seat) = self.orders.seat else { return answer(entry::has_ended()) };
        if let Entry::Wait(obstacle) =
            entry::entry(seat.wanted, Some(self.record), &self.facts.annex, Some(local.attempt))?
        {
            return answer(entry::turn_never_came(&obstacle, self.facts.annex.group.as_ref()));
        }
        if self.has_no_room_beside(self.group.places.len()) {
            return answer(entry::turn_never_came(
                "a legacy member is gone, so the next place has closed",
                None,
            ));
        }
        let is_alike =
            |place: &&Place| place.node.name == local.node.name || place.node.address == local.node.address;
        if let Some(Place { number, node, .. }) = self.group.places.iter().find(is_alike) {
            let observed =
                format!("the machine in place {number} is {} at {}, like this one", node.name, node.address);
            return answer(Check::MemberName.refuse(observed, UNSHARE));
        }
        self.basis().is_admitted()?;
        self.write(Change::ClaimPlace(self.group.next_place(seat.claim, &local.node).into()))
    }
}
