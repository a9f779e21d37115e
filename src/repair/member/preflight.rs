//! Reads what the planner's checks need, before the first change.

use anyhow::Result;
use clients::etcd::{MemberId, View, proof};
use planner::member::checks::{self, Preflight};
use planner::member::divergence::{self, Probe};
use planner::member::{Observation, Replacement};

use super::execute::Runner;
use super::host::Host;
use crate::handoff::cluster::store;

impl<H: Host> Runner<'_, H> {
    pub async fn preflight(&mut self) -> Result<()> {
        let seen = self.observe().await?;
        let replacement = Replacement { journal: &self.journal, seen: &seen };
        let mut preflight = Preflight::default();
        if let Some(old) = checks::to_probe(replacement, &self.waived)
            && let Some(divergence) = self.divergence_of(old, &seen.view).await?
        {
            tracing::info!("{} answers, but {divergence}", self.journal.identity.name);
            preflight.old_diverges = true;
        }
        if seen.view.has_quorum {
            let stored = store::read(&self.cluster.member(seen.view.source)?).await?;
            preflight.handoff = stored.record.map(|record| record.phase);
        }
        self.report.refuse_unless_waived(checks::before_starting(replacement, &preflight), &self.waived)?;
        self.compare_survivors(&seen).await
    }

    pub async fn compare_survivors(&mut self, seen: &Observation) -> Result<()> {
        if let Some(survivors) = (Replacement { journal: &self.journal, seen }).survivors_to_compare() {
            let hashes =
                self.report.timed("compare", proof::compare(&self.cluster.members(survivors)?)).await?;
            self.report
                .refuse_unless_waived(Vec::from_iter(checks::survivors_differ(&hashes)), &self.waived)?;
        }
        self.survivors_are_compared = true;
        Ok(())
    }

    async fn divergence_of(&self, id: MemberId, view: &View) -> Result<Option<String>> {
        let member = self.cluster.member(id)?;
        let probe = Probe {
            others_revision: self.cluster.member(view.source)?.current_revision().await?,
            revision: member.current_revision().await.map_err(|error| error.to_string()),
            members: member.members().await?.iter().map(|member| member.id).collect(),
        };
        Ok(match divergence::in_answers(&probe, view) {
            None => divergence::in_data(id, &self.compare_voters(view).await?),
            found => found,
        })
    }
}
