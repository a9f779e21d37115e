//! Observing, planning and executing on a legacy control plane, for `retire` and its agent.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clients::etcd::membership::CommitHistory;
use clients::etcd::{Cluster, Connection, Snapshot, snapshot};
use clients::kubeadm::PKI;
use clients::network;
use planner::handoff::model::{
    NoQuorum, NodeCommand, NodeNext, NodeObservation, NodeProbe, NodeRunState, NodeStep, PublishedResult,
    Standby,
};
use planner::handoff::plan::{details, legacy_node};

use super::{log, signs};
use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::retire_lock::RetireLock;
use crate::handoff::cluster::store::{self, Precondition};
use crate::handoff::cluster::{observe, published};
use crate::handoff::machine::legacy_node::{LegacyNode, Retirement};
use crate::node::keepalived;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::output::report::{self, Report};

const API_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub etcd_prefix: String,
    /// `None` with `--no-snapshot`.
    pub snapshot_directory: Option<PathBuf>,
    pub drains: bool,
    pub agent_arguments: Vec<OsString>,
}

pub struct NodeRun<'a> {
    pub report: &'a Report,
    pub command: NodeCommand,
    pub node: &'a LegacyNode,
    pub cluster: Cluster,
    pub settings: Settings,
    pub state: NodeRunState,
    /// The latest snapshot that this run has saved.
    pub snapshot: Option<Snapshot>,
    pub retire_lock: Option<RetireLock>,
}

