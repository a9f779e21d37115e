//! What `status` and `switch` say of a switch, and of who still uses the legacy hosts.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use planner::handoff::model::{AgentStatus, Clients, Reading, Record, RequestCounts, Switch, Watch};
use planner::handoff::plan::signs::Signs;
use planner::text;
use serde::{Deserialize, Serialize};

use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::signs::{self, requests};

const API_TIMEOUT: Duration = Duration::from_secs(5);
const A_LEADER_RENEWS_WITHIN: Duration = Duration::from_millis(2500);
const MOST_NAMED: usize = 10;

/// The JSON field `switch`, while the handoff is switched.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SwitchStatus {
    since: Option<String>,
    /// What was skipped, or failing before the switch.
    excused: Vec<String>,
    /// `None` if the signs were not read.
    failing: Option<Vec<FailingSign>>,
    nodes: Option<usize>,
    leases: Option<usize>,
    /// Why the signs could not be read.
    error: Option<String>,
    requests: Option<Requests>,
    first_expiry: Option<FirstExpiry>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct FailingSign {
    subject: String,
    cause: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Requests {
    /// By the new API servers, since the switch.
    now: RequestCounts,
    /// By the legacy ones, from their start to the switch.
    before: RequestCounts,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct FirstExpiry {
    at: String,
    certificate: String,
    node: String,
}

/// An entry of the JSON field `legacyClients`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LegacyClients {
    node: String,
    #[serde(flatten)]
    clients: Clients,
}

impl SwitchStatus {
    /// The part that etcd has.
    pub fn of(switch: &Switch, agents: &[AgentStatus]) -> Self {
        let expiries =
            agents.iter().filter_map(|agent| Some((agent.first_expiry.clone()?, agent.node.clone())));
        Self {
            since: switch.proven_at.clone(),
            excused: switch.excused.iter().map(ToString::to_string).collect(),
            first_expiry: expiries.min().map(|(it, node)| FirstExpiry {
                at: it.at,
                certificate: it.certificate,
                node,
            }),
            ..Self::default()
        }
    }

    /// Adds what the new API servers say now.
    pub async fn read(&mut self, switch: &Switch, record: &Record, access: Option<&ApiAccess>) {
        let servers: Vec<SocketAddr> = record.group.verified().map(|place| place.node.api_server()).collect();
        let clients = access.map(|access| access.clients(&servers, API_TIMEOUT)).unwrap_or_default();
        let read = async {
            let api = api::first_ready(&clients).await.context("no new API server is ready")?;
            watch(&api, record).await
        };
        let (watch, counts) = futures::join!(read, requests::count(servers.into_iter().zip(clients.clone())));
        match watch {
            Ok(watch) => {
                self.judge(&Signs { watch: &watch, record, skipped: record.group.skipped(), proof: None })
            }
            Err(error) => self.error = Some(format!("{error:#}")),
        }
        let now = counts.iter().map(|(address, counts)| counts.since(switch.requests.get(address)));
        let before =
            record.legacy.api_servers.iter().filter_map(|address| switch.requests.get(address).copied());
        self.requests = (!counts.is_empty())
            .then(|| Requests { now: RequestCounts::sum(now), before: RequestCounts::sum(before) });
    }

    pub fn drop_the_requests(&mut self) {
        self.requests = None;
    }

    fn judge(&mut self, signs: &Signs) {
        let failing = signs.failing_now().into_iter();
        self.failing = Some(
            failing.map(|it| FailingSign { subject: it.subject.to_string(), cause: it.cause }).collect(),
        );
        let (nodes, leases) = signs.counts();
        (self.nodes, self.leases) = (Some(nodes), Some(leases));
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.since.iter().map(|since| format!("Switched:  since {since}")));
        lines.extend(self.error.iter().map(|error| format!("Signs:     unknown: {error}")));
        lines.extend(self.failing.iter().map(|failing| match &failing[..] {
            [] => {
                let [nodes, leases] = [self.nodes, self.leases].map(Option::unwrap_or_default);
                format!(
                    "Signs:     none fails, of {} and {}",
                    text::count(nodes, "Node"),
                    text::count(leases, "other Lease")
                )
            }
            _ => {
                let described = failing.iter().map(|it| format!("{} {}", it.subject, it.cause));
                format!("Signs:     FAILING: {}", text::first(described, MOST_NAMED, "; "))
            }
        }));
        if !self.excused.is_empty() {
            lines.push(format!(
                "           skipped, or failing before the switch: {}",
                text::first(&self.excused, MOST_NAMED, ", ")
            ));
        }
        if let Some(Requests { now, before }) = &self.requests {
            lines.push(format!("Requests:  {now} since the switch"));
            lines.push(format!("           {before} before it"));
        }
        let expiry = self.first_expiry.as_ref().map(|FirstExpiry { at, certificate, node }| {
            format!(" The first of their certificates expires at {at}: {certificate}, as {node} has it.")
        });
        lines.push(format!(
            "Keep the legacy hosts on: their etcd members still vote.{}",
            expiry.unwrap_or_default()
        ));
        lines
    }
}

async fn watch(api: &clients::kube::Client, record: &Record) -> Result<Watch> {
    let newest = |reading: &Reading| reading.leases.iter().map(|(_, lease)| lease.written_at).max();
    let mut watch = Watch::default();
    let first = signs::read(api, record, &watch).await?;
    let (at_first, now) = (newest(&first), SystemTime::now());
    watch.saw(first, at_first.map_or(now, |newest| newest.max(now)));
    // Only a second reading tells whether a silent Node is being deleted, or this machine's clock is ahead.
    if watch.late_nodes().next().is_some() {
        tokio::time::sleep(A_LEADER_RENEWS_WITHIN).await;
        let second = signs::read(api, record, &watch).await?;
        let by_api_server = newest(&second).filter(|it| Some(*it) > at_first);
        watch.saw(second, by_api_server.unwrap_or(watch.read_at));
    }
    Ok(watch)
}

impl LegacyClients {
    pub fn of(agents: &[AgentStatus]) -> Vec<Self> {
        agents.iter().map(|agent| Self { node: agent.node.clone(), clients: agent.clients.clone() }).collect()
    }

    pub fn lines(all: &[Self]) -> Vec<String> {
        let line = |what: &str, node: &str, names: &[String]| {
            (!names.is_empty()).then(|| format!("Clients:   {what} {node}: {}", text::list(names)))
        };
        let of_api = all.iter().filter_map(|it| {
            line("of the API server at the own address of", &it.node, &it.clients.api_server)
        });
        let of_etcd = all.iter().filter_map(|it| {
            line("of the legacy etcd, besides API servers, seen on", &it.node, &it.clients.etcd)
        });
        of_api.chain(of_etcd).collect()
    }
}
