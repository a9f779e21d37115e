//! Chooses the next step of a replacement from what is observed. No I/O.
//!
//! The order is fixed here: hold the surroundings still, remove, clear, add a learner, start it,
//! promote, verify, release. What holding, clearing and starting mean depends on the site.

pub mod checks;
mod forecast;
pub mod stateful_set;
pub mod static_pod;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow::{self, Break, Continue};

pub use forecast::forecast;

use super::journal::Journal;
use crate::etcd::{Alarm, MemberId, MemberView, Status, View, quorum};
use crate::text;

#[derive(Debug, Clone)]
pub struct Observation {
    pub view: View,
    pub alarms: Vec<Alarm>,
    /// What the leader had committed one observation ago. Under writes, nobody has applied the latest.
    pub committed_before: Option<u64>,
    pub site: SiteState,
}

#[derive(Debug, Clone)]
pub enum SiteState {
    StaticPod(static_pod::State),
    StatefulSet(stateful_set::State),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    MoveLeader { from: MemberId, to: MemberId },
    RemoveMember(MemberId),
    DisarmAlarm(Alarm),
    AddLearner,
    Promote(MemberId),
    Verify,
    StaticPod(static_pod::Step),
    StatefulSet(stateful_set::Step),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    Do(Step),
    /// Completes "waiting for ...".
    Wait(String),
    Done,
}

/// A stage either is complete, or says what comes next.
type Stage = ControlFlow<Next>;

fn act(when: bool, step: impl Into<Step>) -> Stage {
    if when { Break(Next::Do(step.into())) } else { Continue(()) }
}

fn wait(when: bool, what: impl std::fmt::Display) -> Stage {
    if when { Break(Next::Wait(what.to_string())) } else { Continue(()) }
}

pub fn next(journal: &Journal, seen: &Observation) -> Next {
    Situation { journal, seen }.decide().break_value().unwrap_or(Next::Done)
}

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub journal: &'a Journal,
    pub seen: &'a Observation,
}

impl<'a> Situation<'a> {
    fn decide(self) -> Stage {
        // A member that restarted on empty data can found a cluster of its own with the same ID.
        let is_ours = self.journal.others.iter().any(|other| self.seen.view.member(other.id).is_some());
        wait(!is_ours, "an answer from one of the members that stay")?;
        wait(!self.seen.view.has_quorum, format_args!("etcd to have quorum ({})", self.ailments()))?;
        match &self.seen.site {
            SiteState::StaticPod(state) => static_pod::decide(self, state),
            SiteState::StatefulSet(state) => stateful_set::decide(self, state),
        }
    }

    pub fn old(self) -> Option<&'a MemberView> {
        self.seen.view.member(self.journal.old?)
    }

    pub fn successor(self) -> Option<&'a MemberView> {
        let mut members = self.seen.view.members.iter();
        members.find(|view| {
            Some(view.member.id) != self.journal.old && self.journal.seat.is_taken_by(&view.member)
        })
    }

    /// The voters that have nothing to do with the replacement.
    fn bystanders(self) -> impl Iterator<Item = &'a MemberView> + Clone {
        self.seen.view.voters().filter(move |view| {
            Some(view.member.id) != self.journal.old && !self.journal.seat.is_taken_by(&view.member)
        })
    }

    fn healthy_bystanders(self) -> usize {
        self.bystanders().filter(|view| view.is_healthy()).count()
    }

    fn ailments(self) -> String {
        text::list(self.bystanders().filter_map(MemberView::ailment))
    }

    /// The leader according to the member that a quorum vouched for.
    pub fn leader(self) -> Option<&'a Status> {
        let status = |id| self.seen.view.member(id)?.status.as_ref().ok();
        status(status(self.seen.view.source)?.leader?)
    }

    /// Makes sure that the old member can go without an election or a loss of quorum.
    fn relieve_old(self, voters_afterwards: usize) -> Stage {
        let Some(old) = self.old() else { return Continue(()) };
        let is_safe = self.healthy_bystanders() >= quorum(voters_afterwards);
        wait(!is_safe, format_args!("the other members to be a quorum ({})", self.ailments()))?;
        let Some(leader) = self.leader() else { return wait(true, "an answer from etcd's leader") };
        let applied = |view: &&MemberView| view.status.as_ref().map_or(0, |status| status.applied_index);
        match self.bystanders().filter(|view| view.is_healthy()).max_by_key(applied) {
            Some(heir) => act(
                leader.member == old.member.id,
                Step::MoveLeader { from: leader.member, to: heir.member.id },
            ),
            None => Continue(()),
        }
    }

    /// Removing comes before adding: the peer URL is taken, and a dead voter makes etcd refuse additions.
    fn remove_old(self) -> Stage {
        self.relieve_old(self.bystanders().count())?;
        self.old().map_or(Continue(()), |old| act(true, Step::RemoveMember(old.member.id)))?;
        self.disarm()
    }

    /// An alarm outlives the member that raised it, and would go on blocking writes.
    fn disarm(self) -> Stage {
        let alarm = self.seen.alarms.iter().find(|alarm| Some(alarm.member) == self.journal.old);
        alarm.map_or(Continue(()), |alarm| act(true, Step::DisarmAlarm(*alarm)))
    }

    fn add_learner(self) -> ControlFlow<Next, &'a MemberView> {
        self.successor().map_or(Break(Next::Do(Step::AddLearner)), Continue)
    }

    /// etcd's own test for a promotion admits a learner that is a tenth of the log behind.
    fn catch_up(self, new: &MemberView, hint: &str) -> Stage {
        let name = &self.journal.seat.name;
        let status = match &new.status {
            Ok(status) if status.leader.is_some() => status,
            _ if !new.member.has_started() => return wait(true, format_args!("{name} to start ({hint})")),
            _ => return wait(true, format_args!("{name} to serve ({hint})")),
        };
        let goal = self.seen.committed_before.or(self.leader().map(|leader| leader.committed_index));
        let behind = goal.map(|goal| goal.saturating_sub(status.applied_index));
        wait(behind.is_none(), "an answer from etcd's leader")?;
        wait(behind > Some(0), format_args!("{name} to apply {} more entries", behind.unwrap_or(0)))
    }

    fn promote_and_verify(self, new: &MemberView) -> Stage {
        act(new.member.is_learner, Step::Promote(new.member.id))?;
        act(self.journal.verdict.is_none(), Step::Verify)
    }
}

impl Step {
    /// In the JSON output, and as a crash point.
    pub fn name(self) -> &'static str {
        match self {
            Self::MoveLeader { .. } => "move-leader",
            Self::RemoveMember(_) => "remove-member",
            Self::DisarmAlarm(_) => "disarm-alarm",
            Self::AddLearner => "add-learner",
            Self::Promote(_) => "promote",
            Self::Verify => "verify",
            Self::StaticPod(step) => step.into(),
            Self::StatefulSet(step) => step.into(),
        }
    }

    pub fn describe(self, journal: &Journal) -> String {
        match self {
            Self::MoveLeader { to, .. } => format!("move leadership to {to}"),
            Self::RemoveMember(id) => format!("remove the member {id}"),
            Self::DisarmAlarm(alarm) => format!("disarm the {} alarm of {}", alarm.kind, alarm.member),
            Self::AddLearner => format!("add a learner at {}", text::list(&journal.seat.peer_urls)),
            Self::Promote(_) => "promote the learner".into(),
            Self::Verify => "compare the members' data".into(),
            Self::StaticPod(step) => step.describe().into(),
            Self::StatefulSet(step) => step.describe(journal),
        }
    }
}
