//! The steps that change this machine on its way out of a handoff.

use std::path::Path;

use anyhow::Result;
use clients::etcd::Credentials;
use clients::kubeadm::{Component, KUBELET_KUBECONFIG, block, data_directory};
use clients::{files, network};
use planner::handoff::model::Intent;

use super::execute::Executor;
use crate::handoff::machine::kept_record;
use crate::node::manifests::{self, ABORTED};
use crate::node::service::Service;
use crate::node::{RUN_DIRECTORY, api_server, boot_errors, standbys, systemd};

impl Executor<'_, '_> {
    pub(super) async fn begin_abort(&mut self, reason: &str) -> Result<()> {
        let reason =
            [reason.to_owned()].into_iter().chain(boot_errors::last().await).collect::<Vec<_>>().join("; ");
        let config = &self.host.new_machine()?.kubeadm.config;
        // An earlier block names the first cause.
        if !block::is_set(config) {
            block::set(config, &format!("the handoff was aborted, because {reason}"))?;
        }
        self.host.update_state(|state| (state.intent, state.abort_reason) = (Intent::Abort, Some(reason)))
    }

    pub(super) async fn stop_etcd(&mut self) -> Result<()> {
        let state = self.host.new_machine()?;
        api_server::end_watches_of(state.node.api_server());
        ABORTED.prepare().and(standbys::hand_to_the_abort().await)?;
        ABORTED.take(&[Component::Etcd])?;
        let is_open = async |address| network::knock(address).await.is_ok();
        manifests::wait_until_closed(self.host.peer_address()?, "etcd", is_open).await?;
        if systemd::is_init() {
            if let Err(error) = ABORTED.wait_until_stopped().await {
                self.host.report.warn(format!("{error:#}; reboot this machine before another handoff"));
            }
            // A kubelet with credentials would register this Node again after a reboot.
            if let Err(error) = systemd::systemctl(&["stop", "kubelet"]).await {
                self.host.report.warn(format!("{error:#}"));
            }
        }
        if Path::new(KUBELET_KUBECONFIG).exists() {
            files::rename(Path::new(KUBELET_KUBECONFIG), &ABORTED.path().join("kubelet.conf"))?;
        }
        match data_directory::set_aside(&state.kubeadm.etcd_data) {
            Ok(aside) => {
                aside.iter().for_each(|it| tracing::info!("this node's etcd data is now in {}", it.display()))
            }
            // Data that stays is harmless, since etcd never readmits a removed member.
            Err(error) => {
                let data = state.kubeadm.etcd_data.display();
                self.host
                    .report
                    .warn(format!("empty {data} before another handoff from this machine: {error:#}"));
                self.host.data_stays = true;
            }
        }
        Ok(())
    }

    pub(super) fn tidy(&mut self, intent: Intent) -> Result<()> {
        files::remove_if_present(&self.host.new_machine()?.kubeadm.patch_file())?;
        Credentials::delete_temporary(Path::new(RUN_DIRECTORY))?;
        ABORTED.remove_if_empty();
        self.host.update_state(|state| state.intent = intent)?;
        kept_record::delete()?;
        Service::Guardian.uninstall()
    }
}
