//! Carries out one action. It decides nothing, and each action is safe to repeat.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use etcd_client::TxnOp;

use super::site::Site;
use crate::clock::timestamp;
use crate::etcd::{Connection, Credentials, Member, MemberId, proof, snapshot};
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::kubeadm_objects::Ledger;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::store::{self, Seen};
use crate::handoff::cluster::{after_init, api, legacy, pause, published, restore, trial};
use crate::handoff::machine::kept_record;
use crate::handoff::machine::kubeadm_files::KubeadmFiles;
use crate::handoff::model::facts::{Command, Facts, Orders, Progress};
use crate::handoff::model::group::{FinishFlags, FullRecord, Group};
use crate::handoff::model::history::{Entry, History};
use crate::handoff::model::next::Action;
use crate::handoff::model::observation::{Intent, Shared};
use crate::handoff::model::record::{Phase, Record, RecordVersion};
use crate::handoff::model::result::{HandoffResult, SnapshotCopy};
use crate::handoff::model::step::Step;
use crate::handoff::model::trial::{Failure, LegacyOutcome};
use crate::handoff::plan::cluster::details::{self, OwnPart};
use crate::kubeadm::{Component, KUBELET_KUBECONFIG, block, data_directory};
use crate::node::service::Service;
use crate::node::shelf::{self, ABORTED};
use crate::node::{RUN_DIRECTORY, api_server, boot_errors, keepalived, standstill, systemd};
use crate::{files, network};

pub struct Executor<'a, 'report> {
    pub site: &'a mut Site<'report>,
    pub progress: &'a mut Progress,
    pub orders: &'a Orders,
    /// Those on which the action was planned.
    pub facts: &'a Facts,
    pub shared: &'a Shared,
}

