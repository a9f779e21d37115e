//! Waits until a DaemonSet or a Deployment has replaced its pods.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{Client, Resource};
use clients::progress::Wait;
use serde_json::Value;

/// For each pod. A Deployment's own deadline is the same.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq)]
struct Pods {
    outdated: u64,
    available: u64,
}

impl Pods {
    fn of(workload: &Value) -> Self {
        let count =
            |names: [&str; 2]| names.iter().find_map(|name| workload["status"][name].as_u64()).unwrap_or(0);
        let all = count(["desiredNumberScheduled", "replicas"]);
        let is_seen = workload["status"]["observedGeneration"] == workload["metadata"]["generation"];
        let updated = if is_seen { count(["updatedNumberScheduled", "updatedReplicas"]) } else { 0 };
        Self {
            outdated: all.saturating_sub(updated),
            available: count(["numberAvailable", "availableReplicas"]),
        }
    }
}

/// As many pods must be available as `before` the change.
pub async fn wait(api: &Client, address: &Resource, before: &Value, name: &str) -> Result<()> {
    let wanted = Pods::of(before).available;
    if wanted == 0 {
        return Ok(());
    }
    let (mut wait, mut last) = (Wait::up_to(TIMEOUT), None);
    loop {
        let Some(workload) =
            crate::capi::gate::retrying::with_retries(async || api.get(address).await).await?
        else {
            return Ok(());
        };
        let pods = Pods::of(&workload);
        if pods.outdated == 0 && pods.available >= wanted {
            return Ok(());
        }
        if last.replace(pods.outdated).is_some_and(|last| last != pods.outdated) {
            wait = Wait::up_to(TIMEOUT);
        }
        let by_hand =
            workload["spec"]["updateStrategy"]["type"] == "OnDelete" || workload["spec"]["paused"] == true;
        let task = if by_hand { ", which only you can do" } else { "" };
        let Pods { outdated, available } = pods;
        wait.pause(format_args!("{name} to replace its pods{task}: {outdated} old, {available} available"))
            .await
            .context("mend or delete the Node or pod that holds the rollout up, and run this again")?;
    }
}
