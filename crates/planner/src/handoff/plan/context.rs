//! What the rules look at, and the questions that they share.

use super::agents::Agents;
use crate::etcd::{Alarm, MemberView, Status, View};
use crate::handoff::model::{
    Change, Check, Command, EtcdState, Group, Intent, Local, Next, Observation, Phase, Place, Policy, Probe,
    Record, RunOptions, RunState, Sides, Step, StoredKeys, Wait, Warning, reason, remedy,
};
use crate::rule::{self, answer};
use crate::text;

rule::rules_for!(Next);

/// An observation with a quorum.
pub struct Context<'a> {
    pub observation: &'a Observation,
    pub etcd: &'a EtcdState,
    pub view: &'a View,
    pub keys: &'a StoredKeys,
    pub local: Option<&'a Local>,
    pub run: &'a RunState,
    /// This command's options, with the flags that the record holds.
    pub options: RunOptions,
    /// The record, unless it belongs to another attempt than this run's.
    own_record: Option<&'a Record>,
}

/// A [`Context`] with this run's record.
pub struct Handoff<'a> {
    context: &'a Context<'a>,
    pub record: &'a Record,
    pub group: &'a Group,
    pub policy: Policy,
}

impl<'a> std::ops::Deref for Handoff<'a> {
    type Target = Context<'a>;

    fn deref(&self) -> &Self::Target {
        self.context
    }
}

impl<'a> Context<'a> {
    /// Fails with the reason why there is no quorum.
    pub fn new(
        observation: &'a Observation,
        run: &'a RunState,
        options: &RunOptions,
    ) -> Result<Self, &'a str> {
        let (etcd, local) = (observation.etcd.as_ref().map_err(String::as_str)?, observation.local.as_ref());
        let attempt = local.map(|local| local.attempt).or(run.attempt);
        let own_record =
            etcd.keys.record.as_ref().filter(|it| attempt.is_none_or(|attempt| attempt == it.attempt));
        let options = options.under(own_record.and_then(|record| record.group.flags()));
        Ok(Self { observation, etcd, view: &etcd.view, keys: &etcd.keys, local, run, options, own_record })
    }

    pub fn handoff(&'a self) -> Option<Handoff<'a>> {
        let record = self.own_record?;
        Some(Handoff { context: self, record, group: &record.group, policy: record.group.policy() })
    }

    /// Whether this machine has yet to write the record, or to claim its place.
    pub fn is_beginning(&self, local: &Local) -> bool {
        self.options.command == Command::Prekubeadm && local.intent == Intent::Join && !local.was_recorded
    }

    pub fn waives(&self, check: Check) -> bool {
        self.options.waived.has(check)
    }

    pub fn ask(&self, probe: Probe) -> Rule<Result<(), String>> {
        self.observation.answers.get(&probe).cloned().ok_or(Next::Ask(probe))
    }

    /// Waits; once the deadline has passed, planning goes on.
    pub fn wait(&self, wait: Wait, detail: &str) -> Rule {
        require(self.run.expired.contains_key(&wait), Next::Wait(wait, detail.into()))
    }

    /// Waits until the answer is yes; once the deadline has passed, planning goes on.
    pub fn wait_until(&self, probe: Probe, wait: Wait) -> Rule {
        self.ask(probe)?.or_else(|cause| self.wait(wait, &cause))
    }

    /// Waits; once the deadline has passed, refuses for lack of a safe quorum.
    pub fn wait_for_members<T>(&self, problem: &str) -> Rule<T> {
        self.wait(Wait::Members, problem)?;
        let ailments = text::list(self.view.members.iter().filter_map(MemberView::ailment));
        let remove = remedy::remove_ailing(&self.view.members);
        let fix =
            format!("bring the members back, or remove one that is lost with {remove}; then run this again");
        answer(Check::Quorum.refuse(format!("{problem}; unhealthy members: {ailments}"), fix))
    }

    /// Gives the warning, if there is one, the first time only.
    pub fn consider(&self, kind: Warning, warning: impl FnOnce() -> Rule<Option<String>>) -> Rule {
        match self.run.considered.contains(&kind) {
            true => Ok(()),
            false => Err(Next::Warn(kind, warning()?)),
        }
    }

    pub fn warn(&self, kind: Warning, warning: String) -> Rule {
        self.consider(kind, || Ok(Some(warning)))
    }

    pub fn leader(&self) -> Rule<&'a Status> {
        self.view.leader().map_or_else(|| self.wait_for_members("the leader does not answer"), Ok)
    }

    pub fn quorum_survives_removal_of(&self, view: &MemberView) -> Rule {
        match self.view.survives_removal_of(view.member.id) {
            true => Ok(()),
            false => self.wait_for_members(&format!("removing {} would cost quorum", view.member)),
        }
    }

    pub fn no_alarm_stands(&self) -> Rule {
        self.etcd.alarms.first().map_or(Ok(()), |alarm| answer(reason::alarm(alarm)))
    }
}

