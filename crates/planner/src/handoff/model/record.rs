//! The handoff's record in etcd: its phase, and what cannot be observed again. Plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{AgentStatus, Goal, Group, LegacyNode, Place, PlaceClaim, SnapshotCopy, Standby, Switch};
use crate::etcd::{ClusterId, Endpoint, Member, MemberId};
use crate::yaml;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Phase {
    Joining,
    Verified,
    Retiring,
    Switched,
    Returning,
    Removing,
    Complete,
    Aborting,
}

impl Phase {
    /// Whether `abort` can still bring the legacy cluster back.
    pub fn is_reversible(self) -> bool {
        !matches!(self, Self::Removing | Self::Complete)
    }

    /// Whether the handoff can still end either way.
    pub fn is_undecided(self) -> bool {
        self.is_reversible() && self != Self::Aborting
    }

    /// Whether the handoff can rest here, and machines join.
    pub fn is_a_hold(self) -> bool {
        matches!(self, Self::Verified | Self::Switched)
    }

    pub fn stops_the_legacy_side(self) -> bool {
        matches!(self, Self::Retiring | Self::Switched | Self::Removing)
    }
}

/// Tells one handoff from the next, also from the same machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AttemptId(pub u32);

/// The revision at which the record last changed. A change names the version that it replaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RecordVersion(pub i64);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
pub struct Record {
    pub format: u32,
    pub attempt: AttemptId,
    pub phase: Phase,
    pub cluster_id: ClusterId,
    /// RFC 3339.
    pub started_at: String,
    /// The oldest new machine, also once its place is free.
    pub new_node: NewNode,
    pub legacy: Legacy,
    pub saved: SavedObjects,
    /// The revision at which the members' data was last proven equal.
    pub verified_revision: Option<i64>,
    /// The snapshots that existed when `removing` began.
    pub snapshots: Vec<SnapshotCopy>,
    pub abort_reason: Option<String>,
    #[serde(default)]
    pub group: Group,
    /// `None` in a handoff that retires the legacy side without the vital signs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<Switch>,
    /// What the new machines keep stopped until the next switch, so that the legacy one is elected.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub stopped: BTreeSet<Standby>,
}

/// Format 1 is a handoff to one machine, without a group. It is read as format 2, and written back as that.
impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(stored: D) -> Result<Self, D::Error> {
        let mut record = Self::deserialize(stored)?;
        if record.format == 1 {
            let mut group = Group::begin(PlaceClaim::in_format_1(record.attempt), &record.new_node, 1);
            let is_proven = !matches!(record.phase, Phase::Joining | Phase::Aborting);
            group.places.iter_mut().for_each(|place| place.verified_in_format_1 = is_proven);
            (record.format, record.group) = (2, group);
        }
        Ok(record)
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(&Self { format: self.needed_format(), ..self.clone() }, serializer)
    }
}

impl Record {
    /// A release that does not know the format refuses the record, and so cannot half undo a handoff.
    pub fn needed_format(&self) -> u32 {
        let has_switched = self.switch.is_some() || !self.stopped.is_empty();
        if has_switched || self.group.goal() == Some(Goal::Switch) { 3 } else { 2 }
    }

    /// Whether the goal lies beyond where the handoff is.
    pub fn is_going_on(&self) -> bool {
        match self.group.goal() {
            Some(Goal::Finish) => true,
            Some(Goal::Switch) => self.phase != Phase::Switched,
            Some(Goal::Hold) | None => false,
        }
    }

    /// Whether `retiring` comes once the proofs hold.
    pub fn is_about_to_retire(&self) -> bool {
        matches!(self.phase, Phase::Joining | Phase::Verified)
            && self.is_going_on()
            && self.group.setback.is_none()
            && !self.awaits_the_legacy_side()
    }

    /// Whether the new side waits for the legacy API servers to be back.
    pub fn awaits_the_legacy_side(&self) -> bool {
        matches!(self.phase, Phase::Aborting | Phase::Returning)
            || self.group.places.iter().any(|place| place.leaving.is_some())
    }

    /// Where `retiring` and `switched` go back to.
    pub fn way_back(&self) -> Phase {
        if self.switch.is_some() { Phase::Returning } else { Phase::Verified }
    }

    pub(super) fn go_back(&mut self) {
        if matches!(self.phase, Phase::Retiring | Phase::Switched) {
            self.phase = self.way_back();
        }
    }

    /// Any setback ends `retiring`. A switched handoff stays so.
    pub(super) fn leave_retiring(&mut self) {
        if self.phase == Phase::Retiring {
            self.go_back();
        }
    }

