//! Reads the workload cluster's Nodes and pods, with each pod's volumes and its controller's `nodeName`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clients::kube::{self, Client, Resource};
use k8s_openapi::api::core::v1::{PersistentVolumeClaimSpec, PodSpec};
use planner::gate::cluster_api::{CONTROL_PLANE_LABEL, TemplateOf};
use planner::gate::{Node, Nodes, Object, PersistentVolume, Pod};

use super::management::Management;
use super::retrying::{RetryingClient, with_retries};
use super::workload::WorkloadCluster;

const NODES_TIMEOUT: Duration = Duration::from_secs(30);
pub const PODS_TIMEOUT: Duration = Duration::from_secs(60);
/// The API server may scan every pod for each list, so above this many Nodes one list of all pods is cheaper.
const MOST_LISTS: usize = 6;
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// The volumes that are bound to a pod's claims, by the pod's UID and the claim's name. While a pod exists its
/// claims cannot be deleted, so they stay bound to the same volumes.
pub type KnownVolumes = BTreeMap<(String, String), PersistentVolume>;

pub fn node_address(name: &str) -> Resource {
    Resource::new("v1", "nodes").named(name)
}

/// Without `management`, no Node has a Machine.
pub async fn nodes(management: Option<&Management>, workload: &WorkloadCluster) -> Result<Nodes> {
    // These two fields are dropped to save memory: they are most of a Node, and there may be thousands.
    let slim = |node| {
        let mut node: Node = kube::read(&node)?;
        (node.metadata.managed_fields, node.status.images) = (None, None);
        Ok(node)
    };
    let list = async |api: Client| {
        api.with_timeout(NODES_TIMEOUT).list_only(&Resource::new("v1", "nodes"), &[], slim).await
    };
    let all = workload.ask(list).await?.into_iter().collect::<Result<_>>()?;
    let worker_machines = match management {
        Some(management) => management.machines_with(&format!("!{CONTROL_PLANE_LABEL}")).await?,
        None => Vec::new(),
    };
    Ok(Nodes { all, worker_machines })
}

/// The unfinished pods that are on these Nodes or unscheduled.
pub async fn pods(api: &RetryingClient, nodes: &[String], known: &mut KnownVolumes) -> Result<Vec<Pod>> {
    let nodes: Vec<_> = nodes.iter().map(String::as_str).chain([""]).collect();
    let selectors = match nodes.len() <= MOST_LISTS {
        true => nodes.iter().map(|node| format!("{UNFINISHED},spec.nodeName={node}")).collect(),
        false => vec![UNFINISHED.to_owned()],
    };
    let keep = |pod| {
        let pod: Object<PodSpec> = kube::read(&pod)?;
        anyhow::Ok(nodes.contains(&pod.spec.node_name.as_deref().unwrap_or_default()).then(|| slim(&pod)))
    };
    let (client, all, mut pods) =
        (api.0.clone().with_timeout(PODS_TIMEOUT), Resource::new("v1", "pods"), Vec::new());
    for selector in &selectors {
        for found in
            with_retries(async || client.list_only(&all, &[("fieldSelector", selector)], keep).await).await?
        {
            let Some((mut pod, template)) = found? else { continue };
            if let Some(controller) = template {
                let controller: Option<Object<TemplateOf<PodSpec>>> = api.get(&controller).await?;
                pod.pinned_to =
                    controller.and_then(|it| it.spec.template.spec.node_name).filter(|it| !it.is_empty());
            }
            for claim in &pod.claims {
                let key = (pod.uid.clone(), claim.clone());
                if !known.contains_key(&key) {
                    known.extend(bound_volume(api, &pod.namespace, claim).await?.map(|it| (key.clone(), it)));
                }
                pod.volumes.extend(known.get(&key).cloned());
            }
            pods.push(pod);
        }
    }
    Ok(pods)
}

/// Also returns the pod's controller, if its template must be read to tell whether a replacement gets a `nodeName`.
fn slim(object: &Object<PodSpec>) -> (Pod, Option<Resource>) {
    let pod = Pod::of(object);
    let Some(owner) = object.controller().filter(|_| !pod.belongs_to_node) else { return (pod, None) };
    let managers = object.metadata.managed_fields.as_deref().unwrap_or_default();
    let was_named = object.was_created_with_a_node();
    let has_template = matches!(
        (owner.api_version.as_str(), owner.kind.as_str()),
        ("apps/v1", "ReplicaSet" | "StatefulSet") | ("batch/v1", "Job") | ("v1", "ReplicationController")
    );
    let collection = Resource::new(&owner.api_version, &format!("{}s", owner.kind.to_lowercase()));
    let template = (has_template && (was_named || managers.is_empty()))
        .then(|| collection.within(&pod.namespace).named(&owner.name));
    (Pod { pinned_to: pod.node.clone().filter(|_| was_named), ..pod }, template)
}

async fn bound_volume(
    api: &RetryingClient,
    namespace: &str,
    claim: &str,
) -> Result<Option<PersistentVolume>> {
    let claims = Resource::new("v1", "persistentvolumeclaims").within(namespace);
    let claim: Option<Object<PersistentVolumeClaimSpec>> = api.get(&claims.named(claim)).await?;
    let Some(name) = claim.and_then(|it| it.spec.volume_name) else { return Ok(None) };
    api.get(&Resource::new("v1", "persistentvolumes").named(&name)).await
}
