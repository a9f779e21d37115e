//! The handoff's keys in etcd.

use anyhow::{Result, ensure};
use clients::etcd::{Cluster, Connection};
use clients::random;
use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, Txn, TxnOp};
use planner::handoff::model::history::Entry;
use planner::handoff::model::{
    Baseline, ClaimId, ClosedAdmission, FailedMachine, GuardianStatus, PlaceClaim, Record, RecordVersion,
    Roster, StoredKeys,
};
use planner::recover::Note;
use planner::stored_format::{self, Stored};

pub const PREFIX: &str = "/etcd-handoff/";
pub const RECORD: &str = "/etcd-handoff/record";
pub const ADMISSION: &str = "/etcd-handoff/admission-closed";
const ROSTER: &str = "/etcd-handoff/roster";
const BASELINE: &str = "/etcd-handoff/found";
const RECOVERY: &str = "/etcd-handoff/recovery";
const FAILURES: &str = "/etcd-handoff/failures/";
const LOG: &str = "/etcd-handoff/log/";
const USED_REQUESTS: &str = "/etcd-handoff/used-requests/";
/// The keys from here on are leased, and go when their process does. Only a guardian of format 1 writes this one.
const GUARDIAN: &str = "/etcd-handoff/guardian";
const GUARDIANS: &str = "/etcd-handoff/guardians/";
pub const DRIVER: &str = "/etcd-handoff/driver";
pub const RETIRE_LOCK: &str = "/etcd-handoff/retire-lock";
pub const AGENTS: &str = "/etcd-handoff/retirers/";

pub async fn read(etcd: &Connection) -> Result<StoredKeys> {
    let stored = etcd.range(PREFIX, GetOptions::new().with_prefix()).await?;
    decode(stored.kvs().iter().map(|it| (it.key_str().unwrap_or_default(), it.value(), it.mod_revision())))
}

/// `entries` are keys with their values and revisions.
pub fn decode<'a>(entries: impl Iterator<Item = (&'a str, &'a [u8], i64)>) -> Result<StoredKeys> {
    use stored_format::decode;
    let (mut keys, mut log, mut last_failure, mut has_old_guardian) =
        (StoredKeys::default(), Vec::new(), 0, false);
    for (key, value, revision) in entries {
        match key {
            RECORD => {
                (keys.record, keys.version) = (Some(decode_record(value)?), Some(RecordVersion(revision)))
            }
            ROSTER => keys.roster = Some(decode(value, key)?),
            BASELINE => keys.found = Some(decode(value, key)?),
            ADMISSION => keys.closed_admission = Some((decode(value, key)?, revision)),
            DRIVER => keys.driver = Some((decode(value, key)?, revision)),
            _ if key == GUARDIAN || key.starts_with(GUARDIANS) => {
                has_old_guardian |= key == GUARDIAN;
                let claim = key.strip_prefix(GUARDIANS).and_then(|claim| claim.parse().ok()).map(ClaimId);
                keys.guardians.extend(claim);
                // An earlier release's guardian gives only its name.
                let status = serde_json::from_slice::<GuardianStatus>(value).ok();
                let is_outdated = status.as_ref().is_none_or(|it| it.reads_format < Record::FORMAT);
                keys.outdated_guardians.extend(claim.filter(|_| is_outdated));
                keys.full_disks.extend(status.filter(|it| it.is_disk_full).map(|it| it.node));
            }
            _ if key.starts_with(FAILURES) => {
                keys.failures.push(decode(value, key)?);
                last_failure = last_failure.max(revision);
            }
            // No step depends on the log, so an entry that cannot be read stops none.
            _ if key.starts_with(LOG) => log.extend(decode::<Entry>(value, key).map(|it| (revision, it))),
            _ if key.starts_with(AGENTS) => keys.agents.push(decode(value, key)?),
            _ => {}
        }
    }
    let attempt = keys.record.as_ref().filter(|_| has_old_guardian).map(|record| record.attempt);
    let claim = attempt.map(|attempt| PlaceClaim::in_format_1(attempt).id);
    keys.guardians.extend(claim);
    keys.outdated_guardians.extend(claim);
    log.sort_by_key(|(revision, _)| *revision);
    keys.log = log.into_iter().map(|(_, entry)| entry).collect();
    keys.has_just_failed = keys.version.is_some_and(|version| last_failure >= version.0);
    Ok(keys)
}

