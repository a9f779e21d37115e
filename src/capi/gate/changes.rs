//! Lets `open-gate --wait` sleep until something changes, so that it costs next to nothing in a hold of days.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::kube::{Client, Resource};
use futures::future::select_all;
use planner::gate::cluster_api::CONTROL_PLANE_LABEL;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::management::Management;
use super::retrying::is_forbidden;
use super::workload::WorkloadCluster;
use crate::capi::CLUSTER_GROUP;
use crate::handoff::cluster::config_map::{self, FAILURE, PROGRESS, RESULT};

/// Without a watch, and just after a change.
const POLL_EVERY: Duration = Duration::from_secs(2);
/// How soon a change is noticed that no watch shows, such as a pod's or a Secret's.
pub const IDLE: Duration = Duration::from_secs(60);
/// Changes come in bursts.
const SETTLING: Duration = Duration::from_millis(200);

/// Watches the Cluster, its control-plane Machines and the handoff's ConfigMaps. None grows with the cluster.
pub struct Watcher<'a> {
    management: &'a Management,
    last_change: watch::Sender<Instant>,
}

pub struct Changes(watch::Receiver<Instant>);

impl<'a> Watcher<'a> {
    pub fn new(management: &'a Management) -> Self {
        Self { management, last_change: watch::Sender::new(Instant::now()) }
    }

    pub fn changes(&self) -> Changes {
        Changes(self.last_change.subscribe())
    }

    pub async fn run(&self) -> Infallible {
        let management = self.management;
        let named = |name: &str| ("fieldSelector", format!("metadata.name={name}"));
        let of_the_management = [
            (management.collection(CLUSTER_GROUP, "clusters"), named(management.name.as_str())),
            (management.machines(), ("labelSelector", management.among_its_own(CONTROL_PLANE_LABEL))),
        ];
        let of_the_handoff = [PROGRESS, RESULT, FAILURE].map(|it| (config_map::collection(), named(it.name)));
        let all =
            of_the_management.map(|it| (it, false)).into_iter().chain(of_the_handoff.map(|it| (it, true)));
        select_all(all.map(|(objects, in_workload)| Box::pin(self.follow(objects, in_workload)))).await.0
    }

    async fn follow(
        &self,
        (collection, (kind, selector)): (Resource, (&str, String)),
        in_workload: bool,
    ) -> Infallible {
        let note = || _ = self.last_change.send_replace(Instant::now());
        let mut may_watch = true;
        loop {
            let watch =
                async { self.client(in_workload).await?.watch(&collection, (kind, &selector), note).await };
            if may_watch && let Err(error) = watch.await {
                tracing::debug!("cannot watch {collection}: {error:#}");
                may_watch = in_workload || !is_forbidden(&error);
            }
            // Until the next watch, anything may change.
            sleep(POLL_EVERY).await;
            note();
        }
    }

    async fn client(&self, in_workload: bool) -> Result<Client> {
        if !in_workload {
            return Ok(self.management.client.0.clone());
        }
        let cluster = self.management.cluster().await?.context("there is no Cluster")?;
        Ok(WorkloadCluster::of(self.management, &cluster).await?.at_own_endpoint()?.0)
    }
}

impl Changes {
    /// Sleeps until a change since the last call. The longer nothing has changed, the longer it waits for one.
    pub async fn next(&mut self, least: Duration, most: Duration) {
        let limit = (self.0.borrow().elapsed() / 2).clamp(POLL_EVERY, IDLE).max(least).min(most);
        _ = timeout(limit, async { futures::join!(self.0.changed(), sleep(least.max(SETTLING))) }).await;
    }
}
