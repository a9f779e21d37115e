//! Reads both prefixes back, to show that the old one stood still and the new one matches it.

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};

use super::chunk;
use super::chunk::Target;
use super::prefixes::{Prefixes, show};
use super::survey::Survey;
use crate::etcd::AnyMember;
use crate::progress::Progress;

const CHUNKS_AT_ONCE: usize = 3;

pub async fn copy_is_whole(etcd: &AnyMember, prefixes: &Prefixes, survey: &Survey) -> Result<()> {
    let revision = etcd.current_revision().await?;
    let progress = Progress::items("verifying");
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
    stream::iter(&survey.chunks).map(Ok).try_for_each_concurrent(CHUNKS_AT_ONCE, verify).await
}

pub async fn source_is_unchanged(etcd: &AnyMember, survey: &Survey) -> Result<()> {
    let revision = etcd.current_revision().await?;
    let verify = async |chunk: &chunk::Chunk| chunk.read(etcd, revision).await.map(drop);
    stream::iter(&survey.chunks).map(Ok).try_for_each_concurrent(CHUNKS_AT_ONCE, verify).await
}
