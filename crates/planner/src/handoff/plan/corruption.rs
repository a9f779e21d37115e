//! A CORRUPT alarm is all that keeps clients from writing to members whose data differs.

use super::context::{Handoff, Rule, require};
use crate::etcd::{AlarmKind, MemberView};
use crate::handoff::model::{Change, Check, Place, Side, Step, Wait, remedy};
use crate::rule::answer;
use crate::text;

impl Handoff<'_> {
    /// Passes unless `step` disarms such an alarm before the members that stay are proven equal.
    pub(super) fn may_disarm(&self, step: &Step) -> Rule {
        let disarmed = match step {
            Step::DisarmAlarm(alarm) => std::slice::from_ref(alarm),
            Step::Amend(_, alarms) => alarms,
            _ => &[],
        };
        let is_corrupt = disarmed.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt);
        let staying: Vec<_> = self.view.voters().filter(|it| self.stays(it, step)).collect();
        if !is_corrupt || staying.len() < 2 {
            return Ok(());
        }
        let refuse = |observed: String, remove: String| {
            let fix =
                format!("remove the member that differs or is lost, with {remove}; then run this again");
            answer(Check::DataEquality.refuse(format!("etcd has a CORRUPT alarm, and {observed}"), fix))
        };
        let ailments = text::joined(staying.iter().filter_map(|voter| voter.ailment()), "; ");
        if !ailments.is_empty() {
            self.wait(Wait::Members, &ailments)?;
            return refuse(
                format!("not every member can be compared: {ailments}"),
                remedy::remove_ailing(staying),
            );
        }
        let mut hashes = self.fresh_hashes()?;
        hashes.by_member.retain(|(id, _)| staying.iter().any(|voter| voter.member.id == *id));
        require(hashes.by_member.len() == staying.len(), Step::CompareData)?;
        if hashes.are_equal() {
            Ok(())
        } else {
            refuse(
                format!("the members that would stay differ. {hashes}"),
                remedy::remove_member(hashes.outvoted()),
            )
        }
    }

    fn stays(&self, voter: &MemberView, step: &Step) -> bool {
        let is_to_leave = |place: &Place| match step {
            Step::Amend(Change::Abort(_), _) => true,
            Step::Amend(Change::LeavePlace(leaver, _), _) if leaver.claim == place.claim => true,
            _ => self.record.dismisses(place),
        };
        let place = self.group.place_of(&voter.member);
        self.sides().of(&voter.member) != Side::New || place.is_some_and(|place| !is_to_leave(place))
    }
}
