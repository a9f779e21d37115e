//! The handoff's keys in etcd.

use anyhow::Result;
use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};

use crate::etcd::Connection;
use crate::handoff::model::annex::{Annex, Found, Roster, Word};
use crate::handoff::model::group::{self, ClaimId, FullRecord};
use crate::handoff::model::record::{FORMAT, Record, RecordVersion, Retirer};
use crate::stored_format;

const PREFIX: &str = "/etcd-handoff/";
const RECORD: &str = "/etcd-handoff/record";
pub const ADMISSION: &str = "/etcd-handoff/admission-closed";
const ROSTER: &str = "/etcd-handoff/roster";
const FOUND: &str = "/etcd-handoff/found";
const FAILURES: &str = "/etcd-handoff/failures/";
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

/// Refuses the record of a handoff to several machines, which [`Record`] cannot hold whole.
pub async fn read(etcd: &Connection) -> Result<Stored> {
    Ok(read_up_to(etcd, FORMAT).await?.0)
}

pub async fn read_with_annex(etcd: &Connection) -> Result<(Stored, Annex)> {
    read_up_to(etcd, group::FORMAT).await
}

async fn read_up_to(etcd: &Connection, newest: u32) -> Result<(Stored, Annex)> {
    let (mut stored, mut annex, mut last_failure) = (Stored::default(), Annex::default(), 0);
    for entry in etcd.range(PREFIX, GetOptions::new().with_prefix()).await?.kvs() {
        let (key, value) = (entry.key_str().unwrap_or_default(), entry.value());
        match key {
            RECORD => {
                let FullRecord { record, group } = decode(value, newest)?;
                (stored.record, annex.group) = (Some((record, RecordVersion(entry.mod_revision()))), group);
            }
            ROSTER => annex.roster = Some(stored_format::decode(value, FORMAT, key)?),
            FOUND => annex.found = Some(stored_format::decode(value, FORMAT, key)?),
            ADMISSION => annex.closed_admission = Some(stored_format::decode(value, FORMAT, key)?),
            GUARDIAN => stored.guardian_signed_in = true,
            DRIVER => {
                annex.driver = Some((stored_format::decode(value, group::FORMAT, key)?, entry.mod_revision()))
            }
            _ if key.starts_with(GUARDIANS) => {
                stored.guardian_signed_in = true;
                annex.guardians.extend(key[GUARDIANS.len()..].parse().map(ClaimId));
            }
            _ if key.starts_with(FAILURES) => {
                annex.failures.push(stored_format::decode(value, group::FORMAT, key)?);
                last_failure = last_failure.max(entry.mod_revision());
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
    annex.has_just_failed = stored.record.as_ref().is_some_and(|(_, version)| last_failure >= version.0);
    Ok((stored, annex))
}

pub fn decode_record(json: &[u8]) -> Result<Record> {
    Ok(decode(json, FORMAT)?.record)
}

pub fn decode(json: &[u8], newest: u32) -> Result<FullRecord> {
    stored_format::decode(json, newest, &format!("the record at {RECORD} in etcd"))
}

/// Writes or deletes the record if it is still at `expected`. If not, the next observation shows why.
pub async fn swap(etcd: &Connection, expected: Option<RecordVersion>, record: Option<&Record>) -> Result<()> {
    try_swap(etcd, expected, record).await.map(drop)
}

/// Whether the record was still at `expected`.
pub async fn try_swap(
    etcd: &Connection,
    expected: Option<RecordVersion>,
    record: Option<&Record>,
) -> Result<bool> {
    commit(etcd, vec![record_is_at(expected)], vec![write(RECORD, record)?]).await
}

/// Writes an attempt's first record. With `needs_admission`, only while that is open.
pub async fn begin(
    etcd: &Connection,
    expected: Option<RecordVersion>,
    (record, found): (&Record, &Found),
    needs_admission: bool,
) -> Result<()> {
    let is_open = needs_admission.then(|| Compare::mod_revision(ADMISSION, CompareOp::Equal, 0));
    let changes = vec![write(RECORD, Some(record))?, write(FOUND, Some(found))?, TxnOp::delete(ROSTER, None)];
    commit(etcd, is_open.into_iter().chain([record_is_at(expected)]).collect(), changes).await.map(drop)
}

/// Like [`swap`], and deletes what only an attempt under way needs.
pub async fn end(
    etcd: &Connection,
    expected: Option<RecordVersion>,
    record: Option<&FullRecord>,
) -> Result<()> {
    let changes = vec![write(RECORD, record)?, TxnOp::delete(FOUND, None), TxnOp::delete(ROSTER, None)];
    commit(etcd, vec![record_is_at(expected)], changes).await.map(drop)
}

pub async fn write_roster(etcd: &Connection, expected: Option<RecordVersion>, roster: &Roster) -> Result<()> {
    commit(etcd, vec![record_is_at(expected)], vec![write(ROSTER, Some(roster))?]).await.map(drop)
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

pub fn record_is_at(version: Option<RecordVersion>) -> Compare {
    Compare::mod_revision(RECORD, CompareOp::Equal, version.map_or(0, |version| version.0))
}
