//! The cluster's part of `decommission`. It runs on the workstation under Cluster API, and else on a new host.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::server_in;
use clients::kubeadm::{PKI, this_node};
use clients::pki::Certificate;
use clients::{clock, network, yaml};
use planner::decommission::{self, ANNOTATION, Completed};
use planner::gate::{Observation, Reason};
use planner::handoff::model::{HandoffResult, LegacyNode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::capi::gate::management::Management;
use crate::capi::gate::workload::WorkloadCluster;
use crate::capi::gate::{drain, idle, workload_objects};
use crate::handoff::cluster::config_map::{self, RESULT};
use crate::handoff::cluster::signed;

pub const NEXT_STEP: &str =
    "`etcd-handoff decommission` proves the legacy hosts unused, and switches them off";

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Gives [`Completed`], or refuses.
    Read,
    /// Gives the names of the Nodes that it drains and deletes.
    Delete {
        of: Vec<LegacyNode>,
        may_strand: bool,
        timeout: Duration,
        dry_run: bool,
    },
    Mark,
}

pub struct LegacyNodes<'a> {
    pub workload: WorkloadCluster,
    pub management: Option<&'a Management>,
}

impl Task {
    pub async fn run_on_this_node(self) -> Result<Value> {
        let endpoint = this_node::admin_endpoint().context("admin.conf names no server")?;
        LegacyNodes::from_this_node(&network::authority(&endpoint))?.run(self).await
    }
}

impl LegacyNodes<'_> {
    pub fn from_this_node(endpoint: &str) -> Result<Self> {
        let workload = WorkloadCluster::at(signed::own_ca(PKI.as_ref())?, Some(endpoint.parse()?));
        Ok(Self { workload, management: None })
    }

    pub async fn run(&self, task: Task) -> Result<Value> {
        Ok(match task {
            Task::Read => json!(self.read().await?),
            Task::Delete { of, may_strand, timeout, dry_run } => {
                json!(self.delete(&of, may_strand, timeout, dry_run).await?)
            }
            Task::Mark => {
                let patch = json!({"metadata": {"annotations": {ANNOTATION: clock::timestamp()}}});
                json!(self.workload.at_own_endpoint()?.patch(&RESULT.address(), &patch).await?)
            }
        })
    }

    /// Also returns whether it is marked as decommissioned.
    async fn result(&self) -> Result<(HandoffResult, bool)> {
        let config_map = self.workload.get(&RESULT.address()).await?.unwrap_or_default();
        let incomplete = || {
            Reason::HandoffIncomplete
                .refuse("no handoff is complete", "`etcd-handoff status` shows the next step")
        };
        let result = RESULT.read(&config_map, self.workload.ca.bundle())?.ok_or_else(incomplete)?;
        Ok((result, config_map["metadata"]["annotations"][ANNOTATION].is_string()))
    }

    async fn read(&self) -> Result<Completed> {
        let (result, _) = self.result().await?;
        let nodes = workload_objects::nodes(self.management, &self.workload).await?.all;
        decommission::require_full_size(&nodes, &result)?;
        let kube_proxy =
            self.workload.get(&config_map::collection().named("kube-proxy")).await?.unwrap_or_default();
        let kubeconfig = yaml::parse_mapping(
            kube_proxy["data"]["kubeconfig.conf"].as_str().unwrap_or_default().as_bytes(),
        );
        let of_kube_proxy =
            kubeconfig.ok().and_then(|it| server_in(&it.value)).as_ref().map(network::authority);
        let own = self.workload.endpoint.as_ref().map(ToString::to_string);
        Ok(Completed {
            cluster: result.cluster_id,
            current: decommission::current_addresses(&nodes, &result),
            nodes: result.legacy_nodes,
            members: result.removed_members,
            snapshots: result.snapshots,
            cas: self.workload.ca.bundle().iter().map(Certificate::fingerprint).collect(),
            endpoints: [own, result.legacy_endpoint, of_kube_proxy].into_iter().flatten().collect(),
        })
    }

    /// The Nodes, the unscheduled pods, and all that may need the Nodes of `legacy`.
    async fn observe(&self, legacy: &[LegacyNode]) -> Result<Observation> {
        let (nodes, api) = (
            workload_objects::nodes(self.management, &self.workload).await?,
            self.workload.at_own_endpoint()?,
        );
        let names =
            Vec::from_iter(decommission::nodes_of(&nodes.all, legacy).iter().map(|it| it.name().to_owned()));
        let idle = idle::read(&api, &names, Some(&nodes)).await?;
        let pods = workload_objects::pods(&api, &names, &mut Default::default()).await?;
        Ok(Observation { nodes: Some(nodes), pods: Some(pods), idle, ..Observation::default() })
    }

    async fn delete(
        &self,
        of: &[LegacyNode],
        may_strand: bool,
        timeout: Duration,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let mut deleted = Vec::new();
        'observe: loop {
            let seen = self.observe(of).await?;
            let leaving = decommission::nodes_of(seen.nodes.as_ref().map_or(&[], |it| &it.all), of);
            for it in decommission::drains(&seen, &leaving, may_strand)? {
                if !dry_run {
                    if !drain::run((&self.workload, self.management), &it, timeout, async |_| {}).await? {
                        continue 'observe;
                    }
                    tracing::info!("deleted the Node {}", it.node);
                }
                deleted.push(it.node.name);
            }
            return Ok(deleted);
        }
    }

    pub async fn next_step(&self) -> Result<String> {
        let (result, is_decommissioned) = self.result().await?;
        let seen = self.observe(&result.legacy_nodes).await?;
        let left =
            decommission::nodes_of(seen.nodes.as_ref().map_or(&[], |it| &it.all), &result.legacy_nodes);
        Ok(match decommission::drains(&seen, &left, false) {
            Err(refused) => format!("{}\n  fix: {}", refused.0[0].observed, refused.0[0].fix),
            Ok(drains) if drains.is_empty() => decommission::last_step(&seen, is_decommissioned, NEXT_STEP),
            Ok(_) => NEXT_STEP.into(),
        })
    }
}
