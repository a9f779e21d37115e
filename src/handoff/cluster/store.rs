//! The handoff's keys in etcd.

use anyhow::{Result, ensure};
use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, Txn, TxnOp};

use crate::etcd::Connection;
use crate::handoff::model::annex::{Annex, ClosedAdmission, Found, GuardianStatus, Roster, Word};
use crate::handoff::model::facts::Facts;
use crate::handoff::model::group::{self, ClaimId, FailedMachine, FullRecord, PlaceClaim};
use crate::handoff::model::history::{self, Entry};
use crate::handoff::model::record::{FORMAT, Record, RecordVersion, Retirer};
use crate::{random, stored_format};

const PREFIX: &str = "/etcd-handoff/";
const RECORD: &str = "/etcd-handoff/record";
pub const ADMISSION: &str = "/etcd-handoff/admission-closed";
const ROSTER: &str = "/etcd-handoff/roster";
const FOUND: &str = "/etcd-handoff/found";
const FAILURES: &str = "/etcd-handoff/failures/";
const LOG: &str = "/etcd-handoff/log/";
const USED_REQUESTS: &str = "/etcd-handoff/used-requests/";
/// These are leased, and go when their process does.
pub const GUARDIAN: &str = "/etcd-handoff/guardian";
const GUARDIANS: &str = "/etcd-handoff/guardians/";
pub const DRIVER: &str = "/etcd-handoff/driver";
pub const RETIRE_LOCK: &str = "/etcd-handoff/retire-lock";
pub const RETIRERS: &str = "/etcd-handoff/retirers/";

#[derive(Debug, Default)]
pub struct Stored {
    pub record: Option<(Record, RecordVersion)>,
    pub retirers: Vec<Retirer>,
    pub guardian_signed_in: bool,
}

pub async fn read_with_annex(etcd: &Connection) -> Result<(Stored, Annex)> {
    read_up_to(etcd, group::FORMAT).await
}

async fn read_up_to(etcd: &Connection, newest: u32) -> Result<(Stored, Annex)> {
    let (mut stored, mut annex, mut last_failure) = (Stored::default(), Annex::default(), 0);
    let mut log = Vec::new();
    for entry in etcd.range(PREFIX, GetOptions::new().with_prefix()).await?.kvs() {
        let (key, value) = (entry.key_str().unwrap_or_default(), entry.value());
        match key {
            RECORD => {
                let FullRecord { record, group } = decode(value, newest)?;
                (stored.record, annex.group) = (Some((record, RecordVersion(entry.mod_revision()))), group);
            }
            ROSTER => annex.roster = Some(stored_format::decode(value, FORMAT, key)?),
            FOUND => annex.found = Some(stored_format::decode(value, FORMAT, key)?),
            ADMISSION => {
                annex.closed_admission =
                    Some((stored_format::decode(value, FORMAT, key)?, entry.mod_revision()))
            }
            DRIVER => {
                annex.driver = Some((stored_format::decode(value, group::FORMAT, key)?, entry.mod_revision()))
            }
            _ if key == GUARDIAN || key.starts_with(GUARDIANS) => {
                stored.guardian_signed_in = true;
                annex
                    .guardians
                    .extend(key.strip_prefix(GUARDIANS).and_then(|claim| claim.parse().ok()).map(ClaimId));
                // An earlier release's guardian gives only its name.
                let status = serde_json::from_slice::<GuardianStatus>(value).ok();
                annex.full_disks.extend(status.filter(|it| it.is_disk_full).map(|it| it.node));
            }
            _ if key.starts_with(FAILURES) => {
                annex.failures.push(stored_format::decode(value, group::FORMAT, key)?);
                last_failure = last_failure.max(entry.mod_revision());
            }
            // No step depends on the log, so an entry that cannot be read stops none.
            _ if key.starts_with(LOG) => {
                let read = stored_format::decode::<Entry>(value, history::FORMAT, key);
                log.extend(read.map(|it| (entry.mod_revision(), it)));
            }
            _ if key.starts_with(RETIRERS) => {
                let Word { retirer, member, reads_format } = stored_format::decode(value, FORMAT, key)?;
                annex.retirers_members.extend(member.map(|member| (retirer.api_server, member)));
                annex.outdated_agents.extend((reads_format < group::FORMAT).then(|| retirer.node.clone()));
                stored.retirers.push(retirer);
            }
            _ => {}
        }
    }
    log.sort_by_key(|(revision, _)| *revision);
    annex.log = log.into_iter().map(|(_, entry)| entry).collect();
    annex.has_just_failed = stored.record.as_ref().is_some_and(|(_, version)| last_failure >= version.0);
    Ok((stored, annex))
}

/// The record as this member last knew it, which needs no quorum.
pub async fn last_known_record(etcd: &Connection) -> Result<Option<Record>> {
    let found = etcd.range(RECORD, GetOptions::new().with_serializable()).await?;
    found.kvs().first().map(|entry| Ok(decode(entry.value(), group::FORMAT)?.record)).transpose()
}

pub fn decode(json: &[u8], newest: u32) -> Result<FullRecord> {
    stored_format::decode(json, newest, &format!("the record at {RECORD} in etcd"))
}

/// What a write was planned on. If any of it has changed, the next observation shows why.
#[derive(Debug, Clone, Copy, Default)]
pub struct Seen {
    pub record: Option<RecordVersion>,
    /// The revision of the driver's key, or 0. So a driver whose lease has lapsed writes nothing.
    pub driver: Option<i64>,
    /// The revision of the key that closes admission, or 0, for a write that depends on it.
    pub admission: Option<i64>,
}

