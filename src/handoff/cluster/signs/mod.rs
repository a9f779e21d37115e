//! Reads the vital signs through one API server. The planner judges them.

pub mod leases;
pub mod probes;
pub mod requests;

use std::time::Duration;

use anyhow::Result;
use clients::kube::{Client, Request, Resource, has_condition, is_deleting, items, name_of};
use clients::kubeadm::Component;
use futures::{StreamExt, TryStreamExt, stream};
use planner::handoff::model::{Reading, Record, Subject, Watch};
use planner::text;
use serde_json::Value;

/// Short, since a Node's time runs on meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 16;
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
/// The autoscalers stop a Node's machine well before they delete the Node.
const DEPARTURE_TAINTS: [&str; 3] =
    ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption"];
/// KubeadmControlPlane judges a Machine by these pods.
const STATIC_PODS: [Component; 4] =
    [Component::Etcd, Component::KubeApiserver, Component::KubeControllerManager, Component::KubeScheduler];

pub async fn read(api: &Client, record: &Record, watch: &Watch) -> Result<Reading> {
    let api = &api.clone().with_timeout(TIMEOUT);
    let have_worked = match watch.probes.as_ref().filter(|probes| !probes.are_deleted) {
        Some(_) => probes::handled(api).await?,
        None => Default::default(),
    };
    let (apis, machines, departing) = futures::try_join!(
        unavailable_apis(api, record),
        lacking_machines(api, record),
        departing(api, watch)
    )?;
    let (revision, leases) = leases::list(api).await?;
    Ok(Reading {
        revision,
        leases,
        departing,
        faults: apis.into_iter().chain(machines).collect(),
        have_worked,
    })
}

fn node(name: &str) -> Resource {
    Resource::new("v1", "nodes").named(name)
}

async fn departing(api: &Client, watch: &Watch) -> Result<Vec<String>> {
    let is_tainted = |node: &Value| {
        items(&node["spec"]["taints"])
            .iter()
            .any(|taint| DEPARTURE_TAINTS.iter().any(|key| taint["key"] == *key))
    };
    let name_if_departing = async |name: &str| {
        let is_departing =
            api.get(&node(name)).await?.is_none_or(|node| is_deleting(&node) || is_tainted(&node));
        anyhow::Ok(is_departing.then(|| name.to_owned()))
    };
    let answers = stream::iter(watch.late_nodes()).map(name_if_departing).buffer_unordered(AT_ONCE);
    Ok(answers.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

async fn unavailable_apis(api: &Client, record: &Record) -> Result<Vec<(Subject, String)>> {
    let all = api.list(&Resource::new("apiregistration.k8s.io/v1", "apiservices"), &[]).await?;
    let fault = |service: &Value| {
        let why = service["status"]["conditions"][0]["message"].as_str().unwrap_or("it has no condition");
        (Subject::ApiService(name_of(service).into()), format!("is not available ({why})"))
    };
    // One that came after the baseline says nothing about the switch. Both times are in UTC, and sort as text.
    let is_newer = |service: &Value| {
        let created_at = service["metadata"]["creationTimestamp"].as_str();
        record.switch.as_ref().is_some_and(|switch| created_at > Some(&switch.began_at))
    };
    Ok(all.iter().filter(|it| !has_condition(it, "Available") && !is_newer(it)).map(fault).collect())
}

async fn lacking_machines(api: &Client, record: &Record) -> Result<Vec<(Subject, String)>> {
    let lack_of = async |name: &str| {
        if api.get(&node(name)).await?.is_none() {
            return anyhow::Ok(Some("has no Node".to_owned()));
        }
        let here = format!("spec.nodeName={name}");
        let pods = Request::get(&Resource::new("v1", "pods").within("kube-system"));
        let pods: Value = api.json(pods.query(&[("fieldSelector", &here)]).accept(ONLY_METADATA)).await?;
        let is_missing =
            |it: &&Component| items(&pods["items"]).iter().all(|pod| name_of(pod) != format!("{it}-{name}"));
        let missing: Vec<_> = STATIC_PODS.iter().filter(is_missing).collect();
        Ok((!missing.is_empty()).then(|| format!("has no mirror pod of {}", text::list(missing))))
    };
    let mut faults = Vec::new();
    for name in record.group.verified().map(|place| &place.node.name) {
        faults.extend(lack_of(name).await?.map(|cause| (Subject::Machine(name.clone()), cause)));
    }
    Ok(faults)
}
