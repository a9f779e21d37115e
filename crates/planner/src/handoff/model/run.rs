//! One run of the loop: what was asked of it, and what it has done so far.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use super::{
    AttemptId, Change, Check, ClaimId, EndpointKind, FinishFlags, Observation, Outage, Phase, PlaceClaim,
    RunId, Step, Trial, Wait, Waivers, Warning, Watch,
};
use crate::etcd::{AlarmKind, Hashes};

/// Who runs the loop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Prekubeadm,
    Guardian,
    Postkubeadm {
        hold: bool,
    },
    Switch,
    /// `switch --undo`, which needs no lock, and so runs anywhere.
    Undo,
    Finish,
    Abort,
    /// An `abort` without the machine's lock. It only records the abort, for the run that has the lock.
    AskToAbort,
}

impl Command {
    pub fn is_abort(self) -> bool {
        matches!(self, Self::Abort | Self::AskToAbort)
    }
}

#[derive(Debug, Clone)]
pub struct RunOptions {
    pub command: Command,
    pub id: RunId,
    pub endpoint_kind: EndpointKind,
    pub waived: Waivers,
    pub wants_snapshot: bool,
    /// How long a snapshot, a comparison of the data and a trial of the API server stay fresh.
    pub proof_lifetime: Duration,
    /// The complete handoff whose record this one replaces, and puts back if it is aborted.
    pub follows: Option<AttemptId>,
    /// The aborted handoff that this machine was part of, whose closing of admission does not keep it out.
    pub retries: Option<AttemptId>,
    /// A run on a new machine has its claim, with or without the lock.
    pub claim: Option<PlaceClaim>,
    /// This command's flags, as it would record them with the goal.
    pub flags: FinishFlags,
    /// The one machine that an abort is to take out.
    pub leaver: Option<ClaimId>,
}

impl RunOptions {
    pub fn set_flags(&mut self, flags: FinishFlags) {
        self.waived.0.extend(&flags.waived.0);
        self.flags = flags;
    }

    /// With the flags that were recorded with the goal. They are for the way forward.
    pub fn under(&self, recorded: Option<&FinishFlags>) -> Self {
        let mut options = self.clone();
        if let Some(flags) = recorded.filter(|_| !self.command.is_abort()) {
            options.endpoint_kind = flags.endpoint_kind.unwrap_or(self.endpoint_kind);
            options.waived.0.extend(flags.waived.0.iter().filter(|check| **check != Check::LegacyApiServer));
            options.wants_snapshot |= flags.snapshot_directory.is_some();
        }
        options
    }
}

#[derive(Debug, Clone, Default)]
pub struct RunState {
    /// The handoff that this run deals with. It leaves any later one alone.
    pub attempt: Option<AttemptId>,
    /// When it saved each snapshot, by its own clock: a file's time may be a file server's.
    pub snapshots: Vec<SystemTime>,
    pub hashes: Option<(SystemTime, Hashes)>,
    pub trial: Option<(SystemTime, Trial)>,
    /// The machines whose API servers the trial covered.
    pub tried: Vec<ClaimId>,
    pub has_stated_the_goal: bool,
    pub has_awaited_places: bool,
    pub times_retiring: u32,
    pub signs: Watch,
    /// The waits whose deadline has passed, each with what it last saw.
    pub expired: BTreeMap<Wait, String>,
    pub considered: BTreeSet<Warning>,
    pub outage: Outage,
    saw_corruption: bool,
}

impl RunState {
    pub fn saw(&mut self, observation: &Observation) {
        self.attempt = self.attempt.or(observation.record().map(|record| record.attempt));
        self.outage.saw(observation.with_quorum(), observation.now);
        let Some(etcd) = observation.with_quorum() else { return };
        // A comparison from before the alarm proves nothing about it.
        let is_corrupt = etcd.alarms.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt);
        self.hashes.take_if(|_| is_corrupt && !self.saw_corruption);
        self.saw_corruption = is_corrupt;
    }

    /// Notes a step that has succeeded.
    pub fn did(&mut self, step: &Step, now: SystemTime) {
        match step {
            Step::SaveSnapshot | Step::SaveAndCompare => self.snapshots.push(now),
            Step::Enter(Phase::Retiring) => self.times_retiring += 1,
            Step::Amend(Change::BeginSwitch(_), _) => {
                // The trial is made again once the legacy side has stopped, and each wait gets its full time.
                (self.trial, self.times_retiring) = (None, self.times_retiring + 1);
                self.expired.retain(|wait, _| *wait == Wait::Places);
            }
            Step::Amend(Change::StateGoal(_) | Change::Undo(_), _) => self.has_stated_the_goal = true,
            Step::DeleteProbes => self.signs.probes.iter_mut().for_each(|probes| probes.are_deleted = true),
            Step::TryApiServers(places) => self.tried = places.iter().map(|place| place.claim).collect(),
            Step::BecomeDriver => {
                (self.times_retiring, self.signs.probes) = (0, None);
                self.expired.retain(|wait, _| *wait == Wait::Places);
            }
            _ => {}
        }
    }

    /// Notes a wait. A guardian outlasts many stages of a handoff, and must not judge one by the last.
    pub fn waits_for(&mut self, wait: Wait) {
        self.has_awaited_places |= wait == Wait::Places;
        match wait {
            Wait::Operator => {
                *self = Self { attempt: self.attempt, outage: self.outage.clone(), ..Self::default() }
            }
            Wait::Driver | Wait::Places => self.expired.retain(|wait, _| *wait == Wait::Places),
            _ => {}
        }
    }
}
