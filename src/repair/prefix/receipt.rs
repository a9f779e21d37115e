//! A key in etcd that records a verified copy, until the old keys are deleted.
//!
//! Once an API server runs on the new prefix it changes and deletes keys there, and a comparison
//! can no longer tell a whole copy from one that was cut short.

use anyhow::Result;
use etcd_client::{Txn, TxnOp};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::prefixes::Prefixes;
use crate::etcd::scan::Scan;
use crate::etcd::{AnyMember, ErrorKind};
use crate::report::Report;
use crate::stored_format;

/// Without a leading slash, so that it lies under no API server's prefix.
const DIRECTORY: &str = "etcd-handoff-copied/";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Receipt {
    format: u32,
    old: String,
    new: String,
    /// Every key that the old prefix held at this revision was copied.
    revision: i64,
}

/// The revision up to which the writes under the old prefix are known to have been copied.
pub async fn copied_up_to(etcd: &AnyMember, prefixes: &Prefixes) -> Result<Option<i64>> {
    for key in covering_keys(prefixes) {
        let entry = match etcd.retrying(async |member| member.get(key.clone()).await).await {
            Err(error) if error.kind == ErrorKind::Denied => None,
            answer => answer?,
        };
        if let Some(entry) = entry
            && let Ok(receipt) = stored_format::decode::<Receipt>(entry.value(), FORMAT, &key)
            && has_target_from(etcd, prefixes, entry.mod_revision()).await?
        {
            return Ok(Some(receipt.revision));
        }
    }
    Ok(None)
}

/// False if the copy was deleted, whatever has been written in its place since.
async fn has_target_from(etcd: &AnyMember, prefixes: &Prefixes, revision: i64) -> Result<bool> {
    let mut scan = Scan::new(etcd, prefixes.targets(), etcd.current_revision().await?);
    while let Some(page) = scan.next_page().await? {
        if page.iter().any(|entry| entry.create_revision() < revision && !prefixes.is_source(entry.key())) {
            return Ok(true);
        }
    }
    Ok(false)
}

pub async fn write(etcd: &AnyMember, prefixes: &Prefixes, revision: i64, report: &Report) -> Result<()> {
    let Prefixes { old, new } = prefixes.clone();
    let value = serde_json::to_vec(&Receipt { format: FORMAT, old, new, revision })?;
    let is_written = match key(prefixes) {
        Some(key) => apply(etcd, TxnOp::put(key, value, None)).await?,
        None => false,
    };
    if !is_written {
        report.warn(format!(
            "cannot record the copy under {DIRECTORY}; once {} has changed, --delete-only needs --skip-check copy-incomplete",
            prefixes.new
        ));
    }
    Ok(())
}

pub async fn remove(etcd: &AnyMember, prefixes: &Prefixes) -> Result<()> {
    for key in covering_keys(prefixes) {
        apply(etcd, TxnOp::delete(key, None)).await?;
    }
    Ok(())
}

/// False for a user who may only write under the two prefixes, and in a database that is full.
async fn apply(etcd: &AnyMember, change: TxnOp) -> Result<bool> {
    match etcd.retrying(async |member| member.txn(Txn::new().and_then([change.clone()])).await).await {
        Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::NoSpace) => Ok(false),
        answer => Ok(answer.map(|_| true)?),
    }
}

/// The refusal `sibling-prefix` tells the operator to add slashes, between the copy and the deletion.
fn covering_keys(prefixes: &Prefixes) -> Vec<String> {
    [Some(prefixes), prefixes.without_slashes().as_ref()].into_iter().flatten().filter_map(key).collect()
}

/// `None` if it would be one of the keys that move.
fn key(Prefixes { old, new }: &Prefixes) -> Option<String> {
    let hash = digest(&SHA256, format!("{old}\0{new}").as_bytes());
    Some(format!("{DIRECTORY}{}", hex::encode(&hash.as_ref()[..16])))
        .filter(|key| !key.starts_with(old) && !key.starts_with(new))
}
