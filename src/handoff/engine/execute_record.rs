//! The steps that write the handoff's keys in etcd.

use anyhow::{Context, Result};
use clients::clock::timestamp;
use clients::etcd::{Alarm, Connection, Member};
use etcd_client::TxnOp;
use planner::handoff::model::history::Entry;
use planner::handoff::model::{Change, Driver, FailedMachine, Phase, Record, SnapshotCopy};
use planner::handoff::plan::details;
use planner::stored_format::Stored;

use super::execute::Executor;
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::kubeadm_objects::KubeadmChanges;
use crate::handoff::cluster::leased_key::LeasedKey;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::published;
use crate::handoff::cluster::store::{self, Conflict, Precondition};
use crate::handoff::machine::kept_record;

impl Executor<'_, '_> {
    pub(super) async fn write_record(&mut self) -> Result<()> {
        let (record, baseline) = self.host.draft.clone().context("no check has run")?;
        kept_record::save(&record, &baseline)?;
        let beside = store::beginning(&baseline, self.etcd.keys.closed())?;
        self.replace_record(&self.source()?, Precondition::with_admission(&self.etcd.keys), &record, beside)
            .await
    }

    pub(super) async fn amend(&mut self, change: &Change, alarms: &[Alarm]) -> Result<()> {
        let mut record = details::proven(self.record()?, self.run);
        change.apply(&mut record);
        let (mut expected, mut beside) = (Precondition::of(&self.etcd.keys), Vec::new());
        match change {
            Change::ClaimPlace(place) => {
                let baseline = self.host.baseline_with(self.etcd, KubeadmChanges::with_another_run).await?;
                kept_record::save(&Record { new_node: place.node.clone(), ..record.clone() }, &baseline)?;
                expected = Precondition::with_admission(&self.etcd.keys);
                beside.extend([store::failure(&place.node.name, None)?, store::baseline(&baseline)?]);
            }
            Change::FreePlace(place) => {
                if let Some(failed) = FailedMachine::in_place(place, timestamp()) {
                    beside.push(store::failure(&failed.name, Some(&failed))?);
                }
                // Record the end of that machine's kubeadm run, since the hold may last for days. An error here
                // must not keep the machine from leaving.
                if !place.is_proven()
                    && record.phase != Phase::Aborting
                    && let Ok(baseline) = self.host.baseline_with(self.etcd, KubeadmChanges::ended).await
                {
                    beside.push(store::baseline(&baseline)?);
                }
            }
            Change::BeginSwitch(_) => self.count_requests(&mut record).await,
            _ => {}
        }
        let through = match alarms.is_empty() && record.phase != Phase::Aborting {
            true => self.source()?,
            false => {
                self.host.cluster.member(details::member_to_abort_through(&self.etcd.view, &record.legacy))?
            }
        };
        for alarm in alarms {
            through.disarm(*alarm).await?;
        }
        self.replace_record(&through, expected, &record, beside).await?;
        // kubeadm has exited, so any later abort sees all that it wrote, and the local copy is not needed.
        if matches!(change, Change::VerifyPlace(..)) { kept_record::delete() } else { Ok(()) }
    }

    pub(super) async fn enter(&mut self, phase: Phase) -> Result<()> {
        let (record, expected) = (self.record_in(phase)?, Precondition::of(&self.etcd.keys));
        match phase {
            Phase::Complete => store::end(&self.source()?, expected, Some(&record), None).await,
            _ => self.replace_record(&self.source()?, expected, &record, Vec::new()).await,
        }
    }

    pub(super) async fn take_as_legacy(&mut self, members: &[Member]) -> Result<()> {
        let (mut record, access) = (self.record()?.clone(), ApiAccess::find(&self.host.pki).ok());
        let now = LegacyCluster::read(self.source()?, &record.legacy.etcd_prefix, access.as_ref()).await?;
        record.legacy.adopt(members, &now.to_record(&self.etcd.view, &record.new_node));
        self.replace_record(&self.source()?, Precondition::of(&self.etcd.keys), &record, Vec::new()).await
    }

    pub(super) async fn become_driver(&mut self) -> Result<()> {
        let driver = serde_json::to_vec(&Driver {
            format: Driver::FORMAT,
            run: self.options.id,
            node: self.host.node_name()?,
        })?;
        let (cluster, expected) =
            (self.host.cluster.clone(), self.etcd.keys.driver.as_ref().map_or(0, |(_, at)| *at));
        self.host.driver_key =
            Some(LeasedKey::take(cluster, store::DRIVER.into(), expected, driver).await?.context(Conflict)?);
        Ok(())
    }

    pub(super) async fn delete_record(&self) -> Result<()> {
        let (record, keys) = (self.record()?, &self.etcd.keys);
        // An automatic abort's cause is only in the record, so it is published before that is deleted.
        if let Some(failed) = details::failure_behind_abort(record, timestamp()) {
            published::publish_failure(
                self.host.legacy_api(record),
                &self.host.pki,
                Some(record.attempt),
                &failed,
            )
            .await;
        }
        let closed = details::admission_after_abort(record);
        store::end(
            &self.source()?,
            Precondition::of(keys),
            details::record_after_abort(keys),
            closed.as_ref(),
        )
        .await
    }

    pub(super) fn record_in(&self, phase: Phase) -> Result<Record> {
        let own = self.host.state.as_ref().and_then(|state| {
            Some(SnapshotCopy { node: state.node.name.clone(), snapshot: state.snapshot.clone()? })
        });
        Ok(details::record_in(phase, self.record()?, &self.etcd.keys, self.run, own))
    }

    pub(super) fn log_entry(&self, record: &Record) -> Result<Entry> {
        self.host.log_entry((record.attempt, Some(record.phase)), self.options, self.run, &self.etcd.view)
    }

    /// Replaces the record, and adds an entry to the log in the same transaction.
    async fn replace_record(
        &mut self,
        etcd: &Connection,
        expected: Precondition,
        record: &Record,
        mut beside: Vec<TxnOp>,
    ) -> Result<()> {
        let entry = self.log_entry(record)?;
        beside.push(store::logged(&entry)?);
        store::replace(etcd, expected, record, beside).await?;
        self.host.logged.add(entry.additions);
        Ok(())
    }
}
