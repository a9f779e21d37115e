//! The unit of work: a range of the old prefix that fits in memory, as the survey saw it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clients::etcd::scan::{KeyRange, Scan};
use clients::etcd::{AnyMember, CALL_TIMEOUT};
use etcd_client::KeyValue;
use memchr::arch::all::is_equal;

use super::prefixes::{Prefixes, show};

pub const CHUNKS_AT_ONCE: usize = 3;
const NO_LEASE: i64 = 0;

/// The chunks cover the old prefix without gaps, so a key created later falls into one of them.
#[derive(Debug, Clone)]
pub struct Chunk {
    pub range: KeyRange,
    /// Nothing in the range may be written after this revision.
    pub surveyed_at: i64,
    keys_by_lease: BTreeMap<i64, usize>,
    /// The entries that the survey read, if there was memory for them.
    pub cached: Option<Vec<KeyValue>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0} during the run, so something still uses the old prefix; stop it, then run this again")]
pub struct SourceChanged(pub String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0} was written during the run, so something already uses the new prefix; stop it, then run this again"
)]
pub struct TargetChanged(pub String);

/// What lies where a key is to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Absent,
    Same,
    Different,
}

impl Chunk {
    pub fn new(range: KeyRange, surveyed_at: i64, entries: &[KeyValue]) -> Self {
        Self { range, surveyed_at, keys_by_lease: count_by_lease(entries), cached: None }
    }

    /// As [`Self::read`] at the current `revision`, but without the transfer if the entries are cached and
    /// their number still holds. Those may since have been overwritten, which the caller must rule out.
    pub async fn read_cached(&self, etcd: &AnyMember, revision: i64) -> Result<Cow<'_, [KeyValue]>> {
        match &self.cached {
            Some(cached) if self.range.count(etcd).await? == cached.len() as u64 => Ok(cached.into()),
            _ => Ok(self.read(etcd, revision).await?.into()),
        }
    }

    pub fn keys(&self) -> usize {
        self.keys_by_lease.values().sum()
    }

    /// The keys that cannot expire.
    pub fn lasting_keys(&self) -> usize {
        self.keys_by_lease.get(&NO_LEASE).copied().unwrap_or(0)
    }

    /// Its entries at `revision`. Fails if they have changed since the survey, other than by the
    /// expiry of a lease: Events go on expiring while the API servers are stopped.
    pub async fn read(&self, etcd: &AnyMember, revision: i64) -> Result<Vec<KeyValue>> {
        let mut scan = Scan::new(etcd, self.range.clone(), revision).expecting(self.keys());
        let mut entries = Vec::new();
        while let Some(page) = scan.next_page().await? {
            if let Some(entry) = page.iter().find(|entry| entry.mod_revision() > self.surveyed_at) {
                bail!(SourceChanged(format!("{} was written", show(entry.key()))));
            }
            entries.extend(page);
        }
        let now = count_by_lease(&entries);
        for (lease, keys) in &self.keys_by_lease {
            if now.get(lease) != Some(keys) && !has_expired(etcd, *lease).await? {
                bail!(self.lost_a_key());
            }
        }
        Ok(entries)
    }

    pub fn lost_a_key(&self) -> SourceChanged {
        SourceChanged(format!(
            "a key between {} and {} was deleted",
            show(&self.range.start),
            show(&self.range.end)
        ))
    }
}

/// For each of `sources`, which are in order, what its target holds at `revision`.
pub async fn targets(
    etcd: &AnyMember,
    prefixes: &Prefixes,
    sources: &[KeyValue],
    revision: i64,
) -> Result<Vec<Target>> {
    let mut targets = vec![Target::Absent; sources.len()];
    let (Some(first), Some(last)) = (sources.first(), sources.last()) else { return Ok(targets) };
    let range = KeyRange::inclusive(prefixes.target_of(first.key()), &prefixes.target_of(last.key()));
    let mut scan = Scan::new(etcd, range, revision).expecting(sources.len());
    while let Some(page) = scan.next_page().await? {
        for target in page {
            let suffix = prefixes.target_suffix(target.key());
            if let Ok(index) =
                sources.binary_search_by_key(&suffix, |source| prefixes.source_suffix(source.key()))
            {
                // musl's memcmp goes byte by byte.
                let same = is_equal(sources[index].value(), target.value());
                targets[index] = if same { Target::Same } else { Target::Different };
            }
        }
    }
    Ok(targets)
}

fn count_by_lease(entries: &[KeyValue]) -> BTreeMap<i64, usize> {
    let mut counts = BTreeMap::new();
    entries.iter().for_each(|entry| *counts.entry(entry.lease()).or_default() += 1);
    counts
}

async fn has_expired(etcd: &AnyMember, lease: i64) -> Result<bool> {
    if lease == NO_LEASE {
        return Ok(false);
    }
    let answer = etcd.retrying(async |member| {
        member.within(CALL_TIMEOUT, member.client().lease_time_to_live(lease, None)).await
    });
    Ok(answer.await?.ttl() <= 0)
}
