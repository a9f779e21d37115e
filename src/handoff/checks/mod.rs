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
mod opened_files;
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

use clients::etcd::{Cluster, Connection, Credentials, proof};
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
    let ((peers, validity, contents), stores) = match proof::is_large(subject.view.largest_db_bytes()) {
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
    let planned = subject.planned;
    shared_endpoint::judge(subject, &legacy, &workloads, &mut findings).await;
    api_servers::judge(subject, &legacy, &mut findings).await?;
    // During a handoff, a KubeadmControlPlane may rightly own the Nodes of the new machines.
    if !subject.is_under_way() {
        managed::judge(legacy.control_planes.iter().chain(&legacy.workers), &mut findings);
    }
    kubernetes::judge(subject, &legacy, &mut findings);
    planned
        .into_iter()
        .for_each(|planned| networks::judge(planned.config, &legacy, &workloads, &mut findings));
    networks::judge_free_ranges(subject, &legacy, &workloads, &mut findings);
    node_admission::judge(subject, &legacy, &mut findings).await;
    deleted_bindings::judge(&legacy, &mut findings).await?;
    kubelet_settings::judge(planned, &legacy, &mut findings).await;
    kubelet_certificates::judge(planned, &legacy, &mut findings).await?;
    opened_files::judge(planned, &legacy, &mut findings);
    authentication::judge(planned, &legacy, &mut findings);
    other_stores::second_etcd(planned, &legacy, &mut findings);
    other_stores::other_clients(&legacy, &mut findings).await?;
    findings.absorb(validity::of_kubernetes(subject, &legacy).await);
    let secrets = encryption::judge(planned, &legacy, &mut findings).await?;
    credentials::judge(subject, &legacy, &secrets, &mut findings).await;

    let mut member_flags = Vec::from_iter(workloads.of(Component::Etcd).flat_map(|pod| pod.flags.clone()));
    let mut external = None;
    if workloads.of(Component::Etcd).count() < subject.view.voters().count() {
        external = etcd_flags::of_external_member(subject.view, subject.endpoints, etcd_credentials).await;
        member_flags.extend(external.iter().flatten().cloned());
    }
    member_names::judge(&member_flags, planned, &mut findings);
    // On a legacy control plane, `check` compares with the manifests and their files.
    if let Some(planned) = planned.filter(|_| subject.machine.is_some()) {
        let external = external.map(|flags| ExternalEtcd::new(flags, true));
        mirror_pods::judge(planned, (&legacy, &workloads), external, &mut findings).await?;
    }
    Ok((findings, Some((legacy, workloads))))
}
