//! Lets one node at a time retire by hand, or each would see the others ready, and all would stop.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::etcd::{CALL_TIMEOUT, Connection};
use etcd_client::LockOptions;
use tokio::task::JoinHandle;

use super::store;

/// How long a killed run blocks the next one.
const LEASE_SECONDS: i64 = 15;
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// Enough for another node's API server to stop.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct RetireLock {
    etcd: Connection,
    lease: i64,
    renewal: JoinHandle<()>,
}

impl RetireLock {
    pub async fn take(etcd: Connection) -> Result<Self> {
        let lease = etcd.within(CALL_TIMEOUT, etcd.client().lease_grant(LEASE_SECONDS, None)).await?.id();
        let lock = Self { renewal: tokio::spawn(keep_alive(etcd.clone(), lease)), etcd, lease };
        let (mut client, options) = (lock.etcd.client(), LockOptions::new().with_lease(lease));
        let locked = lock.etcd.within(TIMEOUT, client.lock(store::RETIRE_LOCK, Some(options))).await;
        locked.context("another node's `etcd-handoff retire` has not ended").map(|_| lock)
    }

    /// Fails once the lease has run out, as it does while this process is suspended or cut off.
    pub async fn renew(&self) -> Result<()> {
        self.etcd.within(CALL_TIMEOUT, self.etcd.client().lease_keep_alive(self.lease)).await?;
        Ok(())
    }

    pub async fn end(self) {
        // If the revocation fails, the lease expires by itself.
        let _ = self.etcd.within(CALL_TIMEOUT, self.etcd.client().lease_revoke(self.lease)).await;
    }
}

impl Drop for RetireLock {
    fn drop(&mut self) {
        self.renewal.abort();
    }
}

async fn keep_alive(etcd: Connection, lease: i64) {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        // The lease outlasts a few failures.
        let _ = etcd.within(RENEW_EVERY, etcd.client().lease_keep_alive(lease)).await;
    }
}
