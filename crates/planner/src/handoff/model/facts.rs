//! All that the cluster's planner may know: what was observed, what this run has done, and what was asked of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use super::annex::Annex;
use super::change::Change;
use super::group::{ClaimId, FinishFlags, Group, PlaceClaim, RunId};
use super::next::{Action, Concern, Delay, Question};
use super::observation::{Observation, Policy, Shared};
use super::outage::Outage;
use super::reason::Check;
use super::record::{AttemptId, Phase, Record};
use super::side::Sides;
use super::step::{Goal, Step};
use super::trial::Trial;
use super::wait::Wait;
use crate::etcd::AlarmKind;
use crate::etcd::Hashes;

/// One look at the cluster and at this machine.
#[derive(Debug, Clone)]
pub struct Facts {
    pub now: SystemTime,
    pub observation: Observation,
    pub annex: Annex,
    /// When this machine's verified snapshot was written, if it is still whole on disk.
    pub snapshot_written: Option<SystemTime>,
    /// Why this machine is going back, if it is.
    pub abort_reason: Option<String>,
    /// They last for this look only.
    pub answers: BTreeMap<Question, Result<(), String>>,
}

impl Facts {
    pub fn shared(&self) -> Option<&Shared> {
        self.observation.etcd.as_ref().ok()
    }

    /// Whichever handoff's it is.
    pub fn record(&self) -> Option<&Record> {
        self.shared()?.record.as_ref().map(|(record, _)| record)
    }

    /// That of the handoff that this run deals with.
    pub fn own_record(&self, progress: &Progress) -> Option<&Record> {
        let attempt = self.observation.local.as_ref().map(|local| local.attempt).or(progress.attempt);
        self.record().filter(|record| attempt.is_none_or(|attempt| attempt == record.attempt))
    }

    pub fn sides(&self) -> Option<Sides<'_>> {
        Some(Sides { record: self.record()?, group: self.annex.group.as_ref(), view: &self.shared()?.view })
    }

    /// Whether the record is that of this machine's attempt, and names this machine.
    pub fn is_recorded(&self, seat: Option<PlaceClaim>) -> bool {
        let both = self.observation.local.as_ref().zip(self.record());
        both.is_some_and(|(local, record)| local.attempt == record.attempt) && self.annex.seats(seat)
    }

    /// Those of several machines that are verified, and are not leaving.
    pub fn new_api_servers(&self) -> Vec<SocketAddr> {
        self.annex.group.iter().flat_map(Group::verified).map(|place| place.node.api_server()).collect()
    }

    pub fn note_answer(&mut self, question: Question, answer: Result<(), String>) {
        match question {
            Question::Machine(probe) => self.observation.probes.insert(probe, answer),
            question => self.answers.insert(question, answer),
        };
    }

    /// A time in the future, as after a clock was set back, is never recent.
    pub fn is_recent(&self, then: SystemTime, limit: Duration) -> bool {
        self.now.duration_since(then).is_ok_and(|age| age < limit)
    }
}

/// What this run has done so far.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    /// The handoff that this run deals with. It leaves any later one alone.
    pub attempt: Option<AttemptId>,
    /// When it saved each, by its own clock: a file's time may be a file server's.
    pub snapshots: Vec<SystemTime>,
    pub hashes: Option<(SystemTime, Hashes)>,
    pub trial: Option<(SystemTime, Trial)>,
    /// With several machines, those that the trial covered.
    pub tried: Vec<ClaimId>,
    pub has_stated_the_goal: bool,
    pub times_retiring: u32,
    /// The waits whose deadline has passed, each with what it last saw.
    pub expired: BTreeMap<Delay, String>,
    pub considered: BTreeSet<Concern>,
    pub outage: Outage,
    saw_corruption: bool,
}

