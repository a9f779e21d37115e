//! All that the planner of one machine may know.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::reason::Check;
use super::record::{AttemptId, NewNode, Record, RecordVersion, Retirer};
use super::wait::Wait;
use crate::etcd::Hashes;
use crate::etcd::membership::Membership;
use crate::etcd::{Alarm, Status, View};

/// One look at the cluster and at this machine.
#[derive(Debug, Clone)]
pub struct Observation {
    /// The cause, if no quorum answers.
    pub etcd: Result<Shared, String>,
    /// `None` anywhere but on the first machine.
    pub local: Option<Local>,
    /// Answers to the planner's questions. They last for this observation only.
    pub probes: BTreeMap<Probe, Result<(), String>>,
}

/// What a quorum of etcd vouches for.
#[derive(Debug, Clone)]
pub struct Shared {
    pub view: View,
    /// What the leader had committed a moment ago. A member that has applied this has caught up.
    pub catch_up_index: Option<u64>,
    pub alarms: Vec<Alarm>,
    pub record: Option<(Record, RecordVersion)>,
    pub retirers: Vec<Retirer>,
    pub guardian_signed_in: bool,
}

impl Shared {
    pub fn membership(&self) -> Membership<'_> {
        Membership { view: &self.view, catch_up_index: self.catch_up_index }
    }
}

/// The first machine.
#[derive(Debug, Clone)]
pub struct Local {
    pub attempt: AttemptId,
    pub node: NewNode,
    pub intent: Intent,
    /// This attempt's record has been seen, so its absence means that the attempt was aborted.
    pub was_recorded: bool,
    pub rebooted: bool,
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
}

/// Where the first machine means to go. It outlasts the run that chose it, and a reboot.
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

/// A question that costs too much to ask in every observation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// The new member's peer port is open, though it may not serve clients yet.
    MemberListens,
    /// The local API server is ready, reads a Secret and has this machine's Node.
    LocalApiReady,
    LocalApiClosed,
    KubeadmConfigClean,
    EndpointLeadsHere,
    /// A legacy API server is ready at its own address.
    LegacyApiReady,
    EndpointLeadsElsewhere,
    /// The saved ConfigMaps are as they were, and nothing of the new node is left.
    ObjectsAsFound,
    ResultPublished,
}

/// What this run has established so far.
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// A verified snapshot is on disk and recent, or the operator wants none.
    pub fresh_snapshot: bool,
    pub hashes: Option<Hashes>,
    /// The waits whose deadline has passed, each with what it last saw.
    pub expired: BTreeMap<Wait, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum EndpointKind {
    /// A load balancer, which can lead to old and new API servers at once
    Balancer,
    /// A virtual IP, which moves here only after the legacy nodes let go of it
    Vip,
}

/// The operator's choices.
#[derive(Debug, Clone)]
pub struct Policy {
    pub endpoint_kind: EndpointKind,
    pub waived: BTreeSet<Check>,
}
