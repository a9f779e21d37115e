//! The loop's parts on a legacy control plane, for `retire` and for its agent.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::logbook;
use crate::etcd::Cluster;
use crate::etcd::membership::CommitHistory;
use crate::etcd::{Snapshot, snapshot};
use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::look;
use crate::handoff::cluster::published::{self, Found};
use crate::handoff::cluster::store::{self, Seen};
use crate::handoff::cluster::turn::Turn;
use crate::handoff::machine::legacy_node::{LegacyNode, Retirement};
use crate::handoff::model::group::FullRecord;
use crate::handoff::model::legacy_node::{
    NoQuorum, NodeAction, NodeCommand, NodeFacts, NodeNext, NodeProgress, NodeQuestion,
};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::result::HandoffResult;
use crate::handoff::plan::cluster::details;
use crate::handoff::plan::legacy_node;
use crate::kubeadm::PKI;
use crate::network;
use crate::node::keepalived;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::report::Report;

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
    pub progress: NodeProgress,
    /// The latest that this run has saved.
    pub snapshot: Option<Snapshot>,
    pub turn: Option<Turn>,
}

impl NodeRun<'_> {
    pub async fn observe(&mut self) -> Result<NodeFacts> {
        let etcd = look::at_etcd(&mut self.cluster, &mut CommitHistory::default()).await?;
        let group = etcd.as_ref().ok().and_then(|(_, annex)| annex.group.clone());
        let etcd = etcd.map(|(shared, _)| shared).map_err(|lack| match lack.view {
            Some(_) => NoQuorum { cause: format!("etcd has no quorum: {}", lack.cause), ..lack },
            None => lack,
        });
        Ok(NodeFacts { group, ..NodeFacts::new(SystemTime::now(), etcd, self.node.observe()?) })
    }

    async fn result(&self) -> Option<HandoffResult> {
        // The agent asks again in a moment.
        let connections = if self.command == NodeCommand::Agent { 1 } else { published::ENOUGH_CONNECTIONS };
        match published::find(connections, &self.cluster).await? {
            Found::Proven(found) => Some(found),
            Found::Unconfirmed(found) if self.progress.waived.contains(&Check::UnsignedResult) => Some(found),
            Found::Unconfirmed(_) => {
                self.report.warn(
                    "ignoring the ConfigMap kube-system/etcd-handoff, which is not signed; if an earlier release has \
                     completed the handoff, run `etcd-handoff retire --skip-check unsigned-result`",
                );
                None
            }
        }
    }

    /// Plans until the planner has no more questions.
    pub async fn decide(&mut self, facts: &mut NodeFacts) -> NodeNext {
        let plainly = |answer: Result<()>| answer.map_err(|error| format!("{error:#}"));
        self.progress.saw(facts);
        loop {
            match legacy_node::plan(
                self.command,
                facts,
                &self.progress,
                self.settings.snapshot_directory.is_some(),
            ) {
                NodeNext::Look(NodeQuestion::PublishedResult) => facts.published = Some(self.result().await),
                NodeNext::Look(NodeQuestion::NewApiServerReady) => {
                    let answer = plainly(require_one_ready(&new_api_servers(facts)).await);
                    self.progress.saw_new_api_server(answer, facts);
                }
                NodeNext::Look(NodeQuestion::OtherApiServerReady) => {
                    facts.other_api_server = Some(plainly(self.require_another_api_server(facts).await));
                }
                NodeNext::Look(NodeQuestion::TurnStands) => {
                    facts.turn = Some(plainly(self.renew_turn().await))
                }
                NodeNext::Skip(refusal) => {
                    self.report.warn(format!("skipping the check {}: {}", refusal.name(), refusal.observed));
                    self.progress.warned = true;
                }
                next => return next,
            }
        }
    }

    async fn renew_turn(&self) -> Result<()> {
        self.turn.as_ref().context("it was never taken")?.renew().await
    }

    async fn require_another_api_server(&self, facts: &NodeFacts) -> Result<()> {
        let etcd =
            self.cluster.member(facts.etcd.as_ref().ok().context("etcd has no quorum")?.view.source)?;
        let access = ApiAccess::find(PKI.as_ref())?;
        let mut others =
            LegacyCluster::read(etcd, &self.settings.etcd_prefix, Some(&access)).await?.api_addresses;
        others
            .retain(|address| *address != self.node.api_server && !new_api_servers(facts).contains(address));
        require_one_ready(&others).await
    }

    async fn is_keepalived_taken_over(&self, facts: &NodeFacts) -> Result<bool> {
        let Some(shared) = facts.etcd.as_ref().ok().filter(|_| keepalived::is_in_service().unwrap_or(false))
        else {
            return Ok(false);
        };
        let (stored, annex) = store::read_with_annex(&self.cluster.member(shared.view.source)?).await?;
        let endpoint = stored.record.zip(annex.found).and_then(|((record, _), found)| {
            let is_taken_over = found.attempt == record.attempt && found.takes_over_keepalived;
            network::host_and_port(record.legacy.endpoint.as_deref().filter(|_| is_taken_over)?, 0)
        });
        let Some((host, _)) = endpoint else { return Ok(false) };
        let holds_only_that = keepalived::holds_only(&host).await?;
        if !holds_only_that {
            self.report.warn(format!(
                "keepalived stays on, since it is not for {host} alone; take that address out of its config"
            ));
        }
        Ok(holds_only_that)
    }

    async fn shared_endpoint(&self, facts: &NodeFacts) -> Option<String> {
        let shared = facts.etcd.as_ref().ok()?;
        if let Some((record, _)) = &shared.record {
            return record.legacy.endpoint.clone().or(record.new_node.endpoint.clone());
        }
        let etcd = self.cluster.member(shared.view.source).ok()?;
        let legacy = LegacyCluster::read(etcd, &self.settings.etcd_prefix, None).await.ok()?;
        legacy.endpoint().as_ref().map(network::authority)
    }

    pub async fn execute(&mut self, action: NodeAction, facts: &NodeFacts) -> Result<()> {
        let shared = || facts.etcd.as_ref().ok().context("etcd has no quorum");
        match action {
            NodeAction::TakeTurn => {
                self.turn = Some(Turn::take(self.cluster.member(shared()?.view.source)?).await?)
            }
            NodeAction::StartAgent => Service::Retire.start(&self.settings.agent_arguments).await?,
            NodeAction::StopAgent => {
                Service::Retire.uninstall()?;
                Lock::take(&Service::Retire.to_string(), lock::PATIENCE).await?;
            }
            NodeAction::SaveSnapshot => {
                let directory =
                    self.settings.snapshot_directory.as_ref().context("snapshots are turned off")?;
                let source =
                    details::snapshot_source(shared()?, |view| Some(view.member.id) == facts.node.member);
                snapshot::require_room(directory, shared()?.view.largest_db_bytes())?;
                let saved = snapshot::save_in(&self.cluster.member(source)?, directory).await?;
                tracing::info!(path = %saved.path.display(), sha256 = saved.sha256, "saved {saved}");
                self.snapshot = Some(saved);
            }
            NodeAction::StopServing => {
                let retirement = Retirement {
                    by_hand: self.command != NodeCommand::Agent,
                    was_armed: self.progress.forestalls_the_agent(facts),
                    drains: self.settings.drains,
                    stops_keepalived: self.is_keepalived_taken_over(facts).await?,
                    endpoint: self.shared_endpoint(facts).await,
                };
                self.node.stop_serving(&retirement).await?
            }
            NodeAction::Resume => self.node.resume().await?,
            NodeAction::CallOff => {
                let (record, version) = shared()?.record.clone().context("there is no record")?;
                tracing::warn!("calling the retirement off, so that the legacy API servers stay");
                let held = FullRecord {
                    record: Record { phase: Phase::Verified, ..record },
                    group: facts.group.clone(),
                };
                let (etcd, seen) = (
                    self.cluster.member(shared()?.view.source)?,
                    Seen { record: Some(version), ..Seen::default() },
                );
                let (attempt, node) = (held.record.attempt, self.node.name.clone());
                let entry = logbook::entry(attempt, node, Some(Phase::Verified), Default::default());
                match store::replace(&etcd, seen, &held, vec![store::logged(&entry)?]).await {
                    // The next look shows why.
                    Err(error) if error.is::<store::Overtaken>() => return Ok(()),
                    written => written?,
                }
            }
            NodeAction::Leave => {
                self.node.stop_etcd()?;
                self.node.give_up_a_dead_address().await?;
                Service::Retire.uninstall()?;
                tracing::info!("this control plane is retired for good; any etcd data on it stays");
            }
        }
        self.progress.did(action, facts);
        crate::crash_point::after(&format!("retire-{}", <&str>::from(action)));
        Ok(())
    }
}

fn new_api_servers(facts: &NodeFacts) -> Vec<SocketAddr> {
    facts.new_nodes().iter().map(|node| node.api_server()).collect()
}

async fn require_one_ready(api_servers: &[SocketAddr]) -> Result<()> {
    api::first_ready(&ApiAccess::find(PKI.as_ref())?.clients(api_servers, API_TIMEOUT)).await.map(drop)
}
