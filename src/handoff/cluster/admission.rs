//! The key with which an abort, or `open-gate --retry`, keeps a machine that is still booting from beginning a handoff.
//!
//! A machine that is still booting has no identity yet, so admission closes for every machine. The
//! record is written only while this key is absent, and this key only while the record is unchanged.

use anyhow::Result;
use clients::etcd::Connection;
use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};
use planner::handoff::model::{ClosedAdmission, RecordVersion};
use planner::stored_format;

use super::store::{ADMISSION, record_is_at};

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
    open_if(etcd, |closed| closed.machine == machine).await.map(drop)
}

/// Gives whether it was closed in that way, and is open now.
pub async fn open_if(etcd: &Connection, is_meant: impl FnOnce(&ClosedAdmission) -> bool) -> Result<bool> {
    let Some((_, revision)) = read_with_revision(etcd).await?.filter(|(closed, _)| is_meant(closed)) else {
        return Ok(false);
    };
    let unchanged = Compare::mod_revision(ADMISSION, CompareOp::Equal, revision);
    Ok(etcd.txn(Txn::new().when([unchanged]).and_then([TxnOp::delete(ADMISSION, None)])).await?.succeeded())
}

async fn read_with_revision(etcd: &Connection) -> Result<Option<(ClosedAdmission, i64)>> {
    let found = etcd.range(ADMISSION, GetOptions::new()).await?;
    let Some(entry) = found.kvs().first() else { return Ok(None) };
    Ok(Some((stored_format::decode(entry.value(), ADMISSION)?, entry.mod_revision())))
}
