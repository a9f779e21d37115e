//! Takes a legacy Node out: cordons it, evicts its pods, waits for them and their volumes, and deletes it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use http::StatusCode;
use serde_json::{Value, json};

use super::departure::Departure;
use super::pods::Pod;
use super::{read, volumes};
use crate::capi::gate::adopted::Adopted;
use crate::capi::gate::patience::{PatientClient, patiently};
use crate::capi::gate::sight::Workers;
use crate::kube::{ApiError, Client, Resource, has_condition, name_of, uid_of};
use crate::progress::Wait;
use crate::{crash_point, text};

const EVICT_EVERY: Duration = Duration::from_secs(2);
/// What passes sooner is not worth an Event.
const TELL_AFTER: Duration = Duration::from_secs(3);
/// On the Node: the UIDs of its pods' controllers, so that a rerun too waits for their new pods.
const OWNERS_ANNOTATION: &str = "etcd-handoff/evicted-owners";

pub struct Drain<'a> {
    pub adopted: &'a Adopted,
    pub departure: &'a Departure,
    pub timeout: Duration,
}

/// What the drain found when it cordoned the Node.
struct Start {
    /// The UIDs of the pods, and those of their controllers.
    pods: BTreeSet<String>,
    owners: BTreeSet<String>,
}

impl Start {
    fn is_successor(&self, pod: &Pod) -> bool {
        pod.controller.as_ref().is_some_and(|uid| self.owners.contains(uid))
    }
}