impl<'a> Handoff<'a> {
    pub fn own_place(&self) -> Option<&'a Place> {
        self.group.place(self.local?.claim.id)
    }

    pub fn member_of(&self, place: &Place) -> Option<&'a MemberView> {
        place.member(self.record, self.view)
    }

    pub fn voter_of(&self, place: &Place) -> Option<&'a MemberView> {
        self.member_of(place).filter(|view| !view.member.is_learner)
    }

    /// Whether the place has a healthy voter, which counts towards quorum.
    pub fn votes(&self, place: &Place) -> bool {
        self.voter_of(place).is_some_and(MemberView::is_healthy)
    }

    /// Whether the guardian of the place is not signed in.
    pub fn is_silent(&self, place: &Place) -> bool {
        !self.keys.guardians.contains(&place.claim)
    }

    pub fn sides(&self) -> Sides<'a> {
        Sides { record: self.record, view: self.view }
    }

    pub fn agents(&self) -> Agents<'a> {
        Agents { etcd: self.etcd, record: self.record }
    }

    pub fn is_legacy(&self, view: &MemberView) -> bool {
        self.record.legacy.has_member(view.member.id)
    }

    pub fn has_legacy_members(&self) -> bool {
        self.view.members.iter().any(|view| self.is_legacy(view))
    }

    pub fn has_new_members(&self) -> bool {
        self.group.places.iter().any(|place| self.member_of(place).is_some())
    }

    /// The leader, if it is a new machine's member.
    pub fn new_leader(&self) -> Option<&'a MemberView> {
        let leader = self.view.leader()?.member;
        self.group.places.iter().filter_map(|place| self.member_of(place)).find(|it| it.member.id == leader)
    }

    /// Whether the alarm ends when the new members have left: one of them raised it, or a member that is gone.
    pub fn is_from_the_new_side(&self, alarm: &Alarm) -> bool {
        self.view.member(alarm.member).is_none_or(|it| self.group.place_of(&it.member).is_some())
    }

    /// Under an alarm, etcd takes no change to the record.
    pub fn write<T>(&self, change: Change) -> Rule<T> {
        self.no_alarm_stands().and(answer(Step::Amend(change, Vec::new())))
    }

    pub fn enter<T>(&self, phase: Phase) -> Rule<T> {
        self.no_alarm_stands().and(answer(Step::Enter(phase)))
    }

    /// For a change on the way back, which the new side's alarms must not hold up.
    pub fn write_despite_alarms<T>(&self, change: Change) -> Rule<T> {
        let mut alarms = self.etcd.alarms.clone();
        if let Some(foreign) = alarms.iter().find(|alarm| !self.is_from_the_new_side(alarm)) {
            return answer(reason::alarm(foreign));
        }
        // A member raises its alarm again with the next write, so those of members go last.
        alarms.sort_by_key(|alarm| self.view.member(alarm.member).is_some());
        answer(Step::Amend(change, alarms))
    }
}
