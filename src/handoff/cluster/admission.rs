//! The key with which `open-gate --retry` keeps a Machine that it deletes from beginning a handoff.
//!
//! A machine that is still booting has no identity yet, so admission closes for every machine. The
//! record is written only while this key is absent, and this key only while the record is unchanged.

use anyhow::Result;
use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};

use super::store::{ADMISSION, record_is_at};
use crate::etcd::Connection;
use crate::handoff::model::annex::ClosedAdmission;
use crate::handoff::model::record::{FORMAT, RecordVersion};
use crate::stored_format;

/// `false` if the record is no longer at `seen`, since a handoff has begun.
pub async fn close(etcd: &Connection, seen: Option<RecordVersion>, closed: &ClosedAdmission) -> Result<bool> {
    let put = TxnOp::put(ADMISSION, serde_json::to_vec(closed)?, None);
    Ok(etcd.txn(Txn::new().when([record_is_at(seen)]).and_then([put])).await?.succeeded())
}

pub async fn read(etcd: &Connection) -> Result<Option<ClosedAdmission>> {
    Ok(read_with_revision(etcd).await?.map(|(closed, _)| closed))
}

/// Deletes the key only if it names `machine`: another run may have closed admission for the next Machine.
pub async fn open(etcd: &Connection, machine: &str) -> Result<()> {
    if let Some((closed, revision)) = read_with_revision(etcd).await?
        && closed.machine == machine
    {
        let unchanged = Compare::mod_revision(ADMISSION, CompareOp::Equal, revision);
        etcd.txn(Txn::new().when([unchanged]).and_then([TxnOp::delete(ADMISSION, None)])).await?;
    }
    Ok(())
}

async fn read_with_revision(etcd: &Connection) -> Result<Option<(ClosedAdmission, i64)>> {
    let found = etcd.range(ADMISSION, GetOptions::new()).await?;
    let Some(entry) = found.kvs().first() else { return Ok(None) };
    Ok(Some((stored_format::decode(entry.value(), FORMAT, ADMISSION)?, entry.mod_revision())))
}
