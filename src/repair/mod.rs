//! The commands that repair or reshape a cluster around a move.

mod access;
pub mod member;
pub mod prefix;
pub mod storage;

use anyhow::Result;
use clients::crash_point;
use clients::etcd::Snapshot;

use crate::output::report::Report;

/// Runs `saving` as the step "snapshot", and reports its result.
async fn save_snapshot(saving: impl Future<Output = Result<Snapshot>>, report: &Report) -> Result<Snapshot> {
    let snapshot = report.timed("snapshot", saving).await?;
    tracing::info!("saved the snapshot {snapshot}");
    report.set("snapshot", &snapshot);
    crash_point::after("snapshot");
    Ok(snapshot)
}
