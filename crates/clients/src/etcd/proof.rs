//! Proof that members hold the same data, by a method that does not stall their clients.
//!
//! A member applies no write while it computes HashKV, but it does while it serves a read. So a
//! large store is read in pages, at one revision, and hashed here.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crc32fast::Hasher;
use etcd_client::{GetOptions, KeyValue};
use futures::future::try_join_all;
use futures::stream::{self, FuturesUnordered, TryStreamExt};
use tokio::sync::RwLock;

use super::scan::{KeyRange, Scan, key_after};
use super::{Connection, Error, ErrorKind, MemberId};
use super::{Hashes, hash};
use crate::progress::{Progress, Wait};

/// Key ranges that are read at once. More would only compete with the members' clients, unless there are round trips to hide.
const RANGES_AT_ONCE: usize = 2;
const ONE_MORE_RANGE_PER: Duration = Duration::from_millis(25);
/// Bounds the pages in memory.
const MOST_RANGES_AT_ONCE: usize = 6;
/// A pause after a long search of the index, so that no write waits for two in a row.
const PAUSE_AFTER_STALL: Duration = Duration::from_millis(100);
/// How long to keep trying to read a range on all members between two compactions.
const COMPACTIONS_TIMEOUT: Duration = Duration::from_secs(60);
/// etcd's key for "no bound", at either end of a range.
const UNBOUNDED: &[u8] = &[0];
/// A scan can split only a range that has an end. The last range covers any key beyond.
const AFTER_TEXT: &[u8] = &[u8::MAX];
/// Where an API server notes the revision that it is about to compact.
const COMPACTION_KEY: &str = "compact_rev_key";

/// Hashes the data of `voters` at the current revision. What a compaction takes away meanwhile is
/// compared at a later one.
pub async fn compare(voters: &[Connection]) -> Result<Hashes> {
    ensure!(!voters.is_empty(), "there is no member to compare");
    let ask = async |(index, voter): (usize, &Connection)| voter.status().await.map(|status| (index, status));
    let asked = Instant::now();
    let mut answers: Vec<_> =
        voters.iter().enumerate().map(ask).collect::<FuturesUnordered<_>>().try_collect().await?;
    if !answers.iter().any(|(_, status)| status.is_large()) {
        return hash::compare(voters).await;
    }
    let (nearest, for_distance) = (answers[0].0, asked.elapsed().div_duration_f64(ONE_MORE_RANGE_PER));
    let at_once = (RANGES_AT_ONCE + for_distance as usize).min(MOST_RANGES_AT_ONCE);
    answers.sort_by_key(|(index, _)| *index);
    compare_pages(voters, nearest, at_once, answers.iter().map(|(_, status)| status.member)).await
}

/// Compares the hashes that etcd 3.5.5 and later keep from the compaction before the last, and gives
/// its revision if they are equal. Asked for the last one, a member that has kept none computes it.
pub async fn agree_at_an_earlier_compaction(voters: &[Connection]) -> Result<Option<i64>, Error> {
    let Some(last) = hash::last_compaction(voters).await? else { return Ok(None) };
    let noted = match voters[0].range(COMPACTION_KEY, GetOptions::new().with_revision(last)).await {
        Err(error) if error.kind == ErrorKind::Compacted => return Ok(None),
        answer => answer?.kvs().first().and_then(|entry| entry.value_str().ok()?.parse().ok()),
    };
    let Some(earlier) = noted.filter(|earlier| (1..last).contains(earlier)) else { return Ok(None) };
    for voter in voters {
        if !voter.has_dropped(earlier).await? {
            return Ok(None);
        }
    }
    hash::kept_hashes_agree(voters, earlier).await
}

/// The voter at the index `splitter` is read first, and its pages cut the keys into ranges. The others then
/// read exactly those, so only the splitter has to search its index for where a page ends.
async fn compare_pages(
    voters: &[Connection],
    splitter: usize,
    at_once: usize,
    members: impl Iterator<Item = MemberId>,
) -> Result<Hashes> {
    let start = Revisions::now(voters).await?;
    let everything = KeyRange { start: UNBOUNDED.into(), end: AFTER_TEXT.into() };
    let scan = Scan::on(&voters[splitter], everything, start.on(splitter));
    let lock = &RwLock::new(());
    let first = (scan, start.clone(), Some(UNBOUNDED.to_vec()));
    let ranges = stream::try_unfold(first, async |(mut scan, mut at, from)| {
        let Some(from) = from else { return Ok(None) };
        let page = next_page_alone(&mut scan, lock).await?;
        let was_compacted = scan.revision() != at.on(splitter);
        if was_compacted {
            at = Revisions::at(scan.revision(), voters).await?;
        }
        let next = page.last().map(|last| key_after(last.key()));
        let range = KeyRange { start: from, end: next.clone().unwrap_or(UNBOUNDED.into()) };
        let known =
            (next.is_some() && !was_compacted).then(|| (splitter, RangeHash::of(&page, scan.revision())));
        anyhow::Ok(Some(((range, at.clone(), known), (scan, at, next))))
    });
    let hashes = ranges.map_ok(async |(range, at, known)| {
        let _shared = lock.read().await;
        read_on_all(voters, range, at, known).await
    });

    let progress = Progress::items("keys compared");
    let mut hashers = vec![Hasher::new(); voters.len()];
    let mut hashes = std::pin::pin!(hashes.try_buffered(at_once));
    while let Some(range) = hashes.try_next().await? {
        hashers.iter_mut().zip(&range).for_each(|(all, hash)| all.combine(&hash.hasher));
        progress.advance(range[splitter].keys);
    }
    // Writes that a member has lost may have left no trace in the keys, but watches miss them.
    for (index, hasher) in hashers.iter_mut().enumerate() {
        hasher.update(&start.on(index).to_be_bytes());
    }
    let by_member = members.zip(hashers.into_iter().map(Hasher::finalize)).collect();
    Ok(Hashes { revision: start.revision, by_member })
}

