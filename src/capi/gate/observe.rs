//! Makes the observations that the planner asks for, until it has a plan.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::adopted::Adopted;
use super::drain;
use super::legacy_etcd::LegacyEtcd;
use super::management::Management;
use super::patience::PatientClient;
use super::plan::{self, Goal};
use super::sight::{
    AtEndpoint, Heir, InEtcd, Objects, Probe, Progress, Published, Sight, Workers, created, moment,
};
use super::step::{End, Plan};
use super::twin::blueprint::picked;
use super::twin::workshop::Workshop;
use super::unsigned_result::{Inquiry, Verdict};
use crate::etcd::Endpoint;
use crate::handoff::cluster::config_map;
use crate::handoff::cluster::config_map::NAMESPACE;
use crate::handoff::cluster::unsigned_result;
use crate::handoff::model::group::FailedMachine;
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::result::HandoffResult;
use crate::kube::{Client, Resource, items, name_of, uid_of};
use crate::text;

/// A hold can last for hours, and a firewall may drop every attempt to reach etcd.
const ASK_ETCD_EVERY: Duration = Duration::from_secs(60);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Observer<'a> {
    management: &'a Management,
    etcd_endpoints: &'a [Endpoint],
    last_look: Option<LookAtEtcd>,
    inquiry: Inquiry<'a>,
    /// About the unsigned ConfigMaps at the last look.
    pub warnings: Vec<String>,
    /// The operator vouches for an unsigned result that nothing can confirm or refute.
    pub trusts_unsigned_result: bool,
}

struct LookAtEtcd {
    at: Instant,
    machines: Vec<String>,
    seen: InEtcd,
}

impl<'a> Observer<'a> {
    pub fn new(management: &'a Management, etcd_endpoints: &'a [Endpoint]) -> Self {
        let inquiry = Inquiry::new(management);
        Self {
            management,
            etcd_endpoints,
            last_look: None,
            inquiry,
            warnings: Vec::new(),
            trusts_unsigned_result: false,
        }
    }

    /// The plan never ends with [`End::Look`].
    pub async fn plan(&mut self, sight: &mut Sight, goal: Goal) -> Result<Plan> {
        loop {
            let mut plan = plan::plan(sight, goal);
            let End::Look(probe) = plan.end else {
                if !plan.steps.is_empty() {
                    self.last_look = None;
                }
                plan.warnings.extend(self.warnings.iter().cloned());
                return Ok(plan);
            };
            self.look(sight, probe).await?;
        }
    }

    pub async fn look(&mut self, sight: &mut Sight, probe: Probe) -> Result<()> {
        match probe {
            Probe::Endpoint => self.look_at_the_endpoint(sight).await?,
            Probe::Materials => {
                sight.materials = Some(Workshop(self.management).materials(&sight.objects).await?)
            }
            Probe::Workers => sight.workers = Some(workers(self.management, &sight.objects).await?),
            Probe::Pods(nodes) => {
                let api =
                    Adopted::of(self.management, &sight.objects.cluster).await?.as_cluster_api_will()?;
                sight.pods = Some(drain::read::pods(&api, &nodes).await?)
            }
            Probe::Etcd => sight.etcd = Some(self.etcd(&sight.objects).await?),
            Probe::GatesElsewhere => {
                sight.gates_elsewhere = Some(self.management.namespaces_with_gate().await)
            }
        }
        Ok(())
    }

