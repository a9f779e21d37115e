//! The order of a recovery's steps.

use std::time::{Duration, SystemTime};

use super::{Journal, Stage};
use crate::etcd::{Alarm, Member};
use crate::rule::{answer, decided};
use crate::text;

#[derive(Debug, Clone)]
pub struct Observation {
    /// Whether the kubelet or systemd would start etcd.
    pub in_service: bool,
    pub is_running: bool,
    /// Whether this host has an API server that is out of service.
    pub api_server_is_off: bool,
    /// The new cluster, or why it does not answer.
    pub founded: Result<Founded, String>,
}

#[derive(Debug, Clone, Default)]
pub struct Founded {
    pub members: Vec<Member>,
    pub is_the_old_cluster: bool,
    /// Those of members that are gone.
    pub stale_alarms: Vec<Alarm>,
    pub is_noted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    Stop,
    Rebuild,
    SetDataAside,
    InstallData,
    StartEtcd,
    DisarmAlarm(Alarm),
    NoteRecovery,
    StartApiServer,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    Do(Step),
    /// Completes "waiting for ...".
    Wait(String),
    Fail(String),
    Done,
}

crate::rule::rules_for!(Next);
crate::rule::answers!(Next: Do(Step));

pub fn next(journal: &Journal, seen: &Observation) -> Next {
    decided(decide(journal.stage, seen))
}

fn decide(stage: Stage, seen: &Observation) -> Decision {
    if stage < Stage::Installed {
        require(!seen.in_service, Step::Stop)?;
        require(!seen.is_running, Next::Wait("etcd to stop".into()))?;
        require(stage >= Stage::Rebuilt, Step::Rebuild)?;
        require(stage >= Stage::SetAside, Step::SetDataAside)?;
        return answer(Step::InstallData);
    }
    require(seen.in_service, Step::StartEtcd)?;
    let founded = seen.founded.as_ref().map_err(|cause| Next::Wait(format!("etcd to serve ({cause})")))?;
    let elsewhere = "etcd has started on other data than what was rebuilt";
    require(!founded.is_the_old_cluster, Next::Fail(elsewhere.into()))?;
    if let Some(alarm) = founded.stale_alarms.first() {
        return answer(Step::DisarmAlarm(*alarm));
    }
    // No other host rejoins before the note is there.
    if !founded.is_noted {
        let others = format!("{elsewhere}: its members are {}", text::list(&founded.members));
        require(founded.members.len() == 1, Next::Fail(others))?;
        return answer(Step::NoteRecovery);
    }
    require(!seen.api_server_is_off, Step::StartApiServer)?;
    answer(Next::Done)
}

/// What `--dry-run` prints: the steps, if each were to go well at once.
pub fn forecast(mut journal: Journal, mut seen: Observation, has_api_server: bool) -> Vec<Step> {
    let mut steps = Vec::new();
    while let Next::Do(step) = next(&journal, &seen) {
        assume(step, &mut journal, &mut seen);
        seen.api_server_is_off &= has_api_server;
        steps.push(step);
    }
    steps
}

pub(super) fn assume(step: Step, journal: &mut Journal, seen: &mut Observation) {
    match (step, &mut seen.founded) {
        (Step::Stop, _) => (seen.in_service, seen.is_running, seen.api_server_is_off) = (false, false, true),
        (Step::Rebuild, _) => journal.stage = Stage::Rebuilt,
        (Step::SetDataAside, _) => journal.stage = Stage::SetAside,
        (Step::InstallData, _) => journal.stage = Stage::Installed,
        (Step::StartEtcd, founded) => {
            *founded = Ok(Founded { members: vec![Member::default()], ..Founded::default() });
            (seen.in_service, seen.is_running) = (true, true);
        }
        (Step::DisarmAlarm(alarm), Ok(founded)) => founded.stale_alarms.retain(|it| *it != alarm),
        (Step::NoteRecovery, Ok(founded)) => founded.is_noted = true,
        (Step::StartApiServer, _) => seen.api_server_is_off = false,
        (_, Err(_)) => {}
    }
}

impl Step {
    pub fn describe(self, journal: &Journal) -> String {
        match (self, &journal.snapshot) {
            (Self::Stop, _) => "stop etcd and any API server on this host".into(),
            (Self::Rebuild, None) => "build a cluster of one member from a copy of its data".into(),
            (Self::Rebuild, Some(file)) => format!("build a cluster of one member from {}", file.display()),
            (Self::SetDataAside, _) => "set the old data aside".into(),
            (Self::InstallData, _) => "put the new data in its place".into(),
            (Self::StartEtcd, _) => "start etcd".into(),
            (Self::DisarmAlarm(alarm), _) => format!("disarm the {} alarm of {}", alarm.kind, alarm.member),
            (Self::NoteRecovery, _) => "note in etcd which members were left behind".into(),
            (Self::StartApiServer, _) => "start the API server".into(),
        }
    }
}

/// How far to raise `revision`, so that it is above any that a client has seen.
///
/// It follows the clock, one for each microsecond since 2026. A fixed amount would give the same revisions
/// again when a snapshot is restored twice.
pub fn revision_bump(revision: i64, now: SystemTime) -> u64 {
    const LEAST: u64 = 1_000_000_000;
    const YEAR_2026: Duration = Duration::from_secs(1_767_225_600);
    let since = now.duration_since(SystemTime::UNIX_EPOCH + YEAR_2026).unwrap_or_default();
    let by_the_clock = u64::try_from(since.as_micros()).unwrap_or_default();
    by_the_clock.saturating_sub(revision.unsigned_abs()).max(LEAST)
}
