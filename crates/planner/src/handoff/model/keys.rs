//! The handoff's keys in etcd: the record, and what is stored beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::history::Entry;
use super::{AttemptId, ClaimId, KubeadmRun, Place, Record, RecordVersion, Setback};
use crate::etcd::{MemberId, Snapshot};
use crate::stored_format::Stored;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StoredKeys {
    pub record: Option<Record>,
    /// The record's version.
    pub version: Option<RecordVersion>,
    pub roster: Option<Roster>,
    pub found: Option<Baseline>,
    /// With the revision at which it closed.
    pub closed_admission: Option<(ClosedAdmission, i64)>,
    /// The legacy nodes' agents that are signed in.
    pub agents: Vec<AgentStatus>,
    /// With the revision at which it became the driver.
    pub driver: Option<(Driver, i64)>,
    /// The new machines whose guardians are signed in.
    pub guardians: BTreeSet<ClaimId>,
    /// Those of them whose release cannot read every record.
    pub outdated_guardians: BTreeSet<ClaimId>,
    /// The new machines on which etcd's disk is full, by name.
    pub full_disks: BTreeSet<String>,
    pub failures: Vec<FailedMachine>,
    /// The record has not changed since the latest failure.
    pub has_just_failed: bool,
    /// In the order of writing.
    pub log: Vec<Entry>,
}

impl StoredKeys {
    pub fn closed(&self) -> Option<&ClosedAdmission> {
        self.closed_admission.as_ref().map(|(closed, _)| closed)
    }

    /// What the first machine of the record's attempt found. The earliest release did not note it.
    pub fn found_by_this_attempt(&self) -> Option<&Baseline> {
        self.found.as_ref().filter(|found| self.record.as_ref().is_some_and(|it| it.attempt == found.attempt))
    }
}

/// Who must retire: every node that has signed in during this attempt. It outlasts their leases.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub format: u32,
    pub attempt: AttemptId,
    pub nodes: Vec<ArmedNode>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ArmedNode {
    pub node: String,
    pub api_server: SocketAddr,
    pub member: Option<MemberId>,
}

/// What the first machine found: mostly what an abort puts back, besides the record's saved objects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    pub format: u32,
    pub attempt: AttemptId,
    /// The roles and bindings that kubeadm names as its own, by `PLURAL/[NAMESPACE/]NAME`.
    pub access_rules: BTreeMap<String, Value>,
    /// The record of the complete handoff before this one.
    pub earlier_record: Option<Record>,
    /// The new machines' keepalived can hold the legacy endpoint, so a retiring node stops its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_over_keepalived: bool,
    /// Oldest first. Empty until the first run has ended, since the other fields say what that run began with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kubeadm_runs: Vec<KubeadmRun>,
}

/// The value of a guardian's leased key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardianStatus {
    pub node: String,
    pub is_disk_full: bool,
    /// The newest format of the record that it can read.
    #[serde(default)]
    pub reads_format: u32,
}

/// The value of the leased key of a legacy node's agent, which `retire --on-handoff` starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentStatus {
    pub format: u32,
    pub node: String,
    pub api_server: SocketAddr,
    /// The `retiring` record for which it has saved its snapshot. An answer to an earlier one does not count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved_for: Option<RecordVersion>,
    /// The record for which it has stopped.
    pub retired_for: Option<RecordVersion>,
    /// etcd's revision just after its API server last stopped, while that is stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<i64>,
    /// The record for which it has put everything back.
    pub returned_for: Option<RecordVersion>,
    pub snapshot: Option<Snapshot>,
    pub problem: Option<String>,
    /// A plain `retire` has stopped its API server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stopped_by_hand: bool,
    /// The node's stacked member.
    pub member: Option<MemberId>,
    /// The newest format of the record that it reads. An agent that knows only the first does not say.
    #[serde(default)]
    pub reads_format: u32,
    #[serde(default)]
    pub clients: Clients,
    /// Of the certificates that this node needs to keep its member, and to come back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_expiry: Option<Expiry>,
}

/// Who is connected to a legacy host, by address or by program.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Clients {
    /// At the host's own address, and not at a virtual IP.
    pub api_server: Vec<String>,
    /// Without the API servers, the members and this program.
    pub etcd: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Expiry {
    /// RFC 3339.
    pub at: String,
    pub certificate: String,
}

impl AgentStatus {
    /// Of an agent that has just signed in.
    pub fn new(node: String, api_server: SocketAddr, member: Option<MemberId>) -> Self {
        let (retired_for, returned_for, snapshot, problem, is_stopped_by_hand) = Default::default();
        let (saved_for, stopped_at, clients, first_expiry) = Default::default();
        let (format, reads_format) = (Self::FORMAT, Record::FORMAT);
        Self {
            format,
            node,
            api_server,
            saved_for,
            retired_for,
            stopped_at,
            returned_for,
            snapshot,
            problem,
            is_stopped_by_hand,
            member,
            reads_format,
            clients,
            first_expiry,
        }
    }

    /// An outdated agent keeps its lease, and so looks armed, but cannot read the record.
    pub fn is_outdated(&self) -> bool {
        self.reads_format < Record::FORMAT
    }
}

/// No handoff may begin, since `open-gate --retry` is deleting this Machine, or the handoff to it was aborted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClosedAdmission {
    pub format: u32,
    pub machine: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aborted_attempt: Option<AttemptId>,
}

impl ClosedAdmission {
    pub fn by_abort_of(record: &Record) -> Self {
        Self {
            format: Self::FORMAT,
            machine: record.new_node.name.clone(),
            aborted_attempt: Some(record.attempt),
        }
    }
}

/// Tells one process from another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RunId(pub u32);

/// The value of the driver's leased key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Driver {
    pub format: u32,
    pub run: RunId,
    pub node: String,
}

/// A machine that was refused, or has left.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedMachine {
    pub format: u32,
    pub name: String,
    pub address: Option<IpAddr>,
    pub cause: String,
    /// RFC 3339, by the clock of whoever noted it.
    pub at: String,
    /// The refusals of `prekubeadm`, each with its fix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refusals: Vec<Setback>,
}

impl FailedMachine {
    pub fn new(name: String, address: Option<IpAddr>, cause: String, at: String) -> Self {
        Self { format: Self::FORMAT, name, address, cause, at, refusals: Vec::new() }
    }

    /// `None` unless the machine in this place leaves for a reason of its own.
    pub fn in_place(place: &Place, at: String) -> Option<Self> {
        Some(Self::new(place.node.name.clone(), Some(place.node.address), place.leaving.clone()?, at))
    }
}
