//! The steps and questions of a switch.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use clients::kube::Client;
use planner::handoff::model::{EtcdState, Record, RunOptions, Standby, Subject, Watch};
use planner::text;

use super::execute::Executor;
use super::host::Host;
use crate::handoff::cluster::kubelets;
use crate::handoff::cluster::signs::{self, leases, probes, requests};
use crate::node::standbys;

const MOST_NAMED: usize = 20;

/// A legacy API server that is about to stop must not be the one to ask.
async fn api_for_the_signs(host: &Host<'_>, record: &Record) -> Result<Client> {
    if record.phase.stops_the_legacy_side() { host.new_api(record).await } else { host.any_api(record).await }
}

pub async fn read(host: &Host<'_>, record: &Record, watch: &mut Watch) -> Result<()> {
    let reading = signs::read(&api_for_the_signs(host, record).await?, record, watch).await?;
    watch.saw(reading, SystemTime::now());
    Ok(())
}

pub async fn require_untied_kubelets(
    host: &Host<'_>,
    record: &Record,
    watch: &Watch,
    options: &RunOptions,
) -> Result<()> {
    let (legacy, skipped) = (&record.legacy, &record.group.skipped() | &options.flags.skipped);
    let is_worker = |name: &String| {
        legacy.nodes.iter().all(|node| node.name != *name)
            && record.group.nodes().all(|node| node.name != *name)
    };
    let workers = watch.leases.iter().filter_map(|(subject, lease)| match subject {
        Subject::Node(name) if is_worker(name) && !watch.is_late(lease) && !skipped.contains(subject) => {
            Some(name.clone())
        }
        _ => None,
    });
    let control_planes = Vec::from_iter(legacy.nodes.iter().flat_map(|node| node.addresses.iter().copied()));
    // This only spares a switch that would fail, so without an API server there is nothing to say.
    let Ok(api) = host.any_api(record).await else { return Ok(()) };
    let tied = kubelets::tied_to_one_host(
        &api,
        &Vec::from_iter(workers),
        &control_planes,
        legacy.endpoint.as_deref(),
    )
    .await;
    let described = tied.iter().map(|(name, server)| {
        format!("the Node {name} would lose the API, since its kubelet uses {server}, a legacy control plane's own address")
    });
    ensure!(tied.is_empty(), text::first(described, MOST_NAMED, "; "));
    Ok(())
}

pub fn is_held_by_keepalived(etcd: &EtcdState) -> bool {
    etcd.keys.found_by_this_attempt().is_some_and(|baseline| baseline.takes_over_keepalived)
}

impl Executor<'_, '_> {
    pub(super) async fn create_probes(&mut self) -> Result<()> {
        let rejected = probes::create(&api_for_the_signs(self.host, self.record()?).await?).await?;
        self.run.signs.created_probes(self.etcd.keys.version, rejected);
        Ok(())
    }

    /// The probes do no harm, so a failure to delete them must not hold up either way.
    pub(super) async fn delete_probes(&self) {
        let delete = async { probes::delete(&api_for_the_signs(self.host, self.record()?).await?).await };
        if let Err(error) = delete.await {
            self.host
                .report
                .warn(format!("delete the ReplicaSet and the Pod kube-system/etcd-handoff-probe: {error:#}"));
        }
    }

    pub(super) async fn count_requests(&self, record: &mut Record) {
        let servers =
            record.legacy.api_servers.iter().copied().chain(record.group.nodes().map(|it| it.api_server()));
        let counts = requests::count(servers.filter_map(|it| Some((it, self.host.api_at(it).ok()?)))).await;
        record.switch.iter_mut().zip([counts]).for_each(|(switch, counts)| switch.requests = counts);
    }

    pub(super) async fn stop_standbys(&self, due: &BTreeSet<Standby>) -> Result<()> {
        standbys::stop(due, is_held_by_keepalived(self.etcd)).await?;
        release_leases(
            self.host.any_api(self.record()?),
            Standby::CONTROLLERS.into_iter().filter(|it| due.contains(it)),
        )
        .await;
        Ok(())
    }
}

/// For controllers whose processes have ended on this node. After a failure, a Lease runs out by itself.
pub async fn release_leases(api: impl Future<Output = Result<Client>>, ended: impl Iterator<Item = Standby>) {
    let release = async {
        let api = api.await?;
        for controller in ended {
            leases::release(&api, controller).await?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = release.await {
        tracing::debug!("cannot free a controller's Lease: {error:#}");
    }
}