impl Drain<'_> {
    /// Gives `false` as soon as the plan no longer holds: `nodes` gives none, or a pod would be stranded.
    /// `tell` gets each obstacle that lasts.
    pub async fn run(
        &self,
        nodes: impl AsyncFn() -> Result<Option<Workers>>,
        tell: impl AsyncFn(&str),
    ) -> Result<bool> {
        let Departure { going, may_strand, .. } = self.departure;
        let mut wait = Wait::up_to(self.timeout).polling_at_least_every(EVICT_EVERY);
        let (mut start, mut last) = (None, (String::new(), Instant::now()));
        loop {
            let node = self.api()?.get(&self.address()).await?;
            let Some(node) = node.filter(|it| uid_of(it) == uid_of(&self.departure.node)) else {
                return Ok(false);
            };
            let Some(workers) = nodes().await? else { return Ok(false) };
            let remaining = workers.remaining(going);
            let mut pods = read::pods(&self.api()?, &[self.name().into()]).await?;
            let is_stranded = |pod: &Pod| pod.stranded_by(&[&node], &remaining).is_some();
            if !may_strand && pods.iter().any(is_stranded) {
                return Ok(false);
            }
            let Some(start) = &start else {
                start = Some(self.cordon(&node, &pods).await?);
                // A pod may have arrived meanwhile.
                continue;
            };
            // A successor that was given up, or that tolerates the cordon, would come back here for ever.
            let comes_back = |pod: &Pod| {
                is_stranded(pod)
                    || (start.is_successor(pod) && pod.workload.unschedulable_on(&[&node]).is_none())
            };
            pods.retain(|pod| match &pod.node {
                Some(_) => pod.belongs_to_node || start.pods.contains(&pod.uid) || !comes_back(pod),
                None => !may_strand,
            });
            let Some(obstacle) = self.obstacle(&node, &pods, start).await? else {
                return self.delete().await.map(|()| true);
            };
            if last.0 != obstacle {
                last = (obstacle, Instant::now());
            } else if last.1.elapsed() >= TELL_AFTER {
                tell(&format!("The drain waits for {obstacle}")).await;
            }
            wait.pause(&last.0).await?;
        }
    }

    /// A drain can outlast a certificate.
    fn api(&self) -> Result<PatientClient> {
        self.adopted.as_cluster_api_will()
    }

    fn name(&self) -> &str {
        name_of(&self.departure.node)
    }

    fn address(&self) -> Resource {
        Resource::new("v1", "nodes").named(self.name())
    }

    async fn cordon(&self, node: &Value, pods: &[Pod]) -> Result<Start> {
        let here = || pods.iter().filter(|pod| pod.node.is_some());
        let noted = node["metadata"]["annotations"][OWNERS_ANNOTATION].as_str().unwrap_or_default();
        let owners = here().filter(|pod| !pod.belongs_to_node).filter_map(|pod| pod.controller.clone());
        let owners: BTreeSet<_> = owners.chain(noted.split_terminator(',').map(String::from)).collect();
        let metadata =
            json!({"uid": uid_of(node), "annotations": {OWNERS_ANNOTATION: text::joined(&owners, ",")}});
        self.api()?
            .patch(&self.address(), &json!({"metadata": metadata, "spec": {"unschedulable": true}}))
            .await?;
        crash_point::after("cordon-node");
        Ok(Start { pods: here().map(|pod| pod.uid.clone()).collect(), owners })
    }

    /// Asks once for each pod's eviction. Gives what is still awaited, to complete "waiting for ...".
    async fn obstacle(&self, node: &Value, pods: &[Pod], start: &Start) -> Result<Option<String>> {
        let (api, name) = (self.api()?, self.name());
        let (here, unscheduled): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod.node.is_some());
        let (kept, leaving): (Vec<_>, Vec<_>) = here.into_iter().partition(|pod| pod.belongs_to_node);
        let mut states = Vec::new();
        for pod in leaving {
            let state = match pod.is_terminating {
                true => "terminating".into(),
                false => patiently(async || evict(&api.0, pod).await).await?,
            };
            states.push(format!("{} ({state})", pod.path()));
        }
        if !states.is_empty() {
            return Ok(Some(format!("pods to leave {name}: {}{}", text::list(states), if_it_is_dead(node))));
        }

        // If the new Nodes are full, the next legacy one must keep its pods.
        let homeless: Vec<_> =
            unscheduled.iter().filter(|pod| start.is_successor(pod)).map(|pod| pod.path()).collect();
        if !homeless.is_empty() {
            return Ok(Some(format!(
                "a Node with room for {}; add workers if there is none, or --skip-check stranded-pod",
                text::list(homeless)
            )));
        }

        let attachments = api.list(&Resource::new("storage.k8s.io/v1", "volumeattachments"), &[]).await?;
        let kept: Vec<_> = kept.iter().flat_map(|pod| &pod.workload.volumes).collect();
        let attached = volumes::attached(node, &attachments, &kept);
        Ok((!attached.is_empty()).then(|| {
            format!("volumes to detach from {name}: {}{}", text::list(attached), if_it_is_dead(node))
        }))
    }

    async fn delete(&self) -> Result<()> {
        self.api()?.delete(&self.address(), uid_of(&self.departure.node)).await?;
        crash_point::after("delete-node");
        tracing::info!(
            "deleted the Node {}; disable its kubelet, or a restart registers it again",
            self.name()
        );
        Ok(())
    }
}

/// A Node that is only cut off still runs its pods. Cluster API does not wait for such a Node, but then it
/// destroys the machine, which here only the operator can do.
fn if_it_is_dead(node: &Value) -> String {
    if has_condition(node, "Ready") {
        return String::new();
    }
    let name = name_of(node);
    format!(
        "; {name} is not Ready, so bring its kubelet back, or power the machine off and then run \
         `kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute` in that cluster"
    )
}

/// Asks once, and gives the answer in words.
async fn evict(workload: &Client, pod: &Pod) -> Result<String> {
    let Pod { namespace, name, uid, .. } = pod;
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace},
        "deleteOptions": {"preconditions": {"uid": uid}},
    });
    let address = Resource::new("v1", "pods").within(namespace).named(name).named("eviction");
    match workload.create(&address, &eviction).await {
        Ok(_) => Ok("evicted".into()),
        Err(error) => match ApiError::status_of(&error) {
            Some(StatusCode::TOO_MANY_REQUESTS) => Ok("its disruption budget forbids eviction".into()),
            Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT) => Ok("gone".into()),
            _ => Err(error),
        },
    }
}
