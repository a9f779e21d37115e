//! Makes the observations that the planner asks for, until it has a plan.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::Endpoint;
use clients::kube::{self, Client};
use futures::future::try_join_all;
use planner::gate::plan::unsigned_result::{Evidence, Verdict, judge};
use planner::gate::plan::{Goal, plan};
use planner::gate::{
    AtEndpoint, End, InEtcd, Node, Object, Objects, Observation, Plan, Probe, Published, Recipient, Timestamp,
};
use planner::handoff::model::{FailedMachine, HandoffResult, Phase};
use planner::{decommission, text};
use serde_json::Value;

use super::etcd::Etcd;
use super::idle;
use super::management::Management;
use super::retrying::RetryingClient;
use super::workload::WorkloadCluster;
use super::workload_objects::{self, node_address};
use crate::capi::remote::etcd_status::{self, Depth};
use crate::handoff::cluster::config_map::{ConfigMapId, FAILURE, NAMESPACE, PROGRESS, RESULT};
use crate::handoff::cluster::{published, unsigned_result};

/// etcd is read seldom, because a hold can last for hours and a firewall may make each attempt time out.
const READ_ETCD_EVERY: Duration = Duration::from_secs(60);
const READ_EVIDENCE_EVERY: Duration = Duration::from_secs(15);

pub struct Observer<'a> {
    management: &'a Management,
    /// From `--etcd-endpoints`. If empty, the endpoints in the prekubeadm hook are used.
    pub etcd_endpoints: Vec<Endpoint>,
    /// The operator has waived `unsigned-result`.
    pub trusts_unsigned_result: bool,
    /// The cached observation of etcd, its time, and the names of the Machines at that time.
    pub last_in_etcd: Option<(InEtcd, Instant, Vec<String>)>,
    /// The unsigned result that was checked last, the time, and the evidence.
    last_evidence: Option<(HandoffResult, Instant, Evidence)>,
    /// Warnings about unsigned ConfigMaps at the endpoint.
    pub warnings: Vec<String>,
}

impl<'a> Observer<'a> {
    pub fn new(management: &'a Management) -> Self {
        let (etcd_endpoints, trusts_unsigned_result, last_in_etcd, last_evidence, warnings) =
            Default::default();
        Self { management, etcd_endpoints, trusts_unsigned_result, last_in_etcd, last_evidence, warnings }
    }

    /// The plan never ends with [`End::Look`].
    pub async fn plan(&mut self, seen: &mut Observation, goal: Goal) -> Result<Plan> {
        seen.now = Timestamp::now();
        loop {
            let mut plan = plan(seen, goal);
            let End::Look(probe) = plan.end else {
                self.last_in_etcd.take_if(|_| !plan.steps.is_empty());
                plan.warnings.extend(self.warnings.iter().cloned());
                return Ok(plan);
            };
            self.look(seen, probe).await?;
        }
    }

    pub async fn look(&mut self, seen: &mut Observation, probe: Probe) -> Result<()> {
        let management = self.management;
        let workload = async |objects: &Objects| WorkloadCluster::of(management, &objects.cluster).await;
        match probe {
            Probe::Endpoint => {
                seen.endpoint = Some(self.endpoint(seen).await?);
                seen.identify_by_elimination()
            }
            Probe::Etcd => seen.etcd = Some(self.etcd(&seen.objects).await?),
            Probe::GatesElsewhere => seen.gates_elsewhere = Some(management.namespaces_with_gate().await),
            Probe::TwinSources => seen.twin_sources = Some(management.twin_sources(&seen.objects).await?),
            Probe::Nodes => {
                seen.nodes =
                    Some(workload_objects::nodes(Some(management), &workload(&seen.objects).await?).await?)
            }
            Probe::Pods(nodes) => {
                let api = workload(&seen.objects).await?.at_own_endpoint()?;
                seen.idle = idle::read(&api, &nodes, seen.nodes.as_ref()).await?;
                seen.pods = Some(workload_objects::pods(&api, &nodes, &mut Default::default()).await?)
            }
        }
        Ok(())
    }

    /// Uses the cache until it expires, the set of Machines changes, or a plan has steps.
    async fn etcd(&mut self, objects: &Objects) -> Result<InEtcd> {
        let machines = objects.machine_names();
        self.last_in_etcd.take_if(|(_, at, then)| *then != machines || at.elapsed() >= READ_ETCD_EVERY);
        if let Some((seen, ..)) = &self.last_in_etcd {
            return Ok(seen.clone());
        }
        let seen = Etcd::legacy(self.management, &self.etcd_endpoints, objects).observe().await?;
        self.last_in_etcd = Some((seen.clone(), Instant::now(), machines));
        Ok(seen)
    }

