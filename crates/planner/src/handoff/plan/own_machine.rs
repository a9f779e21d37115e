//! What a run does for the machine whose lock it holds, before it turns to the others.

use super::context::{Handoff, Rule, require};
use super::leaving;
use crate::handoff::model::reason::ABORT_WAS_ASKED;
use crate::handoff::model::{
    Change, Check, Command, Ending, Goal, Intent, Local, Phase, Place, Probe, Standbys, StatedGoal, Step,
};
use crate::rule::answer;

impl Handoff<'_> {
    /// Passes once this machine is verified, or has left a handoff that is being aborted.
    pub(super) fn own_machine_is_settled(&self, local: &Local) -> Rule {
        let phase = self.record.phase;
        self.abort_if_no_new_member_is_left()?;
        let own = self.own_place().filter(|own| phase.is_reversible() || self.member_of(own).is_some());
        let Some(own) = own else { return self.without_a_place(local) };
        if !phase.is_reversible() || self.may_go_back(own).is_err() {
            self.stay(own, local)?;
        } else if self.record.dismisses(own) {
            match self.withdraw(own, local)? {}
        } else {
            self.withdraw_if_failed(own, local)?;
        }
        self.standbys_are_as_recorded(own, local)?;

        if phase == Phase::Complete {
            require(local.intent == Intent::Completed, Step::Tidy(Intent::Completed))?;
            return answer(Ending::Complete);
        }
        self.keep_the_roster()?;
        if self.options.command == Command::Prekubeadm {
            match self.add_learner(own, local)? {}
        }
        if !own.is_proven() {
            self.state_the_goal()?;
            match self.verify(own, local)? {}
        }
        require(local.intent != Intent::Join, Step::Hold)
    }

    fn standbys_are_as_recorded(&self, own: &Place, local: &Local) -> Rule {
        let Standbys { to_stop, stopped } = &local.standbys;
        // Without legacy members, no legacy standby could take over.
        let is_due = own.is_proven() && self.has_legacy_members();
        require(!is_due || to_stop.is_empty(), Step::StopOwnStandbys(to_stop.clone()))?;
        let to_start = if is_due { stopped - &self.record.stopped } else { stopped.clone() };
        require(to_start.is_empty(), Step::StartOwnStandbys(to_start))
    }

    /// In `removing` the legacy API servers have stopped, and only an abort brings them back.
    fn abort_if_no_new_member_is_left(&self) -> Rule {
        if self.record.phase != Phase::Removing || self.has_new_members() || !self.has_legacy_members() {
            return Ok(());
        }
        self.write_despite_alarms(Change::Abort("every new member was removed".into()))
    }

    /// Undoes whatever an abort has begun, for a machine that has no way back.
    fn stay(&self, own: &Place, local: &Local) -> Rule {
        if self.record.dismisses(own) {
            let staying = self.group.places.iter().filter(|place| self.member_of(place).is_some());
            return self.write(Change::Stay(staying.map(|place| place.claim).collect()));
        }
        leaving::undo_what_an_abort_began(local)
    }

    fn withdraw_if_failed(&self, own: &Place, local: &Local) -> Rule {
        if local.intent == Intent::Abort {
            let reason = local.abort_reason.as_deref().unwrap_or(ABORT_WAS_ASKED);
            return self.write_despite_alarms(Change::LeavePlace(own.clone().into(), reason.into()));
        }
        let Some(member) = self.member_of(own) else {
            return require(!own.is_proven(), Step::BeginAbort("its member was removed".into()));
        };
        // With a legacy member's alarm beside this member's, leaving would free no write.
        let can_help = self.etcd.alarms.iter().all(|alarm| self.is_from_the_new_side(alarm));
        match self.etcd.alarms.iter().find(|alarm| can_help && alarm.member == member.member.id) {
            Some(alarm) => answer(Step::BeginAbort(format!(
                "its member raised a {} alarm, which stopped all writes",
                alarm.kind
            ))),
            None => Ok(()),
        }
    }

    /// Each `switch` and `finish` states the goal once. So does `postkubeadm`, unless the machines share a goal that is stated already.
    pub(super) fn state_the_goal(&self) -> Rule {
        let is_open = self.group.stated.is_none() || !self.policy.shares_the_goal();
        let goal = match self.options.command {
            _ if self.run.has_stated_the_goal => return Ok(()),
            // The write brings the record to this release's format, which an earlier release's services cannot read.
            Command::Finish => self.services_are_current().map(|()| Goal::Finish)?,
            Command::Switch => {
                self.services_are_current().and(self.has_the_size_of_a_hold()).map(|()| Goal::Switch)?
            }
            Command::Postkubeadm { hold: true } if is_open => Goal::Hold,
            Command::Postkubeadm { hold: false } if is_open => Goal::Finish,
            _ => return Ok(()),
        };
        self.write(Change::StateGoal(StatedGoal { goal, flags: self.options.flags.clone() }.into()))
    }

    fn without_a_place(&self, local: &Local) -> Rule {
        if self.is_beginning(local) {
            match self.claim_a_place(local)? {}
        }
        let reason = if local.was_recorded {
            self.why_it_was_taken_out(local)
        } else {
            self.why_the_record_is_gone(local)
        };
        self.stop_everything(local, reason)?;
        self.has_left_no_node(local)?;
        // In an abort of the whole handoff, someone must stay to put the cluster back.
        require(self.record.phase == Phase::Aborting, Step::Tidy(Intent::Aborted))
    }

    fn why_it_was_taken_out(&self, local: &Local) -> &str {
        let noted = self.keys.failures.iter().find(|failure| failure.name == local.node.name);
        let cause = noted.map(|failure| &failure.cause).or(self.record.abort_reason.as_ref());
        cause.map_or("its member was removed", String::as_str)
    }

    /// A kubeadm that was only cut off can register its Node after the others have deleted that.
    fn has_left_no_node(&self, local: &Local) -> Rule {
        let has_namesake = self.group.nodes().any(|node| node.name == local.node.name);
        if !local.was_recorded || has_namesake || self.waives(Check::LegacyApiServer) {
            return Ok(());
        }
        require(self.ask(Probe::OwnNodeIsGone)?.is_ok(), Step::ClearAway(local.node.name.clone()))
    }
}