impl NodeRun<'_> {
    pub async fn observe(&mut self) -> Result<NodeObservation> {
        let etcd = observe::at_etcd(&mut self.cluster, &mut CommitHistory::default()).await?;
        let etcd = etcd.map_err(|lack| match lack.view {
            Some(_) => NoQuorum { cause: format!("etcd has no quorum: {}", lack.cause), ..lack },
            None => lack,
        });
        Ok(NodeObservation::new(SystemTime::now(), etcd, self.node.observe()?))
    }

    async fn result(&self) -> Option<PublishedResult> {
        // One connection is enough for the agent, which asks again in a moment.
        let connections = if self.command == NodeCommand::Agent { 1 } else { published::ENOUGH_CONNECTIONS };
        let found = published::find(connections, &self.cluster).await?;
        if !legacy_node::details::counts(&found, &self.state) {
            self.report.warn(
                "ignoring the ConfigMap kube-system/etcd-handoff, which is not signed; if an earlier release has \
                 completed the handoff, run `etcd-handoff retire --skip-check unsigned-result`",
            );
        }
        Some(found)
    }

    /// Plans until the planner has no more questions.
    pub async fn decide(&mut self, observation: &mut NodeObservation) -> NodeNext {
        let to_answer = |answer: Result<()>| answer.map_err(|error| format!("{error:#}"));
        self.state.saw(observation);
        loop {
            match legacy_node::plan(
                self.command,
                observation,
                &self.state,
                self.settings.snapshot_directory.is_some(),
            ) {
                NodeNext::Ask(NodeProbe::PublishedResult) => {
                    observation.published = Some(self.result().await)
                }
                NodeNext::Ask(NodeProbe::NewApiServerReady) => {
                    let answer = to_answer(require_one_ready(&new_api_servers(observation)).await);
                    self.state.saw_new_api_server(answer, observation);
                }
                NodeNext::Ask(NodeProbe::OtherApiServerReady) => {
                    observation.other_api_server =
                        Some(to_answer(self.require_another_api_server(observation).await));
                }
                NodeNext::Ask(NodeProbe::TurnStands) => {
                    observation.turn = Some(to_answer(self.renew_lock().await))
                }
                NodeNext::Skip(refusal) => {
                    self.report.warn(report::skipping(&refusal));
                    self.state.warned = true;
                }
                next => return next,
            }
        }
    }

    /// The member that gave the observation.
    pub fn source(&self, observation: &NodeObservation) -> Result<Connection> {
        self.cluster.member(observation.etcd.as_ref().ok().context("etcd has no quorum")?.view.source)
    }

    async fn renew_lock(&self) -> Result<()> {
        self.retire_lock.as_ref().context("it was never taken")?.renew().await
    }

    async fn require_another_api_server(&self, observation: &NodeObservation) -> Result<()> {
        let etcd = self.source(observation)?;
        let access = ApiAccess::find(PKI.as_ref())?;
        let mut others =
            LegacyCluster::read(etcd, &self.settings.etcd_prefix, Some(&access)).await?.api_addresses;
        others.retain(|address| {
            *address != self.node.api_server && !new_api_servers(observation).contains(address)
        });
        require_one_ready(&others).await
    }

    async fn stops_keepalived(&self, observation: &NodeObservation) -> Result<bool> {
        let endpoint = legacy_node::details::endpoint_taken_over(observation)
            .and_then(|it| network::host_and_port(it, 0));
        let Some((host, _)) = endpoint.filter(|_| keepalived::is_in_service().unwrap_or(false)) else {
            return Ok(false);
        };
        let holds_only_that = keepalived::holds_only(&host).await?;
        if !holds_only_that {
            self.report.warn(format!(
                "keepalived stays on, since it is not for {host} alone; take that address out of its config"
            ));
        }
        Ok(holds_only_that)
    }

    async fn shared_endpoint(&self, observation: &NodeObservation) -> Option<String> {
        let shared = observation.etcd.as_ref().ok()?;
        if let Some(record) = &shared.keys.record {
            return record.legacy.endpoint.clone().or(record.new_node.endpoint.clone());
        }
        let etcd = self.cluster.member(shared.view.source).ok()?;
        let legacy = LegacyCluster::read(etcd, &self.settings.etcd_prefix, None).await.ok()?;
        legacy.endpoint().as_ref().map(network::authority)
    }

    pub async fn execute(&mut self, step: NodeStep, observation: &NodeObservation) -> Result<()> {
        let shared = || observation.etcd.as_ref().ok().context("etcd has no quorum");
        match step {
            NodeStep::TakeTurn => self.retire_lock = Some(RetireLock::take(self.source(observation)?).await?),
            NodeStep::StartAgent => Service::Retire.start(&self.settings.agent_arguments).await?,
            NodeStep::StopAgent => {
                Service::Retire.uninstall()?;
                Lock::take(&Service::Retire.to_string(), lock::TIMEOUT).await?;
            }
            NodeStep::SaveSnapshot => {
                let directory =
                    self.settings.snapshot_directory.as_ref().context("snapshots are turned off")?;
                let source = details::snapshot_source(&shared()?.view, |view| {
                    Some(view.member.id) == observation.node.member
                });
                snapshot::require_room(directory, shared()?.view.largest_db_bytes())?;
                let saved = snapshot::save_in(&self.cluster.member(source)?, directory).await?;
                tracing::info!(path = %saved.path.display(), sha256 = saved.sha256, "saved {saved}");
                self.snapshot = Some(saved);
            }
            NodeStep::StopServing => {
                let retirement = Retirement {
                    by_hand: self.command != NodeCommand::Agent,
                    was_armed: legacy_node::details::forestalls_the_agent(observation, &self.state),
                    drains: self.settings.drains,
                    stops_keepalived: self.stops_keepalived(observation).await?,
                    endpoint: self.shared_endpoint(observation).await,
                };
                self.node.stop_serving(&retirement).await?;
                let new = new_api_servers(observation);
                let api = api::first_ready_at(&new, PKI.as_ref(), API_TIMEOUT);
                signs::release_leases(api, Standby::CONTROLLERS.into_iter()).await
            }
            NodeStep::Resume => self.node.resume().await?,
            NodeStep::CallOff => {
                let held = legacy_node::details::called_off(observation, &self.node.name)
                    .context("there is no record")?;
                tracing::warn!("calling the retirement off, so that the legacy API servers serve");
                let etcd = self.source(observation)?;
                let expected = Precondition { record: observation.version(), ..Precondition::default() };
                let (attempt, node) = (held.attempt, self.node.name.clone());
                let entry = log::entry(attempt, node, Some(held.phase), Default::default());
                match store::replace(&etcd, expected, &held, vec![store::logged(&entry)?]).await {
                    // The record has changed, and the next observation shows how.
                    Err(error) if error.is::<store::Conflict>() => return Ok(()),
                    written => written?,
                }
            }
            NodeStep::Leave => {
                self.node.stop_etcd()?;
                self.node.give_up_a_dead_address().await?;
                Service::Retire.uninstall()?;
                tracing::info!("this control plane is retired for good; any etcd data on it stays");
            }
        }
        self.state.did(step, observation);
        clients::crash_point::after(&format!("retire-{}", <&str>::from(step)));
        Ok(())
    }
}

fn new_api_servers(observation: &NodeObservation) -> Vec<SocketAddr> {
    observation.new_nodes().iter().map(|node| node.api_server()).collect()
}

async fn require_one_ready(api_servers: &[SocketAddr]) -> Result<()> {
    api::first_ready_at(api_servers, PKI.as_ref(), API_TIMEOUT).await.map(drop)
}
