//! Tells whether an API server runs on a prefix.

use std::time::Duration;

use anyhow::Result;
use clients::etcd::AnyMember;
use clients::progress::Wait;
use etcd_client::KeyValue;

use super::prefixes::show;

/// An API server renews its leases every 10 s.
const LONGEST_SILENCE: Duration = Duration::from_secs(13);

/// A key that a running API server keeps rewriting. It outlives the server, so only a change proves life.
#[derive(Debug, Clone)]
pub struct Heartbeat {
    key: Vec<u8>,
    mod_revision: i64,
}

impl Heartbeat {
    pub fn of(entry: &KeyValue) -> Option<Self> {
        let mut segments = entry.key().rsplit(|byte| *byte == b'/');
        let is_heartbeat = match (segments.next()?, segments.next()?, segments.next()) {
            (_, b"masterleases", _) => entry.lease() != 0,
            (name, b"kube-system", Some(b"leases")) => {
                name.starts_with(b"apiserver-") || name.starts_with(b"kube-apiserver-")
            }
            _ => false,
        };
        is_heartbeat.then(|| Self { key: entry.key().to_vec(), mod_revision: entry.mod_revision() })
    }
}

/// The first of `heartbeats` to be renewed, if any is.
pub async fn renewed(etcd: &AnyMember, heartbeats: &[Heartbeat]) -> Result<Option<String>> {
    let mut wait = Wait::up_to(LONGEST_SILENCE);
    loop {
        let mut any_left = false;
        for heartbeat in heartbeats {
            match etcd.retrying(async |member| member.get(heartbeat.key.clone()).await).await? {
                Some(entry) if entry.mod_revision() > heartbeat.mod_revision => {
                    return Ok(Some(show(entry.key())));
                }
                entry => any_left |= entry.is_some(),
            }
        }
        if !any_left || wait.pause("a sign of life from an API server").await.is_err() {
            return Ok(None);
        }
    }
}