    pub fn forget_etcd(&mut self) {
        self.last_look = None;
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

    /// Fails if there is a signed result that cannot be understood, since that is no proof that there is none.
    async fn look_at_the_endpoint(&mut self, sight: &mut Sight) -> Result<()> {
        self.warnings.clear();
        let unreachable = |error: anyhow::Error| Some(AtEndpoint::Unreachable(text::causes(error.as_ref())));
        let adopted = match Adopted::of(self.management, &sight.objects.cluster).await {
            Ok(adopted) => adopted,
            Err(error) => {
                sight.endpoint = unreachable(error);
                return Ok(());
            }
        };
        let read = async {
            let workload = adopted.as_cluster_api_will()?;
            // In this order, a handoff that completes meanwhile is not taken for one that was aborted.
            let bulletin = workload.get(&config_map::PROGRESS.address()).await?;
            anyhow::Ok((bulletin, workload.get(&config_map::RESULT.address()).await?, workload))
        };
        let (bulletin, result, workload) = match read.await {
            Ok(found) => found,
            Err(error) => {
                sight.endpoint = unreachable(error);
                // A new endpoint leads nowhere if the first machine has failed.
                if let Some(legacy) = adopted.legacy_endpoint() {
                    sight.failure = last_failure(&adopted.client_of(&legacy)?, &adopted).await;
                }
                return Ok(());
            }
        };
        sight.failure = last_failure(&workload.0, &adopted).await;
        let (bulletin, result) = (bulletin.unwrap_or_default(), result.unwrap_or_default());
        if let Some(signed) = config_map::PROGRESS.read(&bulletin, adopted.cas())? {
            sight.progress = Some(progress(&workload, signed).await?);
        }
        let endpoint = self.judge_result(&result, sight, &adopted, &workload).await?;
        let is_missed = matches!(endpoint, AtEndpoint::NoResult(_)) && sight.progress.is_none();
        if is_missed && config_map::PROGRESS.is_filled(&bulletin) {
            self.warnings.push(format!(
                "{}; if an earlier release began this handoff, install this one on each new machine, and run \
                 `systemctl restart etcd-handoff-guardian` there",
                ignoring(config_map::PROGRESS.name)
            ));
        }
        sight.endpoint = Some(endpoint);
        Ok(())
    }

    async fn judge_result(
        &mut self,
        config_map: &Value,
        sight: &Sight,
        adopted: &Adopted,
        workload: &PatientClient,
    ) -> Result<AtEndpoint> {
        let none = AtEndpoint::NoResult(workload.0.access().server.origin().ascii_serialization());
        // The later of two clocks: a result that is wrongly taken for an earlier one protects its Machine less.
        let time_of = |it: &HandoffResult| moment(&it.completed_at).max(created(config_map));
        if let Some(signed) = config_map::RESULT.read(config_map, adopted.cas())? {
            return published(workload, time_of(&signed), signed).await;
        }
        let Some(claimed) = unsigned_result::read(config_map) else {
            self.warnings
                .extend(config_map::RESULT.is_filled(config_map).then(|| ignoring(config_map::RESULT.name)));
            return Ok(none);
        };
        let (at, voucher) = match self.inquiry.verdict(&claimed, sight, adopted).await {
            // Whatever time it claims, an earlier handoff's result must stay an earlier one.
            Verdict::Confirmed(began) if sight.objects.came_after(began) => (began, "etcd's record"),
            Verdict::Confirmed(began) => (time_of(&claimed).max(began), "etcd's record"),
            Verdict::Unknown if self.trusts_unsigned_result => (time_of(&claimed), "--skip-check"),
            Verdict::Unknown if !sight.objects.came_after(time_of(&claimed)) => {
                return Ok(AtEndpoint::Unconfirmed);
            }
            Verdict::Unknown | Verdict::Refuted => {
                self.warnings.push(ignoring(config_map::RESULT.name));
                return Ok(none);
            }
        };
        self.warnings.push(format!(
            "the result is not signed, as when an earlier release wrote it; {voucher} confirms its machines and \
             legacy control planes, and nothing confirms the rest"
        ));
        published(workload, at, claimed).await
    }
}

fn ignoring(name: &str) -> String {
    format!("ignoring the ConfigMap {NAMESPACE}/{name}, which the cluster's CA has not signed")
}

/// It only explains, so no decision waits for it.
async fn last_failure(api: &Client, adopted: &Adopted) -> Option<FailedMachine> {
    config_map::FAILURE.read(&api.get(&config_map::FAILURE.address()).await.ok()??, adopted.cas()).ok()?
}

async fn progress(workload: &PatientClient, bulletin: ProgressConfigMap) -> Result<Progress> {
    let mut nodes = Vec::new();
    for machine in &bulletin.machines {
        nodes.extend(find_node(workload, &machine.name).await?);
    }
    Ok(Progress { bulletin, nodes })
}

pub async fn workers(management: &Management, objects: &Objects) -> Result<Workers> {
    let slim = |node: Value| {
        let ready = items(&node["status"]["conditions"]).iter().filter(|it| it["type"] == "Ready");
        json!({
            "metadata": {"name": name_of(&node), "uid": uid_of(&node), "creationTimestamp": node["metadata"]["creationTimestamp"], "labels": node["metadata"]["labels"]},
            "spec": picked(&node["spec"], &["providerID", "unschedulable", "taints"]),
            "status": {"conditions": ready.collect::<Vec<_>>(), "addresses": node["status"]["addresses"]},
        })
    };
    let list = async |api: Client| {
        api.with_timeout(LIST_TIMEOUT).list_only(&Resource::new("v1", "nodes"), &[], slim).await
    };
    let nodes = Adopted::of(management, &objects.cluster).await?.ask(list).await?;
    Ok(Workers { nodes, machines: management.worker_machines().await? })
}

async fn published(
    workload: &PatientClient,
    at: Option<OffsetDateTime>,
    result: HandoffResult,
) -> Result<AtEndpoint> {
    let (mut heirs, mut legacy_nodes) = (Vec::new(), Vec::new());
    for member in result.members() {
        let node = find_node(workload, &member.node_name).await?;
        heirs.push(Heir {
            node: node.unwrap_or_else(|| json!({"metadata": {"name": member.node_name}})),
            member,
        });
    }
    for legacy in &result.legacy_nodes {
        legacy_nodes.extend(find_node(workload, &legacy.name).await?);
    }
    Ok(AtEndpoint::Published(Published { result, at, heirs, legacy_nodes }.into()))
}

async fn find_node(workload: &PatientClient, name: &str) -> Result<Option<Value>> {
    workload.get(&Resource::new("v1", "nodes").named(name)).await
}