/// Another process wrote first.
#[derive(Debug, thiserror::Error)]
#[error("another machine acted first")]
pub struct Overtaken;

impl Seen {
    pub fn of(facts: &Facts) -> Self {
        let record = facts.shared().and_then(|shared| shared.record.as_ref()).map(|(_, version)| *version);
        let driver = facts.annex.group.as_ref().map(|_| facts.annex.driver.as_ref().map_or(0, |(_, at)| *at));
        Self { record, driver, admission: None }
    }

    pub fn with_admission(facts: &Facts) -> Self {
        Self {
            admission: Some(facts.annex.closed_admission.as_ref().map_or(0, |(_, at)| *at)),
            ..Self::of(facts)
        }
    }

    fn conditions(self) -> Vec<Compare> {
        let is_at = |key, revision| Compare::mod_revision(key, CompareOp::Equal, revision);
        let others = [self.driver.map(|at| is_at(DRIVER, at)), self.admission.map(|at| is_at(ADMISSION, at))];
        others.into_iter().flatten().chain([record_is_at(self.record)]).collect()
    }
}

pub fn guardian_key(seat: Option<PlaceClaim>) -> String {
    seat.map_or(GUARDIAN.into(), |seat| format!("{GUARDIANS}{}", seat.claim.0))
}

pub async fn replace(
    etcd: &Connection,
    seen: Seen,
    record: &FullRecord,
    mut beside: Vec<TxnOp>,
) -> Result<()> {
    beside.push(write(RECORD, Some(record))?);
    commit_or_fail(etcd, seen.conditions(), beside).await
}

/// What goes with an attempt's first record. If an abort had closed admission, the other machines may follow now.
pub fn beginning(found: &Found, closed: Option<&ClosedAdmission>) -> Result<Vec<TxnOp>> {
    let reopening =
        closed.filter(|closed| closed.aborted_attempt.is_some()).map(|_| TxnOp::delete(ADMISSION, None));
    Ok([self::found(found)?, TxnOp::delete(ROSTER, None), delete_all(FAILURES)]
        .into_iter()
        .chain(reopening)
        .collect())
}

pub fn found(found: &Found) -> Result<TxnOp> {
    write(FOUND, Some(found))
}

pub fn roster(roster: &Roster) -> Result<TxnOp> {
    write(ROSTER, Some(roster))
}

/// Writes a key beside the record, if that is still at `seen`.
pub async fn write_beside(etcd: &Connection, seen: Option<RecordVersion>, change: TxnOp) -> Result<()> {
    commit_or_fail(etcd, vec![record_is_at(seen)], vec![change]).await
}

/// Writes or deletes the record, and deletes what only an attempt under way needs.
pub async fn end(
    etcd: &Connection,
    seen: Seen,
    record: Option<&FullRecord>,
    closed: Option<&ClosedAdmission>,
) -> Result<()> {
    let mut changes = vec![
        write(RECORD, record)?,
        TxnOp::delete(FOUND, None),
        TxnOp::delete(ROSTER, None),
        delete_all(FAILURES),
        delete_all(LOG),
        delete_all(USED_REQUESTS),
    ];
    changes.extend(closed.map(|closed| write(ADMISSION, Some(closed))).transpose()?);
    commit_or_fail(etcd, seen.conditions(), changes).await
}

/// Notes why the machine of this name failed, or forgets that.
pub fn failure(name: &str, failed: Option<&FailedMachine>) -> Result<TxnOp> {
    write(&format!("{FAILURES}{name}"), failed)
}

/// Under a key of its own, so that no writer overwrites another.
pub fn logged(entry: &Entry) -> Result<TxnOp> {
    write(&format!("{LOG}{}", hex::encode(random::bytes::<8>()?)), Some(entry))
}

/// Writes a failure or an entry only while an attempt is under way, since its end deletes them.
pub async fn note(etcd: &Connection, note: TxnOp) -> Result<()> {
    commit(etcd, vec![Compare::mod_revision(FOUND, CompareOp::Greater, 0)], vec![note]).await.map(drop)
}

/// Gives `true` to one caller for each ID, and only while the record is at `seen`. The attempt's end forgets the ID.
pub async fn use_request(
    etcd: &Connection,
    seen: Option<RecordVersion>,
    id: &str,
    node: &str,
) -> Result<bool> {
    let key = format!("{USED_REQUESTS}{id}");
    let is_unused = Compare::mod_revision(key.as_str(), CompareOp::Equal, 0);
    commit(etcd, vec![is_unused, record_is_at(seen)], vec![TxnOp::put(key, node, None)]).await
}

fn delete_all(prefix: &str) -> TxnOp {
    TxnOp::delete(prefix, Some(DeleteOptions::new().with_prefix()))
}

fn write(key: &str, value: Option<&impl serde::Serialize>) -> Result<TxnOp> {
    Ok(match value {
        Some(value) => TxnOp::put(key, serde_json::to_vec(value)?, None),
        None => TxnOp::delete(key, None),
    })
}

async fn commit(etcd: &Connection, conditions: Vec<Compare>, changes: Vec<TxnOp>) -> Result<bool> {
    Ok(etcd.txn(Txn::new().when(conditions).and_then(changes)).await?.succeeded())
}

async fn commit_or_fail(etcd: &Connection, conditions: Vec<Compare>, changes: Vec<TxnOp>) -> Result<()> {
    ensure!(commit(etcd, conditions, changes).await?, Overtaken);
    Ok(())
}

pub fn record_is_at(version: Option<RecordVersion>) -> Compare {
    Compare::mod_revision(RECORD, CompareOp::Equal, version.map_or(0, |version| version.0))
}
