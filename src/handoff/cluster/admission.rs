//! The key with which an abort, or `open-gate --retry`, keeps a machine that is still booting from beginning a handoff.
//!
//! A machine that is still booting has no identity yet, so admission closes for every machine. The
//! record is written only while this key is absent, and this key only while the record is unchanged.

use anyhow::Result;
use clients::etcd::Connection;
use etcd_client::{Compare, CompareOp, TxnOp};
use planner::handoff::model::{ClosedAdmission, RecordVersion};
use planner::stored_format;

use super::store::{self, ADMISSION, record_is_at};

/// Closes admission. `false` if the record is no longer at `expected`, because a handoff has begun.
pub async fn close(
    etcd: &Connection,
    expected: Option<RecordVersion>,
    closed: &ClosedAdmission,
) -> Result<bool> {
    store::commit(etcd, vec![record_is_at(expected)], vec![store::write(ADMISSION, Some(closed))?]).await
}

pub async fn read(etcd: &Connection) -> Result<Option<ClosedAdmission>> {
    Ok(read_with_revision(etcd).await?.map(|(closed, _)| closed))
}

/// Deletes the key only if it names `machine`: another run may have closed admission for the next Machine.
pub async fn open(etcd: &Connection, machine: &str) -> Result<()> {
    open_if(etcd, |closed| closed.machine == machine).await.map(drop)
}

/// Opens admission if `is_meant` accepts the stored key. Returns whether it did.
pub async fn open_if(etcd: &Connection, is_meant: impl FnOnce(&ClosedAdmission) -> bool) -> Result<bool> {
    let Some((_, revision)) = read_with_revision(etcd).await?.filter(|(closed, _)| is_meant(closed)) else {
        return Ok(false);
    };
    let unchanged = Compare::mod_revision(ADMISSION, CompareOp::Equal, revision);
    store::commit(etcd, vec![unchanged], vec![TxnOp::delete(ADMISSION, None)]).await
}

async fn read_with_revision(etcd: &Connection) -> Result<Option<(ClosedAdmission, i64)>> {
    let Some(entry) = etcd.get(ADMISSION).await? else { return Ok(None) };
    Ok(Some((stored_format::decode(entry.value(), ADMISSION)?, entry.mod_revision())))
}
