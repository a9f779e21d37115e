//! Takes one look at the cluster and at this machine.

use std::time::SystemTime;

use anyhow::Result;

use super::site::Site;
use crate::etcd::membership::CommitHistory;
use crate::handoff::cluster::look;
use crate::handoff::machine::kubeadm_files::KubeadmFiles;
use crate::handoff::machine::state_file;
use crate::handoff::model::annex::Annex;
use crate::handoff::model::facts::{Command, Facts};
use crate::handoff::model::observation::{Kubeadm, Local, Observation, Shared};
use crate::handoff::model::state::LocalState;
use crate::kubeadm::{Component, block, data_directory, process};
use crate::node::service::Service;
use crate::node::shelf::{self, ABORTED};

/// What one look needs to know of the last.
#[derive(Default)]
pub struct Observer {
    commits: CommitHistory,
    kubeadm_seen: bool,
}

impl Observer {
    pub async fn observe(&mut self, site: &mut Site<'_>, command: Command) -> Result<Facts> {
        let (etcd, mut annex) = match look::at_etcd(&mut site.cluster, &mut self.commits).await? {
            Ok((shared, annex)) => (Ok(shared), annex),
            Err(no_quorum) => (Err(no_quorum.cause), Annex::default()),
        };
        let local = match site.state().cloned() {
            Some(state) => {
                // Its guardian tells the others, and may not be running.
                annex.full_disks.extend(state_file::is_disk_full(&state).then(|| state.node.name.clone()));
                Some(self.machine(site, &state, etcd.as_ref().ok(), command == Command::Prekubeadm).await?)
            }
            None => None,
        };
        Ok(Facts {
            snapshot_written: site.state().and_then(state_file::snapshot_written),
            abort_reason: site.state().and_then(|state| state.abort_reason.clone()),
            now: SystemTime::now(),
            observation: Observation { etcd, local, probes: Default::default() },
            annex,
            answers: Default::default(),
        })
    }

    async fn machine(
        &mut self,
        site: &mut Site<'_>,
        state: &LocalState,
        shared: Option<&Shared>,
        is_joining: bool,
    ) -> Result<Local> {
        let record = shared.and_then(|shared| shared.record.as_ref()).map(|(record, _)| record);
        let record = record.filter(|record| record.attempt == state.attempt);
        let etcd_manifest = shelf::in_service(Component::Etcd)?;
        let running = process::init_is_running();
        self.kubeadm_seen |= running || etcd_manifest;
        Ok(Local {
            attempt: state.attempt,
            node: state.node.clone(),
            intent: state.intent,
            was_recorded: state.was_recorded,
            rebooted: state_file::has_rebooted(),
            kubeadm: match (running, self.kubeadm_seen) {
                (true, _) => Kubeadm::Running,
                (false, true) => Kubeadm::Exited,
                (false, false) => Kubeadm::NotSeen,
            },
            kubeadm_blocked: block::is_set(&state.kubeadm.config),
            config_edited: match record.zip(shared).filter(|_| is_joining) {
                Some((record, shared)) => {
                    KubeadmFiles::wanted(state, record, &shared.view)?.are_in_place(state)?
                }
                None => false,
            },
            guardian_running: is_joining && Service::Guardian.is_running(),
            etcd: site.cluster.connect(&state.node.client_url).await?.status().await.ok(),
            api_server_in_service: shelf::in_service(Component::KubeApiserver)?,
            api_server_set_aside: ABORTED.holds_any_serving()?,
            etcd_in_place: etcd_manifest
                || !(site.data_stays || data_directory::contents(&state.kubeadm.etcd_data)?.is_empty()),
        })
    }
}
