//! The live members, judged against the record: those that it does not know, and those about to fail.

use super::context::{Handoff, Rule};
use crate::etcd::Member;
use crate::handoff::model::{Check, Side, Step, Warning, reason};
use crate::refusal::Refusal;
use crate::rule::answer;
use crate::text;

impl Handoff<'_> {
    /// For `--take-as-legacy`.
    pub(super) fn take_as_legacy(&self) -> Rule {
        if !self.record.phase.is_reversible() {
            return Ok(());
        }
        let unknown = self.sides().members(Side::Unknown).map(|view| &view.member);
        let voters: Vec<_> = unknown.filter(|member| !member.is_learner).collect();
        let mut due = Vec::new();
        for id in self.options.flags.take_as_legacy.iter().filter(|id| !self.record.legacy.has_member(**id)) {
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
        answer(Step::TakeAsLegacy(due))
    }

    /// A member that is neither removed nor managed would count towards quorum after its host is switched off.
    pub(super) fn every_member_is_known(&self) -> Rule {
        // A KubeadmControlPlane without the gate removes the legacy members, and then adds its own.
        let matters = |member: &&Member| self.has_legacy_members() || self.record.legacy.hosts(member);
        let unknown: Vec<_> =
            self.sides().members(Side::Unknown).map(|view| &view.member).filter(matters).collect();
        let refusal = (!unknown.is_empty()).then(|| reason::unknown_members(&unknown));
        self.refuse_unless_waived(Check::UnknownMember, Warning::UnknownMembers, refusal)
    }

    pub(super) fn new_disks_have_room(&self) -> Rule {
        let refusal = reason::full_disks(&self.keys.full_disks);
        self.refuse_unless_waived(Check::DiskSpace, Warning::FullDisks, refusal)
    }

    fn refuse_unless_waived(&self, check: Check, kind: Warning, refusal: Option<Refusal>) -> Rule {
        match refusal {
            Some(refusal) if self.waives(check) => {
                self.warn(kind, format!("skipping the check {check}: {}", refusal.observed))
            }
            refusal => refusal.map_or(Ok(()), answer),
        }
    }
}
