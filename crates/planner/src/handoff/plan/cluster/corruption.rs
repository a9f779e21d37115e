//! A CORRUPT alarm is all that keeps clients from writing to members whose data differs.

use super::situation::{Rule, Situation, require};
use crate::etcd::{AlarmKind, MemberView};
use crate::handoff::model::change::Change;
use crate::handoff::model::group::Place;
use crate::handoff::model::next::{Action, Delay};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::remedy;
use crate::handoff::model::side::Side;
use crate::handoff::model::step::Step;
use crate::handoff::model::wait::Wait;
use crate::rule::answer;
use crate::text;

impl Situation<'_> {
    /// Holds unless `action` disarms such an alarm before the members that stay are proven equal.
    pub fn may_disarm(&self, action: &Action) -> Rule {
        let disarmed = match action {
            Action::Machine(Step::DisarmAlarm(alarm)) | Action::DisarmAndAbort(alarm) => {
                std::slice::from_ref(alarm)
            }
            Action::Amend(_, alarms) => alarms,
            _ => &[],
        };
        let is_corrupt = disarmed.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt);
        let Some(record) = self.record().filter(|_| is_corrupt) else { return Ok(()) };
        let staying: Vec<_> = self.shared.view.voters().filter(|it| self.stays(it, record, action)).collect();
        if staying.len() < 2 {
            return Ok(());
        }
        let refuse = |observed: String, remove: String| {
            let fix =
                format!("remove the member that differs or is lost, with {remove}; then run this again");
            answer(Check::DataEquality.refuse(format!("etcd has a CORRUPT alarm, and {observed}"), fix))
        };
        let ailments = text::joined(staying.iter().filter_map(|voter| voter.ailment()), "; ");
        if !ailments.is_empty() {
            self.wait(Delay::Machine(Wait::Members), &ailments)?;
            return refuse(
                format!("not every member can be compared: {ailments}"),
                remedy::remove_ailing(staying),
            );
        }
        let Some(mut hashes) = self.fresh_hashes() else { return answer(Step::CompareData) };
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

    fn stays(&self, voter: &MemberView, record: &Record, action: &Action) -> bool {
        let is_to_leave = |place: &Place| match action {
            Action::Amend(Change::Abort(_), _) => true,
            Action::Amend(Change::LeavePlace(leaver, _), _) if leaver.claim == place.claim => true,
            _ => place.leaving.is_some() || record.phase == Phase::Aborting,
        };
        let place = self.facts.annex.group.as_ref().and_then(|group| group.place_of(&voter.member));
        self.sides(record).of(&voter.member) != Side::New || place.is_some_and(|place| !is_to_leave(place))
    }
}