/// A long search of the index stalls the member's writes, so no other range is read meanwhile.
/// The page after the last is empty.
async fn next_page_alone(scan: &mut Scan<'_>, lock: &RwLock<()>) -> Result<Vec<KeyValue>, Error> {
    loop {
        let _alone = if scan.next_step_may_stall() { Some(lock.write().await) } else { None };
        let page = scan.step().await?;
        if scan.last_step_stalled() {
            tokio::time::sleep(PAUSE_AFTER_STALL).await;
        }
        match page {
            Some(page) if page.is_empty() => {}
            page => return Ok(page.unwrap_or_default()),
        }
    }
}

/// A difference is believed only after a second reading, of all members at a new revision: a
/// compaction during the first leaves them read at different ones.
async fn read_on_all(
    voters: &[Connection],
    range: KeyRange,
    mut at: Revisions,
    mut known: Option<(usize, RangeHash)>,
) -> Result<Vec<RangeHash>> {
    let (mut wait, mut is_repeat) = (Wait::up_to(COMPACTIONS_TIMEOUT), false);
    let expected = known.as_ref().map(|(_, hash)| hash.keys);
    loop {
        let mut hashes = Vec::new();
        for (index, voter) in voters.iter().enumerate() {
            hashes.push(match known.take_if(|(whose, _)| *whose == index) {
                Some((_, hash)) => hash,
                None => RangeHash::take(voter, range.clone(), at.on(index), expected).await?,
            });
        }
        let are_comparable = hashes.iter().enumerate().all(|(index, it)| it.revision == at.on(index));
        if are_comparable && (is_repeat || hashes.windows(2).all(|pair| pair[0].hash() == pair[1].hash())) {
            return Ok(hashes);
        }
        if is_repeat {
            wait.pause("a pause between etcd's compactions").await?;
        }
        (at, is_repeat) = (Revisions::now(voters).await?, true);
    }
}

/// A revision to compare at, and how far each voter has come.
#[derive(Clone)]
struct Revisions {
    revision: i64,
    /// Each voter's revision. A voter that has lost writes never reaches `revision`, and is read at its own.
    reached: Vec<i64>,
}

impl Revisions {
    async fn now(voters: &[Connection]) -> Result<Self, Error> {
        Self::at(hash::middle_revision(voters).await?, voters).await
    }

    async fn at(revision: i64, voters: &[Connection]) -> Result<Self, Error> {
        // A linearizable read returns once a member has applied all that its own cluster has committed.
        let reached = try_join_all(voters.iter().map(Connection::current_revision)).await?;
        Ok(Self { revision, reached })
    }

    fn on(&self, voter: usize) -> i64 {
        self.revision.min(self.reached[voter])
    }
}

/// What one member holds in one range of keys.
struct RangeHash {
    hasher: Hasher,
    keys: u64,
    revision: i64,
}

impl RangeHash {
    fn of(page: &[KeyValue], revision: i64) -> Self {
        let mut hash = Self { hasher: Hasher::new(), keys: 0, revision };
        hash.add(page);
        hash
    }

    async fn take(
        voter: &Connection,
        range: KeyRange,
        revision: i64,
        expected_keys: Option<u64>,
    ) -> Result<Self, Error> {
        let mut scan = Scan::on(voter, range, revision);
        if let Some(keys) = expected_keys {
            scan = scan.expecting(keys as usize);
        }
        let mut hash = Self::of(&[], revision);
        while let Some(page) = scan.next_page().await? {
            hash.add(&page);
        }
        Ok(Self { revision: scan.revision(), ..hash })
    }

    fn hash(&self) -> u32 {
        self.hasher.clone().finalize()
    }

    /// Every field that etcd stores with a key.
    fn add(&mut self, page: &[KeyValue]) {
        for entry in page {
            let lengths = [entry.key().len() as i64, entry.value().len() as i64];
            let numbers = [entry.create_revision(), entry.mod_revision(), entry.version(), entry.lease()];
            lengths.iter().chain(&numbers).for_each(|number| self.hasher.update(&number.to_be_bytes()));
            self.hasher.update(entry.key());
            self.hasher.update(entry.value());
        }
        self.keys += page.len() as u64;
    }
}
