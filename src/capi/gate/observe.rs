//! Makes the observations that the planner asks for, until it has a plan.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::legacy_etcd::LegacyEtcd;
use super::management::Management;
use super::patience::PatientClient;
use super::plan::{self, Goal};
use super::sight::{AtEndpoint, Heir, InEtcd, Objects, Probe, Progress, Published, Sight, created, moment};
use super::step::{End, Plan};
use super::twin::workshop::Workshop;
use crate::etcd::Endpoint;
use crate::handoff::model::bulletin::Bulletin;
use crate::handoff::model::result::{FullResult, HandoffResult};
use crate::kube::Resource;
use crate::text;

/// A hold can last for hours, and a firewall may drop every attempt to reach etcd.
const ASK_ETCD_EVERY: Duration = Duration::from_secs(60);

pub struct Observer<'a> {
    management: &'a Management,
    etcd_endpoints: &'a [Endpoint],
    last_look: Option<LookAtEtcd>,
}

struct LookAtEtcd {
    at: Instant,
    machines: Vec<String>,
    seen: InEtcd,
}

impl<'a> Observer<'a> {
    pub fn new(management: &'a Management, etcd_endpoints: &'a [Endpoint]) -> Self {
        Self { management, etcd_endpoints, last_look: None }
    }

    /// The plan never ends with [`End::Look`].
    pub async fn plan(&mut self, sight: &mut Sight, goal: Goal) -> Result<Plan> {
        loop {
            let plan = plan::plan(sight, goal);
            let End::Look(probe) = plan.end else {
                if !plan.steps.is_empty() {
                    self.last_look = None;
                }
                return Ok(plan);
            };
            match probe {
                Probe::Endpoint => {
                    let (endpoint, progress) = self.endpoint(&sight.objects).await?;
                    (sight.endpoint, sight.progress) = (Some(endpoint), progress);
                }
                Probe::Materials => {
                    sight.materials = Some(Workshop(self.management).materials(&sight.objects).await?)
                }
                Probe::Etcd => sight.etcd = Some(self.etcd(&sight.objects).await?),
                Probe::GatesElsewhere => {
                    sight.gates_elsewhere = Some(self.management.namespaces_with_gate().await)
                }
            }
        }
    }

    /// While a run only waits, it asks again when a Machine comes or goes, and otherwise seldom.
    async fn etcd(&mut self, objects: &Objects) -> Result<InEtcd> {
        let machines = objects.machine_names();
        if let Some(last) = &self.last_look
            && last.machines == machines
            && last.at.elapsed() < ASK_ETCD_EVERY
        {
            return Ok(last.seen.clone());
        }
        let seen = LegacyEtcd::new(self.management, self.etcd_endpoints, objects).observe().await?;
        self.last_look = Some(LookAtEtcd { at: Instant::now(), machines, seen: seen.clone() });
        Ok(seen)
    }

    /// Fails if there is a result that cannot be understood, since that is no proof that there is none.
    async fn endpoint(&self, objects: &Objects) -> Result<(AtEndpoint, Option<Progress>)> {
        let read = async {
            let workload = self.management.workload(objects).await?;
            // In this order, a handoff that completes meanwhile is not taken for one that was aborted.
            let bulletin = workload.get(&Bulletin::address()).await?;
            anyhow::Ok((bulletin, workload.get(&HandoffResult::address()).await?, workload))
        };
        let (bulletin, result, workload) = match read.await {
            Ok(found) => found,
            Err(error) => return Ok((AtEndpoint::Unreachable(text::causes(error.as_ref())), None)),
        };
        let endpoint = match result {
            None => AtEndpoint::NoResult(workload.0.access().server.origin().ascii_serialization()),
            Some(config_map) => AtEndpoint::Published(published(&workload, &config_map).await?.into()),
        };
        let Some(config_map) = bulletin else { return Ok((endpoint, None)) };
        let (bulletin, mut nodes) = (Bulletin::from_config_map(&config_map)?, Vec::new());
        for machine in &bulletin.machines {
            nodes.extend(find_node(&workload, &machine.name).await?);
        }
        Ok((endpoint, Some(Progress { bulletin, nodes })))
    }
}

async fn published(workload: &PatientClient, config_map: &Value) -> Result<Published> {
    let result = FullResult::from_config_map(config_map)?;
    let (mut heirs, mut legacy_nodes) = (Vec::new(), Vec::new());
    for member in result.members() {
        let node = find_node(workload, &member.node_name).await?;
        heirs.push(Heir {
            node: node.unwrap_or_else(|| json!({"metadata": {"name": member.node_name}})),
            member,
        });
    }
    for legacy in &result.result.legacy_nodes {
        legacy_nodes.extend(find_node(workload, &legacy.name).await?);
    }
    // The later of two clocks: a result that is wrongly taken for an earlier one protects its Machine less.
    let at = moment(&result.result.completed_at).max(created(config_map));
    Ok(Published { result, at, heirs, legacy_nodes })
}

async fn find_node(workload: &PatientClient, name: &str) -> Result<Option<Value>> {
    workload.get(&Resource::new("v1", "nodes").named(name)).await
}
