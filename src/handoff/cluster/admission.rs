//! The key with which `open-gate --retry` keeps a Machine that it deletes from beginning a handoff.
//!
//! A machine that is still booting has no identity yet, so admission closes for every machine. The
//! record is written only while this key is absent, and this key only while the record is unchanged.

use anyhow::Result;
use etcd_client::{Txn, TxnOp};

use super::store::{ADMISSION, record_is_at};
use crate::etcd::Connection;
use crate::handoff::model::annex::ClosedAdmission;
use crate::handoff::model::record::RecordVersion;

/// `false` if the record is no longer at `seen`, since a handoff has begun.
pub async fn close(etcd: &Connection, seen: Option<RecordVersion>, closed: &ClosedAdmission) -> Result<bool> {
    let put = TxnOp::put(ADMISSION, serde_json::to_vec(closed)?, None);
    Ok(etcd.txn(Txn::new().when([record_is_at(seen)]).and_then([put])).await?.succeeded())
}

pub async fn open(etcd: &Connection) -> Result<()> {
    etcd.txn(Txn::new().and_then([TxnOp::delete(ADMISSION, None)])).await?;
    Ok(())
}