    /// Reads the result, and fills in the progress and the failure in `seen`. An unreadable signed result is an
    /// error, because it must not be taken for an absent one.
    async fn endpoint(&mut self, seen: &mut Observation) -> Result<AtEndpoint> {
        self.warnings.clear();
        let unreachable =
            |error: anyhow::Error| Ok(AtEndpoint::Unreachable { cause: text::causes(error.as_ref()) });
        let workload = match WorkloadCluster::of(self.management, &seen.objects.cluster).await {
            Ok(workload) => workload,
            Err(error) => return unreachable(error),
        };
        let read = async {
            let api = workload.at_own_endpoint()?;
            // The progress is read first, so that a handoff that completes in between does not look aborted.
            let in_order = async {
                let progress: Value = api.get(&PROGRESS.address()).await?.unwrap_or_default();
                anyhow::Ok((progress, api.get(&RESULT.address()).await?.unwrap_or_default()))
            };
            let (both, failure) = futures::join!(in_order, last_failure(&api.0, &workload));
            both.map(|(progress, result)| (progress, result, failure, api))
        };
        let (progress, result, failure, api) = match read.await {
            Ok(found) => found,
            Err(error) => {
                self.management.admin_clients.forget();
                // If the first machine has failed, a new endpoint has no backend, so the legacy one is asked why.
                if let Some(legacy) = &workload.legacy_endpoint {
                    seen.failure = last_failure(&workload.client_of(legacy)?, &workload).await;
                }
                return unreachable(error);
            }
        };
        seen.failure = failure;
        seen.progress = PROGRESS.read(&progress, workload.ca.bundle())?;
        seen.progress_nodes =
            nodes_named(&api, seen.progress.iter().flat_map(|it| &it.machines).map(|it| &it.name)).await?;
        if let Some(found) = self.result(&result, seen, &workload, &api).await? {
            return Ok(found);
        }
        self.warnings.extend(RESULT.is_filled(&result).then(|| unsigned_warning(RESULT)));
        if seen.progress.is_none() && PROGRESS.is_filled(&progress) {
            self.warnings.push(format!(
                "{}; if an earlier release began this handoff, install this one on each new machine, and run \
                 `systemctl restart etcd-handoff-guardian` there",
                unsigned_warning(PROGRESS)
            ));
        }
        Ok(AtEndpoint::NoResult { endpoint: api.0.access().server.origin().ascii_serialization() })
    }

    /// `None` if the ConfigMap has no result, or has an unsigned one that is ignored.
    async fn result(
        &mut self,
        config_map: &Value,
        seen: &Observation,
        workload: &WorkloadCluster,
        api: &RetryingClient,
    ) -> Result<Option<AtEndpoint>> {
        let signed: Option<HandoffResult> = RESULT.read(config_map, workload.ca.bundle())?;
        let is_signed = signed.is_some();
        let Some(result) = signed.or_else(|| unsigned_result::read(config_map)) else { return Ok(None) };
        // Takes the later time, because a result that is mistaken for an earlier handoff's does not protect its
        // Machine.
        let mut at = result.completed_at.parse().ok().max(kube::read::<Object>(config_map)?.created());
        if !is_signed {
            let evidence = self.evidence(&result, seen, workload).await;
            match judge(evidence, at, self.trusts_unsigned_result, &seen.objects) {
                Verdict::Ignored => return Ok(None),
                Verdict::Unconfirmed => return Ok(Some(AtEndpoint::Unconfirmed)),
                Verdict::Counts { at: confirmed, confirmed_by } => {
                    at = confirmed;
                    self.warnings.push(format!(
                        "the result is not signed, as when an earlier release wrote it; {confirmed_by} confirms its \
                         machines and legacy control planes, and nothing confirms the rest"
                    ));
                }
            }
        }
        let recipients = try_join_all(result.members().into_iter().map(async |member| {
            let node = api.get(&node_address(&member.node_name)).await?.unwrap_or_default();
            anyhow::Ok(Recipient { node, member })
        }));
        let legacy_nodes = nodes_named(api, result.legacy_nodes.iter().map(|it| &it.name));
        let (recipients, legacy_nodes) = futures::try_join!(recipients, legacy_nodes)?;
        let is_decommissioned = config_map["metadata"]["annotations"][decommission::ANNOTATION].is_string();
        Ok(Some(AtEndpoint::Published(
            Published { result, at, recipients, legacy_nodes, is_decommissioned }.into(),
        )))
    }

    /// Asks etcd, or else a machine, whether an unsigned result is true.
    async fn evidence(
        &mut self,
        claimed: &HandoffResult,
        seen: &Observation,
        workload: &WorkloadCluster,
    ) -> Evidence {
        if seen.under_way().is_some_and(|signed| signed.phase.is_reversible()) {
            return Evidence::Refuted;
        }
        if let Some((.., evidence)) = self
            .last_evidence
            .as_ref()
            .filter(|(it, at, _)| it == claimed && at.elapsed() < READ_EVIDENCE_EVERY)
        {
            return *evidence;
        }
        let record = async {
            let (view, cluster) = Etcd::of_both_sides(self.management, &seen.objects).view().await?;
            published::record_that_confirms(claimed, &cluster.member(view.source)?).await
        };
        let evidence = match record.await {
            Ok(record) => {
                record.map_or(Evidence::Refuted, |it| Evidence::Confirmed(it.started_at.parse().ok()))
            }
            Err(_) if seen.objects.gate().is_none() => Evidence::Unknown,
            // The machines take requests only until the handoff is complete.
            Err(_) => {
                match etcd_status::ask_a_machine(workload, Depth::Brief, std::future::pending()).await {
                    Ok(status) if status.phase != Some(Phase::Complete) => Evidence::Refuted,
                    _ => Evidence::Unknown,
                }
            }
        };
        self.last_evidence = Some((claimed.clone(), Instant::now(), evidence));
        evidence
    }
}

fn unsigned_warning(config_map_id: ConfigMapId<'_>) -> String {
    format!(
        "ignoring the ConfigMap {NAMESPACE}/{}, which the cluster's CA has not signed",
        config_map_id.name
    )
}

/// The failure ConfigMap is only informative, so errors in reading it are ignored.
async fn last_failure(api: &Client, workload: &WorkloadCluster) -> Option<FailedMachine> {
    FAILURE.read(&api.get(&FAILURE.address()).await.ok()??, workload.ca.bundle()).ok()?
}

async fn nodes_named(api: &RetryingClient, names: impl Iterator<Item = &String>) -> Result<Vec<Node>> {
    let nodes = try_join_all(names.map(async |name| api.get(&node_address(name)).await)).await?;
    Ok(nodes.into_iter().flatten().collect())
}
