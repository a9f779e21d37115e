//! `decommission` on a legacy host itself, which learns from the new etcd that the handoff is complete.

use anyhow::Result;
use clients::etcd::database::Database;
use clients::etcd::{Cluster, endpoints_in};
use clients::network;
use clients::pki::Certificate;
use planner::decommission::Completed;
use planner::gate::Reason;
use planner::handoff::model::Phase;
use planner::hosts::HostReason;

use super::host::Task;
use super::{Options, Waiver};
use crate::handoff::cluster::legacy::{LegacyCluster, addresses_of};
use crate::handoff::cluster::store;
use crate::handoff::commands::{EtcdFlags, status};
use crate::host::identity::Identity;
use crate::node::etcd::LocalMember;
use crate::output::report::{Outcome, Report};
use crate::ssh::Listed;

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let is_needed_in_vain = options.skip_check.contains(&Waiver::HostNeeded);
    let task = Task { completed: read().await?, wipes: options.wipe, is_needed_in_vain, dry_run: true };
    let work = task.run(report).await?;
    let Some(step) = work.step else {
        tracing::info!("nothing to do: that is done on this host");
        return Ok(Outcome::NothingToDo);
    };
    if options.consent.approve("The plan", &[step], report)? {
        Task { dry_run: false, ..task }.run(report).await?;
        let snapshot = work.snapshot.filter(|_| !options.wipe);
        snapshot
            .iter()
            .for_each(|it| report.say(format_args!("Copy {it} elsewhere. It holds every Secret.")));
    }
    Ok(Outcome::Done)
}

async fn read() -> Result<Completed> {
    let member = LocalMember::find(None).await.ok().flatten();
    let mut etcd = match (EtcdFlags::default().find(), &member) {
        (Ok((etcd, _)), _) => etcd,
        (Err(_), Some(member)) => Cluster::new(Vec::new(), member.credentials(&Default::default())?),
        (Err(error), None) => return Err(error),
    };
    let known = member.and_then(|it| Database::read(&it.database()).ok()).unwrap_or_default().members;
    known.iter().flat_map(|it| endpoints_in(&it.client_urls)).for_each(|it| etcd.add_endpoint(&it));
    let view = status::find_members(&mut etcd, true).await?;
    let voter = etcd.member(view.source)?;
    let record = store::read(&voter).await?.record.filter(|record| record.phase == Phase::Complete);
    let record = record
        .ok_or(Reason::HandoffIncomplete.refuse("no handoff is complete", "see `etcd-handoff status`"))?;

    let (cluster, own) =
        (LegacyCluster::read(voter, &record.legacy.etcd_prefix, None).await?, Identity::of_this_host()?);
    let is_own = |name: &str, addresses: &[_]| own.is(&Listed::at(name, addresses));
    let mut nodes = cluster.control_planes.iter().chain(&cluster.workers);
    if record.legacy.nodes.iter().any(|it| is_own(&it.name, &it.addresses))
        && let Some(node) = nodes.find(|it| is_own(&it.metadata.name, &addresses_of(it)))
    {
        let fix = "drain and delete it; `etcd-handoff decommission NAME` on your workstation does that too";
        return Err(HostReason::HostNeeded
            .refuse(format!("the Node {} still exists", node.metadata.name), fix)
            .into());
    }
    let cas =
        cluster.published_ca().and_then(|pem| Certificate::bundle_from_pem(&pem).ok()).unwrap_or_default();
    let peers = view.members.iter().flat_map(|it| endpoints_in(&it.member.peer_urls));
    let endpoints = [
        record.new_node.endpoint,
        record.legacy.endpoint,
        cluster.endpoint().as_ref().map(network::authority),
    ];
    Ok(Completed {
        cluster: view.cluster,
        nodes: record.legacy.nodes,
        members: record.legacy.members,
        snapshots: record.snapshots,
        current: peers.filter_map(|it| it.address()).collect(),
        cas: cas.iter().map(Certificate::fingerprint).collect(),
        endpoints: endpoints.into_iter().flatten().collect(),
    })
}
