//! A key in etcd that shows that this process is alive. A background task renews its lease.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::etcd::{Cluster, Connection};
use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp};
use tokio::sync::watch;
use tokio::task::JoinHandle;

const LEASE_SECONDS: i64 = 15;
const RENEW_EVERY: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LeasedKey {
    value: watch::Sender<Vec<u8>>,
    task: JoinHandle<()>,
}

impl LeasedKey {
    pub fn publish(cluster: Cluster, key: String, value: Vec<u8>) -> Self {
        Self::renewed_by(Renewer::new(cluster, key), value)
    }

    /// Takes a key that only one process may hold. `None` unless the key is still at the revision `expected`,
    /// which is 0 if it was absent. Once its lease has expired, the key is not taken again.
    pub async fn take(cluster: Cluster, key: String, expected: i64, value: Vec<u8>) -> Result<Option<Self>> {
        let mut renewer =
            Renewer { is_exclusive: true, written: Some(value.clone()), ..Renewer::new(cluster, key) };
        let etcd = renewer.connection().await?;
        let lease = etcd.within(CALL_TIMEOUT, etcd.client().lease_grant(LEASE_SECONDS, None)).await?.id();
        let is_unchanged = Compare::mod_revision(renewer.key.clone(), CompareOp::Equal, expected);
        let put = TxnOp::put(renewer.key.clone(), value.clone(), Some(PutOptions::new().with_lease(lease)));
        renewer.lease = Some(lease);
        // Dropping `leased` revokes the lease, so a lost reply leaves no key behind.
        let leased = Self::renewed_by(renewer, value);
        Ok(etcd.txn(Txn::new().when([is_unchanged]).and_then([put])).await?.succeeded().then_some(leased))
    }

    fn renewed_by(renewer: Renewer, value: Vec<u8>) -> Self {
        let (value, wanted) = watch::channel(value);
        Self { value, task: tokio::spawn(renewer.run(wanted)) }
    }

    pub fn set(&self, value: Vec<u8>) {
        self.value.send_if_modified(|current| std::mem::replace(current, value) != *current);
    }

    pub async fn release(self) {
        drop(self.value);
        // If the revocation fails, the lease expires by itself.
        let _ = tokio::time::timeout(Duration::from_secs(5), self.task).await;
    }
}

struct Renewer {
    cluster: Cluster,
    key: String,
    is_exclusive: bool,
    etcd: Option<Connection>,
    lease: Option<i64>,
    written: Option<Vec<u8>>,
}

impl Renewer {
    fn new(cluster: Cluster, key: String) -> Self {
        Self { cluster, key, is_exclusive: false, etcd: None, lease: None, written: None }
    }

    async fn run(mut self, mut wanted: watch::Receiver<Vec<u8>>) {
        loop {
            let value = wanted.borrow_and_update().clone();
            let pause = match self.renew(value).await {
                Ok(()) => RENEW_EVERY,
                Err(error) => {
                    tracing::debug!("cannot renew {}: {error:#}", self.key);
                    self.etcd = None;
                    RENEW_EVERY / 6
                }
            };
            if let Ok(Err(_closed)) = tokio::time::timeout(pause, wanted.changed()).await {
                break;
            }
        }
        // The member that we used may just have been removed.
        self.etcd = None;
        if let (Some(lease), Ok(etcd)) = (self.lease, self.connection().await) {
            let _ = etcd.within(CALL_TIMEOUT, etcd.client().lease_revoke(lease)).await;
        }
    }

    async fn connection(&mut self) -> Result<Connection> {
        if self.etcd.is_none() {
            self.etcd = Some(self.cluster.any_member().await?);
        }
        self.etcd.clone().context("no member answers")
    }

    async fn renew(&mut self, value: Vec<u8>) -> Result<()> {
        let etcd = self.connection().await?;
        let mut client = etcd.client();
        if let Some(lease) = self.lease {
            let renewed = etcd.within(CALL_TIMEOUT, client.lease_keep_alive(lease)).await;
            if let Err(error) = renewed {
                ensure!(!error.is_transient() && !self.is_exclusive, error);
                (self.lease, self.written) = (None, None);
            }
        }
        let lease = match self.lease {
            Some(lease) => lease,
            None => *self
                .lease
                .insert(etcd.within(CALL_TIMEOUT, client.lease_grant(LEASE_SECONDS, None)).await?.id()),
        };
        if self.written.as_ref() != Some(&value) {
            let put = client.put(self.key.clone(), value.clone(), Some(PutOptions::new().with_lease(lease)));
            etcd.within(CALL_TIMEOUT, put).await?;
            self.written = Some(value);
        }
        Ok(())
    }
}
