//! What is stored beside the record, under keys of its own: an older agent that rewrites the record
//! drops the fields that it does not know.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record::{AttemptId, Record, Retirer};
use crate::etcd::MemberId;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Annex {
    pub roster: Option<Roster>,
    pub found: Option<Found>,
    pub closed_admission: Option<ClosedAdmission>,
    /// The stacked member of each retirer that names one, by its API server.
    pub retirers_members: BTreeMap<SocketAddr, MemberId>,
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

/// What an abort puts back, besides the record's saved objects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    pub format: u32,
    pub attempt: AttemptId,
    /// The roles and bindings that kubeadm names as its own, by `PLURAL/[NAMESPACE/]NAME`.
    pub access_rules: BTreeMap<String, Value>,
    /// The record of the complete handoff before this one.
    pub earlier_record: Option<Record>,
}

/// The value of a retirer's leased key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Word {
    #[serde(flatten)]
    pub retirer: Retirer,
    pub member: Option<MemberId>,
}

/// No handoff may begin, since `open-gate --retry` is deleting this Machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClosedAdmission {
    pub format: u32,
    pub machine: String,
}
