//! Keys in etcd that record a verified copy and the start of the deletion, until the old keys are gone.
//!
//! Once an API server runs on the new prefix it changes and deletes keys there, and a comparison
//! can no longer tell a whole copy from one that was cut short.

use anyhow::Result;
use etcd_client::{KeyValue, Txn, TxnOp};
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

pub struct RecordedCopy {
    /// The writes under the old prefix up to this revision were copied.
    pub up_to: i64,
    /// A target that was created after this revision is no part of the copy.
    pub recorded_at: i64,
}

pub async fn copied_up_to(etcd: &AnyMember, prefixes: &Prefixes) -> Result<Option<i64>> {
    Ok(of_copy(etcd, prefixes).await?.map(|copy| copy.up_to))
}

pub async fn of_copy(etcd: &AnyMember, prefixes: &Prefixes) -> Result<Option<RecordedCopy>> {
    for key in covering_keys(prefixes) {
        if let Some(entry) = get(etcd, &key).await?
            && let Ok(receipt) = stored_format::decode::<Receipt>(entry.value(), FORMAT, &key)
            && has_target_from(etcd, prefixes, entry.mod_revision()).await?
        {
            return Ok(Some(RecordedCopy { up_to: receipt.revision, recorded_at: entry.mod_revision() }));
        }
    }
    Ok(None)
}

/// The revision at which an unfinished deletion of the old keys began.
pub async fn deletion_began(etcd: &AnyMember, prefixes: &Prefixes) -> Result<Option<i64>> {
    let Some(key) = deletion_key(prefixes) else { return Ok(None) };
    Ok(get(etcd, &key).await?.map(|entry| entry.mod_revision()))
}

/// From here on, a target with no source may be the only copy.
pub async fn begin_deletion(etcd: &AnyMember, prefixes: &Prefixes) -> Result<()> {
    let Some(key) = deletion_key(prefixes) else { return Ok(()) };
    apply(etcd, TxnOp::put(key, "", None)).await.map(drop)
}

pub async fn end_deletion(etcd: &AnyMember, prefixes: &Prefixes) -> Result<()> {
    remove(etcd, prefixes).await?;
    let Some(key) = deletion_key(prefixes) else { return Ok(()) };
    apply(etcd, TxnOp::delete(key, None)).await.map(drop)
}

async fn get(etcd: &AnyMember, key: &str) -> Result<Option<KeyValue>> {
    match etcd.retrying(async |member| member.get(key).await).await {
        Err(error) if error.kind == ErrorKind::Denied => Ok(None),
        answer => Ok(answer?),
    }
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

/// The same with and without trailing slashes.
fn deletion_key(Prefixes { old, new }: &Prefixes) -> Option<String> {
    let bare =
        |prefix: &str| prefix.strip_suffix('/').filter(|bare| !bare.is_empty()).unwrap_or(prefix).into();
    let (old, new) = (bare(old), bare(new));
    Some(key(&Prefixes { old, new })? + "-deleting")
}

/// The refusal `sibling-prefix` may tell the operator to add slashes, between the copy and the deletion.
fn covering_keys(prefixes: &Prefixes) -> Vec<String> {
    [Some(prefixes), prefixes.without_slashes().as_ref()].into_iter().flatten().filter_map(key).collect()
}

/// `None` if it would be one of the keys that move.
fn key(Prefixes { old, new }: &Prefixes) -> Option<String> {
    let hash = digest(&SHA256, format!("{old}\0{new}").as_bytes());
    Some(format!("{DIRECTORY}{}", hex::encode(&hash.as_ref()[..16])))
        .filter(|key| !key.starts_with(old) && !key.starts_with(new))
}
