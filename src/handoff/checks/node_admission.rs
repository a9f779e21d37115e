//! Will the cluster admit the new Nodes, and the mirror pods by which KubeadmControlPlane judges their health?

use anyhow::Result;
use clients::kube::{ApiError, Client, Request, Resource, items};
use clients::kubeadm::standard::STATIC_PODS;
use clients::kubeadm::{StaticPod, flags, this_node};
use futures::future::join_all;
use http::StatusCode;
use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota};
use planner::capacity::{self, Shortage};
use planner::handoff::model::Check::NodeAdmission;
use planner::text;
use serde_json::{Value, json};

use super::{Findings, Subject};
use crate::handoff::cluster::api;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::objects::Node;

const NAMESPACE: &str = "kube-system";

pub async fn judge(subject: &Subject<'_>, legacy: &LegacyCluster, findings: &mut Findings) {
    // Another check tells when no API server is in reach.
    let Ok(api) = api::first_ready(&legacy.objects.api_servers).await else { return };
    let Some(present) = legacy.control_planes.first() else { return };
    let pods: Vec<StaticPod> = match subject.planned.map(|planned| &planned.pods) {
        Some(Ok(new)) => {
            let others = new.others.iter().filter_map(|other| other.pod.clone());
            new.all.iter().map(|(_, pod)| pod.clone()).chain(others).collect()
        }
        _ => STATIC_PODS.into_iter().filter_map(|component| this_node::manifest(component).ok()?).collect(),
    };
    let name =
        subject.machine.as_ref().map_or(format!("{}-new", present.metadata.name), |it| it.node.name.clone());

    // Any other static pod runs whether or not it is mirrored.
    let of_pods = pods.iter().take(STATIC_PODS.len());
    let of_pods =
        of_pods.map(|pod| (format!("the mirror pod {}", pod.name()), mirror_pod(pod, &name, present)));
    let (what, requests): (Vec<_>, Vec<_>) =
        [("the Node".into(), node(subject, &name))].into_iter().chain(of_pods).unzip();
    let asking = join_all(requests.into_iter().map(|request| api.send(request.dry_run())));
    let (answers, shortages) =
        futures::join!(asking, shortages(&api, &pods, present, subject.machines_to_come()));

    let (mut rejected, mut unanswered) =
        (Vec::new(), shortages.as_ref().err().map(|error| format!("{error:#}")));
    for (what, error) in
        what.into_iter().zip(answers).filter_map(|(what, answer)| Some((what, answer.err()?)))
    {
        match error.downcast_ref::<ApiError>().filter(|it| !it.message.contains("cannot impersonate")) {
            // It has passed admission, and another check tells of a name that is taken.
            Some(answer) if answer.status == StatusCode::CONFLICT => {}
            // The quotas are judged for all machines together.
            Some(answer)
                if answer.message.contains("exceeded quota")
                    && shortages.as_ref().is_ok_and(|it| !it.is_empty()) => {}
            Some(answer) if is_a_verdict(answer) => rejected.push((what, answer.message.clone())),
            _ => unanswered = Some(format!("{error:#}")),
        }
    }
    if let Some((_, message)) = rejected.first() {
        findings.refuse(
            NodeAdmission,
            format!("the cluster would reject {} of a new machine: {message}", text::list(rejected.iter().map(|it| &it.0))),
            format!("exempt the group system:nodes, or the namespace {NAMESPACE}, from that policy, webhook or quota"),
        );
    }
    for observed in shortages.unwrap_or_default() {
        findings.refuse(
            NodeAdmission,
            observed,
            "raise it: both sides' control planes run until the move ends",
        );
    }
    match unanswered {
        Some(cause) => {
            findings.warn(NodeAdmission, format!("the admission of new Nodes was not tried in full: {cause}"))
        }
        None => findings.judges([NodeAdmission]),
    }
}

/// A webhook that fails closed gives status 500. So does an API server in trouble, which is no verdict.
fn is_a_verdict(answer: &ApiError) -> bool {
    let is_passing = [StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS].contains(&answer.status);
    (answer.status.is_client_error() && !is_passing) || answer.message.contains("webhook")
}

fn node(subject: &Subject, name: &str) -> Request {
    let mut labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"});
    let given = subject.planned.map(|planned| planned.config.kubelet_args()).unwrap_or_default();
    let own = flags::last(&given, "node-labels").unwrap_or_default().split(',');
    for (key, value) in own.filter(|it| !text::has_placeholder(it)).filter_map(|it| it.split_once('=')) {
        labels[key.trim()] = json!(value.trim());
    }
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}});
    Request::post(&Resource::new("v1", "nodes"), &node).as_kubelet_of(name)
}

/// A mirror pod must belong to a Node that exists, so the kubelet of a `present` one asks.
fn mirror_pod(pod: &StaticPod, new_node: &str, present: &Node) -> Request {
    let (mut mirror, owner) = (pod.manifest.value.clone(), &present.metadata);
    let namespace = mirror["metadata"]["namespace"].as_str().unwrap_or("default").to_owned();
    let mut annotations = mirror["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    for (name, value) in [("source", "file"), ("hash", "0"), ("mirror", "0")] {
        annotations.insert(format!("kubernetes.io/config.{name}"), json!(value));
    }
    mirror["metadata"] = json!({
        "name": format!("{}-{new_node}", pod.name()),
        "labels": mirror["metadata"]["labels"],
        "annotations": annotations,
        "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": owner.name, "uid": owner.uid, "controller": true}],
    });
    mirror["spec"]["nodeName"] = json!(owner.name);
    Request::post(&Resource::new("v1", "pods").within(&namespace), &mirror).as_kubelet_of(&owner.name)
}

/// Each quota that is too small for the static pods of all `machines`, and for their DaemonSets' pods.
async fn shortages(api: &Client, pods: &[StaticPod], present: &Node, machines: usize) -> Result<Vec<String>> {
    let quotas: Vec<ResourceQuota> =
        api.list_as(&Resource::new("v1", "resourcequotas").within(NAMESPACE), &[]).await?;
    if quotas.is_empty() {
        return Ok(Vec::new());
    }
    let on_that_node = [("fieldSelector", &*format!("spec.nodeName={}", present.metadata.name))];
    let running = api.list(&Resource::new("v1", "pods").within(NAMESPACE), &on_that_node).await?;
    let is_a_daemon =
        |pod: &&Value| items(&pod["metadata"]["ownerReferences"]).iter().any(|it| it["kind"] == "DaemonSet");
    let own =
        pods.iter().map(|pod| &pod.manifest.value).filter(|pod| pod["metadata"]["namespace"] == NAMESPACE);
    let all = own.chain(running.iter().filter(is_a_daemon));
    let specs: Vec<PodSpec> =
        all.filter_map(|pod| serde_json::from_value(pod["spec"].clone()).ok()).collect();
    let of_quota = |quota: &ResourceQuota| {
        let name = quota.metadata.name.clone().unwrap_or_default();
        capacity::shortages(quota, &specs, machines).into_iter().map(move |Shortage { resource, left, needed }| {
            let [left, needed] = [left, needed].map(|amount| (amount * 1000.0).round() / 1000.0);
            let machines = text::count(machines, "new machine");
            format!("the ResourceQuota {NAMESPACE}/{name} has {left} {resource} left, and the pods of {machines} need {needed}")
        })
    };
    Ok(quotas.iter().flat_map(of_quota).collect())
}
