//! The checks before a handoff. They change nothing, and all run, so that one report has every finding.

mod address_holder;
mod api_servers;
mod authentication;
mod config;
mod credentials;
mod deleted_bindings;
mod disk;
mod encryption;
mod etcd;
mod findings;
mod kubelet_certificates;
mod kubelet_settings;
mod kubernetes;
mod managed;
pub mod member_names;
mod mirror_pods;
mod networks;
mod node;
mod node_admission;
pub mod opened_files;
pub mod other_stores;
mod peers;
pub mod preflight;
mod sample;
pub mod shared_endpoint;
mod subject;
mod tied_workers;
mod validity;

use anyhow::Result;
pub use disk::NewDisk;
pub use findings::Findings;
pub use subject::{Machine, Planned, Subject};

use clients::etcd::{Cluster, Connection, Credentials};
use clients::kubeadm::Component;
use planner::handoff::model::{Check, reason};
use planner::refusal::Refused;

use super::cluster::api::ApiAccess;
use super::cluster::legacy::LegacyCluster;
use super::cluster::workloads::Workloads;
use crate::capi::legacy::etcd_flags;
use crate::comparison::ExternalEtcd;

/// Also returns the legacy cluster, unless a refusal says why it could not be read.
pub async fn run(
    subject: &Subject<'_>,
    cluster: &mut Cluster,
) -> Result<(Findings, Option<(LegacyCluster, Workloads)>)> {
    let mut findings = Findings::default();
    let attempt = subject.machine.as_ref().and_then(|machine| machine.attempt);
    if subject.view.has_quorum {
        findings.judges([Check::HandoffInProgress, Check::HandoffComplete]);
    }
    findings.add(subject.record.filter(|record| Some(record.attempt) != attempt).map(reason::other_handoff));
    etcd::membership(subject, &mut findings);
    if let Some(planned) = &subject.planned {
        config::judge(planned, subject.view, &mut findings);
    }
    if let Some((planned, machine)) = subject.planned.as_ref().zip(subject.machine.as_ref()) {
        node::judge(planned.config, machine, subject, &mut findings)?;
        address_holder::judge(machine.node, &mut findings)?;
    }

    let (source, credentials) = (cluster.member(subject.view.source)?, cluster.credentials().clone());
    let others = async {
        futures::join!(
            peers::judge(subject),
            validity::of_etcd(subject),
            contents(subject, source, &credentials)
        )
    };
    // Comparing a large store counts its keys, which delays etcd's writes. Concurrent reads would prolong the
    // delay.
    let ((peers, validity, contents), stores) = match subject.view.is_large() {
        true => (others.await, etcd::stores(subject, cluster).await),
        false => futures::join!(others, etcd::stores(subject, cluster)),
    };
    let (contents, legacy) = contents?;
    [stores?, peers, validity, contents].into_iter().for_each(|more| findings.absorb(more));
    Ok((findings, legacy))
}

async fn contents(
    subject: &Subject<'_>,
    etcd: Connection,
    etcd_credentials: &Credentials,
) -> Result<(Findings, Option<(LegacyCluster, Workloads)>)> {
    let mut findings = Findings::default();
    if !subject.view.has_quorum {
        return Ok((findings, None));
    }
    let read = async {
        let legacy =
            LegacyCluster::read(etcd, subject.etcd_prefix, ApiAccess::find(subject.pki).ok().as_ref())
                .await?;
        let workloads = Workloads::read(&legacy).await?;
        anyhow::Ok((legacy, workloads))
    };
    let (legacy, workloads) = match read.await {
        Ok(both) => both,
        Err(error) => return Ok((Findings { refusals: error.downcast::<Refused>()?.0, ..findings }, None)),
    };
    findings.judges([Check::NoCluster]);
    if !legacy.exists {
        kubernetes::explain_absence(&legacy, &mut findings).await?;
        return Ok((findings, Some((legacy, workloads))));
    }
    of_the_cluster(subject, &legacy, &workloads, &mut findings).await?;
    room_for_new_machines(subject, &legacy, &workloads, &mut findings).await;
    settings(subject, (&legacy, &workloads), etcd_credentials, &mut findings).await?;
    Ok((findings, Some((legacy, workloads))))
}

async fn of_the_cluster(
    subject: &Subject<'_>,
    legacy: &LegacyCluster,
    workloads: &Workloads,
    findings: &mut Findings,
) -> Result<()> {
    let planned = subject.planned;
    shared_endpoint::judge(subject, legacy, workloads, findings).await;
    api_servers::judge(subject, legacy, findings).await?;
    // During a handoff, a KubeadmControlPlane may rightly own the Nodes of the new machines.
    if !subject.is_under_way() {
        managed::judge(legacy.control_planes.iter().chain(&legacy.workers), findings);
    }
    kubernetes::judge(subject, legacy, findings);
    planned.into_iter().for_each(|planned| networks::judge(planned.config, legacy, workloads, findings));
    opened_files::judge(planned, legacy, findings);
    authentication::judge(planned, legacy, findings);
    other_stores::second_etcd(planned, legacy, findings);
    // The operator has answered these when the handoff began, and a later machine's hook cannot be changed.
    if !(subject.is_under_way() && subject.machine.is_some()) {
        other_stores::other_clients(legacy, findings).await?;
        kubelet_certificates::judge(planned, legacy, findings).await?;
        deleted_bindings::judge(legacy, findings).await?;
    }
    findings.absorb(validity::of_kubernetes(subject, legacy).await);
    let secrets = encryption::judge(planned, legacy, findings).await?;
    credentials::judge(subject, legacy, &secrets, findings).await;
    Ok(())
}

async fn room_for_new_machines(
    subject: &Subject<'_>,
    legacy: &LegacyCluster,
    workloads: &Workloads,
    findings: &mut Findings,
) {
    networks::judge_free_ranges(subject, legacy, workloads, findings);
    let mut of_the_kubelet = Findings::default();
    futures::join!(
        node_admission::judge(subject, legacy, findings),
        kubelet_settings::judge(subject.planned, legacy, &mut of_the_kubelet)
    );
    findings.absorb(of_the_kubelet);
}

/// A legacy control plane compares its own manifests later, and a new machine tries its certificate on the peers.
async fn settings(
    subject: &Subject<'_>,
    (legacy, workloads): (&LegacyCluster, &Workloads),
    etcd_credentials: &Credentials,
    findings: &mut Findings,
) -> Result<()> {
    let stacked = || workloads.of(Component::Etcd);
    let external = match stacked().count() < subject.view.voters().count() {
        true => etcd_flags::of_external_member(subject.view, subject.endpoints, etcd_credentials).await,
        false => None,
    };
    match subject.planned.filter(|_| subject.machine.is_some()) {
        Some(planned) => {
            let external = external.map(|flags| ExternalEtcd::new(flags, true));
            mirror_pods::judge(planned, (legacy, workloads), external, findings).await?;
        }
        None => {
            let flags = stacked().map(|pod| &pod.flags).chain(&external).flatten().cloned().collect();
            member_names::judge(&flags, subject.planned, findings);
        }
    }
    Ok(())
}
