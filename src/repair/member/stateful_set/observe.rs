//! Turns the StatefulSet, its owner, and the member's pod and claims into what the planner needs.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::container::Container;
use super::{StatefulSet, owner_address, saved};
use crate::kube;
use crate::kube::{is_deleting, items};
use crate::repair::member::journal::{Journal, SavedSet};
use crate::repair::member::plan::observation::{Claims, Pod, SetState, Switch};

const OVERDUE_AFTER: Duration = Duration::from_secs(30);

impl StatefulSet {
    pub async fn observe(&self, journal: &Journal) -> Result<SetState> {
        let saved = saved(journal)?;
        let set = self.current().await?;
        // The controller makes the claim before the pod, so in this order a new pod never seems to lack one.
        let pod = self.client.get(&self.collection("pods").named(&saved.pod)).await?;
        let claims = self.claims(&saved.claims).await?;
        let owner_pause = match &saved.owner {
            Some(owner) => self
                .client
                .get(&owner_address(owner))
                .await?
                .map(|cluster| Switch { found: owner.pause == true, now: cluster["spec"]["pause"] == true }),
            None => None,
        };
        let (spec, status) = (&set["spec"], &set["status"]);
        let container = Container::find(&spec["template"]["spec"], Some(&saved.container));
        let container =
            container.with_context(|| format!("{self} no longer has the container {}", saved.container))?;
        let number = |value: &Value| value.as_u64().unwrap_or(0);
        Ok(SetState {
            has_launcher: saved.has_launcher,
            owner_pause,
            on_delete: Switch {
                found: saved.update_strategy["type"] == "OnDelete",
                now: spec["updateStrategy"]["type"] == "OnDelete",
            },
            template_joins: container.joins(),
            template_is_edited: container.start() != saved.start
                && container.start() == Container(&saved.start).joining(),
            is_observed: number(&status["observedGeneration"]) >= number(&set["metadata"]["generation"]),
            rollout_is_pending: number(&status["updatedReplicas"]) < number(&status["replicas"]),
            ready_pods: number(&status["readyReplicas"]) as usize,
            claims: claims
                .iter()
                .map(|claim| claim_state(claim.as_ref(), saved))
                .min()
                .unwrap_or(Claims::New),
            pod: pod.map(|pod| pod_state(&pod, &status["updateRevision"], saved)),
        })
    }

    pub async fn left_behind(&self, journal: &Journal) -> Vec<String> {
        let (Ok(saved), state) = (saved(journal), self.observe(journal).await.ok()) else {
            return Vec::new();
        };
        let mut lines = Vec::new();
        let is_held = state.as_ref().is_none_or(|state| state.on_delete.is_ours());
        if is_held && !saved.has_launcher {
            lines.push(format!(
                "The StatefulSet {self} stays on OnDelete until then: a rollout could restart a healthy member while {} is down.",
                saved.pod
            ));
        }
        let is_paused = state.is_none_or(|state| state.owner_pause.is_some_and(Switch::is_ours));
        if let Some(owner) = saved.owner.as_ref().filter(|_| is_paused) {
            lines.push(format!(
                "The Cluster {} stays paused (spec.pause), since its controller would start such a rollout.",
                owner.name
            ));
        }
        lines
    }
}

fn claim_state(claim: Option<&Value>, saved: &SavedSet) -> Claims {
    match claim {
        None => Claims::Missing,
        Some(claim) if is_deleting(claim) => Claims::Deleting,
        Some(claim) if saved.old_claims.iter().any(|uid| uid == kube::uid_of(claim)) => Claims::Old,
        Some(_) => Claims::New,
    }
}

fn pod_state(pod: &Value, update_revision: &Value, saved: &SavedSet) -> Pod {
    Pod {
        is_scheduled: pod["spec"]["nodeName"].is_string(),
        is_terminating: is_deleting(pod),
        is_ready: kube::has_condition(pod, "Ready"),
        joins: Container::find(&pod["spec"], Some(&saved.container)).is_some_and(Container::joins),
        is_on_template: pod["metadata"]["labels"]["controller-revision-hash"] == *update_revision,
        condition: format!("the pod {} {}", saved.pod, condition(pod, &saved.container)),
    }
}

fn condition(pod: &Value, container: &str) -> String {
    let status = &pod["status"];
    let etcd = items(&status["containerStatuses"]).iter().find(|status| status["name"] == container);
    let unscheduled = items(&status["conditions"])
        .iter()
        .find(|entry| entry["type"] == "PodScheduled" && entry["status"] == "False");
    // The deletion's timestamp is the end of its grace period.
    let due =
        pod["metadata"]["deletionTimestamp"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
    if due.is_some_and(|due| due.elapsed().is_ok_and(|late| late > OVERDUE_AFTER)) {
        "does not end; if its node is lost for good, use `kubectl delete pod --force`".into()
    } else if is_deleting(pod) {
        "is terminating".into()
    } else if let Some(message) = unscheduled.and_then(|entry| entry["message"].as_str()) {
        format!("is not scheduled: {message}")
    } else if etcd.is_some_and(|etcd| etcd["restartCount"].as_u64() > Some(0) && etcd["ready"] != true) {
        "keeps exiting; `kubectl logs` tells why".into()
    } else {
        let waiting = etcd.and_then(|etcd| etcd["state"]["waiting"]["reason"].as_str());
        format!("is {}", waiting.or(status["phase"].as_str()).unwrap_or("new"))
    }
}
