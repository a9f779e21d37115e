//! etcd's status: read directly if every member is near and answers. Otherwise a machine is asked too.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clients::etcd::{Cluster, MemberId, View};
use clients::kubeadm::cluster_config::extra_arg;
use clients::kubeadm::this_node::normal_prefix;
use futures::FutureExt;
use planner::gate::Objects;
use planner::handoff::model::history::History;
use planner::handoff::model::request::{Request, RequestedCommand};
use planner::handoff::model::{AttemptId, Goal, NewNode, Phase, Setback};
use planner::stored_format::Stored;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::sync::Notify;

use super::request::{self, CommandOutcome, Reply, SentRequest};
use crate::capi::SecretPurpose;
use crate::capi::gate::etcd::Etcd;
use crate::capi::gate::management::Management;
use crate::capi::gate::workload::WorkloadCluster;
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::topology::Tolerance;
use crate::handoff::commands::status::{self, SurveyOptions};
use crate::handoff::commands::switch_status::{LegacyClients, SwitchStatus};
use crate::output::report::{ENVELOPE, Report};

const NOT_NEEDED: &str = "no machine had to be asked";
const CLAIM_TIMEOUT: Duration = Duration::from_secs(6);

/// The fields of the JSON of `status` that `status --cluster` displays. A machine answers a request with that JSON.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EtcdStatus {
    pub attempt: Option<AttemptId>,
    pub phase: Option<Phase>,
    pub started_at: Option<String>,
    pub goal: Option<Goal>,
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
    pub switch: Option<SwitchStatus>,
    pub legacy_clients: Vec<LegacyClients>,
    pub obstacle: Option<String>,
    pub legacy_endpoint: Option<String>,
    pub history: Option<History>,
    pub warnings: Vec<String>,
    /// The machine that was asked, if one was.
    #[serde(skip)]
    pub node: Option<String>,
    /// The whole JSON of `status`, without the `ENVELOPE` fields.
    #[serde(skip)]
    pub fields: Map<String, Value>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PlaceEntry {
    pub place: usize,
    /// The machine's name. `None` if the place is free.
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub state: PlaceState,
    pub cause: Option<String>,
    pub is_silent: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PlaceState {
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

impl EtcdStatus {
    pub fn of(mut fields: Map<String, Value>, node: Option<String>) -> Result<Self> {
        let status = Self::deserialize(&fields).context("cannot read what `status` has printed")?;
        fields.retain(|field, _| !ENVELOPE.contains(&field.as_str()));
        Ok(Self { fields, node, ..status })
    }

    /// The lines about a switch and the legacy hosts' clients, as `status` on a node has them.
    pub fn about_the_legacy_hosts(&self) -> Vec<String> {
        self.switch
            .iter()
            .flat_map(SwitchStatus::lines)
            .chain(LegacyClients::lines(&self.legacy_clients))
            .collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Without the topology and the endpoints.
    Brief,
    Full,
}

/// Without `workload`, no machine is asked. Machines stop taking requests once the handoff is complete.
pub async fn read(
    management: &Management,
    objects: &Objects,
    workload: Option<&WorkloadCluster>,
    depth: Depth,
) -> Result<EtcdStatus> {
    let (etcd, falls_short, is_whole) =
        (Etcd::of_both_sides(management, objects), Notify::new(), Notify::new());
    let from_here = async {
        let (view, cluster) = etcd.view().await.inspect_err(|_| falls_short.notify_one())?;
        let has_every_member = view.statuses().count() == view.members.len();
        (!has_every_member).then(|| falls_short.notify_one());
        let status = survey(management, (view, cluster), objects, depth).await;
        has_every_member.then(|| is_whole.notify_one());
        anyhow::Ok(status)
    };
    let from_a_machine = async {
        let workload = workload.context("no machine takes requests now")?;
        if etcd.is_near().await {
            tokio::select! {
                () = falls_short.notified() => {}
                () = is_whole.notified() => bail!(NOT_NEEDED),
            }
        }
        ask_a_machine(workload, depth, is_whole.notified()).await
    };
    // A machine's answer ends both at once.
    let from_a_machine = from_a_machine.map(|answer| answer.map(Box::new).map_or_else(Ok, Err));
    match futures::try_join!(from_here.map(Ok), from_a_machine) {
        Err(answer) => Ok(*answer),
        Ok((Ok(from_here), _)) => from_here,
        Ok((Err(_), error)) => bail!("etcd does not answer from here, and {error:#}"),
    }
}

async fn survey(
    management: &Management,
    (view, cluster): (View, Cluster),
    objects: &Objects,
    depth: Depth,
) -> Result<EtcdStatus> {
    let api = management.authority(SecretPurpose::Ca).await.ok().map(|ca| ApiAccess::ClusterCa(ca.into()));
    let api_server = &objects.control_plane.spec.kubeadm_config_spec["clusterConfiguration"]["apiServer"];
    let etcd_prefix = normal_prefix(extra_arg(api_server, "etcd-prefix"));
    let (options, report) =
        ((depth == Depth::Full).then_some(SurveyOptions { api, etcd_prefix }), Report::gathering());
    status::survey(view, &cluster, options, &report).await?;
    EtcdStatus::of(report.into_fields(), None)
}

/// The request is withdrawn if `is_needless` ends first.
pub async fn ask_a_machine(
    workload: &WorkloadCluster,
    depth: Depth,
    is_needless: impl Future<Output = ()>,
) -> Result<EtcdStatus> {
    let command = RequestedCommand::Status { brief: depth == Depth::Brief };
    let request = Request { format: Request::FORMAT, command, as_json: true, verbose: false };
    let sent = SentRequest::send(workload, &request::random_name()?, &request)
        .await
        .context("no machine can be asked")?;
    let reply = tokio::select! {
        reply = sent.follow(workload, CLAIM_TIMEOUT, false) => reply?,
        () = is_needless => return sent.delete(workload).await.and(Err(anyhow!(NOT_NEEDED))),
    };
    let Reply::Answered { node, end } = reply else {
        bail!("no machine has picked up a request for its status")
    };
    sent.delete(workload).await?;
    if end.status != 0 {
        let CommandOutcome { error, .. } = serde_json::from_str(&end.output).unwrap_or_default();
        bail!("`status` fails on {node}: {}", error.as_deref().unwrap_or("it was refused"));
    }
    EtcdStatus::of(serde_json::from_str(&end.output).unwrap_or_default(), Some(node))
}
