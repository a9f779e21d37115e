//! Keys in etcd that record a verified copy and the start of the deletion, until the old keys are gone.
//!
//! Once an API server runs on the new prefix it changes and deletes keys there, and a comparison
//! can no longer tell a whole copy from one that was cut short.

use anyhow::Result;
use clients::etcd::ErrorKind;
use clients::etcd::scan::Scan;
use etcd_client::{KeyValue, Txn, TxnOp};
use planner::stored_format::{self, Stored};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{Migration, Prefixes};

/// The records' prefix has no leading slash, so that it lies under no API server's.
const DIRECTORY: &str = "etcd-handoff-copied/";

#[derive(Serialize, Deserialize)]
struct Receipt {
    format: u32,
    old: String,
    new: String,
    /// Every key that the old prefix held at this revision was copied.
    revision: i64,
}

impl Stored for Receipt {
    const FORMAT: u32 = 1;
}

pub struct RecordedCopy {
    /// The writes under the old prefix up to this revision were copied.
    pub up_to: i64,
    /// A target that was created after this revision is no part of the copy.
    pub recorded_at: i64,
}

impl Migration<'_> {
    pub(super) async fn recorded_copy(&self) -> Result<Option<RecordedCopy>> {
        for key in covering_keys(&self.prefixes) {
            if let Some(entry) = self.read_record(Some(key.clone())).await?
                && let Ok(receipt) = stored_format::decode::<Receipt>(entry.value(), &key)
                && self.has_target_from(entry.mod_revision()).await?
            {
                return Ok(Some(RecordedCopy { up_to: receipt.revision, recorded_at: entry.mod_revision() }));
            }
        }
        Ok(None)
    }

    /// False if the copy was deleted, whatever has been written in its place since.
    async fn has_target_from(&self, revision: i64) -> Result<bool> {
        let mut scan = Scan::new(&self.etcd, self.prefixes.targets(), self.etcd.current_revision().await?);
        while let Some(page) = scan.next_page().await? {
            if page
                .iter()
                .any(|entry| entry.create_revision() < revision && !self.prefixes.is_source(entry.key()))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) async fn record_copy(&self, revision: i64) -> Result<()> {
        let Prefixes { old, new } = &self.prefixes;
        let value = serde_json::to_vec(&Receipt {
            format: Receipt::FORMAT,
            old: old.clone(),
            new: new.clone(),
            revision,
        })?;
        if !self.apply(key(&self.prefixes).map(|key| TxnOp::put(key, value, None))).await? {
            self.report.warn(format!(
                "cannot record the copy under {DIRECTORY}; once {new} has changed, --delete-only needs --skip-check copy-incomplete"
            ));
        }
        Ok(())
    }

    pub(super) async fn remove_receipt(&self) -> Result<()> {
        for key in covering_keys(&self.prefixes) {
            self.apply(Some(TxnOp::delete(key, None))).await?;
        }
        Ok(())
    }

    /// The revision at which an unfinished deletion of the old keys began.
    pub(super) async fn deletion_began(&self) -> Result<Option<i64>> {
        Ok(self.read_record(deletion_key(&self.prefixes)).await?.map(|entry| entry.mod_revision()))
    }

    /// Records that the deletion has begun. From then on, a target with no source may be the only copy.
    pub(super) async fn record_deletion(&self) -> Result<()> {
        self.apply(deletion_key(&self.prefixes).map(|key| TxnOp::put(key, "", None))).await.map(drop)
    }

    pub(super) async fn remove_records(&self) -> Result<()> {
        self.remove_receipt().await?;
        self.apply(deletion_key(&self.prefixes).map(|key| TxnOp::delete(key, None))).await.map(drop)
    }

    async fn read_record(&self, key: Option<String>) -> Result<Option<KeyValue>> {
        let Some(key) = key else { return Ok(None) };
        match self.etcd.retrying(async |member| member.get(key.clone()).await).await {
            Err(error) if error.kind == ErrorKind::Denied => Ok(None),
            answer => Ok(answer?),
        }
    }

    /// Applies the change. False if there is none, if the user may write only under the two prefixes, or if the
    /// database is full.
    async fn apply(&self, change: Option<TxnOp>) -> Result<bool> {
        let Some(change) = change else { return Ok(false) };
        match self.etcd.retrying(async |member| member.txn(Txn::new().and_then([change.clone()])).await).await
        {
            Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::NoSpace) => Ok(false),
            answer => Ok(answer.map(|_| true)?),
        }
    }
}

/// The key that records a deletion. It is the same for prefixes with and without trailing slashes.
fn deletion_key(Prefixes { old, new }: &Prefixes) -> Option<String> {
    let bare =
        |prefix: &str| prefix.strip_suffix('/').filter(|bare| !bare.is_empty()).unwrap_or(prefix).into();
    let (old, new) = (bare(old), bare(new));
    Some(key(&Prefixes { old, new })? + "-deleting")
}

/// The keys under which the copy may be recorded. The refusal `sibling-prefix` may tell the operator to add
/// slashes between the copy and the deletion.
fn covering_keys(prefixes: &Prefixes) -> Vec<String> {
    [Some(prefixes), prefixes.without_slashes().as_ref()].into_iter().flatten().filter_map(key).collect()
}

/// The key that records a copy. `None` if it would be one of the keys that move.
fn key(Prefixes { old, new }: &Prefixes) -> Option<String> {
    let hash = digest(&SHA256, format!("{old}\0{new}").as_bytes());
    Some(format!("{DIRECTORY}{}", hex::encode(&hash.as_ref()[..16])))
        .filter(|key| !key.starts_with(old) && !key.starts_with(new))
}