impl Progress {
    pub fn saw(&mut self, facts: &Facts) {
        self.attempt = self.attempt.or(facts.record().map(|record| record.attempt));
        self.outage.saw(facts.shared(), facts.annex.group.as_ref(), facts.now);
        let Some(shared) = facts.shared() else { return };
        // A comparison from before the alarm proves nothing about it.
        let is_corrupt = shared.alarms.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt);
        self.hashes.take_if(|_| is_corrupt && !self.saw_corruption);
        self.saw_corruption = is_corrupt;
    }

    /// Notes an action that has succeeded.
    pub fn did(&mut self, action: &Action, now: SystemTime) {
        match action {
            Action::Machine(Step::SaveSnapshot) => self.snapshots.push(now),
            Action::Machine(Step::Enter(Phase::Retiring)) => self.times_retiring += 1,
            Action::Amend(Change::StateGoal(_), _) => self.has_stated_the_goal = true,
            Action::TryApiServer => self.tried.clear(),
            Action::TryApiServers(places) => self.tried = places.iter().map(|place| place.claim).collect(),
            Action::TakeLead => {
                self.times_retiring = 0;
                self.expired.retain(|delay, _| *delay == Delay::Places);
            }
            _ => {}
        }
    }

    /// Notes a wait. A guardian among several outlasts many stages, and must not judge one by the last.
    pub fn waits_for(&mut self, delay: Delay, facts: &Facts) {
        match delay {
            Delay::Machine(Wait::Operator) if facts.annex.group.is_some() => {
                *self = Self { attempt: self.attempt, outage: self.outage.clone(), ..Self::default() }
            }
            Delay::Driver | Delay::Places => self.expired.retain(|delay, _| *delay == Delay::Places),
            _ => {}
        }
    }
}

/// Who runs the loop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Prekubeadm,
    Guardian,
    Postkubeadm {
        hold: bool,
    },
    Finish,
    Abort,
    /// An `abort` without the machine's lock. It only records the abort, for those that are at work.
    AskToAbort,
}

impl Command {
    pub fn goal(self) -> Goal {
        match self {
            Self::Prekubeadm => Goal::Join,
            Self::Guardian => Goal::Guard,
            Self::Postkubeadm { hold: true } => Goal::Hold,
            Self::Postkubeadm { hold: false } | Self::Finish => Goal::Finish,
            Self::Abort | Self::AskToAbort => Goal::Abort,
        }
    }
}

/// The operator's choices.
#[derive(Debug, Clone)]
pub struct Orders {
    pub command: Command,
    pub policy: Policy,
    pub wants_snapshot: bool,
    /// How long a snapshot, a comparison of the data and a trial of the API server stay fresh.
    pub proof_lifetime: Duration,
    /// The complete handoff whose record this one replaces, and puts back if it is aborted.
    pub follows: Option<AttemptId>,
    /// The aborted handoff that this machine was part of, whose closing of admission does not keep it out.
    pub retries: Option<AttemptId>,
    /// The rest is for a handoff to several machines. A run on a new machine has its seat, with or without the lock.
    pub seat: Option<PlaceClaim>,
    pub run: RunId,
    /// This command's flags, as it would record them with the goal.
    pub wishes: FinishFlags,
    /// The one machine that an abort is to take out.
    pub leaver: Option<ClaimId>,
}

impl Orders {
    pub fn give(&mut self, wishes: FinishFlags) {
        self.policy.waived.extend(&wishes.waived.0);
        self.wishes = wishes;
    }

    /// With the flags that were recorded with the goal. They are for the way forward.
    pub fn under(&self, recorded: Option<&FinishFlags>) -> Self {
        let mut orders = self.clone();
        if let Some(wishes) = recorded.filter(|_| self.command.goal() != Goal::Abort) {
            orders.policy.endpoint_kind = wishes.endpoint_kind.unwrap_or(self.policy.endpoint_kind);
            orders
                .policy
                .waived
                .extend(wishes.waived.0.iter().filter(|check| **check != Check::LegacyApiServer));
            orders.wants_snapshot |= wishes.snapshot_directory.is_some();
        }
        orders
    }
}