impl<'a> Executor<'a, '_> {
    pub async fn execute(&mut self, action: &Action) -> Result<()> {
        match action {
            Action::Machine(step) => self.take(step).await?,
            Action::WriteRoster(roster) => {
                store::write_beside(&self.etcd()?, self.version(), store::roster(roster)?).await?
            }
            Action::TakeAsLegacy(members) => self.take_as_legacy(members).await?,
            Action::TryApiServer => {
                let (new, legacy) = (self.site.local_api()?, self.site.legacy_api(self.record()?).await.ok());
                let mut trial = trial::run(&new, legacy.as_ref(), &self.site.pki(), &self.result()?).await;
                trial.failures.extend(self.try_keepalived().await?);
                self.progress.trial = Some((SystemTime::now(), trial));
            }
            Action::DisarmAndAbort(alarm) => {
                self.etcd_for_an_abort()?.disarm(*alarm).await?;
                self.enter(Phase::Aborting).await?;
            }
            Action::Amend(change, alarms) => self.amend(change, alarms).await?,
            Action::TakeLead => self.take_lead().await?,
            Action::Resign => self.site.resign().await,
            Action::TryApiServers(places) => self.try_api_servers(places).await?,
            Action::ClearAway(node) => self.clear_away(node).await?,
        }
        self.progress.did(action, SystemTime::now());
        if self.facts.is_recorded(self.orders.seat) {
            self.site.remember(|state| state.was_recorded = true)?;
        }
        Ok(())
    }

    /// The legacy nodes stop theirs as they retire, so this machine must be able to take the address by then.
    pub(super) async fn try_keepalived(&self) -> Result<Option<Failure>> {
        let is_taken_over = self.facts.annex.found.as_ref().is_some_and(|found| found.takes_over_keepalived);
        let endpoint = self.record()?.legacy.endpoint.as_deref().filter(|_| is_taken_over);
        let Some((_, port)) = endpoint.and_then(|it| network::host_and_port(it, 6443)) else {
            return Ok(None);
        };
        let own = self.site.api_at((self.site.first_machine()?.node.address, port).into())?;
        let outcome = keepalived::require_running().await.and(api::require_ready(&own).await);
        Ok(outcome.err().map(|error| Failure {
            task: format!("take over the endpoint's address and its port {port}"),
            cause: format!("{error:#}"),
            is_optional: false,
            legacy: LegacyOutcome::Succeeds,
        }))
    }

    async fn take(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::SaveSnapshot => self.save_snapshot().await?,
            Step::WriteRecord => {
                let (record, found) = self.site.draft.as_ref().context("no check has run")?;
                kept_record::save(record, found)?;
                let group = self.orders.seat.map(|seat| Group::begin(seat, record));
                let closed = self.facts.annex.closed_admission.as_ref().map(|(closed, _)| closed);
                let (record, beside) =
                    (FullRecord { record: record.clone(), group }, store::beginning(found, closed)?);
                self.replace_record(&self.etcd()?, Seen::with_admission(self.facts), &record, beside).await?
            }
            Step::StartGuardian => Service::Guardian.start(&["guardian".into()]).await?,
            Step::EditConfig => {
                let state = self.site.first_machine()?;
                KubeadmFiles::wanted(state, self.record()?, &self.shared.view)?.put_in_place(state)?;
            }
            Step::AddLearner => {
                _ = self
                    .changing_membership()?
                    .add_learner(&self.site.first_machine()?.node.peer_urls)
                    .await?
            }
            Step::UnblockKubeadm => block::lift(&self.site.first_machine()?.kubeadm.config)?,
            Step::Promote(member) => self.changing_membership()?.promote(member.id).await?,
            Step::Hold => self.site.remember(|state| state.intent = Intent::Hold)?,
            Step::CleanKubeadmConfig => self.tidy_after_kubeadm().await?,
            Step::CompareData => self.compare_data().await?,
            Step::Enter(phase) => self.enter(*phase).await?,
            Step::MoveLeader { from, to } => self.move_leader(*from, to).await?,
            Step::RemoveMember(member) => {
                let leader = self.changing_membership()?;
                self.site.cluster.prefer(leader.endpoint());
                leader.remove(member.id).await?;
            }
            Step::PublishResult => self.publish_result().await?,
            Step::BeginAbort(reason) => self.begin_abort(reason).await?,
            Step::DisarmAlarm(alarm) => self.etcd()?.disarm(*alarm).await?,
            Step::StopApiServer => {
                let address = self.site.first_machine()?.node.api_server();
                ABORTED.take_serving(address, self.site.drains_and_pauses(), || Ok(())).await?
            }
            Step::RestartApiServer => {
                ABORTED.put_back_serving(self.site.first_machine()?.node.api_server())?
            }
            Step::StopEtcd => self.stop_etcd().await?,
            Step::RestoreObjects => {
                if let Some((record, found)) = &self.site.as_found(self.facts)? {
                    let objects = self.site.objects(self.shared, record, &record.legacy.api_servers)?;
                    restore::restore(&objects, &self.site.legacy_api(record).await?, record, found.as_ref())
                        .await?
                }
            }
            Step::DeleteRecord => {
                self.leave_word_of_the_abort().await?;
                let earlier = details::record_after_abort(self.record()?, self.facts.annex.found.as_ref());
                let closed = details::admission_after_abort(self.record()?);
                store::end(&self.etcd()?, Seen::of(self.facts), earlier, closed.as_ref()).await?
            }
            Step::Tidy(intent) => self.tidy(*intent)?,
        }
        Ok(())
    }

    pub(super) fn record(&self) -> Result<&'a Record> {
        self.facts.record().context("there is no record")
    }

    fn version(&self) -> Option<RecordVersion> {
        self.shared.record.as_ref().map(|(_, version)| *version)
    }

    pub(super) fn etcd(&self) -> Result<Connection> {
        self.site.cluster.member(self.shared.view.source)
    }

    pub(super) fn etcd_for_an_abort(&self) -> Result<Connection> {
        self.site.cluster.member(details::member_to_abort_through(self.shared, &self.record()?.legacy))
    }

    /// The leader, which judges a change by its own links, and needs no forwarding.
    fn changing_membership(&self) -> Result<Connection> {
        self.site.report.membership_may_change();
        self.site
            .cluster
            .member(self.shared.view.leader().map_or(self.shared.view.source, |leader| leader.member))
    }

    fn record_in(&self, phase: Phase) -> Result<Record> {
        let own = self.site.state().map(|state| OwnPart {
            snapshot: state
                .snapshot
                .clone()
                .map(|snapshot| SnapshotCopy { node: state.node.name.clone(), snapshot }),
            abort_reason: state.abort_reason.clone(),
        });
        Ok(details::record_in(phase, self.record()?, self.shared, self.progress, own.unwrap_or_default()))
    }

    pub(super) fn result(&self) -> Result<HandoffResult> {
        let (record, group) = (self.record_in(Phase::Complete)?, self.facts.annex.group.as_ref());
        details::result_of(&record, group, &self.shared.view, timestamp()).context("this node is no member")
    }

    fn log_entry(&self, record: &Record) -> Result<Entry> {
        self.site.log_entry(
            (record.attempt, Some(record.phase)),
            self.orders,
            self.progress,
            &self.shared.view,
        )
    }

    async fn publish_result(&self) -> Result<()> {
        let (record, mut result) = (self.record_in(Phase::Complete)?, self.result()?);
        match self.site.objects_through_any(self.facts, &record)?.nodes().await {
            Ok(nodes) => result.legacy_workers = Some(legacy::workers_among(nodes, &result)),
            Err(error) => {
                self.site.report.warn(format!("the result will not name the legacy workers: {error:#}"))
            }
        }
        let last = self.log_entry(&record)?;
        result.history =
            Some(History::of(record.attempt, &record.started_at, self.facts.annex.log.iter().chain([&last])));
        published::publish(&self.site.new_api(self.facts).await?, &self.site.pki(), &result).await
    }

    /// The record is about to go, and with it the cause of an abort that nobody asked for.
    async fn leave_word_of_the_abort(&self) -> Result<()> {
        let record = self.record()?;
        if let Some(failed) = details::failure_behind_abort(record, timestamp()) {
            published::tell_of_failure(
                self.site.legacy_api(record),
                &self.site.pki(),
                Some(record.attempt),
                &failed,
            )
            .await;
        }
        Ok(())
    }

    async fn tidy_after_kubeadm(&self) -> Result<()> {
        after_init::tidy(&self.site.local_api()?, self.site.first_machine()?, self.record()?).await?;
        if self.site.has_unnoted_kubeadm_run(self.facts) {
            let found = self.site.found_with(self.facts, Ledger::ended).await?;
            store::write_beside(&self.etcd()?, self.version(), store::found(&found)?).await?;
        }
        Ok(())
    }

    async fn take_as_legacy(&mut self, members: &[Member]) -> Result<()> {
        let (mut record, access) = (self.record()?.clone(), ApiAccess::find(&self.site.pki()).ok());
        let now = LegacyCluster::read(self.etcd()?, &record.legacy.etcd_prefix, access.as_ref()).await?;
        record.legacy.adopt(members, &now.to_record(&self.shared.view, &record.new_node));
        let record = FullRecord { record, group: self.facts.annex.group.clone() };
        self.replace_record(&self.etcd()?, Seen::of(self.facts), &record, Vec::new()).await
    }

    /// With an entry in the log.
    pub(super) async fn replace_record(
        &mut self,
        etcd: &Connection,
        seen: Seen,
        record: &FullRecord,
        mut beside: Vec<TxnOp>,
    ) -> Result<()> {
        let entry = self.log_entry(&record.record)?;
        beside.push(store::logged(&entry)?);
        store::replace(etcd, seen, record, beside).await?;
        self.site.logbook.has_written(entry.news);
        Ok(())
    }

    async fn enter(&mut self, phase: Phase) -> Result<()> {
        let record = &FullRecord { record: self.record_in(phase)?, group: self.facts.annex.group.clone() };
        let seen = Seen::of(self.facts);
        let etcd = match phase {
            Phase::Complete => return store::end(&self.etcd()?, seen, Some(record), None).await,
            Phase::Aborting => self.etcd_for_an_abort()?,
            _ => self.etcd()?,
        };
        self.replace_record(&etcd, seen, record, Vec::new()).await?;
        // kubeadm has exited, so any abort from now on finds all that it wrote.
        if phase == Phase::Verified { kept_record::delete() } else { Ok(()) }
    }

    fn wishes(&self) -> Option<&'a FinishFlags> {
        self.facts.annex.group.as_ref()?.wishes()
    }

    async fn save_snapshot(&mut self) -> Result<()> {
        let state = self.site.first_machine()?;
        let wished = [Some(&self.orders.wishes), self.wishes()]
            .into_iter()
            .find_map(|it| it?.snapshot_directory.as_ref());
        let directory = wished.or(state.snapshot_directory.as_ref()).context("snapshots are turned off")?;
        if self.orders.command != Command::Prekubeadm {
            snapshot::require_room(directory, self.shared.view.largest_db_bytes())?;
        }
        let source = self
            .site
            .cluster
            .member(details::snapshot_source(self.shared, |view| state.node.owns(&view.member)))?;
        let saved = snapshot::save_in(&source, directory).await.map_err(|error| {
            match error.is::<std::io::Error>() {
                true => anyhow::anyhow!(
                    "{error:#}\n  fix: make room on that disk, or name another with --snapshot-dir"
                ),
                false => error,
            }
        })?;
        tracing::info!(path = %saved.path.display(), sha256 = saved.sha256, "saved {saved}");
        self.site.report.set("snapshot", &saved);
        self.site.remember(|state| state.snapshot = Some(saved))
    }

    /// Of the healthy voters. The planner sees whether they are enough.
    async fn compare_data(&mut self) -> Result<()> {
        let voters = self.shared.view.voters().filter(|voter| voter.is_healthy());
        let voters =
            voters.map(|voter| self.site.cluster.member(voter.member.id)).collect::<Result<Vec<_>>>()?;
        let hashes = proof::compare(&voters).await?;
        tracing::info!(revision = hashes.revision, equal = hashes.are_equal(), "{hashes}");
        self.site.report.set("verifiedRevision", hashes.are_equal().then_some(hashes.revision));
        self.progress.hashes = Some((SystemTime::now(), hashes));
        Ok(())
    }

    async fn move_leader(&mut self, from: MemberId, to: &Member) -> Result<()> {
        let (leader, heir) = (self.site.cluster.member(from)?, self.site.cluster.member(to.id)?);
        let is_forbidden =
            self.orders.wishes.no_drain_or_pause || self.wishes().is_some_and(|it| it.no_drain_or_pause);
        // The request is a write, which an alarm rules out.
        let pauses_several =
            self.facts.annex.group.is_some() && !is_forbidden && self.shared.alarms.is_empty();
        match self
            .site
            .state()
            .filter(|state| state.node.owns(to) && self.site.drains_and_pauses() && !is_forbidden)
        {
            _ if pauses_several => {
                pause::move_leader(&leader, (&heir, to.id), self.guardians_beside_voters()).await?
            }
            Some(state) => standstill::move_leader(&leader, (&heir, to.id), state.node.api_server()).await?,
            None => leader.move_leader(to.id).await?,
        }
        // The old leader is about to be removed, and would leave a question unanswered.
        self.site.cluster.prefer(heir.endpoint());
        Ok(())
    }

    async fn begin_abort(&mut self, reason: &str) -> Result<()> {
        let reason =
            [reason.to_owned()].into_iter().chain(boot_errors::last().await).collect::<Vec<_>>().join("; ");
        let config = &self.site.first_machine()?.kubeadm.config;
        // An earlier block names the first cause.
        if !block::is_set(config) {
            block::set(config, &format!("the handoff was aborted, because {reason}"))?;
        }
        self.site.remember(|state| (state.intent, state.abort_reason) = (Intent::Abort, Some(reason)))
    }

    async fn stop_etcd(&mut self) -> Result<()> {
        let state = self.site.first_machine()?;
        api_server::end_watches_of(state.node.api_server());
        ABORTED.take(&[Component::Etcd])?;
        let is_open = async |address| network::knock(address).await.is_ok();
        shelf::wait_until_closed(self.site.peer_address()?, "etcd", is_open).await?;
        if systemd::is_init() {
            if let Err(error) = ABORTED.wait_until_stopped().await {
                self.site.report.warn(format!("{error:#}; reboot this machine before another handoff"));
            }
            // A kubelet with credentials would register this Node again after a reboot.
            if let Err(error) = systemd::systemctl(&["stop", "kubelet"]).await {
                self.site.report.warn(format!("{error:#}"));
            }
        }
        if Path::new(KUBELET_KUBECONFIG).exists() {
            files::rename(Path::new(KUBELET_KUBECONFIG), &ABORTED.path().join("kubelet.conf"))?;
        }
        match data_directory::set_aside(&state.kubeadm.etcd_data) {
            Ok(aside) => {
                aside.iter().for_each(|it| tracing::info!("this node's etcd data is now in {}", it.display()))
            }
            // It cannot come back: etcd bars a removed member for good.
            Err(error) => {
                let data = state.kubeadm.etcd_data.display();
                self.site
                    .report
                    .warn(format!("empty {data} before another handoff from this machine: {error:#}"));
                self.site.data_stays = true;
            }
        }
        Ok(())
    }

    fn tidy(&mut self, intent: Intent) -> Result<()> {
        files::remove_if_present(&self.site.first_machine()?.kubeadm.patch_file())?;
        Credentials::delete_temporary(Path::new(RUN_DIRECTORY))?;
        ABORTED.remove_if_empty();
        self.site.remember(|state| state.intent = intent)?;
        kept_record::delete()?;
        Service::Guardian.uninstall()
    }
}
