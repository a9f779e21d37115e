//! Takes a legacy Node out: cordon, evict and delete, as `kubectl drain` and `delete` would.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::adopted::Adopted;
use super::patience::{PatientClient, patiently};
use crate::kube::{
    ApiError, Client, Resource, has_condition, is_deleting, items, name_of, namespace_of, uid_of,
};
use crate::progress::Wait;
use crate::{crash_point, text};

const EVICT_EVERY: Duration = Duration::from_secs(2);
/// On the Node: the UIDs of its pods' controllers, so that a rerun too waits for their new pods.
const OWNERS_ANNOTATION: &str = "etcd-handoff/evicted-owners";

pub struct Drain<'a> {
    pub adopted: &'a Adopted,
    pub node: &'a Value,
    pub timeout: Duration,
}

impl Drain<'_> {
    pub async fn control_plane(&self) -> Result<()> {
        self.cordon(json!({})).await?;
        let mut wait = self.wait();
        while let Some(staying) = self.evict_all(|_| true).await? {
            wait.pause(staying).await?;
        }
        self.delete().await
    }

    /// Gives `false`, and leaves the Node cordoned, as soon as `has_room` does not hold.
    pub async fn worker(&self, has_room: impl AsyncFn() -> Result<bool>) -> Result<bool> {
        if !has_room().await? {
            return Ok(false);
        }
        let owners = self.owners().await?;
        self.cordon(json!({OWNERS_ANNOTATION: text::joined(&owners, ",")})).await?;
        let mut wait = self.wait();
        loop {
            let obstacle = match self.evict_all(|pod| controller_of(pod).is_some()).await? {
                None => self.without_a_node(&owners).await?,
                staying => staying,
            };
            let Some(obstacle) = obstacle else { return self.delete().await.map(|()| true) };
            wait.pause(obstacle).await?;
            if !has_room().await? {
                return Ok(false);
            }
        }
    }

    /// A drain can outlast a certificate.
    fn api(&self) -> Result<PatientClient> {
        self.adopted.as_cluster_api_will()
    }

    fn address(&self) -> Resource {
        Resource::new("v1", "nodes").named(name_of(self.node))
    }

    fn wait(&self) -> Wait {
        Wait::up_to(self.timeout).polling_at_least_every(EVICT_EVERY)
    }

    async fn cordon(&self, annotations: Value) -> Result<()> {
        let metadata = json!({"uid": uid_of(self.node), "annotations": annotations});
        self.api()?
            .patch(&self.address(), &json!({"metadata": metadata, "spec": {"unschedulable": true}}))
            .await?;
        crash_point::after("cordon-node");
        Ok(())
    }

    /// Those that are on `node`; with an empty name, those that are on none.
    async fn pods(&self, node: &str) -> Result<Vec<Value>> {
        let selector = format!("spec.nodeName={node}");
        let mut pods =
            self.api()?.list(&Resource::new("v1", "pods"), &[("fieldSelector", &selector)]).await?;
        pods.retain(needs_eviction);
        Ok(pods)
    }

    async fn owners(&self) -> Result<BTreeSet<String>> {
        let node = self.api()?.get(&self.address()).await?.unwrap_or_default();
        let noted = node["metadata"]["annotations"][OWNERS_ANNOTATION].as_str().unwrap_or_default();
        let mut owners: BTreeSet<_> = noted.split_terminator(',').map(String::from).collect();
        owners
            .extend(self.pods(name_of(self.node)).await?.iter().filter_map(controller_of).map(String::from));
        Ok(owners)
    }

    /// Asks once for each pod. Gives what is still awaited.
    async fn evict_all(&self, may_evict: impl Fn(&Value) -> bool) -> Result<Option<String>> {
        let (api, name) = (self.api()?, name_of(self.node));
        // Without a kubelet, an evicted pod never finishes terminating.
        let has_kubelet = api.get(&self.address()).await?.is_some_and(|node| has_condition(&node, "Ready"));
        let mut staying = Vec::new();
        for pod in self.pods(name).await? {
            let state = match is_deleting(&pod) {
                false if !may_evict(&pod) => "no controller would replace it, so delete it yourself".into(),
                false => patiently(async || evict(&api.0, &pod).await).await?,
                true if has_kubelet => "terminating".into(),
                true => continue,
            };
            staying.push(format!("{} ({state})", path_of(&pod)));
        }
        Ok((!staying.is_empty()).then(|| format!("pods to leave {name}: {}", text::list(staying))))
    }

    /// If the new workers are full, the next legacy one must keep its pods.
    async fn without_a_node(&self, owners: &BTreeSet<String>) -> Result<Option<String>> {
        let mut pods = self.pods("").await?;
        pods.retain(|pod| controller_of(pod).is_some_and(|uid| owners.contains(uid)));
        let names = text::list(pods.iter().map(path_of));
        Ok((!pods.is_empty()).then(|| format!("a Node with room for {names}; add workers if there is none")))
    }

    async fn delete(&self) -> Result<()> {
        self.api()?.delete(&self.address(), uid_of(self.node)).await?;
        crash_point::after("delete-node");
        tracing::info!(
            "deleted the Node {}; disable its kubelet, or a restart registers it again",
            name_of(self.node)
        );
        Ok(())
    }
}

fn path_of(pod: &Value) -> String {
    format!("{}/{}", namespace_of(pod), name_of(pod))
}

fn controller_of(pod: &Value) -> Option<&str> {
    items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true)?["uid"]
        .as_str()
}

fn needs_eviction(pod: &Value) -> bool {
    let is_mirror = pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string();
    let is_daemon =
        items(&pod["metadata"]["ownerReferences"]).iter().any(|owner| owner["kind"] == "DaemonSet");
    !is_mirror && !is_daemon && !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

/// Asks once, and gives the answer in words.
async fn evict(workload: &Client, pod: &Value) -> Result<String> {
    let namespace = namespace_of(pod);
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
