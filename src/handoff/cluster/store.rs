//! The handoff's keys in etcd.

use anyhow::Result;
use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};

use crate::etcd::Connection;
use crate::handoff::model::record::{FORMAT, Record, RecordVersion, Retirer};
use crate::stored_format;

const PREFIX: &str = "/etcd-handoff/";
const RECORD: &str = "/etcd-handoff/record";
pub const ADMISSION: &str = "/etcd-handoff/admission-closed";
/// These are leased, and go when their process does.
pub const GUARDIAN: &str = "/etcd-handoff/guardian";
pub const RETIRE_LOCK: &str = "/etcd-handoff/retire-lock";
pub const RETIRERS: &str = "/etcd-handoff/retirers/";

#[derive(Debug, Default)]
pub struct Stored {
    pub record: Option<(Record, RecordVersion)>,
    pub retirers: Vec<Retirer>,
    pub guardian_signed_in: bool,
}

pub async fn read(etcd: &Connection) -> Result<Stored> {
    let mut stored = Stored::default();
    for entry in etcd.range(PREFIX, GetOptions::new().with_prefix()).await?.kvs() {
        match entry.key_str().unwrap_or_default() {
            RECORD => {
                stored.record = Some((decode_record(entry.value())?, RecordVersion(entry.mod_revision())))
            }
            GUARDIAN => stored.guardian_signed_in = true,
            key if key.starts_with(RETIRERS) => {
                stored.retirers.push(stored_format::decode(entry.value(), FORMAT, key)?)
            }
            _ => {}
        }
    }
    Ok(stored)
}

pub fn decode_record(json: &[u8]) -> Result<Record> {
    stored_format::decode(json, FORMAT, &format!("the record at {RECORD} in etcd"))
}

/// Writes or deletes the record if it is still at `expected`. If not, the next observation shows why.
pub async fn swap(etcd: &Connection, expected: Option<RecordVersion>, record: Option<&Record>) -> Result<()> {
    let change = match record {
        Some(record) => TxnOp::put(RECORD, serde_json::to_vec(record)?, None),
        None => TxnOp::delete(RECORD, None),
    };
    etcd.txn(Txn::new().when([record_is_at(expected)]).and_then([change])).await?;
    Ok(())
}

pub fn record_is_at(version: Option<RecordVersion>) -> Compare {
    Compare::mod_revision(RECORD, CompareOp::Equal, version.map_or(0, |version| version.0))
}
