//! Holds the product still at a crash point, so that a test can interfere at an exact moment.

use std::process::Command;

use anyhow::Result;

use crate::process::{self, Ran};
use crate::{scratch, wait};

/// Runs `command`, and `meanwhile` when it has reached `point`.
pub async fn at(
    point: &str,
    mut command: Command,
    meanwhile: impl AsyncFnOnce() -> Result<()>,
) -> Result<Ran> {
    let directory = scratch::directory()?;
    let marker = directory.path().join("paused");
    command.env("ETCD_HANDOFF_CRASH_AFTER", point).env("ETCD_HANDOFF_PAUSE_FILE", &marker);
    let mut run = std::pin::pin!(process::run(command));
    tokio::select! {
        ran = &mut run => anyhow::bail!("it never reached {point}: {}", ran?),
        reached = wait::until(point, async || Ok(marker.metadata()?)) => reached?,
    };
    meanwhile().await?;
    std::fs::remove_file(&marker)?;
    run.await
}
