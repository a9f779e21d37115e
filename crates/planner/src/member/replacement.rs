//! The old, the new and the other members of a replacement, and the rules that hold wherever the member runs.

use super::observation::{HostState, Observation};
use super::step::{Rule, Step, require, wait_for};
use crate::etcd::{MemberId, MemberView};
use crate::member::journal::Journal;
use crate::rule::answer;
use crate::text;

const LEADER: &str = "an answer from etcd's leader";

#[derive(Clone, Copy)]
pub struct Replacement<'a> {
    pub journal: &'a Journal,
    pub seen: &'a Observation,
}

impl<'a> Replacement<'a> {
    pub fn old(self) -> Option<&'a MemberView> {
        self.seen.view.member(self.journal.old?)
    }

    pub fn new_member(self) -> Option<&'a MemberView> {
        let mut members = self.seen.view.members.iter();
        members.find(|view| {
            Some(view.member.id) != self.journal.old && self.journal.identity.matches(&view.member)
        })
    }

    fn is_other(self, view: &MemberView) -> bool {
        Some(view.member.id) != self.journal.old && !self.journal.identity.matches(&view.member)
    }

    /// The voters that have nothing to do with the replacement.
    pub(super) fn other_voters(self) -> impl Iterator<Item = &'a MemberView> {
        self.seen.view.voters().filter(move |view| self.is_other(view))
    }

    /// The other voters from which the new member may get its data.
    pub(super) fn survivors(self) -> impl Iterator<Item = &'a MemberView> {
        self.other_voters().filter(|view| view.is_healthy())
    }

    /// The members whose data must be equal before the old member's is given up.
    pub fn survivors_to_compare(self) -> Option<Vec<MemberId>> {
        let survivors: Vec<_> = self.survivors().map(|view| view.member.id).collect();
        (survivors.len() > 1).then_some(survivors)
    }

    pub(super) fn ailments(self) -> String {
        text::list(self.other_voters().filter_map(MemberView::ailment))
    }

    /// With a launcher, the old member goes on counting towards quorum while its pod is away.
    pub(super) fn can_spare_old(self) -> bool {
        let membership = self.seen.membership();
        self.old().is_none_or(|old| match &self.seen.host {
            HostState::StatefulSet(set) if set.has_launcher => membership.survives_absence_of(old.member.id),
            _ => membership.survives_removal_of(old.member.id),
        })
    }

    /// Makes sure that the old member can go without an election or a loss of quorum.
    pub(super) fn prepare_removal(self) -> Rule {
        let Some(old) = self.old().map(|old| old.member.id) else { return Ok(()) };
        require(
            self.can_spare_old(),
            wait_for(format_args!("the other members to be a quorum ({})", self.ailments())),
        )?;
        let membership = self.seen.membership();
        if membership.leader().ok_or_else(|| wait_for(LEADER))?.member != old {
            return Ok(());
        }
        match membership.successor(|voter| self.is_other(voter)) {
            Some(successor) => answer(Step::MoveLeader { from: old, to: successor.member.id }),
            None => answer(wait_for("another voter to catch up, so that it can lead")),
        }
    }

    /// Removing comes before adding: the peer URL is taken, and a dead voter makes etcd refuse additions.
    pub(super) fn remove_old(self) -> Rule {
        self.prepare_removal()?;
        self.old().map_or_else(|| self.disarm(), |old| answer(Step::RemoveMember(old.member.id)))
    }

    /// An alarm outlives the member that raised it, and would go on blocking writes.
    pub(super) fn disarm(self) -> Rule {
        let alarm = self.seen.alarms.iter().find(|alarm| Some(alarm.member) == self.journal.old);
        alarm.map_or(Ok(()), |alarm| answer(Step::DisarmAlarm(*alarm)))
    }

    pub(super) fn add_learner(self) -> Rule<&'a MemberView> {
        self.new_member().ok_or(Step::AddLearner.into())
    }

    pub(super) fn catch_up(self, new: &MemberView, hint: &str) -> Rule {
        let (name, membership) = (&self.journal.identity.name, self.seen.membership());
        let verb = if new.member.has_started() { "serve" } else { "start" };
        require(new.is_healthy(), wait_for(format_args!("{name} to {verb} ({hint})")))?;
        let backlog = membership.backlog(new).ok_or_else(|| wait_for(LEADER))?;
        require(
            membership.has_caught_up(new),
            wait_for(format_args!("{name} to apply {backlog} more entries")),
        )
    }

    pub(super) fn promote_and_verify(self, new: &MemberView) -> Rule {
        if new.member.is_learner {
            let others = wait_for(format_args!("enough voters for a larger quorum ({})", self.ailments()));
            require(self.seen.membership().survives_promotion(), others)?;
            return answer(Step::Promote(new.member.id));
        }
        require(self.journal.comparison.is_some(), Step::Verify)
    }
}
