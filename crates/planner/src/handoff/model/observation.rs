//! One observation of etcd and of this machine: all that the planner may know of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{AttemptId, NewNode, PlaceClaim, Probe, Record, Sides, Standby, StoredKeys};
use crate::etcd::membership::Membership;
use crate::etcd::{Alarm, Status, View};

#[derive(Debug, Clone)]
pub struct Observation {
    pub now: SystemTime,
    /// The cause, if no quorum answers.
    pub etcd: Result<EtcdState, String>,
    /// `None` unless this run holds the lock of a new machine.
    pub local: Option<Local>,
    /// `Ok` is yes, and an error says why not. They last for this observation only.
    pub answers: BTreeMap<Probe, Result<(), String>>,
}

impl Observation {
    pub fn with_quorum(&self) -> Option<&EtcdState> {
        self.etcd.as_ref().ok()
    }

    /// The record in etcd, which may be another handoff's.
    pub fn record(&self) -> Option<&Record> {
        self.with_quorum()?.keys.record.as_ref()
    }

    /// Whether the record is that of this machine's attempt, and has a place for it.
    pub fn is_recorded(&self) -> bool {
        let both = self.local.as_ref().zip(self.record());
        both.is_some_and(|(local, record)| record.place_in(local.attempt, local.claim).is_some())
    }

    /// A time in the future, as after a clock was set back, is never recent.
    pub fn is_recent(&self, then: SystemTime, limit: Duration) -> bool {
        self.now.duration_since(then).is_ok_and(|age| age < limit)
    }
}

/// What a quorum of etcd vouches for.
#[derive(Debug, Clone)]
pub struct EtcdState {
    pub view: View,
    /// What the leader had committed a moment ago. A member that has applied this has caught up.
    pub catch_up_index: Option<u64>,
    pub alarms: Vec<Alarm>,
    pub keys: StoredKeys,
}

impl EtcdState {
    pub fn membership(&self) -> Membership<'_> {
        Membership { view: &self.view, catch_up_index: self.catch_up_index }
    }

    pub fn sides(&self) -> Option<Sides<'_>> {
        Some(Sides { record: self.keys.record.as_ref()?, view: &self.view })
    }
}

/// The new machine on which this run takes place.
#[derive(Debug, Clone)]
pub struct Local {
    pub attempt: AttemptId,
    pub claim: PlaceClaim,
    pub node: NewNode,
    pub intent: Intent,
    /// Why this machine is going back, if it is.
    pub abort_reason: Option<String>,
    /// The record has named this machine, so if it no longer does, the machine was taken out.
    pub was_recorded: bool,
    pub rebooted: bool,
    /// When this machine's verified snapshot was written, if it is still whole on disk.
    pub snapshot_written: Option<SystemTime>,
    pub kubeadm: Kubeadm,
    pub kubeadm_blocked: bool,
    /// The kubeadm config and its patch are ready for the members as they are now.
    pub config_edited: bool,
    pub guardian_running: bool,
    /// Whatever etcd answers on this machine, in whichever cluster.
    pub etcd: Option<Status>,
    pub api_server_in_service: bool,
    /// An abort has moved the API server's manifest aside, or begun to.
    pub api_server_set_aside: bool,
    /// This attempt's etcd manifest or data is still in place.
    pub etcd_in_place: bool,
    pub standbys: Standbys,
}

#[derive(Debug, Clone, Default)]
pub struct Standbys {
    /// Those of [`Record::stopped`] that are in service here.
    pub to_stop: BTreeSet<Standby>,
    pub stopped: BTreeSet<Standby>,
}

/// Where a new machine means to go. It outlasts the run that chose it, and a reboot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Intent {
    Join,
    Hold,
    Finish,
    Abort,
    Completed,
    Aborted,
}

impl Intent {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Aborted)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kubeadm {
    NotSeen,
    Running,
    Exited,
}
