//! Reads the pods of some Nodes, with their volumes and what their controllers would create next.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::pods::Pod;
use crate::capi::gate::patience::{PatientClient, patiently};
use crate::capi::gate::twin::blueprint::picked;
use crate::capi::stranded::Workload;
use crate::kube::{Resource, is_deleting, items, name_of, namespace_of, uid_of};

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// The API server may scan every pod for each list, so for more Nodes one list of all pods is cheaper.
const MOST_LISTS: usize = 6;
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// The unfinished pods that are on these Nodes, or on none.
pub async fn pods(api: &PatientClient, nodes: &[String]) -> Result<Vec<Pod>> {
    let nodes: Vec<_> = nodes.iter().map(String::as_str).chain([""]).collect();
    let selectors = match nodes.len() <= MOST_LISTS {
        true => nodes.iter().map(|node| format!("{UNFINISHED},spec.nodeName={node}")).collect(),
        false => vec![UNFINISHED.to_owned()],
    };
    let keep = |pod: Value| {
        nodes.contains(&pod["spec"]["nodeName"].as_str().unwrap_or_default()).then(|| slim(&pod))
    };
    let (client, all) = (api.0.clone().with_timeout(LIST_TIMEOUT), Resource::new("v1", "pods"));
    let mut pods = Vec::new();
    for selector in &selectors {
        let found =
            patiently(async || client.list_only(&all, &[("fieldSelector", selector)], keep).await).await?;
        for (mut pod, origin) in found.into_iter().flatten() {
            pod.workload.spec["nodeName"] = next_node_name(api, &pod, origin).await?;
            pod.workload.volumes = volumes(api, &pod).await?;
            pods.push(pod);
        }
    }
    Ok(pods)
}

/// Who chooses the Node of a pod's successor.
enum Placement {
    Scheduler,
    /// The pod may have been created with a `nodeName`. This controller's template says so for sure.
    Template(Resource),
    /// A controller without a template has created the pod with a `nodeName`.
    Controller,
}

fn slim(pod: &Value) -> (Pod, Placement) {
    let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
    let owners = items(&metadata["ownerReferences"]);
    let controller = owners.iter().find(|owner| owner["controller"] == true);
    let mut demands = picked(spec, &["nodeSelector", "affinity", "tolerations", "volumes"]);
    for list in ["containers", "initContainers"] {
        demands[list] = items(&spec[list]).iter().map(|it| picked(it, &["volumeMounts"])).collect();
    }
    let slim = Pod {
        namespace: namespace_of(pod).into(),
        name: name_of(pod).into(),
        uid: uid_of(pod).into(),
        node: spec["nodeName"].as_str().map(Into::into),
        controller: controller.and_then(|it| it["uid"].as_str()).map(Into::into),
        is_terminating: is_deleting(pod),
        belongs_to_node: metadata["annotations"]["kubernetes.io/config.mirror"].is_string()
            || owners.iter().any(|owner| owner["kind"] == "DaemonSet"),
        workload: Workload { spec: demands, volumes: Vec::new(), has_controller: controller.is_some() },
    };
    let placement = controller.filter(|_| !slim.belongs_to_node).map(|it| placement(pod, it));
    (slim, placement.unwrap_or(Placement::Scheduler))
}

/// The scheduler's binding leaves no managed field, so whoever manages `nodeName` has set it at creation.
fn placement(pod: &Value, controller: &Value) -> Placement {
    let managers = items(&pod["metadata"]["managedFields"]);
    let was_named = managers.iter().any(|it| it["fieldsV1"]["f:spec"]["f:nodeName"].is_object());
    let [version, kind, name] =
        ["apiVersion", "kind", "name"].map(|it| controller[it].as_str().unwrap_or_default());
    let has_template = matches!(
        (version, kind),
        ("apps/v1", "ReplicaSet" | "StatefulSet") | ("batch/v1", "Job") | ("v1", "ReplicationController")
    );
    if has_template && (was_named || managers.is_empty()) {
        let collection = Resource::new(version, &format!("{}s", kind.to_lowercase()));
        return Placement::Template(collection.within(namespace_of(pod)).named(name));
    }
    if was_named { Placement::Controller } else { Placement::Scheduler }
}

async fn next_node_name(api: &PatientClient, pod: &Pod, placement: Placement) -> Result<Value> {
    Ok(match placement {
        Placement::Scheduler => Value::Null,
        Placement::Controller => json!(pod.node),
        Placement::Template(controller) => {
            api.get(&controller).await?.unwrap_or_default()["spec"]["template"]["spec"]["nodeName"].clone()
        }
    })
}

/// An ephemeral volume is made anew for each pod, so it matters only for a pod that stays.
async fn volumes(api: &PatientClient, pod: &Pod) -> Result<Vec<Value>> {
    let claim_of = |volume: &Value| match volume["ephemeral"].is_object() && pod.belongs_to_node {
        true => Some(format!("{}-{}", pod.name, volume["name"].as_str()?)),
        false => volume["persistentVolumeClaim"]["claimName"].as_str().map(Into::into),
    };
    let (claims, mut volumes) =
        (Resource::new("v1", "persistentvolumeclaims").within(&pod.namespace), Vec::new());
    for claim in items(&pod.workload.spec["volumes"]).iter().filter_map(claim_of) {
        let claim = api.get(&claims.named(&claim)).await?.unwrap_or_default();
        if let Some(name) = claim["spec"]["volumeName"].as_str() {
            let volume = api.get(&Resource::new("v1", "persistentvolumes").named(name)).await?;
            volumes.extend(volume.map(|it| json!({"metadata": {"name": name}, "spec": it["spec"]})));
        }
    }
    Ok(volumes)
}
