//! Observes etcd and this machine.

use std::time::SystemTime;

use anyhow::Result;
use clients::etcd::membership::CommitHistory;
use clients::kubeadm::{Component, block, data_directory, process};
use planner::handoff::model::{Command, EtcdState, Kubeadm, Local, LocalState, Observation};

use super::host::Host;
use crate::handoff::cluster::observe;
use crate::handoff::machine::kubeadm_files::KubeadmFiles;
use crate::handoff::machine::state_file;
use crate::node::manifests::{self, ABORTED};
use crate::node::service::Service;
use crate::node::standbys;

/// The state that is carried from one observation to the next.
#[derive(Default)]
pub struct Observer {
    commits: CommitHistory,
    kubeadm_seen: bool,
}

impl Observer {
    pub async fn observe(&mut self, host: &mut Host<'_>, command: Command) -> Result<Observation> {
        let mut etcd =
            observe::at_etcd(&mut host.cluster, &mut self.commits).await?.map_err(|lack| lack.cause);
        let mut local = None;
        if let Some(state) = host.state.clone() {
            // This machine's guardian reports a full disk in etcd, but it may not be running.
            let full = state_file::is_disk_full(&state).then(|| state.node.name.clone());
            etcd.iter_mut().for_each(|etcd| etcd.keys.full_disks.extend(full.clone()));
            local =
                Some(self.machine(host, &state, etcd.as_ref().ok(), command == Command::Prekubeadm).await?);
        }
        Ok(Observation { now: SystemTime::now(), etcd, local, answers: Default::default() })
    }

    async fn machine(
        &mut self,
        host: &mut Host<'_>,
        state: &LocalState,
        etcd: Option<&EtcdState>,
        is_joining: bool,
    ) -> Result<Local> {
        let record = etcd.and_then(|etcd| etcd.keys.record.as_ref());
        let record = record.filter(|record| record.attempt == state.attempt);
        let etcd_manifest = manifests::in_service(Component::Etcd)?;
        let running = process::init_is_running();
        self.kubeadm_seen |= running || etcd_manifest;
        Ok(Local {
            attempt: state.attempt,
            claim: state.claim(),
            node: state.node.clone(),
            abort_reason: state.abort_reason.clone(),
            snapshot_written: state_file::snapshot_written(state),
            intent: state.intent,
            was_recorded: state.was_recorded,
            rebooted: state_file::has_rebooted(),
            kubeadm: match (running, self.kubeadm_seen) {
                (true, _) => Kubeadm::Running,
                (false, true) => Kubeadm::Exited,
                (false, false) => Kubeadm::NotSeen,
            },
            kubeadm_blocked: block::is_set(&state.kubeadm.config),
            config_edited: match record.zip(etcd).filter(|_| is_joining) {
                Some((record, etcd)) => {
                    KubeadmFiles::wanted(state, record, &etcd.view)?.are_in_place(state)?
                }
                None => false,
            },
            guardian_running: is_joining && Service::Guardian.is_running(),
            etcd: host.cluster.connect(&state.node.client_url).await?.status().await.ok(),
            api_server_in_service: manifests::in_service(Component::KubeApiserver)?,
            api_server_set_aside: ABORTED.holds_any_serving()?,
            etcd_in_place: etcd_manifest
                || !(host.data_stays || data_directory::contents(&state.kubeadm.etcd_data)?.is_empty()),
            standbys: standbys::observe(
                &record.map(|record| record.stopped.clone()).unwrap_or_default(),
                etcd.is_some_and(super::signs::is_held_by_keepalived),
            )?,
        })
    }
}
