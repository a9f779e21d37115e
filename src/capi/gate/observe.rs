//! Makes the observations that the planner asks for, until it has a plan.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::legacy_etcd::LegacyEtcd;
use super::management::Management;
use super::patience::PatientClient;
use super::plan::{self, Goal};
use super::sight::{AtEndpoint, InEtcd, Objects, Probe, Published, Sight, created, moment};
use super::step::{End, Plan};
use crate::etcd::Endpoint;
use crate::handoff::model::result::HandoffResult;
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
                Probe::Endpoint => sight.endpoint = Some(self.endpoint(&sight.objects).await?),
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
    async fn endpoint(&self, objects: &Objects) -> Result<AtEndpoint> {
        let read = async {
            let workload = self.management.workload(objects).await?;
            anyhow::Ok((workload.get(&HandoffResult::address()).await?, workload))
        };
        match read.await {
            Err(error) => Ok(AtEndpoint::Unreachable(text::causes(error.as_ref()))),
            Ok((None, workload)) => {
                Ok(AtEndpoint::NoResult(workload.0.access().server.origin().ascii_serialization()))
            }
            Ok((Some(config_map), workload)) => {
                Ok(AtEndpoint::Published(published(&workload, &config_map).await?.into()))
            }
        }
    }
}

async fn published(workload: &PatientClient, config_map: &serde_json::Value) -> Result<Published> {
    let result = HandoffResult::from_config_map(config_map)?;
    let find_node = async |name: &str| workload.get(&Resource::new("v1", "nodes").named(name)).await;
    let node = find_node(&result.node_name)
        .await?
        .unwrap_or_else(|| json!({"metadata": {"name": result.node_name}}));
    let mut legacy_nodes = Vec::new();
    for legacy in &result.legacy_nodes {
        legacy_nodes.extend(find_node(&legacy.name).await?);
    }
    // The later of two clocks: a result that is wrongly taken for an earlier one protects its Machine less.
    let at = moment(&result.completed_at).max(created(config_map));
    Ok(Published { result, at, node, legacy_nodes })
}
