//! The phase `removing`, which any verified machine can carry through.

use super::situation::{Decision, Rule, Situation};
use crate::etcd::{MemberView, quorum};
use crate::handoff::model::facts::Command;
use crate::handoff::model::group::Place;
use crate::handoff::model::next::{Concern, Delay, Question};
use crate::handoff::model::observation::Probe;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::remedy;
use crate::rule::answer;

impl Situation<'_> {
    pub(super) fn remove_legacy(&self, own: &Place) -> Decision {
        self.lead()?;
        // Dead legacy members go first, which costs nothing.
        let mut legacy =
            self.shared.view.members.iter().filter(|view| self.record.legacy.has_member(view.member.id));
        if self.has_legacy_members() && legacy.all(MemberView::is_healthy) {
            self.new_side_can_carry_on()?;
        }
        // Leadership moves once, to whichever new member can take it soonest.
        let heir = self.shared.membership().heir(|view| self.is_new(view));
        let leader = self.place_of_the_leader().or(heir.and_then(|view| self.group.place_of(&view.member)));
        let projection = self.project(Command::Finish, Phase::Removing, leader.unwrap_or(own));
        answer(projection.meaning(Probe::LocalApiReady, Question::AnApiServerIsReady).plan())
    }

    fn is_new(&self, view: &MemberView) -> bool {
        !self.record.legacy.has_member(view.member.id) && self.group.place_of(&view.member).is_some()
    }

    /// A dead new member stays, since its machine may come back, and Cluster API replaces it if not.
    fn new_side_can_carry_on(&self) -> Rule {
        let staying = self.shared.view.voters().filter(|view| !self.record.legacy.has_member(view.member.id));
        let ailments: Vec<_> = staying.clone().filter_map(MemberView::ailment).collect();
        let remove = remedy::remove_ailing(staying.clone());
        let (voters, basis, said) = (staying.count(), self.basis(), ailments.join("; "));
        if ailments.is_empty() {
            return Ok(());
        }
        basis.wait(Delay::NewMembers, &said)?;
        if voters - ailments.len() < quorum(voters) {
            let observed = format!("the new members would be no quorum without the legacy ones: {said}");
            let fix =
                format!("bring them back, or remove them with {remove}; then run `etcd-handoff finish`");
            return answer(Check::Quorum.refuse(observed, fix));
        }
        basis.consider(Concern::NewMembers, || {
            Ok(Some(format!(
                "etcd will tolerate fewer failures until this is mended, or its machine replaced: {said}"
            )))
        })
    }
}
