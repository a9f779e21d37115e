//! Reads both prefixes back, to show that the old one is unchanged and the new one matches it.

use anyhow::{Result, bail};
use clients::progress::Progress;
use etcd_client::KeyValue;
use futures::{StreamExt, TryStreamExt, stream};

use super::chunk::{self, CHUNKS_AT_ONCE, Chunk, Target, TargetChanged};
use super::prefixes::show;
use super::survey::Survey;
use super::{Migration, PrefixReason};

impl Migration<'_> {
    /// `own_revision` is the store's revision if only this run has written since the survey. At that
    /// revision, every key is still as it was when the survey or the copy found it equal.
    pub(super) async fn verify_copy(&self, survey: &Survey, own_revision: Option<i64>) -> Result<()> {
        let revision = self.etcd.current_revision().await?;
        if own_revision == Some(revision) {
            return Ok(());
        }
        self.for_each_difference(survey, revision, "verifying", |source, target| {
            bail!(
                "the copy is not whole: {} {}, so something else writes under the new prefix",
                show(&self.prefixes.target_of(source.key())),
                if target == Target::Absent { "is missing" } else { "holds another value" }
            )
        })
        .await?;
        if !self.skips(PrefixReason::TargetWithoutSource)
            && let Some(key) =
                self.orphans_created_in(survey, survey.revision + 1.., revision).await?.keys.first()
        {
            bail!(TargetChanged(show(key)));
        }
        Ok(())
    }

    pub(super) async fn verify_source(&self, survey: &Survey) -> Result<()> {
        let revision = self.etcd.current_revision().await?;
        let verify = async |chunk: &Chunk| chunk.read(&self.etcd, revision).await.map(drop);
        stream::iter(&survey.chunks).map(Ok).try_for_each_concurrent(CHUNKS_AT_ONCE, verify).await
    }

    /// How many old keys were written after `copied_up_to` and differ from their targets, and the first of them.
    pub(super) async fn uncopied(
        &self,
        survey: &Survey,
        copied_up_to: i64,
    ) -> Result<Option<(usize, String)>> {
        let mut uncopied = None;
        if survey.last_write > copied_up_to {
            self.for_each_difference(survey, survey.revision, "comparing", |source, _| {
                if source.mod_revision() > copied_up_to {
                    uncopied.get_or_insert_with(|| (0, show(source.key()))).0 += 1;
                }
                Ok(())
            })
            .await?;
        }
        Ok(uncopied)
    }

    /// Visits, in order, each source whose target does not hold its value at `revision`.
    async fn for_each_difference(
        &self,
        survey: &Survey,
        revision: i64,
        label: &str,
        mut visit: impl FnMut(&KeyValue, Target) -> Result<()>,
    ) -> Result<()> {
        let progress = Progress::items(label);
        progress.set_total(survey.keys as u64);
        let read = async |chunk: &Chunk| {
            let sources = chunk.read(&self.etcd, revision).await?;
            anyhow::Ok((chunk::targets(&self.etcd, &self.prefixes, &sources, revision).await?, sources))
        };
        let mut chunks = stream::iter(&survey.chunks).map(&read).buffered(CHUNKS_AT_ONCE);
        while let Some((targets, sources)) = chunks.try_next().await? {
            let mut differences = sources.iter().zip(targets).filter(|(_, target)| *target != Target::Same);
            differences.try_for_each(|(source, target)| visit(source, target))?;
            progress.advance(sources.len() as u64);
        }
        Ok(())
    }
}
