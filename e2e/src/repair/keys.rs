//! Fills and reads etcd without the code under test.

use std::collections::BTreeMap;

use anyhow::Result;
use clients::etcd::Connection;
use etcd_client::{GetOptions, Txn, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};

/// Writes `count` keys with random values, spread over kinds and namespaces as a cluster's are.
pub async fn fill(etcd: &Connection, prefix: &str, count: usize, value_bytes: usize) -> Result<()> {
    let per_batch = ((512 << 10) / value_bytes).clamp(1, 100);
    let put = |number: usize| {
        let mut value = vec![0; value_bytes];
        fastrand::fill(&mut value);
        TxnOp::put(
            format!("{prefix}/kind-{}/namespace-{}/object-{number}", number % 7, number % 97),
            value,
            None,
        )
    };
    let batches = (0..count).step_by(per_batch).map(|first| (first..count.min(first + per_batch)).map(put));
    let writes = stream::iter(batches).map(|puts| etcd.txn(Txn::new().and_then(puts.collect::<Vec<_>>())));
    Ok(writes.buffer_unordered(4).try_for_each(async |_| Ok(())).await?)
}

pub async fn put(etcd: &Connection, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Result<()> {
    etcd.kv().put(key, value, None).await?;
    Ok(())
}

/// Each key without `prefix`, with its value and lease.
pub async fn under(etcd: &Connection, prefix: &str) -> Result<BTreeMap<Vec<u8>, (Vec<u8>, i64)>> {
    let response = etcd.range(prefix, GetOptions::new().with_prefix()).await?;
    let entries = response.kvs().iter();
    Ok(entries
        .map(|entry| (entry.key()[prefix.len()..].to_vec(), (entry.value().to_vec(), entry.lease())))
        .collect())
}

pub async fn count(etcd: &Connection, prefix: &str) -> Result<usize> {
    Ok(etcd.range(prefix, GetOptions::new().with_prefix().with_count_only()).await?.count().try_into()?)
}
