//! Lets one node at a time retire by hand, or each would see the others ready, and all would stop.

use std::time::Duration;

use anyhow::{Context, Result};
use etcd_client::LockOptions;

use super::store;
use crate::etcd::{CALL_TIMEOUT, Connection};

/// So long a run that was killed holds up the next.
const LEASE_SECONDS: i64 = 15;
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// Enough for another node's API server to stop.
const PATIENCE: Duration = Duration::from_secs(120);

pub async fn take<T>(etcd: &Connection, work: impl Future<Output = Result<T>>) -> Result<T> {
    let lease = etcd.within(CALL_TIMEOUT, etcd.client().lease_grant(LEASE_SECONDS, None)).await?.id();
    let in_turn = async {
        let options = LockOptions::new().with_lease(lease);
        let locked = etcd.within(PATIENCE, etcd.client().lock(store::RETIRE_LOCK, Some(options))).await;
        locked.context("another node's `etcd-handoff retire` has not ended")?;
        work.await
    };
    let outcome = tokio::select! {
        outcome = in_turn => outcome,
        never = keep_alive(etcd, lease) => match never {},
    };
    // Should this fail, the lease runs out.
    let _ = etcd.within(CALL_TIMEOUT, etcd.client().lease_revoke(lease)).await;
    outcome
}

async fn keep_alive(etcd: &Connection, lease: i64) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        // The lease outlasts a few failures.
        let _ = etcd.within(RENEW_EVERY, etcd.client().lease_keep_alive(lease)).await;
    }
}
