//! Turns the StatefulSet, its owner, and the member's pod and claims into what the planner needs.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use clients::kube;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{self, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use planner::member::journal::SavedSet;
use planner::member::observation::{Claims, Pod, SetState, Toggle};
use serde_json::Value;

use super::container::{Container, Start};
use super::{Set, owner_address};

/// How long after its grace period a pod may still be terminating.
const OVERDUE_AFTER: Duration = Duration::from_secs(30);

impl Set<'_> {
    pub(super) async fn state(&self, saved: &SavedSet) -> Result<SetState> {
        let set = self.current().await?;
        // The controller makes the claim before the pod, so in this order a new pod never seems to lack one.
        let pod = self.client.get(&self.core_object("pods", &saved.pod)).await?;
        let claims = self.claims(&saved.claims).await?;
        let mut owner_pause = None;
        if let Some(owner) = &saved.owner {
            let cluster = self.client.get(&owner_address(owner)).await?;
            owner_pause =
                cluster.map(|it| Toggle { found: owner.pause == true, now: it["spec"]["pause"] == true });
        }
        let start = self.container_in(&set, saved)?.start;
        let original_start: Start = kube::read(&saved.start)?;
        let StatefulSet { metadata, spec, status } = kube::read(&set)?;
        let (strategy, status) =
            (spec.and_then(|spec| spec.update_strategy?.type_), status.unwrap_or_default());
        let controller =
            metadata.owner_references.into_iter().flatten().find(|it| it.controller == Some(true));
        Ok(SetState {
            has_launcher: saved.has_launcher,
            controller: controller.map(|owner| format!("the {} {}", owner.kind, owner.name)),
            field_managers: metadata
                .managed_fields
                .into_iter()
                .flatten()
                .filter_map(|it| it.manager)
                .collect(),
            owner_pause,
            on_delete: Toggle {
                found: saved.update_strategy["type"] == "OnDelete",
                now: strategy.is_some_and(|it| it == "OnDelete"),
            },
            template_joins: start.joins(),
            template_is_edited: start != original_start && start == original_start.joining(),
            is_observed: status.observed_generation.unwrap_or(0) >= metadata.generation.unwrap_or(0),
            rollout_is_pending: status.updated_replicas.unwrap_or(0) < status.replicas,
            ready_pods: status.ready_replicas.unwrap_or(0).try_into()?,
            claims: claims.into_iter().map(|claim| claim_state(claim, saved)).min().unwrap_or(Claims::New),
            pod: pod.map(|pod| pod_state(&pod, status.update_revision, saved)).transpose()?,
        })
    }
}

fn claim_state(claim: Option<ObjectMeta>, saved: &SavedSet) -> Claims {
    match claim {
        None => Claims::Missing,
        Some(ObjectMeta { deletion_timestamp: Some(_), .. }) => Claims::Deleting,
        Some(ObjectMeta { uid: Some(uid), .. }) if saved.old_claims.contains(&uid) => Claims::Old,
        Some(_) => Claims::New,
    }
}

fn pod_state(pod: &Value, update_revision: Option<String>, saved: &SavedSet) -> Result<Pod> {
    let v1::Pod { metadata, spec, status } = kube::read(pod)?;
    let status = status.unwrap_or_default();
    Ok(Pod {
        is_scheduled: spec.is_some_and(|spec| spec.node_name.is_some()),
        is_terminating: metadata.deletion_timestamp.is_some(),
        is_ready: status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
        joins: Container::find(pod, Some(&saved.container))?.is_some_and(|it| it.start.joins()),
        condition: format!("the pod {} {}", saved.pod, condition(&metadata, status, &saved.container)),
        is_on_template: metadata.labels.and_then(|mut it| it.remove("controller-revision-hash"))
            == update_revision,
    })
}

fn condition(metadata: &ObjectMeta, status: PodStatus, container: &str) -> String {
    let etcd = status.container_statuses.into_iter().flatten().find(|it| it.name == container);
    let unscheduled =
        status.conditions.into_iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    // The deletion's timestamp is the end of its grace period.
    let due = metadata.deletion_timestamp.as_ref().map(|time| SystemTime::from(time.0));
    if due.is_some_and(|due| due.elapsed().is_ok_and(|late| late > OVERDUE_AFTER)) {
        "does not end; if its node is lost for good, use `kubectl delete pod --force`".into()
    } else if due.is_some() {
        "is terminating".into()
    } else if let Some(message) = unscheduled.and_then(|it| it.message) {
        format!("is not scheduled: {message}")
    } else if etcd.as_ref().is_some_and(|etcd| etcd.restart_count > 0 && !etcd.ready) {
        "keeps exiting; `kubectl logs` tells why".into()
    } else {
        let waiting = etcd.and_then(|etcd| etcd.state?.waiting?.reason);
        format!("is {}", waiting.or(status.phase).unwrap_or("new".into()))
    }
}
