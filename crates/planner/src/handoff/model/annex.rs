//! What is stored beside the record, under keys of its own: an older agent that rewrites the record
//! drops the fields that it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::group::{ClaimId, Driver, FailedMachine, FullRecord, Group, PlaceClaim};
use super::history::Entry;
use super::kubeadm_run::KubeadmRun;
use super::record::{AttemptId, FORMAT, Record, Retirer};
use crate::etcd::MemberId;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Annex {
    pub roster: Option<Roster>,
    pub found: Option<Found>,
    /// With the revision at which it closed.
    pub closed_admission: Option<(ClosedAdmission, i64)>,
    /// The stacked member of each retirer that names one, by its API server.
    pub retirers_members: BTreeMap<SocketAddr, MemberId>,
    /// The nodes whose agents cannot read the record of a handoff to several machines.
    pub outdated_agents: Vec<String>,
    /// The rest of such a record.
    pub group: Option<Group>,
    /// With the revision at which it took the lead.
    pub driver: Option<(Driver, i64)>,
    /// Those of its machines whose guardians are signed in.
    pub guardians: BTreeSet<ClaimId>,
    /// The new machines on which etcd's disk is full, by name.
    pub full_disks: BTreeSet<String>,
    pub failures: Vec<FailedMachine>,
    /// The record has not changed since the latest of them.
    pub has_just_failed: bool,
    /// In the order of writing.
    pub log: Vec<Entry>,
}

impl Annex {
    /// Whether the record has a place for this seat. One of a single machine needs none.
    pub fn seats(&self, seat: Option<PlaceClaim>) -> bool {
        seat.is_none_or(|seat| self.group.as_ref().is_some_and(|group| group.place(seat.claim).is_some()))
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
pub struct Found {
    pub format: u32,
    pub attempt: AttemptId,
    /// The roles and bindings that kubeadm names as its own, by `PLURAL/[NAMESPACE/]NAME`.
    pub access_rules: BTreeMap<String, Value>,
    /// The record of the complete handoff before this one.
    pub earlier_record: Option<FullRecord>,
    /// The new machines' keepalived can hold the legacy endpoint, so a retiring node stops its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_over_keepalived: bool,
    /// Oldest first. Until the first has ended there is none, since the rest says what that began with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kubeadm_runs: Vec<KubeadmRun>,
}

/// The value of a guardian's leased key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardianStatus {
    pub node: String,
    pub is_disk_full: bool,
}

/// The value of a retirer's leased key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Word {
    #[serde(flatten)]
    pub retirer: Retirer,
    pub member: Option<MemberId>,
    /// The newest format of the record that it reads. An agent that knows only the first does not say.
    #[serde(default)]
    pub reads_format: u32,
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
        Self { format: FORMAT, machine: record.new_node.name.clone(), aborted_attempt: Some(record.attempt) }
    }
}
