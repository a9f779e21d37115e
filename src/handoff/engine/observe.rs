//! Takes one look at the cluster and at this machine.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Run;
use crate::etcd::{MemberView, Unreachable, View};
use crate::handoff::cluster::store;
use crate::handoff::machine::kubeadm_files::KubeadmFiles;
use crate::handoff::model::observation::{Kubeadm, Local, Observation, Shared};
use crate::handoff::model::state::State;
use crate::handoff::plan::Goal;
use crate::kubeadm::{Component, block, data_directory, process};
use crate::node::control_plane;
use crate::node::control_plane::ABORTED;
use crate::node::service::Service;
use crate::{etcd, text};

/// Under writes a follower always trails a little, so it is held to what was committed just before.
const RECENT: Duration = Duration::from_secs(1);

impl Run<'_> {
    pub(super) async fn observe(&mut self) -> Result<Observation> {
        let etcd = match self.observe_etcd().await {
            Ok(shared) => shared,
            Err(error) if error.is::<Unreachable>() || error.is::<etcd::Error>() => Err(error.to_string()),
            Err(error) => return Err(error),
        };
        let local = match self.state.clone() {
            Some(state) => Some(self.observe_machine(&state, etcd.as_ref().ok()).await?),
            None => None,
        };
        let observation = Observation { etcd, local, probes: Default::default() };
        if observation.etcd.is_ok() {
            self.last = Some(observation.clone());
            self.report.set("phase", self.phase());
        }
        Ok(observation)
    }

    async fn observe_etcd(&mut self) -> Result<Result<Shared, String>> {
        let view = self.cluster.view().await?;
        if !view.has_quorum {
            return Ok(Err(text::joined(view.voters().filter_map(MemberView::ailment), "; ")));
        }
        let source = self.cluster.member(view.source)?;
        let store::Stored { record, retirers, guardian_signed_in } = store::read(&source).await?;
        // Listing the alarms goes through raft, so it is done only if a status shows one.
        let alarmed = view.statuses().flat_map(|status| &status.errors).any(|error| error.contains("alarm"));
        let alarms = if alarmed { source.alarms().await? } else { Vec::new() };
        let catch_up_index = self.catch_up_index(&view);
        Ok(Ok(Shared { view, catch_up_index, alarms, record, retirers, guardian_signed_in }))
    }

    fn catch_up_index(&mut self, view: &View) -> Option<u64> {
        let committed = view.leader()?.committed_index;
        let earlier = self.last_commit.replace((Instant::now(), committed));
        Some(earlier.filter(|(at, _)| at.elapsed() < RECENT).map_or(committed, |(_, index)| index))
    }

    async fn observe_machine(&mut self, state: &State, shared: Option<&Shared>) -> Result<Local> {
        let record = shared.and_then(|shared| shared.record.as_ref()).map(|(record, _)| record);
        let record = record.filter(|record| record.attempt == state.attempt);
        let etcd_manifest = control_plane::in_service(Component::Etcd)?;
        let running = process::init_is_running();
        self.kubeadm_seen |= running || etcd_manifest;
        Ok(Local {
            attempt: state.attempt,
            node: state.node.clone(),
            intent: state.intent,
            was_recorded: state.was_recorded,
            rebooted: state.has_rebooted(),
            kubeadm: match (running, self.kubeadm_seen) {
                (true, _) => Kubeadm::Running,
                (false, true) => Kubeadm::Exited,
                (false, false) => Kubeadm::NotSeen,
            },
            kubeadm_blocked: block::is_set(&state.kubeadm.config),
            config_edited: match record.zip(shared).filter(|_| self.goal == Goal::Join) {
                Some((record, shared)) => {
                    KubeadmFiles::wanted(state, record, &shared.view)?.are_in_place(state)?
                }
                None => false,
            },
            guardian_running: self.goal == Goal::Join && Service::Guardian.is_running(),
            etcd: self.cluster.connect(&state.node.client_url).await?.status().await.ok(),
            api_server_in_service: control_plane::in_service(Component::KubeApiserver)?,
            api_server_set_aside: ABORTED.holds_any_serving()?,
            etcd_in_place: etcd_manifest || !data_directory::contents(&state.kubeadm.etcd_data)?.is_empty(),
        })
    }
}
