//! `open-gate --delete-legacy-nodes`: cordon, evict and delete, as `kubectl drain` and `delete` would.

use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::patience::{PatientClient, patiently};
use crate::kube::{ApiError, Client, Resource, has_condition, items, name_of, uid_of};
use crate::progress::Wait;
use crate::{crash_point, text};

const EVICT_EVERY: Duration = Duration::from_secs(2);

fn address(name: &str) -> Resource {
    Resource::new("v1", "nodes").named(name)
}

pub async fn drain_and_delete(workload: &PatientClient, node: &Value, timeout: Duration) -> Result<()> {
    let name = name_of(node);
    workload
        .patch(&address(name), &json!({"metadata": {"uid": uid_of(node)}, "spec": {"unschedulable": true}}))
        .await?;
    crash_point::after("cordon-node");

    let mut wait = Wait::up_to(timeout).polling_at_least_every(EVICT_EVERY);
    loop {
        // Without a kubelet, an evicted pod never finishes terminating.
        let has_kubelet =
            workload.get(&address(name)).await?.is_some_and(|node| has_condition(&node, "Ready"));
        let selector = format!("spec.nodeName={name}");
        let mut staying = Vec::new();
        for pod in workload.list(&Resource::new("v1", "pods"), &[("fieldSelector", &selector)]).await? {
            let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
            let terminating = !pod["metadata"]["deletionTimestamp"].is_null();
            if needs_eviction(&pod) && (has_kubelet || !terminating) {
                let state = if terminating {
                    "terminating".into()
                } else {
                    patiently(async || evict(&workload.0, namespace, &pod).await).await?
                };
                staying.push(format!("{namespace}/{} ({state})", name_of(&pod)));
            }
        }
        if staying.is_empty() {
            break;
        }
        wait.pause(format_args!("pods to leave {name}: {}", text::list(staying))).await?;
    }
    workload.delete(&address(name), uid_of(node)).await?;
    crash_point::after("delete-node");
    tracing::info!("deleted the Node {name}; disable its kubelet, or a restart registers it again");
    Ok(())
}

fn needs_eviction(pod: &Value) -> bool {
    let is_mirror = pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string();
    let is_daemon =
        items(&pod["metadata"]["ownerReferences"]).iter().any(|owner| owner["kind"] == "DaemonSet");
    !is_mirror && !is_daemon && !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

/// Asks once, and gives the answer in words.
async fn evict(workload: &Client, namespace: &str, pod: &Value) -> Result<String> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name_of(pod), "namespace": namespace},
        "deleteOptions": {"preconditions": {"uid": uid_of(pod)}},
    });
    let address = Resource::new("v1", "pods").within(namespace).named(name_of(pod)).named("eviction");
    match workload.create(&address, &eviction).await {
        Ok(_) => Ok("evicted".into()),
        Err(error) => match ApiError::status_of(&error) {
            Some(StatusCode::TOO_MANY_REQUESTS) => Ok("its disruption budget forbids eviction".into()),
            Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT) => Ok("gone".into()),
            _ => Err(error),
        },
    }
}
