//! What a completed handoff publishes as the ConfigMap `kube-system/etcd-handoff`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::etcd::snapshot::Snapshot;
use crate::etcd::{ClusterId, Member, MemberId};
use crate::kube::Resource;
use crate::stored_format;

pub const FORMAT: u32 = 1;
/// That of a handoff to several machines.
pub const NEWEST_FORMAT: u32 = 2;
pub const NAME: &str = "etcd-handoff";
pub const NAMESPACE: &str = "kube-system";
const KEY: &str = "result.json";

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

/// The ConfigMap's contents, in either format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FullResult {
    #[serde(flatten)]
    pub result: HandoffResult,
    /// Empty in format 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machines: Vec<NewMember>,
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
    pub fn address() -> Resource {
        Resource::new("v1", "configmaps").within(NAMESPACE).named(NAME)
    }

    pub fn from_config_map(config_map: &Value) -> Result<Self> {
        decode(config_map, FORMAT)
    }

    pub fn to_config_map(&self) -> Result<Value> {
        FullResult { result: self.clone(), machines: Vec::new() }.to_config_map()
    }
}

impl FullResult {
    pub fn from_config_map(config_map: &Value) -> Result<Self> {
        decode(config_map, NEWEST_FORMAT)
    }

    pub fn to_config_map(&self) -> Result<Value> {
        Ok(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": NAME, "namespace": NAMESPACE},
            "data": {KEY: serde_json::to_string_pretty(self)?},
        }))
    }

    /// Every machine that etcd was handed to, in either format.
    pub fn members(&self) -> Vec<NewMember> {
        let HandoffResult { node_name, node_address, member_id, .. } = self.result.clone();
        match self.machines.is_empty() {
            true => vec![NewMember { place: 1, node_name, node_address, member_id }],
            false => self.machines.clone(),
        }
    }
}

fn decode<T: serde::de::DeserializeOwned>(config_map: &Value, newest: u32) -> Result<T> {
    let what = format!("the ConfigMap {NAMESPACE}/{NAME}");
    let text = config_map["data"][KEY].as_str().with_context(|| format!("{what} has no {KEY}"))?;
    stored_format::decode(text.as_bytes(), newest, &what)
}
