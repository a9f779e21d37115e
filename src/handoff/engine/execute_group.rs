//! Carries out the actions that only a handoff to several machines has.

use std::time::SystemTime;

use anyhow::{Context, Result};

use super::execute::Executor;
use crate::clock::timestamp;
use crate::etcd::Alarm;
use crate::handoff::cluster::kubeadm_objects::Ledger;
use crate::handoff::cluster::presence::Presence;
use crate::handoff::cluster::store::{self, Overtaken, Seen};
use crate::handoff::cluster::{restore, trial};
use crate::handoff::machine::kept_record;
use crate::handoff::model::change::Change;
use crate::handoff::model::group::{Driver, FORMAT, FullRecord, Place};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::trial::Trial;

impl Executor<'_, '_> {
    pub(super) async fn amend(&mut self, change: &Change, alarms: &[Alarm]) -> Result<()> {
        let (mut record, mut group) =
            (self.record()?.clone(), self.facts.annex.group.clone().context("there are no places")?);
        change.apply(&mut record, &mut group);
        let mut beside = Vec::new();
        let mut seen = Seen::of(self.facts);
        match change {
            Change::ClaimPlace(place) => {
                let node = &place.node;
                let found = self.site.found_with(self.facts, Ledger::with_another_run).await?;
                kept_record::save(&Record { new_node: node.clone(), ..record.clone() }, &found)?;
                seen = Seen::with_admission(self.facts);
                beside.extend([store::failure(&node.name, None)?, store::found(&found)?]);
            }
            Change::FreePlace(place) => {
                if let Some(failed) = place.as_failed(timestamp()) {
                    beside.push(store::failure(&failed.name, Some(&failed))?);
                }
                // Its kubeadm is over, and the hold may go on for days. No departure waits for this.
                if place.verified_member.is_none()
                    && record.phase != Phase::Aborting
                    && let Ok(found) = self.site.found_with(self.facts, Ledger::ended).await
                {
                    beside.push(store::found(&found)?);
                }
            }
            _ => {}
        }
        let etcd = if alarms.is_empty() { self.etcd()? } else { self.etcd_for_an_abort()? };
        for alarm in alarms {
            etcd.disarm(*alarm).await?;
        }
        let record = FullRecord { record, group: Some(group) };
        self.replace_record(&etcd, seen, &record, beside).await?;
        match change {
            // kubeadm has exited, so any abort from now on finds all that it wrote.
            Change::VerifyPlace(..) => kept_record::delete(),
            _ => Ok(()),
        }
    }

    pub(super) async fn take_lead(&mut self) -> Result<()> {
        let node = self.site.node_name()?;
        let driver = serde_json::to_vec(&Driver { format: FORMAT, run: self.orders.run, node })?;
        let lead = Presence::claim(self.site.cluster.another(), store::DRIVER.into(), driver).await?;
        self.site.lead = Some(lead.context(Overtaken)?);
        Ok(())
    }

    /// One after another, since they share a webhook configuration.
    pub(super) async fn try_api_servers(&mut self, places: &[Place]) -> Result<()> {
        let (legacy, result) = (self.site.legacy_api(self.record()?).await.ok(), self.result()?);
        let mut all = Trial::default();
        for Place { node, .. } in places {
            let api = self.site.api_at(node.api_server())?;
            all.absorb(&node.name, trial::run(&api, legacy.as_ref(), &self.site.pki(), &result).await);
        }
        all.failures.extend(self.try_keepalived().await?);
        self.progress.trial = Some((SystemTime::now(), all));
        Ok(())
    }

    /// How many can answer a request to pause.
    pub(super) fn guardians_beside_voters(&self) -> usize {
        let (annex, voters) =
            (&self.facts.annex, self.shared.view.voters().filter(|voter| voter.is_healthy()));
        let places = voters.filter_map(|voter| annex.group.as_ref()?.place_of(&voter.member));
        places.filter(|place| annex.guardians.contains(&place.claim)).count()
    }

    pub(super) async fn clear_away(&self, node: &str) -> Result<()> {
        let record = self.record()?;
        restore::clear_away(&self.site.any_api(self.facts, record).await?, record, node).await
    }
}
