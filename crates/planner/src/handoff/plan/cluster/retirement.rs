//! When the legacy API servers may stop, and when they must come back.

use super::situation::{Rule, Situation, require};
use crate::handoff::model::next::{Action, Concern, Delay, Next};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::step::{Plan, Step};
use crate::handoff::model::wait::Wait;
use crate::rule::answer;
use crate::text;

/// Each time, the legacy API servers stop and start, and their nodes save another snapshot.
const MOST_TIMES_RETIRING: u32 = 3;

impl Situation<'_> {
    pub(super) fn keep_the_roster(&self, record: &Record) -> Rule {
        // Under an alarm it cannot be written, and neither can the next phase.
        let roster = self.attendance(record).longer_roster().filter(|_| self.shared.alarms.is_empty());
        roster.map_or(Ok(()), |roster| answer(Action::WriteRoster(roster)))
    }

    pub(super) fn may_retire(&self, record: &Record) -> Rule {
        self.every_member_is_known(record)?;
        // With no legacy member left, there is nothing to protect by holding on.
        if !self.has_legacy_members(record) {
            return self.warn_of_nodes_without_etcd(record);
        }
        self.no_alarm_stands()?;
        self.new_disks_have_room()?;
        self.every_armed_node_is_present(record)?;
        self.warn_before_retiring(record)?;
        self.api_server_is_proven()?;
        let observed =
            format!("the retirement of the legacy nodes was called off {MOST_TIMES_RETIRING} times");
        let fix = "see `journalctl -t etcd-handoff` here and there; then run `etcd-handoff finish`";
        require(self.progress.times_retiring < MOST_TIMES_RETIRING, Check::Retirement.refuse(observed, fix))
    }

    /// The legacy API servers are leaving, so any doubt of the new one brings them back at once.
    pub(super) fn may_stay_retired(&self, record: &Record, plan: &Plan) -> Rule {
        let has_legacy_members = self.has_legacy_members(record);
        let is_trusted = !has_legacy_members
            || (self.trial_has_passed() && !matches!(plan, Plan::Wait(Wait::LocalApiServer, _)));
        let are_fit = self.every_member_is_known(record).and_then(|()| match has_legacy_members {
            true => self.new_disks_have_room().and_then(|()| self.every_armed_node_is_present(record)),
            false => Ok(()),
        });
        let is_called_off = match are_fit {
            Err(Next::Refuse(_)) => true,
            waiting if is_trusted => waiting.map(|()| false)?,
            _ => true,
        };
        if is_called_off {
            self.no_alarm_stands()?;
            return answer(Step::Enter(Phase::Verified));
        }
        match plan {
            Plan::Do(Step::Enter(Phase::Removing)) if has_legacy_members => self.warn_of_few_snapshots(),
            _ => Ok(()),
        }
    }

    fn every_armed_node_is_present(&self, record: &Record) -> Rule {
        let vanished = self.attendance(record).vanished();
        if vanished.is_empty() {
            return Ok(());
        }
        let nodes = text::list(vanished);
        let observed =
            format!("`etcd-handoff retire --on-handoff` ran on {nodes}, but was cancelled or has stopped");
        if self.waives(Check::Retirement) {
            return self.consider(Concern::Excused, || {
                Ok(Some(format!("skipping the check retirement: {observed}")))
            });
        }
        self.wait(Delay::SignIn, &nodes)?;
        let fix = "run it there again, then run `etcd-handoff finish`; to go on without that node, add --skip-check retirement";
        answer(Check::Retirement.refuse(observed, fix))
    }
}
