//! Carries out one step. It decides nothing, and each step is safe to repeat.

use std::time::SystemTime;

use anyhow::{Context, Result};
use clients::clock::timestamp;
use clients::etcd::{Connection, Hashes, Member, MemberId, Snapshot, proof, snapshot};
use clients::kubeadm::block;
use clients::network;
use planner::handoff::model::history::History;
use planner::handoff::model::{
    Command, EtcdState, Failure, HandoffResult, Intent, LegacyOutcome, Phase, Place, Record, RunOptions,
    RunState, Step, Trial,
};
use planner::handoff::plan::details::{self, WhoPauses};

use super::host::Host;
use crate::handoff::cluster::kubeadm_objects::KubeadmChanges;
use crate::handoff::cluster::{after_init, api, legacy, pause_all, published, restore, store, trial};
use crate::handoff::machine::kubeadm_files::KubeadmFiles;
use crate::node::manifests::ABORTED;
use crate::node::service::Service;
use crate::node::{keepalived, pause, standbys};

pub struct Executor<'a, 'report> {
    pub host: &'a mut Host<'report>,
    pub run: &'a mut RunState,
    pub options: &'a RunOptions,
    /// The state of etcd on which the step was planned.
    pub etcd: &'a EtcdState,
}

impl<'a> Executor<'a, '_> {
    pub async fn execute(&mut self, step: &Step) -> Result<()> {
        let own_api_server = self.host.new_machine().map(|state| state.node.api_server());
        match step {
            Step::WriteRecord => self.write_record().await?,
            Step::Amend(change, alarms) => self.amend(change, alarms).await?,
            Step::Enter(phase) => self.enter(*phase).await?,
            Step::WriteRoster(roster) => {
                store::write_beside(&self.source()?, self.etcd.keys.version, store::roster(roster)?).await?
            }
            Step::TakeAsLegacy(members) => self.take_as_legacy(members).await?,
            Step::BecomeDriver => self.become_driver().await?,
            Step::Resign => self.host.resign().await,
            Step::DeleteRecord => self.delete_record().await?,
            Step::SaveSnapshot => self.note_snapshot(self.save_snapshot().await?)?,
            Step::CompareData => self.note_hashes(self.compare_data().await?),
            Step::SaveAndCompare => {
                let compare = async { Ok(self.compare_data().await) };
                let (saved, hashes) = futures::try_join!(self.save_snapshot(), compare)?;
                self.note_snapshot(saved)?;
                // The next try needs no second snapshot.
                let hashes = hashes.inspect_err(|_| self.run.did(&Step::SaveSnapshot, SystemTime::now()))?;
                self.note_hashes(hashes)
            }
            Step::TryApiServers(places) => self.try_api_servers(places).await?,
            Step::CreateProbes => self.create_probes().await?,
            Step::DeleteProbes => self.delete_probes().await,
            Step::StopOwnStandbys(due) => self.stop_standbys(due).await?,
            Step::StartOwnStandbys(due) => standbys::start(due).await?,
            Step::AddLearner => {
                _ = self.changing_membership()?.add_learner(&self.host.new_machine()?.node.peer_urls).await?
            }
            Step::Promote(member) => self.changing_membership()?.promote(member.id).await?,
            Step::MoveLeader { from, to } => self.move_leader(*from, to).await?,
            Step::RemoveMember(member) => {
                let leader = self.changing_membership()?;
                self.host.cluster.prefer(leader.endpoint());
                leader.remove(member.id).await?;
            }
            Step::DisarmAlarm(alarm) => self.source()?.disarm(*alarm).await?,
            Step::CleanKubeadmConfig => self.tidy_after_kubeadm().await?,
            Step::PublishResult => self.publish_result().await?,
            Step::ClearAway(node) => {
                restore::clear_away(&self.host.any_api(self.record()?).await?, self.record()?, node).await?
            }
            Step::RestoreObjects => {
                if let Some((record, baseline)) = &self.host.record_and_baseline(self.etcd)? {
                    let objects = self.host.objects_through(&record.legacy.api_servers, self.etcd, record)?;
                    restore::restore(
                        &objects,
                        &self.host.legacy_api(record).await?,
                        record,
                        baseline.as_ref(),
                    )
                    .await?
                }
            }
            Step::StartGuardian => Service::Guardian.start(&["guardian".into()]).await?,
            Step::EditConfig => {
                let state = self.host.new_machine()?;
                KubeadmFiles::wanted(state, self.record()?, &self.etcd.view)?.put_in_place(state)?;
            }
            Step::UnblockKubeadm => block::lift(&self.host.new_machine()?.kubeadm.config)?,
            Step::Hold => self.host.update_state(|state| state.intent = Intent::Hold)?,
            Step::BeginAbort(reason) => self.begin_abort(reason).await?,
            Step::StopApiServer => {
                ABORTED
                    .take_serving(own_api_server?, !self.host.new_machine()?.no_drain_or_pause, || Ok(()))
                    .await?
            }
            Step::RestartApiServer => ABORTED.put_back_serving(own_api_server?)?,
            Step::StopEtcd => self.stop_etcd().await?,
            Step::Tidy(intent) => self.tidy(*intent)?,
        }
        self.run.did(step, SystemTime::now());
        if self.host.own_place(self.etcd).is_some() {
            self.host.update_state(|state| state.was_recorded = true)?;
        }
        Ok(())
    }

    pub(super) fn record(&self) -> Result<&'a Record> {
        self.etcd.keys.record.as_ref().context("there is no record")
    }

    /// The member that gave the observation.
    pub(super) fn source(&self) -> Result<Connection> {
        self.host.cluster.member(self.etcd.view.source)
    }

    /// The connection for a membership change: the leader's, which judges the change by its own links and need not
    /// forward it.
    fn changing_membership(&self) -> Result<Connection> {
        self.host.report.membership_may_change();
        self.host
            .cluster
            .member(self.etcd.view.leader().map_or(self.etcd.view.source, |leader| leader.member))
    }

    async fn move_leader(&mut self, from: MemberId, to: &Member) -> Result<()> {
        let (leader, successor) = (self.host.cluster.member(from)?, self.host.cluster.member(to.id)?);
        let own = self.host.state.as_ref().filter(|state| !state.no_drain_or_pause).map(|state| &state.node);
        match (details::pause(self.etcd, self.record()?, to, own, &self.options.flags), own) {
            (WhoPauses::Guardians(count), _) => {
                pause_all::move_leader(&leader, (&successor, to.id), count).await?
            }
            (WhoPauses::Own, Some(own)) => {
                pause::move_leader(&leader, (&successor, to.id), own.api_server()).await?
            }
            _ => leader.move_leader(to.id).await?,
        }
        // The old leader is about to be removed, and a request to it could hang.
        self.host.cluster.prefer(successor.endpoint());
        Ok(())
    }

    async fn save_snapshot(&self) -> Result<Snapshot> {
        let state = self.host.new_machine()?;
        let recorded =
            self.record().ok().filter(|it| it.attempt == state.attempt).and_then(|it| it.group.flags());
        let named =
            [&self.options.flags].into_iter().chain(recorded).find_map(|it| it.snapshot_directory.as_ref());
        let directory = named.or(state.snapshot_directory.as_ref()).context("snapshots are turned off")?;
        if self.options.command != Command::Prekubeadm {
            snapshot::require_room(directory, self.etcd.view.largest_db_bytes())?;
        }
        let source = self
            .host
            .cluster
            .member(details::snapshot_source(&self.etcd.view, |view| state.node.owns(&view.member)))?;
        snapshot::save_in(&source, directory).await.map_err(|error| match error.is::<std::io::Error>() {
            true => anyhow::anyhow!(
                "{error:#}\n  fix: make room on that disk, or name another with --snapshot-dir"
            ),
            false => error,
        })
    }

    fn note_snapshot(&mut self, saved: Snapshot) -> Result<()> {
        tracing::info!(path = %saved.path.display(), sha256 = saved.sha256, "saved {saved}");
        self.host.report.set("snapshot", &saved);
        self.host.update_state(|state| state.snapshot = Some(saved))
    }

    /// Compares the data of the healthy voters. The planner decides whether they are enough.
    async fn compare_data(&self) -> Result<Hashes> {
        proof::compare(&self.host.cluster.healthy_voters(&self.etcd.view)?).await
    }

    fn note_hashes(&mut self, hashes: Hashes) {
        tracing::info!(revision = hashes.revision, equal = hashes.are_equal(), "{hashes}");
        self.host.report.set("verifiedRevision", hashes.are_equal().then_some(hashes.revision));
        self.run.hashes = Some((SystemTime::now(), hashes));
    }

    /// Tries the API servers one after another, since their trials share a webhook configuration.
    async fn try_api_servers(&mut self, places: &[Place]) -> Result<()> {
        let (record, result) = (self.record()?, self.result()?);
        let legacy =
            if record.phase.stops_the_legacy_side() { None } else { self.host.legacy_api(record).await.ok() };
        let mut trials = Vec::new();
        for Place { node, .. } in places {
            let api = self.host.api_at(node.api_server())?;
            trials
                .push((node.name.as_str(), trial::run(&api, legacy.as_ref(), &self.host.pki, &result).await));
        }
        let mut all = Trial::of_all(trials);
        all.failures.extend(self.try_keepalived().await?.map(|failure| (None, failure)));
        self.run.trial = Some((SystemTime::now(), all));
        Ok(())
    }

    /// The legacy nodes stop keepalived as they retire, so this machine's must be able to take the address by
    /// then.
    async fn try_keepalived(&self) -> Result<Option<Failure>> {
        let is_taken_over = super::signs::is_held_by_keepalived(self.etcd);
        let endpoint = self.record()?.legacy.endpoint.as_deref().filter(|_| is_taken_over);
        let Some((_, port)) = endpoint.and_then(|it| network::host_and_port(it, 6443)) else {
            return Ok(None);
        };
        let own = self.host.api_at((self.host.new_machine()?.node.address, port).into())?;
        let outcome = keepalived::require_running().await.and(api::require_ready(&own).await);
        Ok(outcome.err().map(|error| Failure {
            task: format!("take over the endpoint's address and its port {port}"),
            cause: format!("{error:#}"),
            is_optional: false,
            legacy: LegacyOutcome::Succeeds,
        }))
    }

    fn result(&self) -> Result<HandoffResult> {
        details::result_of(&self.record_in(Phase::Complete)?, &self.etcd.view, timestamp())
            .context("this node is no member")
    }

    async fn publish_result(&self) -> Result<()> {
        let (record, mut result) = (self.record_in(Phase::Complete)?, self.result()?);
        match self.host.objects(self.etcd, &record)?.nodes().await {
            Ok(nodes) => result.legacy_workers = Some(legacy::workers_among(nodes, &result)),
            Err(error) => {
                self.host.report.warn(format!("the result will not name the legacy workers: {error:#}"))
            }
        }
        let last = self.log_entry(&record)?;
        result.history =
            Some(History::of(record.attempt, &record.started_at, self.etcd.keys.log.iter().chain([&last])));
        published::publish(&self.host.new_api(&record).await?, &self.host.pki, &result).await
    }

    async fn tidy_after_kubeadm(&self) -> Result<()> {
        after_init::tidy(&self.host.local_api()?, self.host.new_machine()?, self.record()?).await?;
        if self.host.has_unnoted_kubeadm_run(self.etcd) {
            let baseline = self.host.baseline_with(self.etcd, KubeadmChanges::ended).await?;
            store::write_beside(&self.source()?, self.etcd.keys.version, store::baseline(&baseline)?).await?;
        }
        Ok(())
    }
}
