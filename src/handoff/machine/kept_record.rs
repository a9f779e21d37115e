//! A new machine's copy of the record and the baseline.
//!
//! An abort from a legacy node cannot stop a kubeadm that is cut off. Once that reaches the endpoint
//! again it overwrites the cluster's objects, and only this copy still says what they were.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clients::files;
use planner::handoff::model::{AttemptId, Baseline, Record};

use super::state_file;
use crate::node::STATE_DIRECTORY;

/// How long the copy is used. kubeadm has ended by then, so a later difference may be someone else's change.
const LIFETIME: Duration = Duration::from_secs(3600);
const RECORD: &str = "record.json";
const BASELINE: &str = "found.json";

fn path(name: &str) -> PathBuf {
    Path::new(STATE_DIRECTORY).join(name)
}

pub fn save(record: &Record, baseline: &Baseline) -> Result<()> {
    files::write_atomically(&path(BASELINE), serde_json::to_vec(baseline)?, 0o600)?;
    files::write_atomically(&path(RECORD), serde_json::to_vec(record)?, 0o600)
}

pub fn load(attempt: AttemptId) -> Result<Option<(Record, Option<Baseline>)>> {
    let Ok(written) = path(RECORD).metadata().and_then(|file| file.modified()) else { return Ok(None) };
    if written.elapsed().is_ok_and(|age| age > LIFETIME) {
        tracing::warn!(
            "if kubeadm ran here after the abort, it has overwritten the ConfigMap kubeadm-config; check that"
        );
        return Ok(None);
    }
    let baseline = state_file::read::<Baseline>(&path(BASELINE))?.filter(|it| it.attempt == attempt);
    let record = state_file::read::<Record>(&path(RECORD))?.filter(|it| it.attempt == attempt);
    Ok(record.map(|record| (record, baseline)))
}

pub fn delete() -> Result<()> {
    [RECORD, BASELINE].into_iter().try_for_each(|name| files::remove_if_present(&path(name)))
}
