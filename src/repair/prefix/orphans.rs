//! Targets that have no source. Each would bring a deleted object back to life under the new prefix.

use std::ops::RangeBounds;

use anyhow::{Result, ensure};
use clients::crash_point;
use clients::etcd::AnyMember;
use clients::etcd::scan::Scan;
use clients::progress::Progress;
use etcd_client::{Compare, CompareOp, Txn, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};

use super::api_server::Heartbeat;
use super::chunk::{self, Target};
use super::prefixes::show;
use super::survey::Survey;
use super::{Migration, Mode, PrefixReason};

const DELETIONS_AT_ONCE: usize = 16;

#[derive(Debug, Default)]
pub struct Orphans {
    /// The orphaned keys, in order.
    pub keys: Vec<Vec<u8>>,
    /// Whether they may be all that is left of sources that an earlier run deleted.
    pub may_be_moved: bool,
    /// The heartbeats under the new prefix. An API server that runs there would lose its objects to `--force`.
    pub heartbeats: Vec<Heartbeat>,
}

impl Migration<'_> {
    /// The orphans that are explained neither by this command's own deletion nor by an API server on the new
    /// prefix.
    pub(super) async fn find_orphans(&self, survey: &Survey) -> Result<Orphans> {
        let from = self.deletion_began().await?.unwrap_or(0);
        let until = match self.mode {
            Mode::Copy | Mode::Move => i64::MAX,
            Mode::DeleteOnly => self.recorded_copy().await?.map_or(0, |copy| copy.recorded_at),
        };
        if until <= from {
            return Ok(Orphans::default());
        }
        let found = self.orphans_created_in(survey, from..until, survey.revision).await?;
        // A deletion goes in key order. It leaves no record if it may not write one, or is an earlier release's.
        let may_be_moved = self.mode == Mode::Move
            && found.keys.first().is_some_and(|first| self.prefixes.source_of(first) < survey.first_key);
        Ok(Orphans { may_be_moved, ..found })
    }

    pub(super) fn orphans_to_delete<'a>(&self, orphans: &'a Orphans) -> &'a [Vec<u8>] {
        let is_forced =
            self.options.force && !orphans.may_be_moved && !self.skips(PrefixReason::TargetWithoutSource);
        if is_forced { &orphans.keys } else { &[] }
    }

    /// The targets with no source at `revision`, of those that were `created` at these revisions.
    pub(super) async fn orphans_created_in(
        &self,
        survey: &Survey,
        created: impl RangeBounds<i64>,
        revision: i64,
    ) -> Result<Orphans> {
        let Self { etcd, prefixes, .. } = self;
        let (backwards, mut orphans) = (prefixes.reversed(), Orphans::default());
        let mut scan = Scan::new(etcd, prefixes.targets(), revision);
        while let Some(mut page) = scan.next_page().await? {
            page.retain(|entry| {
                created.contains(&entry.create_revision())
                    && !prefixes.is_source(entry.key())
                    && survey.covers(prefixes, &prefixes.source_of(entry.key()))
            });
            orphans.heartbeats.extend(page.iter().filter_map(Heartbeat::of));
            for (target, source) in page.iter().zip(chunk::targets(etcd, &backwards, &page, revision).await?)
            {
                if source == Target::Absent || !prefixes.is_source(&prefixes.source_of(target.key())) {
                    orphans.keys.push(target.key().to_vec());
                }
            }
        }
        Ok(orphans)
    }
}

/// Deletes none that was written after `surveyed_at`, which the snapshot might lack.
pub async fn delete(etcd: &AnyMember, keys: &[Vec<u8>], surveyed_at: i64) -> Result<()> {
    let progress = Progress::items("deleting the targets that have no source");
    progress.set_total(keys.len() as u64);
    let delete = async |key: &Vec<u8>| {
        let untouched = Compare::mod_revision(&**key, CompareOp::Less, surveyed_at + 1);
        let deletion = Txn::new().when([untouched]).and_then([TxnOp::delete(&**key, None)]);
        ensure!(
            etcd.retrying(async |member| member.txn(deletion.clone()).await).await?.succeeded(),
            chunk::TargetChanged(show(key))
        );
        progress.advance(1);
        crash_point::after("delete-target");
        Ok(())
    };
    stream::iter(keys).map(Ok).try_for_each_concurrent(DELETIONS_AT_ONCE, delete).await
}