/// Reads the record from any member that answers. It needs no quorum, so it may be stale.
pub async fn last_known_record(cluster: &mut Cluster) -> Result<Option<Record>> {
    last_known_record_at(&cluster.any_member().await?).await
}

pub async fn last_known_record_at(etcd: &Connection) -> Result<Option<Record>> {
    let stored = etcd.range(RECORD, GetOptions::new().with_serializable()).await?;
    stored.kvs().first().map(|entry| decode_record(entry.value())).transpose()
}

/// What the last `recover` has noted.
pub async fn note_of(etcd: &Connection) -> Result<Option<Note>> {
    etcd.get(RECOVERY).await?.map(|entry| stored_format::decode(entry.value(), RECOVERY)).transpose()
}

/// Also deletes the keys of the processes that were lost, so that an abort need not wait for their leases.
pub async fn note_recovery(etcd: &Connection, note: &Note, record: Option<&Record>) -> Result<()> {
    let mut changes = vec![write(RECOVERY, Some(note))?, write(RECORD, record)?, delete_all(GUARDIANS)];
    changes.extend([GUARDIAN, DRIVER, RETIRE_LOCK].map(|key| TxnOp::delete(key, None)));
    commit_or_fail(etcd, Vec::new(), changes).await
}

fn decode_record(json: &[u8]) -> Result<Record> {
    stored_format::decode(json, &format!("the record at {RECORD} in etcd"))
}

/// The revisions on which a write was planned. If any has changed, the write fails with [`Conflict`].
#[derive(Debug, Clone, Copy, Default)]
pub struct Precondition {
    pub record: Option<RecordVersion>,
    /// The revision of the driver's key, or 0. It keeps a driver whose lease has expired from writing.
    pub driver: Option<i64>,
    /// The revision of the key that closes admission, or 0, for a write that depends on it.
    pub admission: Option<i64>,
}

/// Another process wrote first.
#[derive(Debug, thiserror::Error)]
#[error("another machine acted first")]
pub struct Conflict;

impl Precondition {
    pub fn of(keys: &StoredKeys) -> Self {
        Self {
            record: keys.version,
            driver: Some(keys.driver.as_ref().map_or(0, |(_, at)| *at)),
            admission: None,
        }
    }

    pub fn with_admission(keys: &StoredKeys) -> Self {
        Self { admission: Some(keys.closed_admission.as_ref().map_or(0, |(_, at)| *at)), ..Self::of(keys) }
    }

    fn conditions(self) -> Vec<Compare> {
        let is_at = |key, revision| Compare::mod_revision(key, CompareOp::Equal, revision);
        let others = [self.driver.map(|at| is_at(DRIVER, at)), self.admission.map(|at| is_at(ADMISSION, at))];
        others.into_iter().flatten().chain([record_is_at(self.record)]).collect()
    }
}

pub fn guardian_key(claim: ClaimId) -> String {
    format!("{GUARDIANS}{}", claim.0)
}

pub async fn replace(
    etcd: &Connection,
    expected: Precondition,
    record: &Record,
    mut beside: Vec<TxnOp>,
) -> Result<()> {
    beside.push(write(RECORD, Some(record))?);
    commit_or_fail(etcd, expected.conditions(), beside).await
}

