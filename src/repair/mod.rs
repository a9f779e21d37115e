//! The commands that repair or reshape a cluster around a move.

mod access;
pub mod member;
pub mod prefix;
pub mod recover;
pub mod storage;

use anyhow::{Result, bail};
use clients::crash_point;
use clients::etcd::Snapshot;
use tokio::signal::unix::{SignalKind, signal};

use crate::output::report::Report;

/// Turns Ctrl-C and SIGTERM into an error, so that the caller can say what is left.
async fn until_signalled<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        result = work => result,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

/// Runs `saving` as the step "snapshot", and reports its result.
async fn save_snapshot(saving: impl Future<Output = Result<Snapshot>>, report: &Report) -> Result<Snapshot> {
    let snapshot = report.timed("snapshot", saving).await?;
    tracing::info!("saved the snapshot {snapshot}");
    report.set("snapshot", &snapshot);
    crash_point::after("snapshot");
    Ok(snapshot)
}
