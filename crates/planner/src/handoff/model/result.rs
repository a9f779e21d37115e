//! What a completed handoff publishes as the ConfigMap `kube-system/etcd-handoff`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::history::History;
use crate::etcd::Snapshot;
use crate::etcd::{ClusterId, Member, MemberId};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HandoffResult {
    pub format: u32,
    pub cluster_id: ClusterId,
    /// RFC 3339.
    pub completed_at: String,
    /// The first machine: its Node's name, which is also its member's.
    pub node_name: String,
    pub node_address: IpAddr,
    pub member_id: MemberId,
    pub removed_members: Vec<Member>,
    /// The legacy control planes.
    pub legacy_nodes: Vec<LegacyNode>,
    /// `HOST:PORT`, if the legacy cluster had a shared endpoint.
    pub legacy_endpoint: Option<String>,
    /// The revision at which the members' data was proven equal.
    pub verified_revision: Option<i64>,
    pub snapshots: Vec<SnapshotCopy>,
    /// Empty in format 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machines: Vec<NewMember>,
    /// An earlier release's result has neither this nor the workers.
    #[serde(flatten)]
    pub history: Option<History>,
    /// The UIDs of the Nodes that were no control planes when the handoff completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub legacy_workers: Option<Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LegacyNode {
    pub name: String,
    /// A later Node of the same name is another machine.
    pub uid: String,
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotCopy {
    pub node: String,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewMember {
    pub place: usize,
    pub node_name: String,
    pub node_address: IpAddr,
    pub member_id: MemberId,
}

impl HandoffResult {
    /// Scripts that read the result of a handoff to one machine expect this, and no list of machines.
    pub const FORMAT_FOR_ONE_MACHINE: u32 = 1;

    /// Every machine that etcd was handed to, in either format.
    pub fn members(&self) -> Vec<NewMember> {
        let Self { node_name, node_address, member_id, .. } = self.clone();
        match self.machines.is_empty() {
            true => vec![NewMember { place: 1, node_name, node_address, member_id }],
            false => self.machines.clone(),
        }
    }
}
