//! Carries out one step. It decides nothing, and each step is safe to repeat.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};

use super::Run;
use super::probe::peer_address;
use crate::etcd::{Connection, Credentials, MemberView, hash, snapshot};
use crate::handoff::cluster::{after_init, api, restore, store};
use crate::handoff::machine::kept_record;
use crate::handoff::machine::kubeadm_files::KubeadmFiles;
use crate::handoff::model::observation::{Intent, Observation, Shared};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::result;
use crate::handoff::model::result::{HandoffResult, SnapshotCopy};
use crate::handoff::plan::{ABORT_WAS_ASKED, Goal, Step};
use crate::kube::Resource;
use crate::kubeadm::{Component, KUBELET_KUBECONFIG, block, data_directory};
use crate::node::control_plane::ABORTED;
use crate::node::service::Service;
use crate::node::{RUN_DIRECTORY, control_plane, standstill, systemd};
use crate::{files, network, text};

impl Run<'_> {
    pub(super) async fn execute(&mut self, step: &Step, observation: &Observation) -> Result<()> {
        let shared = observation.etcd.as_ref().ok().context("etcd has no quorum")?;
        let version = shared.record.as_ref().map(|(_, version)| *version);
        let record = || -> Result<&Record> { Ok(&shared.record.as_ref().context("there is no record")?.0) };
        let etcd = self.cluster.member(shared.view.source)?;
        // The leader judges a change by its own links, and needs no forwarding.
        let leader =
            || shared.view.leader().map_or(Ok(etcd.clone()), |leader| self.cluster.member(leader.member));
        match step {
            Step::SaveSnapshot => self.save_snapshot(shared).await?,
            Step::WriteRecord => {
                let draft = self.draft.as_ref().context("no check has run")?;
                kept_record::save(draft)?;
                store::swap(&etcd, version, Some(draft)).await?
            }
            Step::StartGuardian => Service::Guardian.start(&["guardian".into()]).await?,
            Step::EditConfig => {
                let state = self.first_machine()?;
                KubeadmFiles::wanted(state, record()?, &shared.view)?.put_in_place(state)?;
            }
            Step::AddLearner => {
                self.report.membership_may_change();
                leader()?.add_learner(&record()?.new_node.peer_urls).await?;
            }
            Step::UnblockKubeadm => block::lift(&self.first_machine()?.kubeadm.config)?,
            Step::Promote(member) => {
                self.report.membership_may_change();
                leader()?.promote(member.id).await?;
            }
            Step::Hold => self.update_state(|state| state.intent = Intent::Hold)?,
            Step::CleanKubeadmConfig => {
                let local = self.local_api()?;
                for (object, patch) in after_init::pending_patches(&local, self.first_machine()?).await? {
                    local.patch(&object, &patch).await?;
                }
            }
            Step::CompareData => {
                let voters = shared.view.voters().map(|voter| self.cluster.member(voter.member.id));
                let hashes = hash::compare(&voters.collect::<Result<Vec<_>>>()?).await?;
                tracing::info!(revision = hashes.revision, equal = hashes.are_equal(), "{hashes}");
                self.evidence.hashes = Some(hashes);
            }
            Step::Enter(phase) => {
                store::swap(&etcd, version, Some(&self.advanced(record()?, *phase, shared))).await?;
                if *phase == Phase::Verified {
                    // kubeadm has exited, so any abort from now on finds all that it wrote.
                    kept_record::delete()?;
                }
            }
            Step::MoveLeader { from, to } => {
                let (leader, heir) = (self.cluster.member(*from)?, self.cluster.member(to.id)?);
                match self.state.as_ref().filter(|state| state.node.owns(to)) {
                    Some(state) => {
                        standstill::move_leader(&leader, (&heir, to.id), state.node.api_server()).await?
                    }
                    None => leader.move_leader(to.id).await?,
                }
                // The old leader is about to be removed, and would leave a question unanswered.
                self.cluster.prefer(heir.endpoint());
            }
            Step::RemoveMember(member) => {
                let leader = leader()?;
                self.cluster.prefer(leader.endpoint());
                self.report.membership_may_change();
                leader.remove(member.id).await?;
            }
            Step::PublishResult => self.publish(record()?, shared).await?,
            Step::BeginAbort(reason) => self.begin_abort(reason)?,
            Step::DisarmAlarm(alarm) => etcd.disarm(*alarm).await?,
            Step::StopApiServer => ABORTED.take_serving(self.first_machine()?.node.api_server()).await?,
            Step::RestartApiServer => ABORTED.put_back_serving(self.first_machine()?.node.api_server())?,
            Step::StopEtcd => self.stop_etcd().await?,
            Step::RestoreObjects => {
                if let Some(record) = self.record_to_restore(shared)? {
                    restore::restore(&api::first_ready(&self.legacy_apis(&record)?).await?, &record).await?
                }
            }
            Step::DeleteRecord => store::swap(&etcd, version, None).await?,
            Step::Tidy(intent) => self.tidy(*intent)?,
        }
        if self.state.is_some() && self.record().is_some() {
            self.update_state(|state| state.was_recorded = true)?;
        }
        Ok(())
    }

    async fn save_snapshot(&mut self, shared: &Shared) -> Result<()> {
        let directory =
            self.first_machine()?.snapshot_directory.clone().context("snapshots are turned off")?;
        if self.goal != Goal::Join {
            snapshot::require_room(&directory, shared.view.largest_db_bytes())?;
        }
        let saved =
            snapshot::save_in(&self.snapshot_source(shared)?, &directory).await.map_err(
                |error| match error.downcast_ref::<std::io::Error>().is_some() {
                    true => anyhow::anyhow!(
                        "{error:#}\n  fix: make room on that disk, or name another with --snapshot-dir"
                    ),
                    false => error,
                },
            )?;
        tracing::info!(path = %saved.path.display(), sha256 = saved.sha256, "saved {saved}");
        self.report.set("snapshot", &saved);
        self.evidence.fresh_snapshot = true;
        self.update_state(|state| state.snapshot = Some(saved))
    }

    /// This machine's member, which needs no network; else a follower, to spare the leader.
    fn snapshot_source(&self, shared: &Shared) -> Result<Connection> {
        let (node, leader) = (&self.first_machine()?.node, shared.view.leader().map(|leader| leader.member));
        let cost = |view: &&MemberView| (!node.owns(&view.member), Some(view.member.id) == leader);
        let source = shared.view.voters().filter(|voter| voter.is_healthy()).min_by_key(cost);
        self.cluster.member(source.map_or(shared.view.source, |view| view.member.id))
    }

    fn advanced(&self, record: &Record, phase: Phase, shared: &Shared) -> Record {
        let mut record = Record { phase, ..record.clone() };
        if let Some(hashes) = self.evidence.hashes.as_ref().filter(|hashes| hashes.are_equal()) {
            record.verified_revision = Some(hashes.revision);
        }
        let reason = self.state.as_ref().and_then(|state| state.abort_reason.clone());
        record.abort_reason = (phase == Phase::Aborting).then(|| reason.unwrap_or(ABORT_WAS_ASKED.into()));
        if phase == Phase::Removing {
            let own = self.state.iter().map(|state| (&state.node.name, &state.snapshot));
            let copies = own.chain(shared.retirers.iter().map(|retirer| (&retirer.node, &retirer.snapshot)));
            let copies = copies.filter_map(|(node, snapshot)| {
                Some(SnapshotCopy { node: node.clone(), snapshot: snapshot.clone()? })
            });
            record.snapshots = copies.collect();
            self.warn_before_removal(&record, shared);
        }
        record
    }

    fn warn_before_removal(&self, record: &Record, shared: &Shared) {
        let signed_in = |name: &&String| shared.retirers.iter().any(|retirer| retirer.node == **name);
        let serving: Vec<_> =
            record.legacy.nodes.iter().map(|node| &node.name).filter(|name| !signed_in(name)).collect();
        if !serving.is_empty() {
            self.report.warn(format!(
                "`etcd-handoff retire --on-handoff` does not run on {}. Run `etcd-handoff retire` there now: an API server \
                 without etcd keeps its connections, and the Nodes whose kubelets use them turn NotReady",
                text::list(serving)
            ));
        }
        if record.snapshots.iter().all(|copy| copy.node == record.new_node.name) {
            self.report.warn(match record.snapshots.first() {
                Some(copy) => format!(
                    "the only snapshot is on this machine; copy {} elsewhere",
                    copy.snapshot.path.display()
                ),
                None => "there is no snapshot of this cluster".into(),
            });
        }
    }

    async fn publish(&self, record: &Record, shared: &Shared) -> Result<()> {
        let own = shared.view.members.iter().find(|view| record.new_node.owns(&view.member));
        let config_map = HandoffResult {
            format: result::FORMAT,
            cluster_id: record.cluster_id,
            completed_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            node_name: record.new_node.name.clone(),
            node_address: record.new_node.address,
            member_id: own.context("this node is no member")?.member.id,
            removed_members: record.legacy.members.clone(),
            legacy_nodes: record.legacy.nodes.clone(),
            legacy_endpoint: record.legacy.endpoint.clone(),
            verified_revision: record.verified_revision,
            snapshots: record.snapshots.clone(),
        }
        .to_config_map()?;
        let local = self.local_api()?;
        match local.get(&HandoffResult::address()).await? {
            Some(_) => local.replace(&HandoffResult::address(), &config_map).await.map(drop),
            None => local
                .create(&Resource::new("v1", "configmaps").within(result::NAMESPACE), &config_map)
                .await
                .map(drop),
        }
    }

    fn begin_abort(&mut self, reason: &str) -> Result<()> {
        let config = &self.first_machine()?.kubeadm.config;
        // An earlier block names the first cause.
        if !block::is_set(config) {
            block::set(config, &format!("the handoff was aborted, because {reason}"))?;
        }
        self.update_state(|state| (state.intent, state.abort_reason) = (Intent::Abort, Some(reason.into())))
    }

    async fn stop_etcd(&self) -> Result<()> {
        let state = self.first_machine()?;
        control_plane::end_watches_of(state.node.api_server());
        ABORTED.take(&[Component::Etcd])?;
        let is_open = async |address| network::knock(address).await.is_ok();
        control_plane::wait_until_closed(peer_address(&state.node), "etcd", is_open).await?;
        // A kubelet with credentials would register this Node again after a reboot.
        if systemd::is_init()
            && let Err(error) = systemd::systemctl(&["stop", "kubelet"]).await
        {
            self.report.warn(format!("{error:#}"));
        }
        if Path::new(KUBELET_KUBECONFIG).exists() {
            files::rename(Path::new(KUBELET_KUBECONFIG), &ABORTED.path().join("kubelet.conf"))?;
        }
        if let Some(aside) = data_directory::set_aside(&state.kubeadm.etcd_data)? {
            tracing::info!("this node's etcd data is now in {}", aside.display());
        }
        Ok(())
    }

    fn tidy(&mut self, intent: Intent) -> Result<()> {
        files::remove_if_present(&self.first_machine()?.kubeadm.patch_file())?;
        Credentials::delete_temporary(Path::new(RUN_DIRECTORY))?;
        self.update_state(|state| state.intent = intent)?;
        kept_record::delete()?;
        Service::Guardian.uninstall()
    }
}
