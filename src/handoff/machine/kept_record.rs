//! The first machine's copy of the record.
//!
//! An abort from a legacy node cannot stop a kubeadm that is cut off. Once that reaches the endpoint
//! again it overwrites the cluster's objects, and only this copy still says what they were.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::files;
use crate::handoff::cluster::store;
use crate::handoff::model::record::{AttemptId, Record};
use crate::node::STATE_DIRECTORY;

/// kubeadm has ended by then, so a later difference may be someone else's change, and stays.
const LIFETIME: Duration = Duration::from_secs(3600);

fn path() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("record.json")
}

pub fn save(record: &Record) -> Result<()> {
    files::write_atomically(&path(), serde_json::to_vec(record)?, 0o600)
}

pub fn load(attempt: AttemptId) -> Result<Option<Record>> {
    let Ok(written) = path().metadata().and_then(|file| file.modified()) else { return Ok(None) };
    if written.elapsed().is_ok_and(|age| age > LIFETIME) {
        tracing::warn!(
            "if kubeadm ran here after the abort, it has overwritten the ConfigMap kubeadm-config; check that"
        );
        return Ok(None);
    }
    Ok(Some(store::decode_record(&files::read(&path())?)?).filter(|record| record.attempt == attempt))
}

pub fn delete() -> Result<()> {
    files::remove_if_present(&path())
}
