//! The phase `removing`, which any verified machine can carry through.

use super::context::{Decision, Handoff, Rule, require};
use crate::etcd::{MemberView, quorum};
use crate::handoff::model::remedy::{self, THEN_FINISH};
use crate::handoff::model::{Check, Phase, Place, Probe, Side, Step, Wait, Warning};
use crate::rule::answer;

/// A guardian retries for ever, and its snapshots would fill the disk of the member that is to stay.
const MOST_SNAPSHOTS: usize = 3;

impl Handoff<'_> {
    pub(super) fn remove_legacy_members(&self, own: &Place) -> Decision {
        // A dead member goes first: removing a live one beside it would bring quorum nearer the edge.
        let Some(next) = self.sides().members(Side::Legacy).min_by_key(|view| view.is_healthy()) else {
            require(self.ask(Probe::ResultPublished)?.is_ok(), Step::PublishResult)?;
            return self.enter(Phase::Complete);
        };
        if next.is_healthy() {
            self.new_side_can_carry_on()?;
        }
        let step = match self.new_leader() {
            Some(_) => {
                self.quorum_survives_removal_of(next).map(|()| Step::RemoveMember(next.member.clone()))?
            }
            None => self.move_leadership(own)?,
        };
        self.proofs_still_hold()?;
        answer(step)
    }

    /// Leadership moves once, to whichever new member can take it soonest.
    fn move_leadership(&self, own: &Place) -> Rule<Step> {
        let successor = self.etcd.membership().successor(|view| self.sides().of(&view.member) == Side::New);
        if successor.is_none() && !self.votes(own) {
            return self.wait_for_members("this node's member is not healthy");
        }
        let from = self.leader()?.member;
        match successor {
            Some(to) => Ok(Step::MoveLeader { from, to: to.member.clone() }),
            None => self.wait_for_members("this node's member lags behind the leader"),
        }
    }

    /// A dead new member stays, since its machine may come back, and Cluster API replaces it if not.
    fn new_side_can_carry_on(&self) -> Rule {
        let staying = self.view.voters().filter(|view| !self.is_legacy(view));
        let ailments: Vec<_> = staying.clone().filter_map(MemberView::ailment).collect();
        if ailments.is_empty() {
            return Ok(());
        }
        let (voters, said) = (staying.clone().count(), ailments.join("; "));
        self.wait(Wait::NewMembers, &said)?;
        let observed = format!("the new members would be no quorum without the legacy ones: {said}");
        let fix =
            format!("bring them back, or remove them with {}; {THEN_FINISH}", remedy::remove_ailing(staying));
        require(voters - ailments.len() >= quorum(voters), Check::Quorum.refuse(observed, fix))?;
        let warning = format!(
            "etcd will tolerate fewer failures until this is mended, or its machine replaced: {said}"
        );
        self.warn(Warning::NewMembers, warning)
    }

    /// Asked before each step, since the phase may be resumed a day after it began.
    fn proofs_still_hold(&self) -> Rule {
        self.no_alarm_unless_waived()?;
        // Among several new machines, the cluster can do without one.
        let readiness = match &self.group.places[..] {
            [only] => self.new_disks_have_room().map(|()| Probe::ApiServerIsReady(only.claim))?,
            _ => Probe::NewApiServerIsReady,
        };
        if let Err(cause) = self.ask(readiness)? {
            self.wait(Wait::LocalApiServer, &cause)?;
            return answer(
                Check::LocalApiServer.refuse(cause, format!("fix this node's control plane, {THEN_FINISH}")),
            );
        }
        // A dead member cannot be compared, and goes first.
        self.are_equal(self.view.voters().filter(|voter| voter.is_healthy()), |hashes| {
            let remove = remedy::remove_member(hashes.outvoted());
            format!(
                "remove the member that differs with {remove}, {THEN_FINISH}; if it is this node's, follow the manual's \
                 troubleshooting page"
            )
        })?;
        if self.has_fresh_snapshot(true) {
            return Ok(());
        }
        let observed =
            format!("the removal does not get on, and {MOST_SNAPSHOTS} snapshots have been saved for it");
        let fix = format!("see `journalctl -t etcd-handoff`, and fix the cause; {THEN_FINISH}");
        require(self.run.snapshots.len() < MOST_SNAPSHOTS, Check::DiskSpace.refuse(observed, fix))?;
        answer(Step::SaveSnapshot)
    }
}
