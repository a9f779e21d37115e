//! Reads both prefixes back, to show that the old one stood still and the new one matches it.

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};

use super::chunk::{self, Target, TargetChanged};
use super::options::Options;
use super::orphans;
use super::prefixes::{Prefixes, show};
use super::reason::PrefixReason;
use super::survey::Survey;
use crate::etcd::AnyMember;
use crate::progress::Progress;

const CHUNKS_AT_ONCE: usize = 3;

/// `accounted_for` is the store's revision if only this run has written since the survey. At that
/// revision, every key is still as it was when the survey or the copy found it equal.
pub async fn copy_is_whole(
    etcd: &AnyMember,
    options: &Options,
    survey: &Survey,
    accounted_for: Option<i64>,
) -> Result<()> {
    let revision = etcd.current_revision().await?;
    if accounted_for == Some(revision) {
        return Ok(());
    }
    let (prefixes, progress) = (&options.prefixes, Progress::items("verifying"));
    progress.set_total(survey.keys as u64);
    let verify = async |chunk: &chunk::Chunk| {
        let sources = chunk.read(etcd, revision).await?;
        let targets = chunk::targets(etcd, prefixes, &sources, revision).await?;
        if let Some((source, target)) =
            sources.iter().zip(targets).find(|(_, target)| *target != Target::Same)
        {
            bail!(
                "the copy is not whole: {} {}, so something else writes under the new prefix",
                show(&prefixes.target_of(source.key())),
                if target == Target::Absent { "is missing" } else { "holds another value" }
            );
        }
        progress.advance(sources.len() as u64);
        Ok(())
    };
    stream::iter(&survey.chunks).map(Ok).try_for_each_concurrent(CHUNKS_AT_ONCE, verify).await?;
    if !options.skips(PrefixReason::TargetWithoutSource) {
        let added = orphans::created_in(etcd, prefixes, survey, survey.revision + 1.., revision).await?;
        if let Some(key) = added.keys.first() {
            bail!(TargetChanged(show(key)));
        }
    }
    Ok(())
}

pub async fn source_is_unchanged(etcd: &AnyMember, survey: &Survey) -> Result<()> {
    let revision = etcd.current_revision().await?;
    let verify = async |chunk: &chunk::Chunk| chunk.read(etcd, revision).await.map(drop);
    stream::iter(&survey.chunks).map(Ok).try_for_each_concurrent(CHUNKS_AT_ONCE, verify).await
}

/// The old keys of which no copy is known.
#[derive(Debug, Default)]
pub struct Uncopied {
    pub keys: usize,
    pub first: Option<String>,
}

/// A key has a copy if it was last written by `copied_up_to`, or if its target holds its value.
pub async fn uncopied(
    etcd: &AnyMember,
    prefixes: &Prefixes,
    survey: &Survey,
    copied_up_to: i64,
) -> Result<Uncopied> {
    let mut uncopied = Uncopied::default();
    if survey.last_write <= copied_up_to {
        return Ok(uncopied);
    }
    let progress = Progress::items("comparing");
    progress.set_total(survey.keys as u64);
    for chunk in &survey.chunks {
        let sources = chunk.read(etcd, survey.revision).await?;
        let targets = chunk::targets(etcd, prefixes, &sources, survey.revision).await?;
        for (source, target) in sources.iter().zip(targets) {
            if source.mod_revision() > copied_up_to && target != Target::Same {
                uncopied.keys += 1;
                uncopied.first.get_or_insert_with(|| show(source.key()));
            }
        }
        progress.advance(sources.len() as u64);
    }
    Ok(uncopied)
}
