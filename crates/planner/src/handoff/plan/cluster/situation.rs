//! What the cluster's rules look at, and the questions that they share.

use std::collections::BTreeMap;

use super::attendance::Attendance;
use crate::handoff::model::facts::{Facts, Orders, Progress};
use crate::handoff::model::next::{Concern, Delay, Next, Question};
use crate::handoff::model::observation::Shared;
use crate::handoff::model::reason;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Record;
use crate::handoff::model::step::Goal;
use crate::handoff::model::wait::Wait;
use crate::rule::{self, answer};

rule::rules_for!(Next);

pub struct Situation<'a> {
    pub facts: &'a Facts,
    pub progress: &'a Progress,
    pub orders: &'a Orders,
    pub shared: &'a Shared,
}

impl Situation<'_> {
    pub fn goal(&self) -> Goal {
        self.orders.command.goal()
    }

    /// The record of the handoff that this run deals with.
    pub fn record(&self) -> Option<&Record> {
        self.facts.own_record(self.progress)
    }

    pub fn has_legacy_members(&self, record: &Record) -> bool {
        self.shared.view.members.iter().any(|view| record.legacy.has_member(view.member.id))
    }

    pub fn waives(&self, check: Check) -> bool {
        self.orders.policy.waived.contains(&check)
    }

    pub fn attendance<'a>(&'a self, record: &'a Record) -> Attendance<'a> {
        Attendance { shared: self.shared, annex: &self.facts.annex, record }
    }

    pub fn no_alarm_stands(&self) -> Rule {
        self.shared.alarms.first().map_or(Ok(()), |alarm| answer(reason::alarm(alarm)))
    }

    pub fn ask(&self, question: Question) -> Rule<Result<(), String>> {
        let answer = match question {
            Question::Machine(probe) => self.facts.observation.probes.get(&probe),
            question => self.facts.answers.get(&question),
        };
        answer.cloned().ok_or(Next::Look(question))
    }

    /// Waits; once the deadline has passed, planning goes on.
    pub fn wait(&self, delay: Delay, detail: &str) -> Rule {
        require(self.progress.expired.contains_key(&delay), Next::Wait(delay, detail.into()))
    }

    /// Gives the warning, if there is one, the first time only.
    pub fn consider(&self, concern: Concern, warning: impl FnOnce() -> Rule<Option<String>>) -> Rule {
        match self.progress.considered.contains(&concern) {
            true => Ok(()),
            false => Err(Next::Consider(concern, warning()?)),
        }
    }
}

/// Those that the planner of one machine knows.
pub fn expired_waits(progress: &Progress) -> BTreeMap<Wait, String> {
    let expired = progress.expired.iter().filter_map(|(delay, seen)| match delay {
        Delay::Machine(wait) => Some((*wait, seen.clone())),
        _ => None,
    });
    expired.collect()
}
