//! Drains and deletes one legacy Node, in the steps that `planner::gate::plan::eviction` gives.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::crash_point;
use clients::kube::{ApiError, Resource};
use clients::kubeadm::CONTROL_PLANE_LABELS;
use clients::progress::Wait;
use http::StatusCode;
use planner::gate::plan::eviction::{self, DrainObservation, DrainStep, OWNERS_ANNOTATION};
use planner::gate::{Cluster, Drain, Id, Node, Pod};
use planner::text;
use serde_json::{Value, json};

use super::events::EventReason;
use super::management::Management;
use super::retrying::{RetryingClient, with_retries};
use super::run::Run;
use super::workload::WorkloadCluster;
use super::workload_objects::{self, KnownVolumes, node_address};

const EVICT_EVERY: Duration = Duration::from_secs(2);
/// A wait that ends sooner is not worth an Event.
const EVENT_AFTER: Duration = Duration::from_secs(3);

impl Run<'_> {
    pub async fn make_worker(&self, cluster: &Cluster, node: &Id) -> Result<()> {
        let labels = Value::from_iter(CONTROL_PLANE_LABELS.map(|label| (label, Value::Null)));
        let api = WorkloadCluster::of(self.management, cluster).await?.at_own_endpoint()?;
        api.patch(&node_address(&node.name), &json!({"metadata": {"uid": node.uid, "labels": labels}})).await
    }

    /// Returns `false` if the drain is cancelled.
    pub async fn drain(&self, cluster: &Cluster, drain: &Drain) -> Result<bool> {
        let workload = WorkloadCluster::of(self.management, cluster).await?;
        let record = async |awaited: &str| {
            self.events.record(cluster, EventReason::Waiting, &format!("The drain waits for {awaited}")).await
        };
        let is_deleted = run((&workload, Some(self.management)), drain, self.options.timeout, record).await?;
        if is_deleted {
            tracing::info!(
                "deleted the Node {}; disable its kubelet, or a restart registers it again",
                drain.node
            );
        }
        Ok(is_deleted)
    }
}

/// Returns `false` if the drain is cancelled. `lasts` is told of each obstacle that does not pass at once.
pub async fn run(
    (workload, management): (&WorkloadCluster, Option<&Management>),
    drain: &Drain,
    timeout: Duration,
    lasts: impl AsyncFn(&str),
) -> Result<bool> {
    let name = &drain.node.name;
    let mut wait = Wait::up_to(timeout).polling_at_least_every(EVICT_EVERY);
    let (mut seen, mut volumes) = (DrainObservation::default(), KnownVolumes::new());
    let mut needs_attachments = false;
    let (mut awaited, mut since) = (String::new(), Instant::now());
    loop {
        // A new client for each pass, because a drain can outlast the client's certificate.
        let api = workload.at_own_endpoint()?;
        seen.nodes = workload_objects::nodes(management, workload).await?;
        seen.pods = workload_objects::pods(&api, std::slice::from_ref(name), &mut volumes).await?;
        if needs_attachments {
            seen.attachments =
                Some(api.list(&Resource::new("storage.k8s.io/v1", "volumeattachments"), &[]).await?);
        }
        let advice = seen.nodes.with_uid(&drain.node.uid).map(not_ready_advice).unwrap_or_default();
        let obstacle = match eviction::next(drain, &seen) {
            DrainStep::Cancel => return Ok(false),
            DrainStep::Cordon(cordoned) => {
                let annotations = json!({OWNERS_ANNOTATION: text::joined(&cordoned.owners, ",")});
                let metadata = json!({"uid": drain.node.uid, "annotations": annotations});
                api.patch(
                    &node_address(name),
                    &json!({"metadata": metadata, "spec": {"unschedulable": true}}),
                )
                .await?;
                crash_point::after("cordon-node");
                seen.cordoned = Some(cordoned);
                continue;
            }
            DrainStep::Evict(pods) => {
                let mut states = Vec::new();
                for pod in pods {
                    states.push(format!(
                        "{} ({})",
                        pod.path(),
                        with_retries(async || evict(&api, pod).await).await?
                    ));
                }
                format!("pods to leave {name}: {}{advice}", text::list(states))
            }
            DrainStep::AwaitScheduling(pods) => format!(
                "a Node with room for {}; add workers if there is none, or --skip-check stranded-pod",
                text::list(pods.into_iter().map(Pod::path))
            ),
            DrainStep::ReadAttachments => {
                needs_attachments = true;
                continue;
            }
            DrainStep::AwaitDetachment(attached) => {
                format!("volumes to detach from {name}: {}{advice}", text::list(attached))
            }
            DrainStep::DeleteNode => {
                api.delete(&node_address(name), &drain.node.uid).await?;
                crash_point::after("delete-node");
                return Ok(true);
            }
        };
        if obstacle != awaited {
            (awaited, since) = (obstacle, Instant::now());
        } else if since.elapsed() >= EVENT_AFTER {
            lasts(&awaited).await;
        }
        wait.pause(&awaited).await?;
    }
}

/// A Node that is not Ready may only be partitioned, and still run its pods. Cluster API skips such a Node because it
/// then destroys the machine. Here only the operator can do that.
fn not_ready_advice(node: &Node) -> String {
    let name = node.name();
    let advice = format!(
        "; {name} is not Ready, so bring its kubelet back, or power the machine off and then run \
         `kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute` in that cluster"
    );
    if node.is_ready() { String::new() } else { advice }
}

/// Requests the eviction once, and describes the pod's state.
async fn evict(api: &RetryingClient, pod: &Pod) -> Result<&'static str> {
    if pod.is_terminating {
        return Ok("terminating");
    }
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    let address = Resource::new("v1", "pods").within(&pod.namespace).named(&pod.name).named("eviction");
    let Err(error) = api.0.create(&address, &eviction).await else { return Ok("evicted") };
    match ApiError::status_of(&error) {
        Some(StatusCode::TOO_MANY_REQUESTS) => Ok("its disruption budget forbids eviction"),
        Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT) => Ok("gone"),
        _ => Err(error),
    }
}