    /// The place of a machine that made this claim in this attempt.
    pub fn place_in(&self, attempt: AttemptId, claim: PlaceClaim) -> Option<&Place> {
        self.group.place(claim.id).filter(|_| self.attempt == attempt)
    }

    /// Whether the machine in this place is to leave, alone or with all.
    pub fn dismisses(&self, place: &Place) -> bool {
        place.leaving.is_some() || self.phase == Phase::Aborting
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewNode {
    pub name: String,
    pub address: IpAddr,
    pub peer_urls: Vec<String>,
    pub client_url: Endpoint,
    pub api_port: u16,
    /// The new control-plane endpoint, as `HOST:PORT`.
    pub endpoint: Option<String>,
}

impl NewNode {
    pub fn api_server(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.api_port)
    }

    /// Its name, or its address.
    pub fn goes_by(&self, machine: &str) -> bool {
        self.name == machine || machine.parse() == Ok(self.address)
    }

    /// An operator can change a member's peer URLs, but only the member itself its name and client URLs.
    pub fn owns(&self, member: &Member) -> bool {
        let serves_here = |url: &String| url.parse().is_ok_and(|url: Endpoint| url == self.client_url);
        member.peer_urls.iter().any(|url| self.peer_urls.contains(url))
            || (member.name == self.name && member.client_urls.iter().any(serves_here))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Legacy {
    pub members: Vec<Member>,
    pub nodes: Vec<LegacyNode>,
    pub api_servers: Vec<SocketAddr>,
    /// `HOST:PORT`.
    pub endpoint: Option<String>,
    pub has_workers: bool,
    pub etcd_prefix: String,
}

impl Legacy {
    /// The name of the Node with this API server, or else its address.
    pub fn node_at(&self, api_server: SocketAddr) -> String {
        let node = self.nodes.iter().find(|node| node.addresses.contains(&api_server.ip()));
        node.map_or(api_server.to_string(), |node| node.name.clone())
    }

    pub fn has_member(&self, id: MemberId) -> bool {
        self.members.iter().any(|member| member.id == id)
    }

    /// Whether a member, under whatever ID, runs where the legacy side does.
    pub fn hosts(&self, member: &Member) -> bool {
        self.members.iter().any(|it| member.may_replace(it)) || self.nodes.iter().any(|it| it.hosts(member))
    }

    /// Takes in members that were added by hand, with their control planes. `now` is the cluster as it is.
    pub fn adopt(&mut self, adopted: &[Member], now: &Legacy) {
        let is_replaced =
            |old: &Member| !now.has_member(old.id) && adopted.iter().any(|it| it.may_replace(old));
        self.members.retain(|old| !is_replaced(old));
        self.members.extend_from_slice(adopted);
        for node in now.nodes.iter().filter(|node| adopted.iter().any(|member| node.hosts(member))) {
            match self.nodes.iter_mut().find(|old| old.name == node.name) {
                Some(old) => *old = node.clone(),
                None => self.nodes.push(node.clone()),
            }
            let is_missing =
                |it: &&SocketAddr| node.addresses.contains(&it.ip()) && !self.api_servers.contains(it);
            let missing: Vec<_> = now.api_servers.iter().filter(is_missing).collect();
            self.api_servers.extend(missing);
        }
    }
}

/// What `kubeadm init` overwrites or adds to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedObjects {
    pub config_maps: Vec<SavedConfigMap>,
    /// The names of the bootstrap tokens' Secrets. They hold no secret part.
    pub bootstrap_tokens: Vec<String>,
    /// The names of those that the kubeadm config asks for.
    pub requested_tokens: Vec<String>,
}

impl SavedObjects {
    /// A YAML entry of the ConfigMap `NAMESPACE/NAME`.
    pub fn document(&self, path: &str, key: &str) -> Option<yaml::Document> {
        let saved = self.config_maps.iter().find(|saved| saved.path() == path)?;
        yaml::parse_mapping(saved.contents.as_ref()?.data.get(key)?.as_bytes()).ok()
    }
}

impl SavedConfigMap {
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedConfigMap {
    pub namespace: String,
    pub name: String,
    /// `None` if there was no such ConfigMap.
    pub contents: Option<ConfigMapContents>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigMapContents {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub data: BTreeMap<String, String>,
}

impl LegacyNode {
    pub fn runs(&self, agent: &AgentStatus) -> bool {
        self.addresses.contains(&agent.api_server.ip()) || self.name == agent.node
    }

    pub fn hosts(&self, member: &Member) -> bool {
        let mut peers = member.peer_urls.iter().filter_map(|url| url.parse::<Endpoint>().ok()?.address());
        self.name == member.name || peers.any(|address| self.addresses.contains(&address))
    }
}
