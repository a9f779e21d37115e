//! What `status` sees of etcd: from here if every member answers, else from a machine that is asked.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::errand::{Errand, Fate};
use crate::capi::SecretPurpose;
use crate::capi::gate::adopted::Adopted;
use crate::capi::gate::legacy_etcd::LegacyEtcd;
use crate::capi::gate::management::Management;
use crate::capi::gate::sight::Objects;
use crate::etcd::{Cluster, Endpoint, MemberId, View};
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::topology::Tolerance;
use crate::handoff::commands::status::{self, Surroundings};
use crate::handoff::model::group::{Aim, Setback};
use crate::handoff::model::history::History;
use crate::handoff::model::record::{AttemptId, NewNode, Phase};
use crate::handoff::model::request::{FORMAT, Order, Request};
use crate::kubeadm::cluster_config::extra_arg;
use crate::kubeadm::this_node::normal_prefix;
use crate::report::Report;

/// A firewall may drop every attempt.
const ETCD_TIMEOUT: Duration = Duration::from_secs(6);
const PICKUP_TIMEOUT: Duration = Duration::from_secs(6);
/// The fields that every command's JSON has.
const ENVELOPE: [&str; 10] =
    ["format", "command", "outcome", "seconds", "error", "refusals", "warnings", "advice", "steps", "waits"];

/// `status`'s JSON, as far as it is worded again here.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Survey {
    pub attempt: Option<AttemptId>,
    pub phase: Option<Phase>,
    pub started_at: Option<String>,
    pub goal: Option<Aim>,
    pub setback: Option<Setback>,
    pub new_node: Option<NewNode>,
    pub places: Vec<PlaceEntry>,
    pub members: Vec<MemberEntry>,
    pub alarms: Vec<AlarmEntry>,
    pub topology: Option<TopologyEntry>,
    pub endpoints: Vec<EndpointEntry>,
    pub retirers: Vec<String>,
    pub vanished_retirers: Vec<String>,
    pub stopped_retirers: Vec<String>,
    pub obstacle: Option<String>,
    pub legacy_endpoint: Option<String>,
    pub history: Option<History>,
    pub warnings: Vec<String>,
    /// The machine that was asked, if one was.
    #[serde(skip)]
    pub node: Option<String>,
    #[serde(skip)]
    pub fields: Map<String, Value>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PlaceEntry {
    pub place: usize,
    /// `None` if it is not taken.
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub state: SeatState,
    pub cause: Option<String>,
    pub is_silent: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SeatState {
    #[default]
    Closed,
    Open,
    Joining,
    Verified,
    Leaving,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberEntry {
    pub id: MemberId,
    pub name: String,
    pub role: String,
    pub peer_urls: Vec<String>,
    pub healthy: bool,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct AlarmEntry {
    pub member: MemberId,
    pub alarm: String,
}

#[derive(Debug, Clone, Deserialize)]
pub struct TopologyEntry {
    pub now: Tolerance,
}

#[derive(Debug, Clone, Deserialize, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointEntry {
    pub address: String,
    pub side: Side,
    pub leads_to: Vec<String>,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    #[strum(serialize = "legacy and new")]
    Both,
    #[strum(serialize = "legacy")]
    Legacy,
    #[strum(serialize = "new")]
    New,
}

impl Survey {
    pub fn of(mut fields: Map<String, Value>, node: Option<String>) -> Result<Self> {
        let survey = Self::deserialize(&fields).context("cannot read what `status` has printed")?;
        fields.retain(|field, _| !ENVELOPE.contains(&field.as_str()));
        Ok(Self { fields, node, ..survey })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Without the topology and the endpoints.
    Brief,
    Full,
}

pub struct Surveyor<'a> {
    management: &'a Management,
    /// The last time, only a machine could see every member.
    asks_first: Cell<bool>,
}

impl<'a> Surveyor<'a> {
    pub fn new(management: &'a Management) -> Self {
        Self { management, asks_first: Cell::new(false) }
    }

    /// Without `adopted` no machine is asked, as after a handoff, when none listens any more.
    pub async fn survey(&self, objects: &Objects, adopted: Option<&Adopted>, depth: Depth) -> Result<Survey> {
        let ask = async || self.ask(adopted.context("no machine takes requests now")?, depth).await;
        let mut not_asked = None;
        if self.asks_first.get() {
            match ask().await {
                Ok(survey) => return Ok(survey),
                Err(error) => not_asked = Some(error),
            }
        }
        self.asks_first.set(false);
        let view = match self.view(objects).await {
            Ok((view, cluster)) if view.statuses().count() == view.members.len() => {
                return self.look(view, &cluster, objects, depth).await;
            }
            partial => partial,
        };
        let asked = match not_asked {
            Some(error) => Err(error),
            None => ask().await.inspect(|_| self.asks_first.set(true)),
        };
        match (asked, view) {
            (Ok(survey), _) => Ok(survey),
            (Err(_), Ok((view, cluster))) => self.look(view, &cluster, objects, depth).await,
            (Err(error), Err(_)) => bail!("etcd does not answer from here, and {error:#}"),
        }
    }

    /// Through the legacy members while the gate is closed, and through the Machines.
    pub async fn view(&self, objects: &Objects) -> Result<(View, Cluster)> {
        let addresses = objects.machines.iter().flat_map(|machine| machine.addresses());
        let new = addresses.filter_map(|address| Some(Endpoint::at(address.parse().ok()?, 2379)));
        let legacy = LegacyEtcd::new(self.management, &[], objects).endpoints().to_vec();
        let endpoints =
            if objects.gate().is_some() { legacy.into_iter().chain(new).collect() } else { new.collect() };
        let mut cluster = LegacyEtcd::at(self.management, endpoints).cluster().await?;
        Ok((tokio::time::timeout(ETCD_TIMEOUT, cluster.view()).await??, cluster))
    }

    async fn look(&self, view: View, cluster: &Cluster, objects: &Objects, depth: Depth) -> Result<Survey> {
        let api =
            self.management.authority(SecretPurpose::Ca).await.ok().map(|ca| ApiAccess::ClusterCa(ca.into()));
        let flag = extra_arg(&objects.config_spec()["clusterConfiguration"]["apiServer"], "etcd-prefix");
        let surroundings =
            (depth == Depth::Full).then(|| Surroundings { api, etcd_prefix: normal_prefix(flag) });
        let report = Report::gathering();
        status::survey(view, cluster, surroundings, &report).await?;
        Survey::of(report.into_fields(), None)
    }

    pub async fn ask(&self, adopted: &Adopted, depth: Depth) -> Result<Survey> {
        let order = Order::Status { brief: depth == Depth::Brief };
        let request = Request { format: FORMAT, order, as_json: true, verbose: false };
        let errand = Errand::new(adopted, &request).await.context("no machine can be asked")?;
        let Fate::Answered { node, end } = errand.follow(PICKUP_TIMEOUT, false).await? else {
            bail!("no machine has picked up a request for its status")
        };
        errand.delete().await?;
        let fields: Map<_, _> = serde_json::from_str(&end.output).unwrap_or_default();
        if end.status != 0 {
            bail!(
                "`status` fails on {node}: {}",
                fields.get("error").and_then(Value::as_str).unwrap_or("it was refused")
            );
        }
        Survey::of(fields, Some(node))
    }
}
