//! Fills etcd directly, with objects that an API server can decode.

use std::ops::Range;

use anyhow::Result;
use clients::etcd::Connection;
use etcd_client::{Txn, TxnOp};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::cluster::{Settings, flags};

/// etcd keeps its last 5,000 transactions in memory, and sends a new member a snapshot only after that many.
const LOG_LENGTH: usize = 6500;

/// For an etcd that is to be filled.
pub fn roomy() -> Settings {
    let etcd_flags = flags([("quota-backend-bytes", "10000000000"), ("snapshot-count", "1000")]);
    Settings { etcd_flags, ..Settings::default() }
}

/// `kind` is Event or Secret. The API server keeps no Events in memory.
pub async fn objects(etcd: &Connection, kind: &str, numbers: Range<usize>, padding: usize) -> Result<()> {
    let padding: String = std::iter::repeat_with(fastrand::alphanumeric).take(padding).collect();
    let metadata = json!({"name": "NAME", "namespace": "filler", "annotations": {"padding": padding}});
    let template = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}).to_string();
    let (before, after) = template.split_once("NAME").unwrap_or_default();
    let entry = |number| {
        let key = format!("/registry/{}s/filler/filler-{number:07}", kind.to_lowercase());
        (key, format!("{before}filler-{number:07}{after}").into())
    };
    entries(etcd, numbers, template.len(), entry).await
}

/// Writes the key and the value that `entry` gives for each number. A value has about `bytes`.
pub async fn entries(
    etcd: &Connection,
    numbers: Range<usize>,
    bytes: usize,
    entry: impl Fn(usize) -> (String, Vec<u8>),
) -> Result<()> {
    let put = |number| {
        let (key, value) = entry(number);
        TxnOp::put(key, value, None)
    };
    let per_transaction = (200_000 / bytes).clamp(1, 128);
    let batches =
        numbers.clone().step_by(per_transaction).map(|start| start..numbers.end.min(start + per_transaction));
    let write = async |batch: Range<usize>| {
        let transaction = Txn::new().and_then(batch.map(put).collect::<Vec<_>>());
        crate::wait::until("etcd to take a batch", async || {
            Ok(etcd.txn(transaction.clone()).await.map(drop)?)
        })
        .await
    };
    futures::stream::iter(batches).map(write).buffer_unordered(8).try_collect().await
}

/// Adds Events of 7 kB until the database has this size, and gives the size reached.
pub async fn grow_to(etcd: &Connection, bytes: u64) -> Result<u64> {
    let mut written = 0;
    loop {
        let size = etcd.status().await?.db_bytes;
        if size >= bytes {
            return lengthen_log(etcd).await.map(|()| size);
        }
        objects(etcd, "Event", written..written + 1000, 7000).await?;
        written += 1000;
    }
}

/// As in any cluster of some age, a new member then gets the database, not the log from its start.
async fn lengthen_log(etcd: &Connection) -> Result<()> {
    let status = etcd.status().await?;
    let put = async |_| etcd.txn(Txn::new().and_then([TxnOp::put("/lab/tick", "", None)])).await.map(drop);
    let missing = usize::try_from(status.committed_index)?..LOG_LENGTH;
    Ok(futures::stream::iter(missing).map(put).buffer_unordered(64).try_collect().await?)
}