/// The writes that accompany an attempt's first record. They reopen admission if an abort had closed it.
pub fn beginning(baseline: &Baseline, closed: Option<&ClosedAdmission>) -> Result<Vec<TxnOp>> {
    let reopening =
        closed.filter(|closed| closed.aborted_attempt.is_some()).map(|_| TxnOp::delete(ADMISSION, None));
    Ok([self::baseline(baseline)?, TxnOp::delete(ROSTER, None), delete_all(FAILURES)]
        .into_iter()
        .chain(reopening)
        .collect())
}

pub fn baseline(baseline: &Baseline) -> Result<TxnOp> {
    write(BASELINE, Some(baseline))
}

pub fn roster(roster: &Roster) -> Result<TxnOp> {
    write(ROSTER, Some(roster))
}

/// Writes another key, provided that the record is still at `expected`.
pub async fn write_beside(etcd: &Connection, expected: Option<RecordVersion>, change: TxnOp) -> Result<()> {
    commit_or_fail(etcd, vec![record_is_at(expected)], vec![change]).await
}

/// Writes or deletes the record, and deletes what only an attempt under way needs.
pub async fn end(
    etcd: &Connection,
    expected: Precondition,
    record: Option<&Record>,
    closed: Option<&ClosedAdmission>,
) -> Result<()> {
    let mut changes = vec![
        write(RECORD, record)?,
        TxnOp::delete(BASELINE, None),
        TxnOp::delete(ROSTER, None),
        delete_all(FAILURES),
        delete_all(LOG),
        delete_all(USED_REQUESTS),
    ];
    changes.extend(closed.map(|closed| write(ADMISSION, Some(closed))).transpose()?);
    commit_or_fail(etcd, expected.conditions(), changes).await
}

/// Stores why the machine of this name failed. `None` deletes that.
pub fn failure(name: &str, failed: Option<&FailedMachine>) -> Result<TxnOp> {
    write(&format!("{FAILURES}{name}"), failed)
}

/// Stores a log entry under a random key, so that no writer overwrites another.
pub fn logged(entry: &Entry) -> Result<TxnOp> {
    write(&format!("{LOG}{}", hex::encode(random::bytes::<8>()?)), Some(entry))
}

/// Writes a failure or a log entry, but only while an attempt is under way: later, nothing would delete it.
pub async fn note(etcd: &Connection, note: TxnOp) -> Result<()> {
    commit(etcd, vec![Compare::mod_revision(BASELINE, CompareOp::Greater, 0)], vec![note]).await.map(drop)
}

/// Marks a request as used, if the record is at `expected`. Only one caller gets `true` for each ID in an attempt.
pub async fn use_request(
    etcd: &Connection,
    expected: Option<RecordVersion>,
    id: &str,
    node: &str,
) -> Result<bool> {
    let key = format!("{USED_REQUESTS}{id}");
    let is_unused = Compare::mod_revision(key.as_str(), CompareOp::Equal, 0);
    commit(etcd, vec![is_unused, record_is_at(expected)], vec![TxnOp::put(key, node, None)]).await
}

fn delete_all(prefix: &str) -> TxnOp {
    TxnOp::delete(prefix, Some(DeleteOptions::new().with_prefix()))
}

pub(super) fn write(key: &str, value: Option<&impl serde::Serialize>) -> Result<TxnOp> {
    Ok(match value {
        Some(value) => TxnOp::put(key, serde_json::to_vec(value)?, None),
        None => TxnOp::delete(key, None),
    })
}

pub(super) async fn commit(etcd: &Connection, conditions: Vec<Compare>, changes: Vec<TxnOp>) -> Result<bool> {
    Ok(etcd.txn(Txn::new().when(conditions).and_then(changes)).await?.succeeded())
}

async fn commit_or_fail(etcd: &Connection, conditions: Vec<Compare>, changes: Vec<TxnOp>) -> Result<()> {
    ensure!(commit(etcd, conditions, changes).await?, Conflict);
    Ok(())
}

pub fn record_is_at(version: Option<RecordVersion>) -> Compare {
    Compare::mod_revision(RECORD, CompareOp::Equal, version.map_or(0, |version| version.0))
}
