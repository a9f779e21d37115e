//! What the rules of several machines look at, and how they ask the planner of one.

use std::cell::Cell;

use crate::etcd::{Alarm, MemberView};
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::{Command, Facts, Orders, Progress};
use crate::handoff::model::group::{Group, Place};
use crate::handoff::model::next::{Action, Concern, Delay, Next, Question};
use crate::handoff::model::observation::{Local, Probe, Shared};
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::plan::cluster::attendance::Attendance;
use crate::handoff::plan::cluster::{self, Basis};
use crate::rule::{self, answer};

rule::rules_for!(Next);

pub struct Situation<'a> {
    pub facts: &'a Facts,
    pub progress: &'a Progress,
    /// With the flags that the record holds.
    pub orders: Orders,
    pub shared: &'a Shared,
    pub record: &'a Record,
    pub group: &'a Group,
    pub local: Option<&'a Local>,
    needs_the_lead: Cell<bool>,
}

/// The handoff as the planner of one machine is shown it.
pub struct Projection {
    pub facts: Facts,
    pub progress: Progress,
    pub orders: Orders,
    /// What its probes stand for.
    meanings: Vec<(Probe, Question)>,
}

impl<'a> Situation<'a> {
    /// `None` unless this run deals with a handoff to several machines.
    pub fn of(facts: &'a Facts, progress: &'a Progress, orders: &Orders) -> Option<Self> {
        let (shared, group) = facts.shared().zip(facts.annex.group.as_ref())?;
        let (record, local) = (facts.own_record(progress)?, facts.observation.local.as_ref());
        let orders = orders.under(group.wishes());
        Some(Self { facts, progress, orders, shared, record, group, local, needs_the_lead: Cell::new(false) })
    }

    pub fn basis(&self) -> Basis<'_> {
        Basis { facts: self.facts, progress: self.progress, orders: &self.orders, shared: self.shared }
    }

    pub fn own_place(&self) -> Option<&'a Place> {
        self.group.place(self.local.and(self.orders.seat)?.claim)
    }

    pub fn member_of(&self, place: &Place) -> Option<&'a MemberView> {
        place.member(self.record, &self.shared.view)
    }

    pub fn voter_of(&self, place: &Place) -> Option<&'a MemberView> {
        self.member_of(place).filter(|view| !view.member.is_learner)
    }

    /// It has a voter, which counts towards quorum.
    pub fn votes(&self, place: &Place) -> bool {
        self.voter_of(place).is_some_and(MemberView::is_healthy)
    }

    pub fn is_silent(&self, place: &Place) -> bool {
        !self.facts.annex.guardians.contains(&place.claim)
    }

    pub fn place_of_the_leader(&self) -> Option<&'a Place> {
        let leader = self.shared.view.leader()?.member;
        self.group.places.iter().find(|place| self.member_of(place).is_some_and(|it| it.member.id == leader))
    }

    /// Whether one more beside so many new machines would end the legacy members' quorum before the proofs.
    pub fn has_no_room_beside(&self, machines: usize) -> bool {
        !self.group.is_opened && machines >= self.group.at_a_hold(self.record, &self.shared.view)
    }

    pub fn has_legacy_members(&self) -> bool {
        self.basis().has_legacy_members(self.record)
    }

    /// Or that of a member that is gone. Either ends when the new members have left.
    pub fn is_from_the_new_side(&self, alarm: &Alarm) -> bool {
        self.shared.view.member(alarm.member).is_none_or(|it| self.group.place_of(&it.member).is_some())
    }

    /// Under an alarm, etcd takes no change to the record.
    pub fn write<T>(&self, change: Change) -> Rule<T> {
        self.basis().no_alarm_stands()?;
        answer(Action::Amend(change, Vec::new()))
    }

    /// For a change on the way back, which the new side's alarms must not hold up.
    pub fn write_despite_alarms<T>(&self, change: Change) -> Rule<T> {
        let mut alarms = self.shared.alarms.clone();
        if let Some(foreign) = alarms.iter().find(|alarm| !self.is_from_the_new_side(alarm)) {
            return answer(reason::alarm(foreign));
        }
        // A member raises its alarm again with the next write, so those of members go last.
        alarms.sort_by_key(|alarm| self.shared.view.member(alarm.member).is_some());
        answer(Action::Amend(change, alarms))
    }

    pub fn leads(&self) -> bool {
        self.facts.annex.driver.as_ref().is_some_and(|(driver, _)| driver.run == self.orders.run)
    }

    pub fn leads_needlessly(&self) -> bool {
        self.leads() && !self.needs_the_lead.get()
    }

    /// Holds once this run is the driver.
    pub fn lead(&self) -> Rule {
        self.needs_the_lead.set(true);
        match &self.facts.annex.driver {
            Some(_) if self.leads() => Ok(()),
            Some((driver, _)) => Err(Next::Wait(Delay::Driver, driver.node.clone())),
            // Nobody can take the key now, and a removal writes nothing. Every guardian would do it at once.
            None if !self.shared.alarms.is_empty()
                && self.orders.command == Command::Finish
                && self.record.phase == Phase::Removing
                && self.basis().waives(Check::Alarm) =>
            {
                Ok(())
            }
            None => {
                self.basis().no_alarm_stands()?;
                // A command has an operator who reads its output.
                if self.orders.command == Command::Guardian {
                    self.basis().wait(Delay::Command, "")?;
                }
                answer(Action::TakeLead)
            }
        }
    }

    /// As if the machine in `place` were the only new one, and its handoff in `phase`.
    pub fn project(&self, command: Command, phase: Phase, place: &Place) -> Projection {
        let mut projection = self.project_whole(command);
        if let Some(record) = projection.record() {
            (record.phase, record.new_node) = (phase, place.node.clone());
            record.abort_reason = place.leaving.clone().or(record.abort_reason.take());
        }
        projection
    }

    pub fn project_whole(&self, command: Command) -> Projection {
        let (mut facts, orders) = (self.facts.clone(), Orders { command, ..self.orders.clone() });
        // Every legacy control plane must arm, so no roster need remember who has.
        facts.annex.roster = None;
        facts.annex.roster =
            Attendance { shared: self.shared, annex: &facts.annex, record: self.record }.longer_roster();
        Projection { facts, progress: self.progress.clone(), orders, meanings: Vec::new() }
    }
}

impl Projection {
    pub fn shared(&mut self) -> Option<&mut Shared> {
        self.facts.observation.etcd.as_mut().ok()
    }

    pub fn record(&mut self) -> Option<&mut Record> {
        self.shared()?.record.as_mut().map(|(record, _)| record)
    }

    /// As seen from any other machine than the new one.
    pub fn seen_from_elsewhere(mut self, guardian_signed_in: bool) -> Self {
        self.facts.observation.local = None;
        self.shared().into_iter().for_each(|shared| shared.guardian_signed_in = guardian_signed_in);
        self
    }

    pub fn meaning(mut self, probe: Probe, question: Question) -> Self {
        match self.facts.answers.get(&question).cloned() {
            Some(answer) => self.facts.observation.probes.insert(probe, answer),
            None => self.facts.observation.probes.remove(&probe),
        };
        self.meanings.push((probe, question));
        self
    }

    pub fn without_warning_of(mut self, concern: Concern) -> Self {
        self.progress.considered.insert(concern);
        self
    }

    pub fn plan(&self) -> Next {
        let next = cluster::plan(&self.facts, &self.progress, &self.orders);
        let meant = self.meanings.iter().find(|(probe, _)| next == Next::Look(Question::Machine(*probe)));
        meant.map_or(next, |(_, question)| Next::Look(*question))
    }
}
