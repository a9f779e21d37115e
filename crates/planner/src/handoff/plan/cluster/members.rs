//! The live members, judged against the record: those that it does not know, and those about to fail.

use super::situation::{Rule, Situation};
use crate::etcd::Member;
use crate::handoff::model::next::{Action, Concern};
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::Record;
use crate::handoff::model::side::{Side, Sides};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

impl Situation<'_> {
    pub fn sides<'a>(&'a self, record: &'a Record) -> Sides<'a> {
        Sides { record, group: self.facts.annex.group.as_ref(), view: &self.shared.view }
    }

    /// For `--take-as-legacy`.
    pub fn take_as_legacy(&self) -> Rule {
        let Some(record) = self.record().filter(|record| record.phase.is_reversible()) else { return Ok(()) };
        let unknown = self.sides(record).members(Side::Unknown).map(|view| &view.member);
        let voters: Vec<_> = unknown.filter(|member| !member.is_learner).collect();
        let mut due = Vec::new();
        for id in self.orders.wishes.take_as_legacy.iter().filter(|id| !record.legacy.has_member(**id)) {
            let Some(member) = voters.iter().find(|member| member.id == *id) else {
                let observed =
                    format!("{id} is no voter that was added by hand; those are: {}", text::list(&voters));
                return answer(
                    Check::UnknownMember.refuse(observed, "give the ID that `etcd-handoff status` shows"),
                );
            };
            due.push(Member::clone(member));
        }
        if due.is_empty() {
            return Ok(());
        }
        self.no_alarm_stands()?;
        answer(Action::TakeAsLegacy(due))
    }

    /// A member that is neither removed nor managed would count towards quorum after its host is switched off.
    pub(super) fn every_member_is_known(&self, record: &Record) -> Rule {
        // A KubeadmControlPlane without the gate removes the legacy members, and then adds its own.
        let matters = |member: &&Member| self.has_legacy_members(record) || record.legacy.hosts(member);
        let unknown: Vec<_> =
            self.sides(record).members(Side::Unknown).map(|view| &view.member).filter(matters).collect();
        let refusal = (!unknown.is_empty()).then(|| reason::unknown_members(&unknown));
        self.refuse_unless_waived(Check::UnknownMember, Concern::UnknownMembers, refusal)
    }

    pub(super) fn new_disks_have_room(&self) -> Rule {
        let refusal = reason::full_disks(&self.facts.annex.full_disks);
        self.refuse_unless_waived(Check::DiskSpace, Concern::FullDisks, refusal)
    }

    fn refuse_unless_waived(&self, check: Check, concern: Concern, refusal: Option<Refusal>) -> Rule {
        match refusal {
            Some(refusal) if self.waives(check) => self
                .consider(concern, || Ok(Some(format!("skipping the check {check}: {}", refusal.observed)))),
            refusal => refusal.map_or(Ok(()), answer),
        }
    }
}
